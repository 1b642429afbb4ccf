"""Walk from a unit's line, through launchers, shells and containers, to vLLM's own arguments."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from jetspec.command.container import ENGINES, Container, read_container, read_entrypoint
from jetspec.command.context import Context
from jetspec.command.expand import trace_line
from jetspec.command.launchers import skip_launcher
from jetspec.command.options import Grammar, find_value, split_options
from jetspec.command.script import Script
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


@dataclass(frozen=True)
class Site:
    """Where vLLM is started."""

    program: str
    """`vllm` or a Python, as written; empty when an image's entrypoint starts it."""

    arguments: tuple[Word, ...]
    layer: Layer
    context: Context
    line: int = 0


@dataclass(frozen=True)
class Other:
    """A command that is not seen to be vLLM, but may start it."""

    argv: tuple[str, ...]
    context: Context


def make_context(unit: UnitCommand, environment: Mapping[str, str]) -> Context:
    # systemd sets these when there is a User=, and a user manager passes on its own.
    implicit = {"HOME": unit.home} if unit.user or unit.home != "/root" else {}
    if unit.user:
        implicit |= {"USER": unit.user, "LOGNAME": unit.user}
    directory = unit.working_directory.lstrip("!-")
    directory = unit.home if directory == "~" else directory or "/"
    return Context({**implicit, **environment}, directory, unit.home)


def walk_unit(unit: UnitCommand, context: Context, read: ReadFile) -> Iterator[Site | Other]:
    for index, line in enumerate(unit.lines):
        layer = trace_line(line, context.environment)
        words = (make_word(line.path), *layer.words[1:])
        for found in _walk(words, layer, context, read, 0):
            yield replace(found, line=index) if isinstance(found, Site) else found


def walk_script(
    text: str, argv: Sequence[str], context: Context, read: ReadFile
) -> Iterator[Site | Other]:
    """Look into a script file. What is found there can be read, but not edited."""
    return _walk_script(Layer((), 0), make_word(text), argv, context, read, 0)


def _walk(
    words: Sequence[Word], layer: Layer, context: Context, read: ReadFile, depth: int
) -> Iterator[Site | Other]:
    while words and (step := skip_launcher(words, context, read)):
        words, context = step
    if not words:
        return
    if depth > _MAX_DEPTH:
        raise Unmanageable(f"The unit's command nests more than {_MAX_DEPTH} shells.")
    argv = list_texts(words)
    program = posixpath.basename(argv[0])
    if start := _find_arguments(argv):
        yield Site(argv[0], tuple(words[start:]), layer, context)
    elif program in _SHELLS:
        options, rest = split_options(program, words[1:], _SHELL)
        if find_value(options, "--login", "-i") is not None:
            context = replace(context, complete=False)
        if rest and find_value(options, "-c") is not None:
            yield from _walk_script(layer, rest[0], list_texts(rest[1:]), context, read, depth)
        else:
            yield Other(tuple(list_texts(rest) or argv), context)
    elif program in ENGINES and (
        found := read_container(words, context.environment, context.directory, read)
    ):
        yield from _walk_container(*found, layer, read, depth)
    else:
        yield Other(tuple(argv), context)


def _find_arguments(argv: list[str]) -> int | None:
    """The index of vLLM's first argument, if this is vLLM's server."""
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
) -> Iterator[Site | Other]:
    if UNKNOWN in script.text:
        raise Unmanageable("The unit's shell command is only known once it runs.")
    for layer, inner, certain in Script(context, argv, read).list_commands(script.text):
        layer = replace(layer, script=(outer, script))
        for found in _walk(layer.words, layer, inner, read, depth + 1):
            if isinstance(found, Site) and not certain:
                raise Unmanageable("The unit starts vLLM inside a shell loop or condition.")
            yield found


def _walk_container(
    container: Container, words: Sequence[Word], layer: Layer, read: ReadFile, depth: int
) -> Iterator[Site | Other]:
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
        yield Site("", tuple(words[start:]), layer, context)
    elif entrypoint or words:
        yield from _walk([*(entrypoint or ()), *words], layer, context, read, depth + 1)
    else:
        yield Other((container.image,), context)


def _find_image_arguments(image: str, argv: list[str]) -> int | None:
    """The index of vLLM's first argument, if the image's own entrypoint is surely vLLM."""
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
