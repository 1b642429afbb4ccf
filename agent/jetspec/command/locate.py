"""Walk from a unit's line, through launchers, shells and containers, to vLLM's own arguments."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from jetspec.command.arguments import Flag
from jetspec.command.container import ENGINES, Container, read_container, read_entrypoint
from jetspec.command.context import DEFAULT_PATH, Context
from jetspec.command.expand import parse_environment_file, trace_line
from jetspec.command.options import Grammar, find_value, list_values, split_options
from jetspec.command.shell import Script
from jetspec.command.unit import ReadFile, UnitCommand, Unmanageable
from jetspec.command.words import UNKNOWN, Layer, Word, list_texts, make_word

PYTHON = re.compile(r"python[\d.]*")
_SHELLS = frozenset({"sh", "bash", "dash", "ash"})
_SHELL = Grammar(
    valued="-o -O",
    switches="-c -e -f -i -l|--login -u -v -x --noprofile --norc --posix",
)
_API_SERVER = "vllm.entrypoints.openai.api_server"
_CLI_MODULES = ("vllm.entrypoints.cli.main", "vllm.scripts", "vllm")
_VLLM_ONLY = re.compile(r"--(max.model.len|gpu.memory.utilization|speculative.config)\b")
_MAX_DEPTH = 6
Step = tuple[Sequence[Word], Context]
# Programs that only run the rest of their line.
# Each with the number of operands between its options and the command.
_PREFIX_PROGRAMS = {
    "exec": (Grammar(valued="-a"), 0),
    "nohup": (Grammar(), 0),
    "nice": (Grammar(valued="-n|--adjustment"), 0),
    "ionice": (Grammar(valued="-c|--class -n|--classdata", switches="-t|--ignore"), 0),
    "stdbuf": (Grammar(valued="-i|--input -o|--output -e|--error"), 0),
    "taskset": (Grammar(switches="-a|--all-tasks -c|--cpu-list"), 1),
    "chrt": (Grammar(switches="-b|--batch -f|--fifo -i|--idle -o|--other -r|--rr"), 1),
    "tini": (Grammar(switches="-g -s"), 0),
    "numactl": (
        Grammar(
            valued="-C|--physcpubind -N|--cpunodebind -i|--interleave -m|--membind -p|--preferred",
            switches="-l|--localalloc",
        ),
        0,
    ),
}
_ENV = Grammar(valued="-u|--unset -C|--chdir", switches="-|-i|--ignore-environment")
_SUDO = Grammar(switches="-E|--preserve-env -n|--non-interactive")
_CONDA = Grammar(
    valued="-n|--name -p|--prefix --cwd -r|--root-prefix",
    switches="-s|--no-capture-output --live-stream -v|--verbose",
)
_RUNNERS = {
    "conda": _CONDA,
    "mamba": _CONDA,
    "micromamba": _CONDA,
    "poetry": Grammar(),
    "pipenv": Grammar(),
    "pdm": Grammar(valued="-p|--project"),
    "pixi": Grammar(valued="-e|--environment --manifest-path", switches="--frozen --locked"),
    "uv": Grammar(
        valued="""--cache-dir --color --config-file --default-index --directory --env-file --extra
            --extra-index-url -f|--find-links --from --group --index --index-strategy
            -i|--index-url --link-mode --no-extra --no-group --only-group --package --prerelease
            --project -p|--python --torch-backend -w|--with --with-editable --with-requirements""",
        switches="""--active --all-extras --all-groups --all-packages --exact --frozen --isolated
            --locked --managed-python -m|--module --native-tls -n|--no-cache --no-config
            --no-default-groups --no-dev --no-editable --no-env-file --no-managed-python
            --no-progress --no-project --no-python-downloads --no-sync --offline -q|--quiet
            -v|--verbose""",
    ),
}


@dataclass(frozen=True)
class ServeCall:
    """The command that starts vLLM's server, such as `vllm serve MODEL`."""

    program: str
    """`vllm` or a Python, as written; empty when an image's entrypoint starts it."""

    arguments: tuple[Word, ...]
    layer: Layer
    context: Context
    line: int = 0
    """Which ExecStart= line it is in."""

    flags: tuple[Flag, ...] = field(default=(), repr=False)
    """Filled by `read_flags`. Those of the --config file come first, as later ones win."""


@dataclass(frozen=True)
class OtherCall:
    """A command that is not seen to be vLLM, but may start it."""

    argv: tuple[str, ...]
    context: Context


def make_context(unit: UnitCommand, environment: Mapping[str, str]) -> Context:
    """Return the surroundings in which systemd starts the unit's command."""
    # systemd sets these when there is a User=, and a user manager passes on its own.
    implicit = {"HOME": unit.home} if unit.user or unit.home != "/root" else {}
    if unit.user:
        implicit |= {"USER": unit.user, "LOGNAME": unit.user}
    directory = unit.working_directory.lstrip("!-")
    directory = unit.home if directory == "~" else directory or "/"
    return Context({**implicit, **environment}, directory, unit.home)


