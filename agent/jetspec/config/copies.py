"""Find the named files for a copy of the TOML file, such as the one that Ansible checks."""

import os
from pathlib import Path

from jetspec.config.file import PATH_KEYS
from jetspec.config.model import Config


def use_installed_files(config: Config, copy: Path, installed: Path) -> tuple[Config, list[str]]:
    """Look beside the installed file for each relative path that is not beside the copy.

    Also returns a note for each such file.
    """
    folder, notes = copy.absolute().parent, []
    for name, key in PATH_KEYS:
        table = getattr(config, name)
        named = getattr(table, key)
        if not named or not Path(named).is_relative_to(folder) or os.access(named, os.F_OK):
            continue
        beside = installed.absolute().parent / Path(named).relative_to(folder)
        if os.access(beside, os.F_OK):
            notes.append(f"{named} does not exist, so {beside} was checked in its place.")
            config = config.model_copy(update={name: table.model_copy(update={key: str(beside)})})
    return config, notes
