"""Load the list of published drafts that ships in the package."""

from functools import cache
from importlib.resources import files

import tomli

from jetspec.core.drafts.catalogue import Catalogue, Entry


@cache
def read_catalogue() -> Catalogue:
    tables = tomli.loads(
        (files("jetspec.core.drafts") / "catalogue.toml").read_text(encoding="utf-8")
    )
    return Catalogue(
        tuple(
            Entry(method, row["model"], tuple(row["targets"]))
            for method, rows in tables.items()
            for row in rows
        )
    )
