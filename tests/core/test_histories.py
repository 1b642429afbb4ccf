"""Random edits, failures, kills and reboots, against the real core. The driver holds the promises.

JETSPEC_HISTORIES sets how many are run, and JETSPEC_HISTORIES_SEED which.
"""

import os

import pytest
from hypothesis import HealthCheck, event, given, seed, settings
from hypothesis import strategies as st

from jetspec.core.reasons import Reason
from jetspec.core.tuning import Tuning
from tests.core.driver import Driver, Killed
from tests.core.world import FATES, World

HISTORIES = int(os.environ.get("JETSPEC_HISTORIES", "150"))
SEED = int(os.environ.get("JETSPEC_HISTORIES_SEED", "1"))
NGRAM = {"method": "ngram", "num_speculative_tokens": 2}

speculation = st.sampled_from(
    [
        {"enabled": True, "method": "ngram"},
        {"enabled": True, "method": "eagle3", "model": ["example/a", "example/b"]},
        {"enabled": True, "method": "eagle3", "model": "example/b", "num_speculative_tokens": 4},
        {"enabled": True},
        {"enabled": False},
        {},
    ]
)
files = st.fixed_dictionaries(
    {
        "speculation": speculation,
        "memory": st.sampled_from([{}, {}, {"gpu_memory_utilization": 0.7}]),
        "service": st.sampled_from([{}, {}, {"max_restarts": 2}, {"max_restarts": 3}]),
        "verify": st.sampled_from([{}, {}, {"on_marginal": "keep"}]),
        "paused": st.sampled_from([False] * 7 + [True]),
    }
)
fate = st.sampled_from(("fast", "fast", "deeper", *FATES[1:]))
worlds = st.builds(
    World,
    st.fixed_dictionaries(
        {
            "ngram": fate,
            "example/a": fate,
            "example/b": fate,
            0.7: st.sampled_from(["plain", "plain", "too_low", "crashes"]),
        }
    ),
    st.sampled_from(
        [Tuning(None, 0.8), Tuning(None, None), Tuning({**NGRAM, "method": "mtp"}, 0.8)]
    ),
    st.booleans(),
)


def edit_unit(driver, restart):
    driver.world.files += 1
    if restart:
        driver.world.reload()
        driver.world.start()


def delete_dropin(driver):
    driver.world.kept = None
    driver.world.reload()


def kill_at_effect(driver, moment):
    driver.kill_at = (driver.effects + 1, moment)


def toggle(thing, name):
    setattr(thing, name, not getattr(thing, name))


def lose_state(driver):
    driver.saved = type(driver.saved)(runs=driver.saved.runs + 100)
    driver.kill_agent()


def hang(driver):
    if driver.world.process.tuning.speculative:
        driver.world.process.fate = "hangs"


EVENTS = {
    "nothing": lambda d: None,
    "kill": lambda d: d.kill_agent(),
    "kill with no recover": lambda d: d.kill_agent(recover=False),
    "kill before a save": lambda d: kill_at_effect(d, "unsaved"),
    "kill before an effect": lambda d: kill_at_effect(d, "before"),
    "kill after an effect": lambda d: kill_at_effect(d, "after"),
    "cut": lambda d: d.cut_power(),
    "crash": lambda d: d.world.crash(),
    "hang": hang,
    "stop": lambda d: d.world.stop(),
    "restart": lambda d: d.world.start(),
    "edit the unit": lambda d: edit_unit(d, restart=False),
    "edit the unit and restart": lambda d: edit_unit(d, restart=True),
    "delete the drop-in": delete_dropin,
    "upgrade": lambda d: setattr(d.world, "version", f"0.33.{len(d.world.starts)}"),
    "traffic": lambda d: toggle(d.world, "busy"),
    "full disk": lambda d: toggle(d, "disk_full"),
    "read-only disk": lambda d: toggle(d.world, "read_only"),
    "lose the state": lose_state,
    "retry": lambda d: d.ask_retry(),
    "abort": lambda d: setattr(d, "abort", str(d.world.now)),
    "release": lambda d: setattr(d, "release", ""),
    "release and restart": lambda d: setattr(d, "release", str(d.world.now)),
}
steps = st.lists(
    st.tuples(
        st.sampled_from([12, *range(40)]), st.one_of(*[st.sampled_from(list(EVENTS))] * 2, files)
    ),
    min_size=2,
    max_size=7,
)


def survive(driver, act):
    try:
        return act()
    except Killed:
        driver.kill_agent()


@pytest.mark.timeout(0)
@seed(SEED)
@settings(
    max_examples=HISTORIES, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(worlds, files, steps)
def test_the_promises_hold_through_any_history(world, first, steps):
    driver = Driver(world, **first)
    for turns, step in steps:
        for _ in range(turns):
            survive(driver, driver.turn)
        driver.edit(**step) if isinstance(step, dict) else EVENTS[step](driver)

    # Left in peace, it comes to rest on a proven command...
    driver.kill_at, driver.disk_full, world.read_only, world.busy = None, False, False, False
    standing = driver.settle()
    event(standing.finding.reason.value)
    driver.check_in_force()
    assert standing.phase != "waiting" or standing.finding.reason is Reason.UNIT_EDITED
    if standing.health == 2 or world.process.fate == "hangs":
        return
    # ...where neither a remark in the file nor a restart of the agent costs anything.
    starts = len(world.starts)
    driver.saves += 1
    driver.kill_agent()
    assert driver.settle().finding.reason is standing.finding.reason
    assert len(world.starts) == starts
