"""How often to look at the server, and how hard."""

from jetspec.config.model import Verify
from jetspec.core.state.effects import SendProbe
from jetspec.core.state.model import State
from jetspec.core.state.observation import Observation
from jetspec.core.unit.drain import is_busy

MOST_MISSES = 3
EAGER_SECONDS = 0.25
BUSY_SECONDS = 2.0
IMPATIENT_SECONDS = 5.0
LONGEST_PAUSE = 20.0
"""The status is never more than 30 seconds old."""

LOOKS_A_SPAN = 12
"""The fewest in `regression_after`."""


def find_probe_timeout(verify: Verify) -> float:
    return min(max(verify.watch_interval, 5.0), 60.0)


def find_probe_interval(state: State, obs: Observation) -> float:
    health, interval = state.live.health, obs.config.verify.watch_interval
    if health.ready_at is None and health.condition not in ("asleep", "foreign"):
        eager = _is_moving(state) or obs.unit.uptime < 60
        return EAGER_SECONDS if eager else min(interval, IMPATIENT_SECONDS)
    if state.live.drain_since is not None:
        return BUSY_SECONDS if is_busy(state, obs) else EAGER_SECONDS
    if not health.answering:
        return min(interval, 4 * IMPATIENT_SECONDS)
    return min(interval, obs.config.verify.regression_after / LOOKS_A_SPAN)


def request_probe(state: State, obs: Observation, measuring: bool) -> SendProbe | None:
    """None while a benchmark runs: that watches for itself, and must not be disturbed."""
    health = state.live.health
    if obs.unit.state != "up" or measuring:
        return None
    if obs.now - health.probed_at < find_probe_interval(state, obs):
        return None
    # A server that we have not changed is sent no requests beyond the first.
    guarded = (
        bool(state.kept and (state.kept.fallbacks or not state.kept.is_own))
        and not obs.config.paused
    )
    # Looked for while draining too: a hung server never finishes its requests either.
    due = obs.now - health.generated_at >= obs.config.verify.watch_interval
    # Any server is asked once its requests have stood still for an interval.
    waited = obs.now - health.moved_at >= obs.config.verify.watch_interval
    stalled = bool(health.facts and health.facts.in_flight) and waited and not obs.config.paused
    sound = health.condition in ("serving", "busy")
    generate = not sound or ((guarded or stalled) and due)
    counters = state.live.traffic.counters if sound else None
    timeout = find_probe_timeout(obs.config.verify)
    return SendProbe(obs.unit.invocation, generate, timeout, counters and counters.decoded)


def find_pause(state: State, obs: Observation, working: bool) -> float:
    """How long the loop may sleep. A file, a probe or a result wakes it sooner."""
    if obs.settling or (_is_moving(state) and not working):
        return EAGER_SECONDS
    if working or obs.hook.stage != "idle" or obs.unit.state in ("stopping", "launching"):
        return 1.0
    if obs.unit.state != "up":
        return IMPATIENT_SECONDS if obs.unit.state == "dead" else LONGEST_PAUSE
    due = state.live.health.probed_at + find_probe_interval(state, obs) - obs.now
    asks_again = obs.hook.since + obs.config.verify.watch_interval - obs.now
    due = min(due, asks_again) if obs.hook.refusal and asks_again > 0 else due
    # A probe that is overdue is under way.
    return min(due, LONGEST_PAUSE) if due > 0 else IMPATIENT_SECONDS


def _is_moving(state: State) -> bool:
    return not state.is_resting and not state.is_down
