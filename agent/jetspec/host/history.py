"""One JSON record for each of the latest runs."""

import json
from pathlib import Path
from typing import Any

from jetspec.host.files import write_file

MOST_RECORDS = 50

_KEYS = {"id", "unit", "started_at", "model", "restarts", "outcome", "attempts"}


def save_record(folder: Path, run: int, record: bytes) -> None:
    write_file(folder / f"{run:06d}.json", record)
    for old in _list_files(folder)[:-MOST_RECORDS]:
        old.unlink()


def read_records(folder: Path) -> list[dict[str, Any]]:
    """Oldest first. A damaged record is passed over, since the others still tell their story."""
    records = []
    for path in _list_files(folder):
        try:
            record = json.loads(path.read_bytes())
        except (ValueError, RecursionError, FileNotFoundError, IsADirectoryError):
            continue
        if isinstance(record, dict) and record.keys() >= _KEYS:
            records.append(record)
    return records


def find_last_run(folder: Path) -> int:
    return max((int(path.stem) for path in _list_files(folder)), default=0)


def _list_files(folder: Path) -> list[Path]:
    try:
        paths = [p for p in folder.iterdir() if p.suffix == ".json" and p.stem.isdecimal()]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(paths, key=lambda path: int(path.stem))
