"""Get a `docker run` command from NVIDIA's recipe for a board, or from one that someone typed."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jetspec.command.arguments import SHARE, has_flag, parse_flags
from jetspec.command.container import ENGINES, RunCommand, split_run
from jetspec.command.context import Context
from jetspec.command.find import JETSON_CONTAINERS_REFUSAL
from jetspec.command.locate import skip_launcher
from jetspec.command.shell import Scope, expand_word, split_script
from jetspec.command.unit import Unmanageable
from jetspec.command.words import UNKNOWN, Word, list_texts, make_word
from jetspec.core.facts import Device
from jetspec.core.rules.runtimes import (
    ORIN_IMAGE,
    SMALL_BOARDS,
    UPSTREAM_IMAGE,
    describe_runtime,
    needs_upstream,
    recommend_share,
)
from jetspec.reasons import Reason, Refusal

_REPOSITORY = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(:\w+)?", re.A)
_HF_HOME = "/root/.cache/huggingface"
# HF_HUB_CACHE beats HUGGINGFACE_HUB_CACHE, by which NVIDIA's images put the models elsewhere.
RECIPE_VARIABLES = (f"HF_HOME={_HF_HOME}", f"HF_HUB_CACHE={_HF_HOME}/hub")
# From NVIDIA's memory guide. vLLM's own default reserves memory for up to 1,024 sequences.
_MAX_NUM_SEQS = {"orin-nano": 4, "orin-nx": 8, "orin-agx": 16, "thor": 32, "dgx-spark": 32}
_IMAGE = re.compile(r"[a-z0-9][\w.:/@-]*", re.A)
_HINT = "Put the whole command after `--`: `jetspec init -- docker run ... IMAGE vllm serve MODEL`."


@dataclass(frozen=True)
class Recipe:
    """The choices that `init --model` leaves to the operator."""

    model: str
    """A repo id, or an absolute path on the host."""

    cache: str
    """The host folder that holds huggingface/ and vllm/."""

    arguments: tuple[str, ...] = ()
    """More for vLLM; each replaces the recipe's own flag of that name."""

    image: str | None = None
    host: str = "127.0.0.1"
    port: int = 8000


def choose_image(device: Device) -> str:
    upstream = needs_upstream(device)
    if upstream is None and device.board != "unknown":
        raise Refusal(
            Reason.WRONG_RUNTIME,
            "The L4T release of this Orin is not known, and the image depends on it.",
            f"{describe_runtime(device)} Name one with --image.",
        )
    return ORIN_IMAGE if upstream is False else UPSTREAM_IMAGE


def build_command(device: Device, recipe: Recipe) -> RunCommand:
    """Build NVIDIA's serving command for this board."""
    _check_recipe(recipe)
    image = recipe.image or choose_image(device)
    options = [
        ("--runtime", "nvidia"),
        ("--network", "host"),
        ("--ipc", "host"),
        *(("--env", variable) for variable in RECIPE_VARIABLES),
        ("--volume", f"{recipe.cache}/huggingface:{_HF_HOME}"),
        *[("--volume", f"{recipe.model}:{recipe.model}:ro")] * recipe.model.startswith("/"),
    ]
    defaults = {
        "--host": recipe.host,
        "--port": str(recipe.port),
        "--max-model-len": "4096" if device.board in SMALL_BOARDS else "8192",
        SHARE: str(recommend_share(device)),
    }
    if device.board in _MAX_NUM_SEQS:
        defaults["--max-num-seqs"] = str(_MAX_NUM_SEQS[device.board])
    given = parse_flags([make_word(text) for text in recipe.arguments])
    arguments = (
        *(() if "vllm-openai" in image else ("vllm", "serve")),
        recipe.model,
        *(word for pair in defaults.items() if not has_flag(given, pair[0]) for word in pair),
        *recipe.arguments,
    )
    return RunCommand(("docker",), options, image, arguments)


