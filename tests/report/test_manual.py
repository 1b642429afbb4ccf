"""docs/status.md says what the code does."""

import re
from pathlib import Path
from typing import get_args

from jetspec.core.state.effects import Phase
from jetspec.reasons import Reason
from jetspec.report.document import Status

PAGE = (Path(__file__).parents[2] / "docs/status.md").read_text()


def list_named(heading):
    """The names in the first column of the table under a heading."""
    section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    cells = [line.split("|")[1] for line in section.splitlines() if line.startswith("|")]
    return sorted(name for cell in cells for name in re.findall(r"`(\w+)`", cell))


def test_every_reason_has_one_row():
    assert list_named("Reasons") == sorted(reason.value for reason in Reason)


def test_every_field_and_phase_has_one_row():
    assert list_named("Fields") == sorted(Status.model_fields)
    assert list_named("Phase and health") == sorted(get_args(Phase))
