"""The shell programs that run before vLLM starts, each as one line for `sh -c`.

A drop-in holds the text and not a path, so that it works after jetspec is upgraded or removed.
Write them with one command a line, and with each comment on a line of its own.
"""

import re
from importlib.resources import files

_OPENS_BLOCK = re.compile(r"(?:; do|; then|^else)$")


def _read_as_one_line(name: str) -> str:
    lines = (line.strip() for line in (files(__name__) / name).read_text("utf-8").splitlines())
    commands = (line for line in lines if line and not line.startswith("#"))
    joined = " ".join(line if _OPENS_BLOCK.search(line) else f"{line};" for line in commands)
    return joined.removesuffix(";")


STAMP = _read_as_one_line("stamp.sh")
PREPARE = _read_as_one_line("prepare.sh")
