"""Change speculation and the memory share in a unit's command, and nothing else.

A variable stays a variable, so a key in an environment file is not copied. A flag inside one, or in
a config file, is overridden by a later flag, and `--speculative-config null` cancels speculation. A
later flag cannot override dotted and `--spec-*` flags. If a variable holds one of those, its other
words are written out in its place, unless one of them is a secret.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jetspec.command.arguments import (
    SHARE,
    SPECULATIVE,
    Flag,
    parse_flags,
    read_share,
    read_speculation,
)
from jetspec.command.expand import resolve_environment
from jetspec.command.find import (
    CachingReader,
    check_variables,
    find_call,
    find_hidden_call,
    list_secrets,
    redact_refusals,
)
from jetspec.command.locate import ServeCall, make_context
from jetspec.command.unit import (
    ARGUMENTS_VARIABLE,
    SHARE_VARIABLE,
    SPECULATIVE_VARIABLE,
    Inject,
    ReadFile,
    UnitCommand,
    Unmanageable,
)
from jetspec.command.words import Word, edit_line, is_borrowed, list_texts, make_word
from jetspec.reasons import Reason, Refusal
from jetspec.tuning import Tuning

# vLLM reads the flag's value as JSON, so this cancels an earlier one that we cannot remove.
_NO_SPECULATION = "null"
_ONE_FLAG_HINT = f"Write the unit's speculation as one {SPECULATIVE} with JSON, or remove it."


def retune_command(
    unit: UnitCommand, inject: Inject, read: ReadFile, tuning: Tuning
) -> UnitCommand:
    """Return the operator's command with this tuning in place of its own."""
    reader = CachingReader(read)
    with redact_refusals(unit, reader):
        if inject == "environment":
            return _retune_environment(unit, reader, tuning)
        return _retune_line(unit, reader, tuning)


def format_json(config: dict[str, Any]) -> str:
    """Write JSON in which no string holds a space, or anything else that a shell acts on."""

    def escape(match: re.Match[str]) -> str:
        text = json.loads(match[0]).encode("utf-16-be", "surrogatepass")
        units = (int.from_bytes(text[i : i + 2], "big") for i in range(0, len(text), 2))
        return '"' + "".join(chr(u) if _is_inert(u) else f"\\u{u:04x}" for u in units) + '"'

    try:
        text = json.dumps(config, separators=(",", ":"), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise Refusal(
            Reason.INVALID_CONFIG,
            f"The speculative config cannot be written as JSON: {error}.",
            "Use only strings, finite numbers, booleans, arrays and tables in [speculation.extra].",
        ) from None
    return re.sub(r'"(?:[^"\\]|\\.)*"', escape, text)


def _is_inert(code: int) -> bool:
    return code < 128 and (chr(code).isalnum() or chr(code) in "_@+=:./-")


def _retune_line(unit: UnitCommand, reader: CachingReader, tuning: Tuning) -> UnitCommand:
    call = find_call(unit, reader)
    dropped: list[Word] = []
    added: list[str] = []
    wanted = format_json(tuning.speculative) if tuning.speculative else None
    if (tuning.speculative or None) != read_speculation(call.flags):
        flags = [flag for flag in call.flags if flag.speculates]
        staying = [flag for flag in flags if _must_be_overridden(flag, call)]
        dropped += [word for flag in flags if flag not in staying for word in flag.words]
        added += [SPECULATIVE, wanted or _NO_SPECULATION] if wanted or staying else []
    if tuning.share not in (None, read_share(call.flags)):
        flags = [flag for flag in call.flags if flag.name == SHARE]
        dropped += [
            word for flag in flags if not _must_be_overridden(flag, call) for word in flag.words
        ]
        added += [SHARE, repr(tuning.share)]
    if not dropped and not added:
        return unit

    lines = list(unit.lines)
    lines[call.line] = edit_line(lines[call.line], call.layer, dict.fromkeys(dropped), added)
    changed = replace(unit, lines=tuple(lines))
    _check_secrets(unit, changed, list_secrets(unit, reader, call))
    expected = list_texts(word for word in call.arguments if word not in dropped) + added
    if list_texts(find_call(changed, reader).arguments) != expected:
        raise Unmanageable("jetspec cannot change this command without disturbing the rest of it.")
    return changed


def _must_be_overridden(flag: Flag, call: ServeCall) -> bool:
    """Whether a flag has to stay, and be overridden by a later one."""
    if not flag.words and not flag.yields_to_later:
        spelling = ".".join((flag.name.removeprefix("--"), *flag.keys))
        raise Unmanageable(
            f"vLLM's --config file sets {spelling}, which the command line cannot override.",
            "Write it there as one `speculative-config:` entry, or remove it.",
        )
    if not flag.words:
        return True
    # Without the flag, a model named after it would become a value of the flag before.
    if len(flag.values) > 1 and not flag.yields_to_later:
        raise Unmanageable(f"A stray word follows the value of {flag.name}.", _ONE_FLAG_HINT)
    # Copying the rest of a variable into our drop-in would mask the operator's next edit of it.
    borrowed = is_borrowed(call.layer, flag.words[0])
    return flag.yields_to_later and (borrowed or len(flag.values) > 1)


def _check_secrets(original: UnitCommand, changed: UnitCommand, secrets: Sequence[str]) -> None:
    before, after = (
        "\n".join(word for line in unit.lines for word in line.argv) for unit in (original, changed)
    )
    for secret in secrets:
        whole = re.compile(rf"(?<![\w.-]){re.escape(secret)}(?![\w.-])")
        if whole.search(after) and not whole.search(before):
            raise Unmanageable(
                "One variable holds both speculation flags and a secret, which jetspec won't copy.",
                _ONE_FLAG_HINT,
            )


def _retune_environment(unit: UnitCommand, reader: CachingReader, tuning: Tuning) -> UnitCommand:
    context = make_context(unit, resolve_environment(unit, reader))
    check_variables(unit, reader)
    # Flags that the unit itself passes in our variable stay, unless they are ours to set.
    words = [make_word(text) for text in unit.environment.get(ARGUMENTS_VARIABLE, "").split()]
    ours = [
        word
        for flag in parse_flags(words)
        if flag.speculates or (flag.name == SHARE and tuning.share is not None)
        for word in flag.words
    ]
    arguments = list_texts(word for word in words if word not in ours)

    speculative = format_json(tuning.speculative) if tuning.speculative else ""
    blank = {SPECULATIVE_VARIABLE: "", ARGUMENTS_VARIABLE: " ".join(arguments)}
    call = find_hidden_call(unit, context.export(blank), reader)
    fixed = [flag for flag in call.flags if flag.speculates] if call else []
    for flag in fixed:
        if not flag.yields_to_later:
            spelling = ".".join((flag.name, *flag.keys))
            raise Unmanageable(
                f"The wrapper sets {spelling}, which a later flag cannot override.", _ONE_FLAG_HINT
            )
    if speculative or read_speculation(fixed):
        arguments += [SPECULATIVE, speculative or _NO_SPECULATION]
    share = unit.environment.get(SHARE_VARIABLE, "")
    if tuning.share is not None:
        share = repr(tuning.share)
        arguments += [SHARE, share]
    variables = {
        SPECULATIVE_VARIABLE: speculative,
        SHARE_VARIABLE: share,
        ARGUMENTS_VARIABLE: " ".join(arguments),
    }
    return replace(unit, environment={**unit.environment, **variables})
