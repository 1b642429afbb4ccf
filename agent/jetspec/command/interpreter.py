"""Find the Python that runs vLLM, so that a draft can be fetched with the service's own tools."""

import posixpath
import re

from jetspec.command.context import DEFAULT_PATH, Context
from jetspec.command.locate import PYTHON, Site
from jetspec.command.unit import ReadFile
from jetspec.command.words import UNKNOWN


def find_python(site: Site, read: ReadFile) -> tuple[str, ...] | None:
    """A command for a native vLLM's interpreter; None if there is no telling."""
    python = _find_command(site.program, site.context, read)
    return None if python is None or any(UNKNOWN in word for word in python) else python


def _find_command(program: str, context: Context, read: ReadFile) -> tuple[str, ...] | None:
    is_python = PYTHON.fullmatch(posixpath.basename(program)) is not None
    if "/" in program:
        path = context.resolve(program)
        return (path,) if is_python else _read_shebang(path, read)
    if context.runner:
        return (*context.runner, program if is_python else "python")
    if context.virtualenv:
        return (f"{context.virtualenv}/bin/{program if is_python else 'python'}",)
    if not context.complete:
        return None
    if is_python:
        return (program,)
    for folder in context.environment.get("PATH", DEFAULT_PATH).split(":"):
        if context.read(f"{folder}/{program}", read) is not None:
            return _read_shebang(context.resolve(f"{folder}/{program}"), read)
    return None


def _read_shebang(path: str, read: ReadFile) -> tuple[str, ...] | None:
    if UNKNOWN in path:
        return None
    if match := re.match(r"#! *(/usr/bin/env +python[\d.]*|/\S*/python[\d.]*)\s", read(path) or ""):
        return tuple(match[1].split())
    folder = posixpath.dirname(path)
    in_virtualenv = read(f"{posixpath.dirname(folder)}/pyvenv.cfg") is not None
    return (f"{folder}/python",) if in_virtualenv else None
