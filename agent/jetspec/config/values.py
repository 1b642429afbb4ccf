"""Turn a value as a person typed it into its one normal form, or say what is wrong with it."""

import re
import shlex
import unicodedata

from pydantic import AnyHttpUrl, TypeAdapter

_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_SECONDS_IN = {
    "ms": 0.001,
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
}
_METHOD_ALIASES = {
    "eagle3": "eagle3",
    "ngram": "ngram",
    "promptlookup": "ngram",
    "draft": "draft_model",
    "draftmodel": "draft_model",
    "dflash": "dflash",
    "dspark": "dspark",
}
_OTHER_UNITS = (".socket", ".target", ".timer", ".mount", ".path", ".slice", ".scope", ".container")
_SMART_QUOTES = "\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb"


class BadValue(ValueError):
    """What is wrong, worded to follow the key's name, and how to put it right."""

    def __init__(self, problem: str, hint: str, *key: str) -> None:
        super().__init__(problem)
        self.hint = hint
        self.key = key


def show(value: object) -> str:
    """Format a value for a message: short, and on one line."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, dict | list | tuple):
        return "a table" if isinstance(value, dict) else "a list"
    text = repr(value) if isinstance(value, str) else str(value)
    return text if len(text) <= 80 else text[:77] + "..."


def parse_text(value: object) -> str:
    if not isinstance(value, str):
        raise BadValue(f"is {show(value)}, which is not text", "Put the value in double quotes.")
    text = value.strip()
    if not text:
        raise BadValue("is empty", "Give it a value, or remove the line.")
    if len(text) > 1024:
        raise BadValue(f"has {len(text)} characters, and the limit is 1024", "Shorten it.")
    if "\ufffd" in text:
        raise BadValue("is not UTF-8 text", "Save the file as UTF-8.")
    if text[0] in _SMART_QUOTES:
        raise BadValue("starts with a typographic quote", 'Keep only the straight quotes (").')
    for character in text:
        if unicodedata.category(character) in ("Cc", "Cf", "Cs", "Zl", "Zp"):
            problem = f"holds a line break or invisible character (U+{ord(character):04X})"
            raise BadValue(problem, "Type it again on one line, with / between folders.")
    return text


def parse_word(value: object) -> str:
    return parse_text(value).lower()


def parse_percentage(value: object) -> object:
    """Turn "80%" into 0.8, and return any other value as it is."""
    match = re.fullmatch(rf"\s*\+?({_NUMBER})\s*%\s*", str(value))
    return round(float(match[1]) / 100, 10) if match else value


def parse_gib(value: object) -> object:
    """Drop the unit of "1.5 GiB", and return any other value as it is."""
    return re.sub(r"(?i)(gib|gb|g)\s*$", "", value) if isinstance(value, str) else value


def parse_duration(value: object, low: float, high: float) -> float:
    """Return the seconds in a number, or in text such as "1h30m"."""
    text = str(value).strip().lower()
    hint = 'Write seconds as a number, or "90s", "30m" or "2h".'
    parts = re.findall(rf"({_NUMBER})\s*([a-z]+)", text[:64])
    is_spelt = len(text) < 64 and re.fullmatch(rf"(?:{_NUMBER}\s*[a-z]+\s*)+", text)
    try:
        seconds = (
            sum(float(n) * _SECONDS_IN[unit] for n, unit in parts) if is_spelt else float(text)
        )
    except (KeyError, ValueError):
        raise BadValue(f"is {show(value)}, which is not a duration", hint) from None
    if not low <= seconds <= high:
        hint = f"Use a value from {low:g} to {high:g} seconds."
        raise BadValue(f"is {show(value)}, which is out of range", hint)
    return seconds


def parse_window(value: object) -> str:
    hint = 'Write two 24-hour times, such as "02:00-05:00" or "23:30-01:00".'
    pattern = r"(\d\d?):([0-5]\d)\s*(?:[-\u2013\u2014]|to)\s*(\d\d?):([0-5]\d)"
    match = re.fullmatch(pattern, value.strip()) if isinstance(value, str) else None
    start = int(match[1]) * 60 + int(match[2]) if match else -1
    end = int(match[3]) * 60 + int(match[4]) if match else -1
    if not (0 <= start < 1440 and 0 <= end <= 1440):
        raise BadValue(f"is {show(value)}, which is not a span of the day", hint)
    end %= 1440
    if start == end:
        problem = f"is {show(value)}, which ends when it starts"
        raise BadValue(problem, "Remove the line to allow any time of day.")
    return "-".join(f"{minute // 60:02}:{minute % 60:02}" for minute in (start, end))


def parse_unit(value: object) -> str:
    text = parse_text(value)
    if text.endswith(_OTHER_UNITS):
        hint = "Name the .service unit that runs vLLM."
        raise BadValue(f"is {show(value)}, which is not a service", hint)
    stem = text.removesuffix(".service")
    word = r"(?:[A-Za-z0-9:_.-]|\\x[0-9a-f]{2})"
    if (
        stem[:1] in "-."
        or stem[-1] == "."
        or len(stem) > 200
        or not re.fullmatch(rf"{word}+(@{word}*)?", stem)
    ):
        hint = 'Give the name that systemctl shows, such as "vllm.service", with no folder.'
        raise BadValue(f"is {show(value)}, which is not a unit's name", hint)
    if stem.endswith("@"):
        hint = f'Name one instance, such as "{stem}main.service".'
        raise BadValue(f"is {show(value)}, which is a template", hint)
    if stem.partition("@")[0] == "jetspec":
        raise BadValue("names jetspec's own unit", "Name the unit that runs vLLM.")
    return f"{stem}.service"


def parse_command(value: object) -> tuple[str, ...]:
    """Split a command into words as a shell would. No word is quoted back: it may be a secret."""
    if isinstance(value, str):
        words = _split_command(parse_text(value))
    elif isinstance(value, list | tuple) and all(isinstance(word, str) for word in value):
        words = tuple(value)
    else:
        hint = 'Write it like "/usr/local/bin/park --now", or as a list with each word in quotes.'
        raise BadValue("is neither a command nor a list of words", hint)
    if any("\0" in word for word in words) or sum(map(len, words)) > 8192:
        raise BadValue("is too long, or holds a NUL character", "Put it in a script.")
    if words and not re.fullmatch(r"/.+|[\w.+-]+", words[0]):
        hint = 'Start with the program\'s whole path, such as "/usr/local/bin/park".'
        raise BadValue("does not start with a program", hint)
    return words


def _split_command(text: str) -> tuple[str, ...]:
    unquoted = re.sub(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", "", text)
    try:
        words = tuple(shlex.split(text))
    except ValueError:
        raise BadValue("has a quote that is not closed", "Close it, or write a list.") from None
    if mark := re.search(rf"[|&;<>`$]|(?<=\s)[~{_SMART_QUOTES}]", unquoted):
        hint = 'Put it in a script, or write ["sh", "-c", "..."]. Quote a word to pass it as it is.'
        raise BadValue(f"has an unquoted {mark[0]}, and no shell reads it", hint)
    return words


def parse_url(value: object) -> str:
    """Return the server's root: an address to connect to, without the /v1 that clients add."""
    text = parse_text(value)
    if any(mark in text for mark in "@?#"):  # Not quoted back: it may hold a secret.
        hint = "Give only the address; a key goes in the file that api_key_file names."
        raise BadValue("holds a user name, a query or a fragment", hint)
    url = TypeAdapter(AnyHttpUrl).validate_python(text if "://" in text else f"http://{text}")
    # The URL standard reads a bare port as an IPv4 address, and "http:/x" as a host called http.
    if url.host in ("http", "https") or re.fullmatch(r"(\w+://)?\d+(/.*)?", text):
        raise BadValue(f"is {show(value)}, with no host", 'Write it like "http://127.0.0.1:8000".')
    host = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}.get(str(url.host), url.host)
    port = f":{url.port}" if f":{url.port}" in text else ""
    path = re.sub(r"/v1(/models|/completions|/chat/completions)?$", "", str(url.path).rstrip("/"))
    return f"{url.scheme}://{host}{port}{path}"


