"""Programs that only set something up and then run the rest of their line."""

import posixpath
from collections.abc import Sequence
from dataclasses import replace

from jetspec.command.context import Context
from jetspec.command.expand import parse_environment_file
from jetspec.command.options import Grammar, find_value, list_values, split_options
from jetspec.command.unit import ReadFile
from jetspec.command.words import Word, list_texts, make_word

Step = tuple[Sequence[Word], Context]

# Each with the number of operands between its options and the command.
_TRANSPARENT = {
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


def skip_launcher(words: Sequence[Word], context: Context, read: ReadFile) -> Step | None:
    """The command that a launcher runs, and its surroundings; None if this is not a launcher."""
    program = posixpath.basename(words[0].text)
    if program in _TRANSPARENT:
        grammar, operands = _TRANSPARENT[program]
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
