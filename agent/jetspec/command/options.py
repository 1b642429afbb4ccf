"""Step over a program's own options, to reach the command that it runs."""

from collections.abc import Sequence
from dataclasses import dataclass

from jetspec.command.unit import Unmanageable
from jetspec.command.words import Word

Options = list[tuple[str, str]]


@dataclass(frozen=True)
class Grammar:
    """Option names, separated by spaces. `-e|--env` is reported as `--env`."""

    valued: str = ""
    switches: str = ""


def split_options(
    program: str, words: Sequence[Word], grammar: Grammar
) -> tuple[Options, Sequence[Word]]:
    """Return the leading options with their values, and the words after them."""
    valued, switches = _index_names(grammar.valued), _index_names(grammar.switches)
    options: Options = []
    index = 0
    while index < len(words) and words[index].text.startswith("-"):
        text = words[index].text
        index += 1
        if text == "--":
            break
        # Short switches may be run together, the last with a value: -itp8000:8000.
        while text[:2] in switches and text[2:3] not in ("", "="):
            options.append((switches[text[:2]], ""))
            text = "-" + text[2:]
        name, equals, value = text.partition("=")
        if text[:2] in valued and len(text) > 2:
            options.append((valued[text[:2]], text[2:].removeprefix("=")))
        elif name in switches or (equals and name.startswith("--")):
            options.append((valued.get(name) or switches.get(name, name), value))
        elif name in valued and index < len(words):
            options.append((valued[name], words[index].text))
            index += 1
        else:
            raise Unmanageable(
                f"jetspec cannot tell whether {name} of `{program}` takes a value.",
                f"Write it as {name}=VALUE, or as {name}=true if it is a switch.",
            )
    return options, words[index:]


def list_values(options: Options, *names: str) -> list[str]:
    return [value for name, value in options if name in names]


def find_value(options: Options, *names: str) -> str | None:
    """Return an option's last value, which is the one that counts."""
    return next(reversed(list_values(options, *names)), None)


def _index_names(names: str) -> dict[str, str]:
    return {name: group.split("|")[-1] for group in names.split() for name in group.split("|")}
