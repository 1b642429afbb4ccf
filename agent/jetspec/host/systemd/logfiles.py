"""Find and read the files that a unit logs to instead of the journal."""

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
from jetspec.host.process import keep_tail

_MOST_BYTES = 1 << 20
_DIRECTIVE = re.compile(r"^\s*Standard(?:Output|Error)\s*=\s*(append|file|truncate):(.+)$", re.M)
_BANNER = re.compile(rb" INFO .{0,300}\bversion:? \d+\.\d+\.\d+|vllm[ \w]*: error: ")
"""What each run logs early: its version, or else that its command line is refused."""

_REDIRECTION = re.compile(r"""(>>|>|\btee +(?:-a|--append)|\btee) *("[^"]+"|'[^']+'|[^\s;|&]+)""")


@dataclass(frozen=True)
class LogFile:
    path: str
    appended: bool


def find_logs(
    unit: str, texts: Iterable[str], command: UnitCommand, launch: Launch
) -> list[LogFile]:
    """Find the log files in the unit's text and command: systemd does not tell their paths."""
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


class LogReader:
    """Reads what the run that has just ended wrote to a unit's log files."""

    def __init__(self) -> None:
        self.logs: Sequence[LogFile] = ()
        self._skipped: dict[str, int] = {}

    def read_last_run(self, next_began: float) -> str:
        """Return each file from vLLM's last banner on.

        If a later run began at the Unix time `next_began` and has written since, the last banner
        is taken to be that run's.
        """
        parts = []
        for log in self.logs:
            data = read_from(log.path, self._skipped.get(log.path, 0) if log.appended else 0)
            starts = [data.rfind(b"\n", 0, each.start()) + 1 for each in _BANNER.finditer(data)]
            if len(starts) > 1 and (stat := _stat(log.path)) and stat.st_mtime > next_began:
                data = data[: starts.pop()]
            parts.append(keep_tail([data[starts[-1] if starts else 0 :]]))
        return "\n".join(filter(None, parts))

    def skip_written(self) -> None:
        """Never read again what is there now, in case the next run ends before its banner."""
        self._skipped = {log.path: stat.st_size for log in self.logs if (stat := _stat(log.path))}


def read_from(path: str, start: int = 0) -> bytes:
    """Return at most the last MiB after `start`. A file that is now shorter was rotated."""
    if stat := _stat(path):
        with suppress(OSError), Path(path).open("rb") as file:
            file.seek(max(start if start <= stat.st_size else 0, stat.st_size - _MOST_BYTES))
            return file.read(_MOST_BYTES)
    return b""


def _stat(path: str) -> os.stat_result | None:
    with suppress(OSError, ValueError):  # ValueError: a path with a NUL in it.
        if S_ISREG((stat := Path(path).stat()).st_mode):
            return stat
    return None
