"""Build UnitCommands without a systemd. tests/systemd checks this reading against a real one."""

import re
import shlex

from jetspec.command.launch import inspect_command
from jetspec.command.unit import ExecLine, UnitCommand

PREFIXES = {"-": "ignore-failure", ":": "no-env-expand"}


def make_unit(*argv, environment=None, **fields):
    return UnitCommand((ExecLine(argv[0], argv),), environment or {}, **fields)


def inspect(line, files=None, inject="auto", **fields):
    """Inspect a command written as for a shell, or given as its words."""
    argv = shlex.split(line) if isinstance(line, str) else line
    return inspect_command(make_unit(*argv, **fields), inject, (files or {}).get)


def parse_shape(shape):
    instance = shape.unit.removesuffix(".service").partition("@")[2]
    text = (shape.text + shape.dropin).replace("\\\n", " ")
    text = re.sub("%([%i])", lambda match: "%" if match[1] == "%" else instance, text)
    lines, environment, files, directory = [], {}, [], ""
    for key, _, value in (row.partition("=") for row in text.splitlines()):
        if key == "ExecStart":
            lines = [*lines, _parse_line(value)] if value else []
        elif key == "Environment":
            environment.update(word.split("=", 1) for word in shlex.split(value))
        elif key == "EnvironmentFile":
            files.append((value.removeprefix("-"), value.startswith("-")))
        elif key == "WorkingDirectory":
            directory = value
    return UnitCommand(tuple(lines), environment, tuple(files), directory)


def _parse_line(value):
    prefix = re.match("[-@:]*", value)[0]
    words = shlex.split(value.removeprefix(prefix))
    flags = tuple(flag for mark, flag in PREFIXES.items() if mark in prefix)
    return ExecLine(words[0], tuple(words["@" in prefix :]), flags)
