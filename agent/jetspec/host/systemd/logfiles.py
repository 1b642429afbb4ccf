"""The files that a unit logs to instead of the journal."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISREG
from string import Template

from jetspec.command.launch import Launch
from jetspec.command.unit import UnitCommand
from jetspec.host.tail import keep_tail

_MOST_BYTES = 1 << 20
_DIRECTIVE = re.compile(r"^\s*Standard(?:Output|Error)\s*=\s*(append|file|truncate):(.+)$", re.M)
_BANNER = re.compile(rb" INFO .{0,300}\bversion:? \d+\.\d+\.\d+")
_REDIRECTION = re.compile(r"""(>>|>|\btee +(?:-a|--append)|\btee) *("[^"]+"|'[^']+'|[^\s;|&]+)""")


@dataclass(frozen=True)
class LogFile:
    path: str
    appended: bool


def find_logs(
    unit: str, texts: Iterable[str], command: UnitCommand, launch: Launch
) -> list[LogFile]:
    """systemd does not tell the path of `StandardOutput=append:`, so the files' text is read."""
    stem = unit.removesuffix(".service")
    prefix, _, instance = stem.partition("@")
    specifiers = {"n": unit, "N": stem, "p": prefix, "i": instance, "h": command.home}
    specifiers |= {"L": "/var/log", "S": "/var/lib", "%": "%"}
    logs = [
        LogFile(re.sub("%(.)", lambda m: specifiers.get(m[1], m[0]), path.strip()), how == "append")
        for text in texts
        for how, path in _DIRECTIVE.findall(text)
    ]
    variables = {"HOME": launch.home, **launch.environment}
    for word in (word for line in command.lines for word in line.argv if " " in word):
        for how, target in _REDIRECTION.findall(word.replace("$$", "$")):
            path = Template(re.sub("^~", "$HOME", target.strip("\"'"))).safe_substitute(variables)
            path = str(Path(launch.working_directory or "/", path))
            logs.append(LogFile(path, how not in (">", "tee")))
    return list(dict.fromkeys(log for log in logs if not log.path.startswith("/dev/")))


def measure_logs(logs: Sequence[LogFile]) -> tuple[int, ...]:
    return tuple(stat.st_size if (stat := _stat(log)) else 0 for log in logs)


def skip_unchanged(logs: Sequence[LogFile], starts: Sequence[int], since: float) -> tuple[int, ...]:
    """`starts`, but its end for a file that has not been written since that time."""
    return tuple(
        stat.st_size if (stat := _stat(log)) and stat.st_mtime < since else _pick(starts, n)
        for n, log in enumerate(logs)
    )


def read_logs(logs: Sequence[LogFile], starts: Sequence[int], ends: Sequence[int] = ()) -> str:
    """What was written between the files having those sizes; with no `ends`, until now."""
    parts = (_read_part(log, n, starts, ends)[1] for n, log in enumerate(logs))
    return "\n".join(keep_tail([part]) for part in parts if part)


def find_last_start(
    logs: Sequence[LogFile], starts: Sequence[int], ends: Sequence[int], otherwise: Sequence[int]
) -> tuple[int, ...]:
    """Where vLLM last logged its version, as each run does early on, between those sizes."""
    found = []
    for n, log in enumerate(logs):
        offset, part = _read_part(log, n, starts, ends)
        banners = [offset + match.start() for match in _BANNER.finditer(part)]
        found.append(banners[-1] if banners else _pick(otherwise, n))
    return tuple(found)


def _read_part(
    log: LogFile, n: int, starts: Sequence[int], ends: Sequence[int]
) -> tuple[int, bytes]:
    (size,) = measure_logs([log])
    start = _pick(starts, n) if log.appended and _pick(starts, n) <= size else 0
    end = ends[n] if log.appended and n < len(ends) and start <= ends[n] <= size else size
    start = max(start, end - _MOST_BYTES)
    if size:
        with suppress(OSError), Path(log.path).open("rb") as file:
            file.seek(start)
            return start, file.read(end - start)
    return start, b""


def _pick(sizes: Sequence[int], n: int) -> int:
    return sizes[n] if n < len(sizes) else 0


def _stat(log: LogFile) -> os.stat_result | None:
    with suppress(OSError, ValueError):  # ValueError: a path with a NUL in it.
        if S_ISREG((stat := Path(log.path).stat()).st_mode):
            return stat
    return None
