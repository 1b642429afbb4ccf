"""The operator's own unit files: which they are, and a hash of what they mean.

systemd/jetspec-generator computes the same hash from the same list, which each drop-in carries.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from jetspec.host.systemd.manager import Properties

OUR_PREFIX = "zz-jetspec-"

_MACHINE_MADE = re.compile(r"/generator(\.early|\.late)?$|\.control$|/transient$")
_NOISE = re.compile(r"[ \t\r\f\v]*(?:[#;]|$)")


def list_watched(properties: Properties, search_path: Sequence[str]) -> list[str]:
    """List where the unit's files could be. Each path also stands for PATH.d/*.conf."""
    names = {"service"}
    for name in properties["Names"]:
        stem = name.removesuffix(".service").partition("@")[0]
        names |= {name, f"{stem}@.service" if "@" in name else name}
        names |= {f"{stem[: n + 1]}.service" for n, letter in enumerate(stem) if letter == "-"}
    folders = [folder for folder in search_path if not _MACHINE_MADE.search(folder)]
    watched = [f"{folder}/{name}" for folder in folders for name in sorted(names)]
    # A Quadlet's unit is made at the same time as our generator runs, so its source stands in.
    return [*watched, *filter(None, [properties.get("SourcePath")])]


def read_files(watched: Iterable[str]) -> dict[str, str]:
    """Read each file that exists, in the generator's order."""
    files = {}
    for path in watched:
        try:
            names = sorted(os.listdir(f"{path}.d"), key=os.fsencode)  # noqa: PTH208 (hot path)
        except OSError:
            names = []
        theirs = [n for n in names if n.endswith(".conf") and not n.startswith((".", OUR_PREFIX))]
        for file in (path, *(f"{path}.d/{name}" for name in theirs)):
            # Whatever its size, as the generator does.
            if os.path.isfile(file):  # noqa: PTH113 (hot path)
                with suppress(OSError):
                    files[file] = Path(file).read_bytes().decode(errors="surrogateescape")
    return files


def hash_files(files: dict[str, str]) -> str:
    """Hash the files without comments and blank lines, so that editing those costs no restart."""
    hashed = hashlib.sha256()
    for path, text in files.items():
        lines = [path, *(line for line in text.split("\n") if not _NOISE.match(line))]
        hashed.update("".join(f"{line}\n" for line in lines).encode(errors="surrogateescape"))
    return hashed.hexdigest()


def find_later_override(files: dict[str, str]) -> str | None:
    """Find a drop-in of the operator's that sorts after ours and would undo it."""
    for path, text in files.items():
        later = path.endswith(".conf") and Path(path).name > OUR_PREFIX
        if later and re.search(r"^\s*(ExecStart\s*=|ExecStartPre\s*=\s*$)", text, re.M):
            return path
    return None