def walk_unit(
    unit: UnitCommand, context: Context, read: ReadFile
) -> Iterator[ServeCall | OtherCall]:
    """Yield each command that the unit's own lines end up running."""
    for index, line in enumerate(unit.lines):
        layer = trace_line(line, context.environment)
        words = (make_word(line.path), *layer.words[1:])
        for found in _walk(words, layer, context, read, 0):
            yield replace(found, line=index) if isinstance(found, ServeCall) else found


def walk_script(
    text: str, argv: Sequence[str], context: Context, read: ReadFile
) -> Iterator[ServeCall | OtherCall]:
    """Yield each command of a script file. These can be read, but not edited."""
    return _walk_script(Layer((), 0), make_word(text), argv, context, read, 0)


def _walk(
    words: Sequence[Word], layer: Layer, context: Context, read: ReadFile, depth: int
) -> Iterator[ServeCall | OtherCall]:
    while words and (step := skip_launcher(words, context, read)):
        words, context = step
    if not words:
        return
    if depth > _MAX_DEPTH:
        raise Unmanageable(f"The unit's command nests more than {_MAX_DEPTH} shells.")
    argv = list_texts(words)
    program = posixpath.basename(argv[0])
    if start := _find_arguments(argv):
        yield ServeCall(argv[0], tuple(words[start:]), layer, context)
    elif program in _SHELLS:
        options, rest = split_options(program, words[1:], _SHELL)
        if find_value(options, "--login", "-i") is not None:
            context = replace(context, complete=False)
        if rest and find_value(options, "-c") is not None:
            yield from _walk_script(layer, rest[0], list_texts(rest[1:]), context, read, depth)
        else:
            yield OtherCall(tuple(list_texts(rest) or argv), context)
    elif program in ENGINES and (
        found := read_container(words, context.environment, context.directory, read)
    ):
        yield from _walk_container(*found, layer, read, depth)
    else:
        yield OtherCall(tuple(argv), context)


def _find_arguments(argv: list[str]) -> int | None:
    """Return the index of vLLM's first argument, if this is vLLM's server."""
    program, index = posixpath.basename(argv[0]), 1
    if PYTHON.fullmatch(program):
        while index < len(argv) and re.fullmatch(r"-[BEIOPqsSu]+|-[WX].*", argv[index]):
            index += 2 if argv[index] in ("-W", "-X") else 1
        index += argv[index : index + 1] == ["-m"]
        target = "".join(argv[index : index + 1]).removeprefix("-m")
        index += 1
        if target == _API_SERVER or target.endswith(_API_SERVER.replace(".", "/") + ".py"):
            return index
        program = "vllm" if target in _CLI_MODULES else posixpath.basename(target)
    return index + 1 if program == "vllm" and argv[index : index + 1] == ["serve"] else None


def _walk_script(
    outer: Layer, script: Word, argv: Sequence[str], context: Context, read: ReadFile, depth: int
) -> Iterator[ServeCall | OtherCall]:
    if UNKNOWN in script.text:
        raise Unmanageable("The unit's shell command is only known once it runs.")
    for layer, inner, certain in Script(context, argv, read).list_commands(script.text):
        layer = replace(layer, script=(outer, script))
        for found in _walk(layer.words, layer, inner, read, depth + 1):
            if isinstance(found, ServeCall) and not certain:
                raise Unmanageable("The unit starts vLLM inside a shell loop or condition.")
            yield found


def _walk_container(
    container: Container, words: Sequence[Word], layer: Layer, read: ReadFile, depth: int
) -> Iterator[ServeCall | OtherCall]:
    context = Context(
        environment=container.environment,
        directory=find_value(container.options, "--workdir") or UNKNOWN,
        home=container.environment.get("HOME", "/root"),
        container=container,
        complete=False,  # The image sets variables too.
    )
    entrypoint = read_entrypoint(container)
    argv = list_texts(words)
    if entrypoint is None and (start := _find_image_arguments(container.image, argv)) is not None:
        yield ServeCall("", tuple(words[start:]), layer, context)
    elif entrypoint or words:
        yield from _walk([*(entrypoint or ()), *words], layer, context, read, depth + 1)
    else:
        yield OtherCall((container.image,), context)


def _find_image_arguments(image: str, argv: list[str]) -> int | None:
    """Return the index of vLLM's first argument, if the image's entrypoint is surely vLLM."""
    first = argv[0] if argv else ""
    name = posixpath.basename(first)
    if name in {"vllm", "env", "uv", *_SHELLS} or PYTHON.fullmatch(name):
        return None
    start = int(first == "serve")
    if "vllm-openai" in image:
        return start
    if first.endswith((".sh", ".py")) or "bin/" in first:
        return None
    has_vllm_flag = any(_VLLM_ONLY.match(text) for text in argv)
    if first.startswith("--") or first == "serve":
        return start if has_vllm_flag or "vllm" in image else None
    is_repository = re.fullmatch(r"\w[\w.-]*/[\w.-]+", first) is not None
    return 0 if is_repository and (has_vllm_flag or "vllm" in image) else None


