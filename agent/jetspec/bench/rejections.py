"""Word why the server turned a prompt down, in its own words less any that are private."""

import re
from collections.abc import Iterator
from typing import Any

from jetspec.command.redact import redact
from jetspec.server.client import SAID_LIMIT, Rejected, ServerError

_MASK = "..."
_ECHO = re.compile(r"""["']input["']:|input_value=|\[\d+, \d""")
_PIECE = re.compile(r"((?:\w|[^\x00-\x7f]|\\[uxU]|%(?=[0-9A-Fa-f]{2}))+)")
_RUN = 4
# A prompt may share these with an error by chance, and they say nothing of it.
_COMMON = re.compile(
    r"""an?|the|this|that|is|are|be|not?|of|in|to|for|and|or|at|most|more|than|must|may|only|one|s
    |you|your|please|has|with|error|invalid|model|multimodal|images?|audio|video|url|prompt|input
    |output|messages?|content|text|type|roles?|user|assistant|system|tool|tokens?|maximum|context
    |length|chat|template|supported""",
    re.VERBOSE,
)


def quote_rejection(error: ServerError, sent: Any, key: str | None) -> str:
    """`sent` is all that the server may not be heard to repeat, as JSON values."""
    said = error.said.rpartition(" ")[0] if len(error.said) >= SAID_LIMIT else error.said
    said = redact(_ECHO.split(said)[0], [key] if key else [])
    private = " ".join(_PIECE.findall(" ".join([*_list_texts(sent), key or ""]).casefold()))
    # Words at the odd places, and what parts them at the even ones.
    pieces = _PIECE.split(re.sub(r"\\+[nrt]", " ", said))
    for index in _find_private([word.casefold() for word in pieces[1::2]], f" {private} "):
        pieces[2 * index + 1] = "\0"
    said = re.sub(r"\0(?:\W*\0)*", _MASK, "".join(pieces)).rstrip(" ,.")
    said = "".join(filter(str.isprintable, said))
    return f"{error}: {said}" if said else str(error)


def advise(error: Rejected, output_tokens: int) -> str:
    if re.search(r"context length|max_model_len|model length|too long", error.said):
        return (
            f"Use shorter prompts, which leave room for {output_tokens} tokens, or lower "
            "workload.output_tokens."
        )
    return "Use prompts that this model and its chat template accept; vLLM's log has the error."


def _find_private(words: list[str], private: str) -> Iterator[int]:
    for index, word in enumerate(words):
        # An echo may be escaped, or cut in the middle of a word.
        is_coded = not re.fullmatch(r"\w+", word, re.ASCII)
        is_shared = (word if len(word) > 2 else f" {word} ") in private
        if is_coded or (is_shared and not _COMMON.fullmatch(word)):
            yield index
        if len(run := words[index : index + _RUN]) == _RUN and f" {' '.join(run)} " in private:
            yield from range(index, index + _RUN)


def _list_texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        for each in value:
            yield from _list_texts(each)
    else:
        yield str(value)
