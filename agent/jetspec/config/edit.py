"""Set keys in the desired-state file, keeping the operator's other settings and comments."""

import re
from collections.abc import Mapping
from typing import Any

import tomli_w
import tomlkit
from tomlkit.exceptions import TOMLKitError

from jetspec.config.files import decode_text, refuse
from jetspec.config.load import TABLE_HEADER

Settings = Mapping[str, str | bool | None]
"""Values by dotted key, such as `service.unit`. None removes the key."""

_HEADING = """\
# Written by `jetspec init`. `jetspec plan` says what this file would do.

## true: try speculative decoding, and keep it if it is proven faster. This restarts vLLM.
# speculation.enabled = true

"""


def format_config(unit: str, inject: str) -> bytes:
    """Write a new file that names the unit, and changes nothing."""
    service = {"unit": unit} | ({} if inject == "auto" else {"inject": inject})
    return (_HEADING + tomli_w.dumps({"service": service})).encode()


def edit_config(data: bytes, settings: Settings) -> bytes:
    """Return a valid file's bytes with these settings."""
    if not settings:
        return data
    text = decode_text(data).replace("\r\n", "\n").removesuffix("\n") + "\n"
    for name, value in settings.items():
        table, key = name.split(".")
        try:
            text = _set_key(text, table, key, value)
        except TOMLKitError as error:
            message = f"{name} cannot be changed in the TOML file without disturbing the rest."
            raise refuse(message, "Set it with an editor, and run this again.") from error
    return text.replace("\n", "\r\n" if b"\r" in data else "\n").encode()


def _set_key(text: str, table: str, key: str, value: str | bool | None) -> str:
    # Section by section, since jetspec lets a table be opened twice and tomlkit does not.
    sections = [""]
    for line in text.removesuffix("\n").split("\n"):
        sections += [""] if TABLE_HEADER.match(line) else []
        sections[-1] += f"{line}\n"
    documents: list[Any] = [tomlkit.parse(section) for section in sections]
    holders = [document for document in documents if table in document]
    setting = next((document for document in holders if key in document[table]), None)
    comment = re.search(rf"(?m)^# {table}\.{key} = .*\n", sections[0])
    if value is None:
        if setting:
            del setting[table][key]
    elif setting:
        setting[table][key] = value
    elif comment and not any(table in document for document in documents[1:]):
        # The file as shipped explains each key above a comment that shows it.
        return (
            f"{text[: comment.start()]}{table}.{tomli_w.dumps({key: value})}{text[comment.end() :]}"
        )
    elif holders:
        holders[-1][table][key] = value
    else:
        return f"{text}\n{tomli_w.dumps({table: {key: value}})}"
    return "".join(map(tomlkit.dumps, documents))