def skip_launcher(words: Sequence[Word], context: Context, read: ReadFile) -> Step | None:
    """Step over a program such as `env` or `uv run` to the command that it runs, or return None."""
    program = posixpath.basename(words[0].text)
    if program in _PREFIX_PROGRAMS:
        grammar, operands = _PREFIX_PROGRAMS[program]
        return split_options(program, words[1:], grammar)[1][operands:], context
    if program == "env":
        return _skip_env(words, context)
    if program == "sudo":
        options, rest = split_options(program, words[1:], _SUDO)
        kept = context.environment if list_values(options, "--preserve-env") else {}
        return _skip_assignments(rest, replace(context, environment=kept, home="/root"))
    if program in _RUNNERS or program == "uvx":
        return _skip_runner(program, words, context, read)
    return None


def _skip_env(words: Sequence[Word], context: Context) -> Step:
    options, rest = split_options("env", words[1:], _ENV)
    unset = list_values(options, "--unset")
    kept = {name: value for name, value in context.environment.items() if name not in unset}
    if list_values(options, "--ignore-environment"):
        kept = {}
    context = replace(context, environment=kept).enter(find_value(options, "--chdir") or ".")
    return _skip_assignments(rest, context)


def _skip_assignments(words: Sequence[Word], context: Context) -> Step:
    while words and "=" in words[0].text:
        name, _, value = words[0].text.partition("=")
        words, context = words[1:], context.export({name: value})
    return words, context


def _skip_runner(
    program: str, words: Sequence[Word], context: Context, read: ReadFile
) -> Step | None:
    grammar = _RUNNERS.get(program, _RUNNERS["uv"])
    options, rest = split_options(program, words[1:], grammar)
    if program != "uvx":
        if list_texts(rest[:1]) != ["run"]:
            return None
        more, rest = split_options(f"{program} run", rest[1:], grammar)
        options += more
    runner = list_texts(words[: len(words) - len(rest)])
    if list_values(options, "--module"):
        runner = [text for text in runner if text not in ("-m", "--module")]
        rest = [make_word("python"), make_word("-m"), *rest]
    if program == "uvx" and not list_values(options, "--from") and rest:
        runner += ["--from", rest[0].text]
    if directory := find_value(options, "--directory", "--cwd"):
        # The runner is used again from inside that folder, where a relative path would be wrong.
        context = context.enter(directory)
        for name in ("--directory", "--cwd"):
            runner = [
                context.directory if before == name else text
                for before, text in zip(["", *runner], runner, strict=False)
            ]
            whole = f"{name}={context.directory}"
            runner = [whole if text.startswith(f"{name}=") else text for text in runner]
    for path in list_values(options, "--env-file"):
        variables = parse_environment_file(context.read(path, read) or "")
        context = context.export({**variables, **context.environment})
    return rest, replace(context, runner=tuple(runner))


def find_python(call: ServeCall, read: ReadFile) -> tuple[str, ...] | None:
    """Return a command for the Python of a native vLLM, which downloads drafts; None if unknown."""
    python = _find_command(call.program, call.context, read)
    return None if python is None or any(UNKNOWN in word for word in python) else python


def _find_command(program: str, context: Context, read: ReadFile) -> tuple[str, ...] | None:
    is_python = PYTHON.fullmatch(posixpath.basename(program)) is not None
    if "/" in program:
        path = context.resolve(program)
        return (path,) if is_python else _read_shebang(path, read)
    if context.runner:
        return (*context.runner, program if is_python else "python")
    if context.virtualenv:
        return (f"{context.virtualenv}/bin/{program if is_python else 'python'}",)
    if not context.complete:
        return None
    if is_python:
        return (program,)
    for folder in context.environment.get("PATH", DEFAULT_PATH).split(":"):
        if context.read(f"{folder}/{program}", read) is not None:
            return _read_shebang(context.resolve(f"{folder}/{program}"), read)
    return None


def _read_shebang(path: str, read: ReadFile) -> tuple[str, ...] | None:
    if UNKNOWN in path:
        return None
    if match := re.match(r"#! *(/usr/bin/env +python[\d.]*|/\S*/python[\d.]*)\s", read(path) or ""):
        return tuple(match[1].split())
    folder = posixpath.dirname(path)
    in_virtualenv = read(f"{posixpath.dirname(folder)}/pyvenv.cfg") is not None
    return (f"{folder}/python",) if in_virtualenv else None
