"""Random edits, failures, kills and reboots, against the real core. The oracle holds the promises.

JETSPEC_HISTORIES sets how many are run, and JETSPEC_HISTORIES_SEED which.
"""

import os
from functools import partial

import pytest
from hypothesis import HealthCheck, event, given, seed, settings
from hypothesis import strategies as st

from jetspec.reasons import Reason
from jetspec.tuning import Tuning
from tests.core.driver import Driver, Killed
from tests.core.hooks import HOOKS, MANNERS
from tests.core.world import FATES, MOODS, SPEEDS, WORKLOADS, World

HISTORIES = int(os.environ.get("JETSPEC_HISTORIES", "300"))
SEED = int(os.environ.get("JETSPEC_HISTORIES_SEED", "1"))
WINDOW_OPENS = 60
PUBLISHED_HEAD = "AngelSlim/Qwen3-1.7B_eagle3"

speculation = st.sampled_from(
    [
        {"enabled": True},
        {"enabled": True, "method": "ngram"},
        {"enabled": True, "method": "eagle3", "model": ["example/a", "example/b"]},
        {"enabled": True, "method": "eagle3", "model": "example/b", "num_speculative_tokens": 4},
        {"enabled": True},
        {"enabled": False},
        {},
    ]
)
service = st.sampled_from(
    [{}, {}, {}, {"max_restarts": 2}, {"max_restarts": 3}, {"restart_window": "01:00-05:00"}]
)
tables = {
    "speculation": speculation,
    "memory": st.sampled_from([{}, {}, {"gpu_memory_utilization": 0.7}]),
    "service": service,
    "verify": st.sampled_from([{}, {}, {"on_marginal": "keep"}, {"min_throughput_gain": 0.7}]),
    "workload": st.sampled_from([{}, {}, {}, *({"output_tokens": n} for n in WORKLOADS)]),
    "hooks": st.sampled_from([{}, HOOKS]),
    "paused": st.sampled_from([False] * 7 + [True]),
}
files = st.fixed_dictionaries(tables)
# Most edits change one table, and leave what the others have brought about.
edits = st.one_of(files, *(st.fixed_dictionaries({name: each}) for name, each in tables.items()))
fate = st.sampled_from(("fast", "faster", "deeper", "marginal", "fast", *FATES[1:]))
own_commands = st.sampled_from(
    [
        Tuning(None, 0.8),
        Tuning(None, None),
        Tuning({"method": "mtp", "num_speculative_tokens": 2}, 0.8),
        Tuning({"method": "eagle3", "model": "example/a", "num_speculative_tokens": 2}, 0.8),
    ]
)


@st.composite
def draw_world(draw):
    fates = {name: draw(fate) for name in ("ngram", "example/a", "example/b", PUBLISHED_HEAD)}
    fates[0.7] = draw(st.sampled_from(["plain", "plain", "too_low", "crashes"]))
    own = draw(own_commands)
    if own.speculative:
        # It serves, at some speed; and it may have a flag that needs speculation.
        fates[own.model or own.method] = draw(st.sampled_from([*SPEEDS, "deeper"]))
        fates[own.share] = draw(st.sampled_from(["plain"] * 5 + ["rejected"]))
    world = World(fates, own, restarts_itself=draw(st.booleans()))
    world.model = draw(st.sampled_from([world.model, "Qwen/Qwen3-1.7B"]))
    return world


def damage_dropin(driver):
    """Only a new agent is at a loss, since one that runs remembers the unit's own command."""
    world = driver.world
    if world.kept and world.loaded and not world.override and not world.read_only:
        world.damaged = True
        driver.start_agent()


def edit_environment(driver):
    world = driver.world
    if not world.override and not world.is_edited() and not world.dirty:
        world.edit_environment(0.78)


def change_speed(driver, speed):
    driver.world.speed = speed


def jump_clock(driver, hours):
    driver.epoch += hours * 3600
    driver.minute += hours * 60


def pass_weeks(driver):
    """At rest only: a turn of the loop cannot be weeks long."""
    if driver.state.is_resting:
        driver.world.advance(3 * 7 * 86400 + 7200)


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


def set_mood(driver, mood):
    if driver.world.is_ready():
        driver.world.mood = mood


def set_manner(driver, manner):
    driver.runner.manner = manner


def delay_gpu(driver):
    driver.world.gpu_back_at = driver.world.now + 400
    driver.cut_power()


