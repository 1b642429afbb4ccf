"""Words that remember where they were written, so that an edit can be carried back there.

vLLM's arguments may pass through several layers: systemd expands a line, one of its words is a
shell script, one of that script's words is another script inside a container. Each layer knows
the span that each of its words came from and which parts were variables. An edit is made in the
innermost layer, becomes an edit of one word of the layer outside, and so on out to the unit's
line. What it does not touch is not rewritten, and a variable stays a variable.
"""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, takewhile

from jetspec.command.unit import ExecLine, escape_literal

UNKNOWN = "\0"
"""Stands for text that only running the command would tell. No real argument can hold it."""


@dataclass(frozen=True)
class Piece:
    text: str
    borrowed: bool = False
    """The text is a variable's value."""

    reference: str | None = None
    """How to write the variable again, where it gives exactly this text."""


Pieces = tuple[Piece, ...]


@dataclass(frozen=True, eq=False)
class Word:
    pieces: Pieces
    span: tuple[int, int] = (0, 0)
    """Indices into the line's argv, or into the script. Words split from one variable share it."""

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces)


@dataclass(frozen=True)
class Layer:
    words: tuple[Word, ...]
    end: int
    """Where further words go."""

    script: tuple[Layer, Word] | None = None
    """The shell script that the words are in; None for the unit's own line."""


def make_word(text: str) -> Word:
    return Word((Piece(text),))


def list_texts(words: Iterable[Word]) -> list[str]:
    return [word.text for word in words]


def is_borrowed(layer: Layer, word: Word, offset: int = 0) -> bool:
    """Whether a variable, in any layer, supplies this character of the word."""
    if _find_piece(word, offset).borrowed:
        return True
    return layer.script is not None and is_borrowed(*layer.script, word.span[0])


def edit_line(
    line: ExecLine, layer: Layer, changes: Mapping[Word, Pieces | None], added: Sequence[str] = ()
) -> ExecLine:
    """Replace words of a layer, remove those that map to None, and add some at its end."""
    spans: dict[tuple[int, int], list[Pieces]] = {word.span: [] for word in changes}
    for word in layer.words:
        pieces = changes.get(word, word.pieces)
        if word.span in spans and pieces is not None:
            spans[word.span].append(pieces)
    if added:
        spans[layer.end, layer.end] = [(Piece(text),) for text in added]

    if layer.script is None:
        argv = list(line.argv)
        for (start, end), words in sorted(spans.items(), reverse=True):
            argv[start:end] = [_write_for_systemd(pieces, line.expands) for pieces in words]
        return replace(line, argv=tuple(argv))

    outer, script = layer.script
    pieces = script.pieces
    for (start, end), words in sorted(spans.items(), reverse=True):
        text = " ".join(_write_for_shell(word) for word in words)
        after_space = _follows_space(script, start)
        if start == end:
            text = ("" if after_space else " ") + text + (" " if end < len(script.text) else "")
        elif not text and after_space:
            start -= 1
        pieces = tuple(_splice(pieces, start, end, text))
    return edit_line(line, outer, {script: pieces})


def _find_piece(word: Word, offset: int) -> Piece:
    for piece in word.pieces:
        if offset < len(piece.text):
            return piece
        offset -= len(piece.text)
    return Piece("")


def _follows_space(script: Word, offset: int) -> bool:
    """Whether a written space comes just before, with no variable between, however empty."""
    before = takewhile(
        lambda piece: piece.text != UNKNOWN, _splice(script.pieces, offset, offset, UNKNOWN)
    )
    last = [piece for piece in before if piece.text or piece.borrowed][-1]
    return not last.borrowed and last.text.endswith(" ")


def _splice(pieces: Pieces, start: int, end: int, text: str) -> Iterator[Piece]:
    """Replace a range of characters. A variable that the range cuts becomes plain text."""
    after: list[Piece] = []
    position = 0
    for piece in pieces:
        first, position = position, position + len(piece.text)
        if position <= start:
            yield piece
        elif first >= end:
            after.append(piece)
        else:
            yield Piece(piece.text[: max(start - first, 0)])
            after.append(Piece(piece.text[end - first :]))
    yield Piece(text)
    yield from after


def _write_for_systemd(pieces: Pieces, expands: bool) -> str:
    return "".join(
        piece.reference or (escape_literal(piece.text) if expands else piece.text)
        for piece in pieces
    )


def _write_for_shell(pieces: Pieces) -> str:
    parts = []
    for reference, run in groupby(pieces, key=lambda piece: piece.reference):
        if reference:
            parts += [reference for _ in run]
        else:
            parts.append(shlex.quote("".join(piece.text for piece in run)))
    return "".join(parts) or "''"
