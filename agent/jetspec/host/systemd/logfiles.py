"""The files that a unit logs to instead of the journal."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template

from jetspec.command.launch import Launch
from jetspec.command.unit import UnitCommand
from jetspec.host.tail import keep_tail

_MOST_BYTES = 1 << 20
_DIRECTIVE = re.compile(r"^\s*Standard(?:Output|Error)\s*=\s*(append|file|truncate):(.+)$", re.M)
_BANNER = re.compile(r" INFO .*\bversion:? \d+\.\d+\.\d+")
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
    return tuple(Path(log.path).stat().st_size if _is_file(log) else 0 for log in logs)


def read_logs(logs: Sequence[LogFile], starts: Sequence[int], ends: Sequence[int] = ()) -> str:
    """What was written between the files having those sizes; with no `ends`, until now."""
    parts = []
    for n, (log, size) in enumerate(zip(logs, measure_logs(logs), strict=True)):
        start = starts[n] if log.appended and n < len(starts) and starts[n] <= size else 0
        end = ends[n] if log.appended and n < len(ends) and start <= ends[n] <= size else size
        start = max(start, end - _MOST_BYTES)
        try:
            if size:
                with Path(log.path).open("rb") as file:
                    file.seek(start)
                    parts.append(keep_tail([file.read(end - start)]))
        except OSError:
            continue
    return "\n".join(parts)


def cut_to_last_start(text: str) -> str:
    """For a run whose place in the file is not known: from vLLM's last greeting on."""
    return text[max((match.start() for match in _BANNER.finditer(text)), default=0) :]


def _is_file(log: LogFile) -> bool:
    try:
        return Path(log.path).is_file()
    except OSError:
        return False
