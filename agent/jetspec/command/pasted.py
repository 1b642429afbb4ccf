"""Read a `docker run` command as someone typed it in their shell."""

import posixpath
import re
from collections.abc import Mapping, Sequence

from jetspec.command.container import ENGINES, Run, split_run
from jetspec.command.context import Context
from jetspec.command.launchers import skip_launcher
from jetspec.command.shell import Scope, expand_word, split_script
from jetspec.command.unit import Unmanageable
from jetspec.command.words import UNKNOWN, Word, list_texts, make_word
from jetspec.reasons import Reason, Refusal

_HINT = "Put the whole command after `--`: `jetspec init -- docker run ... IMAGE vllm serve MODEL`."


def read_pasted(argv: Sequence[str], variables: Mapping[str, str], directory: str) -> Run:
    """`variables` and `directory` are the caller's."""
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
    if not re.fullmatch(r"[a-z0-9][\w.:/@-]*", image.text, re.A):
        message = f"{image.text[:80]!r} stands where the image should, and is not the name of one."
        raise Refusal(Reason.INVALID_CONFIG, message, "Check that no space follows a `\\`.")
    options = [(name, _anchor(name, value, context)) for name, value in options]
    return Run(client, options, image.text, tuple(list_texts(arguments)))


def _split_quoted(text: str, variables: Mapping[str, str]) -> list[Word]:
    """The whole command in one argument, which the caller's shell has left alone."""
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


def _anchor(name: str, value: str, context: Context) -> str:
    """A unit starts in another folder, and without the caller's variables."""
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
