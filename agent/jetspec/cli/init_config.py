"""The starting TOML file that `jetspec init` writes."""

import re
from contextlib import suppress
from typing import Any

import tomli
import tomli_w

Tables = dict[str, dict[str, Any]]

_HEADING = "# Written by `jetspec init`. `jetspec plan` says what this file would do.\n"
_SWITCH = """
# Uncomment to try speculative decoding, and keep it if it is proven faster. This restarts vLLM.
# [speculation]
# enabled = true
"""


def build_tables(unit: str, inject: str, enable: bool) -> Tables:
    service = {"unit": unit} | ({} if inject == "auto" else {"inject": inject})
    return {"service": service, **({"speculation": {"enabled": True}} if enable else {})}


def format_config(tables: Tables) -> str:
    return f"{_HEADING}\n{tomli_w.dumps(tables)}{'' if 'speculation' in tables else _SWITCH}"


def fill_config(text: str, tables: Tables) -> str | None:
    """An existing file with these settings; None if it sets anything else.

    As the package ships it, the file is all comments, and each key takes the place of its own.
    """
    if text == format_config({"service": tables["service"]}):
        return format_config(tables)
    with suppress(tomli.TOMLDecodeError, TypeError):
        present = tomli.loads(text)
        for table, keys in tables.items():
            for key in [key for key in keys if key not in present.get(table, {})]:
                line = f"{table}.{tomli_w.dumps({key: keys[key]})}"
                comment = re.search(rf"^# {table}\.{key} = .*\n", text, re.M)
                start, end = comment.span() if comment else (0, 0)
                text = text[:start] + line + text[end:]
        if tomli.loads(text) == tables:
            return text
    return None