def run_watchdog(driver):
    """It restarts a trial's command before that can serve, for longer than any trial may last."""
    world, until = driver.world, driver.world.now + 3600
    while world.now < until and driver.state.trial and world.override and world.is_up():
        world.start()
        driver.oracle.note_disturbance()
        survive(driver, driver.turn)


def reinstall(driver):
    if not (driver.world.read_only or driver.disk_full):
        driver.reinstall()


# None of these is an input or a failure.
HARMLESS = {
    "nothing": lambda d: None,
    "weeks pass": pass_weeks,
    "the clock jumps ahead": lambda d: jump_clock(d, 24 * 400 + 2),
    "the clock jumps back": lambda d: jump_clock(d, -24 * 30),
    "the machine slows": lambda d: change_speed(d, 0.7),
    "the machine speeds up": lambda d: change_speed(d, 1.3),
}
EVENTS = {
    **HARMLESS,
    "damage the drop-in": damage_dropin,
    "edit the environment and restart": edit_environment,
    "upgrade and restart": lambda d: d.world.upgrade(f"0.34.{len(d.world.starts)}"),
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
    "a watchdog for an hour": run_watchdog,
    "edit the unit": lambda d: d.world.edit_unit(restart=False),
    "edit the unit and restart": lambda d: d.world.edit_unit(restart=True),
    "delete the drop-in": delete_dropin,
    "upgrade": lambda d: setattr(d.world, "version", f"0.33.{len(d.world.starts)}"),
    **{mood or "back to normal": partial(set_mood, mood=mood) for mood in (*MOODS, None)},
    "the GPU is late at a boot": delay_gpu,
    "mask or unmask": lambda d: toggle(d.world, "masked"),
    "reinstall": reinstall,
    "traffic": lambda d: toggle(d.world, "busy"),
    "full disk": lambda d: toggle(d, "disk_full"),
    "read-only disk": lambda d: toggle(d.world, "read_only"),
    "lose the state": lose_state,
    **{f"the hook {each}": partial(set_manner, manner=each) for each in MANNERS},
    "retry": lambda d: d.ask_retry(),
    "abort": lambda d: setattr(d, "abort", str(d.world.now)),
    "release": lambda d: setattr(d, "release", ""),
    "release and restart": lambda d: setattr(d, "release", str(d.world.now)),
}
steps = st.lists(
    st.tuples(
        # None: until it has settled.
        st.one_of(st.sampled_from([12, *range(40)]), st.none()),
        st.booleans().flatmap(lambda edit: edits if edit else st.sampled_from(list(EVENTS))),
    ),
    min_size=2,
    max_size=8,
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
@given(draw_world(), files, st.sampled_from(("allows", *MANNERS)), steps)
def test_the_promises_hold_through_any_history(world, file, manner, steps):
    driver = Driver(world, **file)
    set_manner(driver, manner)
    for turns, step in steps:
        for turn in range(150 if turns is None else turns):
            survive(driver, driver.turn)
            if turns is None and turn > 2 and driver.summary.phase in ("settled", "paused"):
                break
        if isinstance(step, dict):
            file = {**file, **step}
            driver.edit(**file)
            continue
        # systemd starts no masked unit.
        world.masked &= step in ("mask or unmask", "crash", "stop", "retry", *HARMLESS)
        EVENTS[step](driver)
        if step not in HARMLESS:
            driver.oracle.note_disturbance()

    # Left in peace, it comes to rest on a proven command...
    driver.kill_at, driver.disk_full, world.read_only, world.busy = None, False, False, False
    if world.mood or world.masked:
        world.mood, world.masked = None, False
        driver.oracle.note_disturbance()
        world.advance(driver.config.verify.watch_interval)
    if driver.config.hooks.is_set:
        # Whatever the hook says.
        driver.settle()
        driver.oracle.check_in_force()
    set_manner(driver, "allows")
    for _ in range(8):
        summary = driver.settle()
        if summary.finding.reason is not Reason.OUTSIDE_WINDOW:
            break
        driver.minute = WINDOW_OPENS - world.now / 60
    event(summary.finding.reason.value)
    driver.oracle.check_in_force()
    assert summary.phase != "waiting" or summary.finding.reason is Reason.UNIT_EDITED
    if summary.health == 2 or world.process.fate == "hangs":
        return
    # ...where no edit of the hooks, restart of the agent or length of time costs anything.
    starts, runs = len(world.starts), driver.state.runs
    driver.edit(**{**file, "hooks": {} if file["hooks"] else HOOKS})
    driver.kill_agent()
    pass_weeks(driver)
    assert driver.settle().finding.reason is summary.finding.reason
    assert (len(world.starts), driver.state.runs) == (starts, runs)