def parse_method(value: object) -> str:
    if value is False or (word := parse_word(value)) in ("none", "off", "false", "disabled"):
        hint = "To turn speculation off, write enabled = false."
        raise BadValue(f"is {show(value)}, which is not a method", hint)
    name = re.sub(r"[-\u2010-\u2014\s]+", "_", word)
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,63}", name):
        hint = 'Use "auto", "eagle3", "draft_model", "mtp" or "ngram"; a repo id goes in model.'
        raise BadValue(f"is {show(value)}, which is not a method's name", hint)
    return _METHOD_ALIASES.get(name.replace("_", ""), name)


def parse_models(value: object) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    if len(items) > 8:
        raise BadValue(f"lists {len(items)} models, and the limit is 8", "Shorten the list.")
    return tuple(dict.fromkeys(_parse_model(item) for item in items))


def _parse_model(value: object) -> str:
    text = parse_text(value)
    page = r"(?:https?://)?(?:huggingface|hf)\.co/([\w.-]+/[\w.-]+)(?:/|/tree/main/?)?"
    if match := re.fullmatch(page, text):
        return match[1]
    if text.startswith("~"):
        hint = "Write the whole path, as the service sees it."
        raise BadValue(f"is {show(value)}, and vLLM does not expand ~", hint)
    return text.rstrip("/") or text


def is_nested_deeper(value: object, levels: int) -> bool:
    """Whether lists and tables inside one another go past `levels`."""
    if not isinstance(value, dict | list | tuple):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(is_nested_deeper(item, levels - 1) for item in items)
