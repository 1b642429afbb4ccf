"""The server's health: how often to probe it, and what state the probes show.

    stopped   Someone stopped the unit.
    starting  It has not generated yet.
    serving   It generates.
    busy      It has no room for a probe, and makes tokens for others.
    refusing  It turns the probe down, as for a wrong key. A restart would not help.
    asleep    It was put to sleep or paused, and holds requests until it is woken.
    foreign   Another program answers on its port.
    hung      It answers /health, and makes no token for anyone.
    dead      Its process has ended, or it does not answer.

Only the last two are ever held against a command.
"""

from dataclasses import replace

from jetspec.config.model import Verify
from jetspec.core.facts import Probe
from jetspec.core.state.effects import SendProbe
from jetspec.core.state.model import Condition, Health, State
from jetspec.core.state.observation import Observation, UnitView
from jetspec.core.unit.gate import is_busy


def find_condition(health: Health, unit: UnitView) -> Condition:
    if unit.state == "up":
        return health.condition
    if unit.state in ("stopping", "launching"):
        return "starting"
    return "dead" if unit.state == "dead" else "stopped"


def add_probe(health: Health, probe: Probe, now: float, patience: float) -> Health:
    """`patience` is how long a server with no room for a probe may go without a token."""
    facts, known = probe.facts, health.facts
    moved = facts is not None and (known is None or facts.tokens != known.tokens)
    health = replace(
        health,
        probed_at=now,
        facts=facts or known,
        moved_at=now if moved else health.moved_at,
        generated_at=health.generated_at if probe.state == "healthy" else now,
    )
    condition = _judge(health, probe, working=now - health.moved_at < patience)
    if condition is None:
        return health
    # Misses at a port that is not open yet do not count toward a hang.
    afresh = health.ready_at is None and condition != health.condition
    misses = (1 if afresh else health.misses + 1) if condition in ("hung", "dead") else 0
    health = replace(health, condition=condition, misses=misses, detail=probe.detail)
    if not health.answering:
        return health
    return replace(
        health, ready_at=now if health.ready_at is None else health.ready_at, answered_at=now
    )


def _judge(health: Health, probe: Probe, working: bool) -> Condition | None:
    """None: this probe says nothing new."""
    blind = probe.facts is not None and probe.facts.tokens is None
    match probe.state:
        case "healthy":
            return health.condition if health.answering else None
        case "full":
            return "busy" if working or blind else "hung"
        case "failed":
            return "refusing" if working and not blind and health.ready_at is not None else "dead"
        case "refused":
            return "refusing"
        case "stuck":
            return "hung"
        case "down":
            return "dead"
        case found:
            return found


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
        return _find_eager_pause(obs) if eager else min(interval, IMPATIENT_SECONDS)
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
        is_loading = obs.unit.state == "up" and state.live.health.ready_at is None
        return _find_eager_pause(obs) if is_loading and not obs.settling else EAGER_SECONDS
    if working or obs.hook.stage != "idle" or obs.unit.state in ("stopping", "launching"):
        return 1.0
    if obs.unit.state != "up":
        return IMPATIENT_SECONDS if obs.unit.state == "dead" else LONGEST_PAUSE
    due = state.live.health.probed_at + find_probe_interval(state, obs) - obs.now
    asks_again = obs.hook.since + obs.config.verify.watch_interval - obs.now
    due = min(due, asks_again) if obs.hook.refusal and asks_again > 0 else due
    # A probe that is overdue is under way.
    return min(due, LONGEST_PAUSE) if due > 0 else IMPATIENT_SECONDS


def _find_eager_pause(obs: Observation) -> float:
    """Return the pause between looks at a server that loads: a fortieth of its time so far."""
    return min(max(obs.unit.uptime / 40, EAGER_SECONDS), 1.0)


def _is_moving(state: State) -> bool:
    return not state.is_resting and not state.is_down