def _check_recipe(recipe: Recipe) -> None:
    is_path = recipe.model.startswith("/")
    checks = (
        (
            _is_mountable(recipe.model) if is_path else _REPOSITORY.fullmatch(recipe.model),
            f"The model {recipe.model!r} is neither a repo id nor a path that can be mounted.",
            "Write it like Qwen/Qwen3-8B, or give a folder with no colon in its path.",
        ),
        (
            all(word.startswith("-") for word in recipe.arguments[:1]),
            "With --model, what follows `--` must be flags for vLLM.",
            "Leave out --model to give a whole `docker run` command.",
        ),
        (
            recipe.image is None or _IMAGE.fullmatch(recipe.image),
            f"{recipe.image!r} is not the name of an image.",
            f"Write it like {UPSTREAM_IMAGE}.",
        ),
        (
            re.fullmatch(r"[\w:][\w.:-]*", recipe.host, re.A) and 0 < recipe.port < 65536,
            f"vLLM cannot listen at {recipe.host!r}, port {recipe.port}.",
            "Give an address such as 127.0.0.1 or 0.0.0.0, and a port from 1 to 65535.",
        ),
    )
    for passed, message, hint in checks:
        if not passed:
            raise Refusal(Reason.INVALID_CONFIG, message, hint)


def _is_mountable(path: str) -> bool:
    return path.isprintable() and re.fullmatch(r"/[^:]+", path) is not None


def read_pasted(argv: Sequence[str], variables: Mapping[str, str], directory: str) -> RunCommand:
    """Parse a `docker run` command typed in a shell that has these variables and this folder."""
    if re.search(r"\bjetson-containers +run\b", " ".join(argv)):
        raise Unmanageable(*JETSON_CONTAINERS_REFUSAL)
    words: Sequence[Word] = [make_word(text) for text in argv]
    if len(argv) == 1:
        words = _split_quoted(argv[0], variables)
    # `A=1 docker run` is `env A=1 docker run`. What sudo would hide is passed on all the same.
    context = Context(variables, directory, variables.get("HOME", "/root"))
    words = [make_word("env"), *words]
    while words and (step := skip_launcher(words, context, lambda _: None)):
        words, context = step[0], context.export(step[1].environment)
    is_engine = bool(words) and posixpath.basename(words[0].text) in ENGINES
    parts = split_run(words) if is_engine else None
    if parts is None:
        raise Refusal(Reason.INVALID_CONFIG, "That is not a `docker run` command.", _HINT)
    client, options, (image, *arguments) = parts
    if not _IMAGE.fullmatch(image.text):
        message = f"{image.text[:80]!r} stands where the image should, and is not the name of one."
        raise Refusal(Reason.INVALID_CONFIG, message, "Check that no space follows a `\\`.")
    options = [(name, _make_absolute(name, value, context)) for name, value in options]
    return RunCommand(client, options, image.text, tuple(list_texts(arguments)))


def _split_quoted(text: str, variables: Mapping[str, str]) -> list[Word]:
    """Split a whole command that was given as one quoted argument."""
    scope = Scope(lambda name: variables.get(name, UNKNOWN), lambda _: UNKNOWN)
    try:
        statements = list(split_script(text.replace("\r\n", "\n")))
    except Unmanageable:
        statements = []
    if len(statements) != 1:
        raise Refusal(Reason.INVALID_CONFIG, "That is not one simple command.", _HINT)
    words = []
    for _, raw in statements[0].words:
        expanded = [Word(pieces) for pieces in expand_word(raw, scope)]
        if any(UNKNOWN in word.text for word in expanded):
            message = f"Only your shell knows what {raw[:80]} stands for."
            raise Refusal(Reason.INVALID_CONFIG, message, "Give the command without quotes.")
        words += expanded
    return words


def _make_absolute(name: str, value: str, context: Context) -> str:
    """Resolve an option's relative paths and inherited variables, which a unit would lack."""
    if name in ("--env-file", "--label-file"):
        return context.resolve(value)
    if name == "--env" and context.environment.get(value):
        return f"{value}={context.environment[value]}"
    if name == "--mount":
        relative = r"((?:^|,)(?:source|src)=)(\.[^,]*)"
        return re.sub(relative, lambda match: match[1] + context.resolve(match[2]), value)
    source, colon, rest = value.partition(":")
    if name != "--volume" or not colon:
        return value
    if not source or "$" in source[:1]:
        raise Refusal(
            Reason.INVALID_CONFIG,
            f"The mount `-v {value}` names no folder on the host.",
            "Set the variable that stood there, such as MODEL_PATH, or write the path out.",
        )
    source = re.sub(r"^~(?=/|$)", lambda _: context.home, source)
    return f"{context.resolve(source) if source.startswith('.') else source}:{rest}"
