"""Whether a unit that is down was stopped, from what systemd says when its journal is silent."""

import pytest

from jetspec.host.systemd.lifecycle import Lifecycle
from tests.standins.journal import SilentJournal


@pytest.mark.parametrize(
    ("ended", "left", "state"),
    [(500, 400, "stopped"), (500, 501, "dead"), (500, 0, "dead"), (0, 400, "stopped")],
    ids=["killed by a stop", "died", "failed in its start", "not known"],
)
def test_a_failed_unit(ended, left, state):
    properties = {
        "Id": "vllm.service",
        "LoadState": "loaded",
        "ActiveState": "failed",
        "SubState": "failed",
        "Job": [0, "/"],
        "InvocationID": [7],
        "StateChangeTimestampMonotonic": 502,
        "ExecMainStartTimestampMonotonic": 100,
        "ExecMainExitTimestampMonotonic": ended,
        "ActiveExitTimestampMonotonic": left,
    }
    assert Lifecycle(SilentJournal()).read_life(properties).state == state
