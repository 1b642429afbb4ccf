"""One JSON record for each of the latest runs, and one file of the events among them."""

import json
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from jetspec.host.files import write_file
from jetspec.report.document import RunRecord
from jetspec.report.events import Event

MOST_RECORDS = 50
_EVENTS = TypeAdapter(list[Event])


def save_record(folder: Path, run: int, record: bytes) -> None:
    write_file(folder / f"{run:06d}.json", record)
    for old in _list_files(folder)[:-MOST_RECORDS]:
        old.unlink()


def read_records(folder: Path) -> list[dict[str, Any]]:
    """Return the records, oldest first, without any that is damaged."""
    records = []
    for path in _list_files(folder):
        try:
            RunRecord.model_validate_json(data := path.read_bytes(), strict=True)
            records.append(json.loads(data))
        except (ValueError, RecursionError, FileNotFoundError, IsADirectoryError):
            continue
    return records


def save_events(path: Path, events: list[Event]) -> None:
    write_file(path, _EVENTS.dump_json(events))


def read_events(path: Path) -> list[Event]:
    """Return the events, oldest first; none if their file is missing or damaged."""
    try:
        return _EVENTS.validate_json(path.read_bytes())
    except (ValueError, FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return []


def find_last_run(folder: Path) -> int:
    return max((int(path.stem) for path in _list_files(folder)), default=0)


def _list_files(folder: Path) -> list[Path]:
    try:
        paths = [p for p in folder.iterdir() if p.suffix == ".json" and p.stem.isdecimal()]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(paths, key=lambda path: int(path.stem))
