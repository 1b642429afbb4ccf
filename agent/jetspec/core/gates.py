"""When a restart may begin: not outside the window, and not in the middle of a request."""

from jetspec.core.observation import Observation
from jetspec.core.position import is_serving, update_live
from jetspec.core.reasons import Finding, Reason
from jetspec.core.state import Candidate, State

FRESH_PROBE_SECONDS = 3.0
ASSUMED_START_SECONDS = 480.0
ASSUMED_MEASURE_SECONDS = 600.0
DAY_MINUTES = 24 * 60


def estimate_trial(state: State, candidate: Candidate) -> float:
    """Seconds until the service is back, should the candidate be rejected."""
    start = state.start_seconds or ASSUMED_START_SECONDS
    measure = state.baseline.measurement.seconds if state.baseline else ASSUMED_MEASURE_SECONDS
    return 2 * start + measure * (2 if candidate.purpose == "baseline" else 1)


def check_window(state: State, obs: Observation, candidate: Candidate) -> Finding | None:
    service = obs.desired.service
    if service.window_minutes is None or obs.desired.speculation.enabled is False:
        return None
    opens, closes = service.window_minutes
    length = (closes - opens) % DAY_MINUTES or DAY_MINUTES
    elapsed = (obs.minute_of_day - opens) % DAY_MINUTES
    needed = estimate_trial(state, candidate) / 60
    if elapsed + needed <= length:
        return None
    message = f"A trial needs about {needed:.0f} minutes inside {service.restart_window}"
    if needed > length:
        return Finding(
            Reason.OUTSIDE_WINDOW,
            f"{message}, which is only {length} minutes long.",
            "Widen service.restart_window.",
        )
    return Finding(Reason.OUTSIDE_WINDOW, f"{message}, and waits for it to open.")


def begin_drain(state: State, obs: Observation) -> State:
    return state if state.live.drain_since is not None else update_live(state, drain_since=obs.now)


def is_drained(state: State, obs: Observation) -> bool:
    """No request would be lost by a restart now."""
    if not is_serving(state, obs):
        return True
    health, since = state.live.health, state.live.drain_since
    fresh = since is not None and health.probed_at >= max(since, obs.now - FRESH_PROBE_SECONDS)
    return fresh and not (health.facts and health.facts.in_flight)


def is_busy(state: State, obs: Observation) -> bool:
    """It has had its time to drain, and has been looked at since."""
    since = state.live.drain_since
    return since is not None and state.live.health.probed_at >= since and is_drain_over(state, obs)


def is_drain_over(state: State, obs: Observation) -> bool:
    since = state.live.drain_since
    return since is not None and obs.now - since >= obs.desired.service.drain_timeout
