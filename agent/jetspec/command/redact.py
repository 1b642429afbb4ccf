"""Keep keys and tokens out of everything that jetspec shows or saves."""

import json
import re
import shlex
from collections.abc import Callable, Iterable, Mapping

from jetspec.command.unit import VARIABLES, UnitCommand

MASK = "[redacted]"
SECRET_FLAGS = ("--api-key", "--hf-token")

_SECRET_NAME = re.compile(
    r"(?:^|_)(?:API_?KEYS?|KEY|TOKEN|SECRET|PASSWORD|PASSWD)(?:_\d+|_ID)?$", re.I
)
_SWITCH_VALUES = frozenset({"", "0", "1", "true", "false", "yes", "no", "none"})
# Hints name these flags and variables too.
_PROSE = r"(?:and|or|to|in|is|from|on|of|with) |\.\.\."
_VALUE = rf"""(?!{_PROSE})(?:"(?!\$)[^"\n]*"|'(?!\$)[^'\n]*'|[^\s"'$-][^\s"']*)"""
_URL_CREDENTIALS = re.compile(r"(://)(?!\$)([^\s/@]+)(?=@)")
# Each has two groups: what stays, then the secret.
_PATTERNS = (
    re.compile(rf"(--api[-_]key(?:=|[ \t]+))({_VALUE}(?:[ \t]+\w[^\s\"']*(?=[ \t]+-|$))*)", re.M),
    re.compile(rf"(--(?:hf[-_]token|password|creds)(?:=|[ \t]+))({_VALUE})"),
    re.compile(r"""(["'](?:api[-_]key|hf[-_]token)["']: *)(\[[^\]\n]*\]|"[^"\n]*"|'[^'\n]*')"""),
    re.compile(rf"(\b(?:[A-Z0-9]+_)*(?:API_?KEY|TOKEN|SECRET|PASSWORD)=)({_VALUE})"),
    re.compile(r"([?&](?:api[-_]?key|(?:access_)?token|sig(?:nature)?)=)([^\s&\"']+)", re.I),
    re.compile(r"(\bBearer +)([\w.~+/=-]{8,})"),
    re.compile(r"(\b)(hf_[A-Za-z0-9]{16,}|(?:sk|nvapi)-[\w-]{16,})"),
    _URL_CREDENTIALS,
)
_SHORT = 8


def mask_urls(text: str) -> str:
    """Mask the credentials in URLs, such as one that names a draft."""
    return re.sub(r"://\S+", lambda url: redact(url[0], ()), text)


def is_secret(name: str, value: str) -> bool:
    """Whether a variable holds a key, a token or a password."""
    if value.lower() in _SWITCH_VALUES:
        return False
    return any(pattern.search(f"{name}={value}") for pattern in _PATTERNS) or _is_secret_name(name)


def find_secrets(variables: Mapping[str, str], texts: Iterable[str] = ()) -> list[str]:
    """List the values of secret variables, and whatever looks like a secret in any text."""
    found = [value for name, value in variables.items() if _is_secret_name(name)]
    for text in (*variables.values(), *texts):
        for pattern in _PATTERNS:
            found += [match[2].strip("\"'") for match in pattern.finditer(text)]
    return [value for value in found if value.lower() not in _SWITCH_VALUES]


def redact(text: str, secrets: Iterable[str]) -> str:
    """Mask the known secrets, also as JSON or Python would quote them, and all that look alike."""
    forms = {
        form
        for secret in secrets
        for form in (secret, json.dumps(secret)[1:-1], repr(secret)[1:-1])
        if form.strip()
    }
    if forms:
        # A short key is masked only as a whole word, or a key "a" would shred the text.
        choices = [
            re.escape(form) if len(form) >= _SHORT else rf"(?<![^\W_]){re.escape(form)}(?![^\W_])"
            for form in sorted(forms, key=len, reverse=True)
        ]
        known = re.compile("|".join(choices))
        text = MASK.join(known.sub(MASK, part) for part in text.split(MASK))
    for pattern in _PATTERNS:
        text = pattern.sub(lambda match: match[1] + MASK, text)
    return text


def replace_secrets(
    text: str,
    secret: Callable[[str], str],
    other: Callable[[str], str],
    patterns: Iterable[re.Pattern[str]] = _PATTERNS,
) -> str:
    """Rewrite the secrets that their form gives away, and the text between them."""
    spans = sorted(match.span(2) for pattern in patterns for match in pattern.finditer(text))
    parts, done = [], 0
    for start, end in spans:
        if start >= done:
            parts += [other(text[done:start]), secret(text[start:end])]
            done = end
    return "".join([*parts, other(text[done:])])


def describe_command(unit: UnitCommand, secrets: Iterable[str]) -> list[str]:
    """Lay out a command for reading and diffing: one flag a line, and no secret."""
    secrets = tuple(secrets)
    rows = [
        f"{name}={_show_word(redact(unit.environment[name], secrets))}"
        for name in VARIABLES
        if unit.environment.get(name)
    ]
    for line in unit.lines:
        rows.append(_show_word(redact(line.path, secrets)))
        previous = ""
        for raw in line.argv[1:]:
            word = redact(raw.replace("$$", "$") if line.expands else raw, secrets)
            if re.fullmatch(r"-[a-z]*c", previous) and " " in word:
                rows += [f"    {_show_text(part)}" for part in re.split(r"\s+(?=--\w|\d?>)", word)]
            elif word.startswith("-") or re.fullmatch(r"\$\w+", word):
                rows.append(f"  {_show_word(word)}")
            elif re.match(r"\s+--api[-_]key\b", rows[-1]) and not word.startswith("$"):
                rows[-1] += f" {MASK}"
            else:
                rows[-1] += f" {_show_word(word)}"
            previous = raw
    return [redact(row, ()) for row in rows]


def _is_secret_name(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def _show_word(word: str) -> str:
    plain = re.fullmatch(r"[\w@%+=:,./${}\[\]-]+", word)
    return word if plain else _show_text(shlex.quote(word))


def _show_text(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
