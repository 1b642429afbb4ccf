"""Load the drafts that ship in the package, and the operator's own from catalogue.d."""

from dataclasses import replace
from functools import cache, lru_cache
from importlib.resources import files
from pathlib import Path

import tomli

from jetspec import __version__
from jetspec.config.drafts import Draft, parse_drafts, read_drafts
from jetspec.core.drafts.catalogue import USUAL_RANK, Catalogue, CatalogueEntry
from jetspec.core.facts import Shape
from jetspec.reasons import Finding, Reason, Refusal
from jetspec.tuning import digest

_Marks = tuple[tuple[Path, tuple[int, ...] | None], ...]


def read_catalogue(folder: Path | None = None) -> Catalogue:
    """Return the catalogue. It never raises, and reads a file again only after a change."""
    try:
        paths = sorted(folder.iterdir()) if folder else []
    except FileNotFoundError:
        paths = []
    except OSError as error:
        message = f"{folder} cannot be listed: {error.strerror}."
        problem = Finding(Reason.INVALID_CONFIG, message, "Make it a folder that can be read.")
        return replace(_read_published(), problems=(problem,))
    # Editors keep their locks and backups in hidden files.
    chosen = [p for p in paths if p.suffix.lower() == ".toml" and not p.name.startswith(".")]
    return _add_operators(tuple((path, _read_marks(path)) for path in chosen))


@cache
def _read_published() -> Catalogue:
    text = (files("jetspec.core.drafts") / "catalogue.toml").read_text(encoding="utf-8")
    tables = tomli.loads(text)
    shapes = {name: Shape(*row) for name, row in tables.pop("shapes").items()}
    drafts = parse_drafts(tables, Path("catalogue.toml"))
    entries = tuple(_make_entry(method, draft) for method, draft in drafts)
    return Catalogue(entries, shapes, edition=digest(__version__, text))


@lru_cache(maxsize=1)
def _add_operators(marks: _Marks) -> Catalogue:
    entries, problems = [], []
    for path, _ in marks:
        try:
            for method, draft in read_drafts(path):
                entry = _make_entry(method, draft)
                entries.append(replace(entry, source=draft.source or str(path), is_operators=True))
        except Refusal as refusal:
            problems.append(refusal.finding)
    published = _read_published()
    return replace(published, entries=(*entries, *published.entries), problems=tuple(problems))


def _make_entry(method: str, draft: Draft) -> CatalogueEntry:
    return CatalogueEntry(
        method,
        draft.model,
        draft.targets,
        draft.num_speculative_tokens,
        draft.extra,
        draft.min_vllm_version,
        draft.rank or USUAL_RANK,
        draft.source,
    )


def _read_marks(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns
