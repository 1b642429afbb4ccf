"""Waiting for live requests to end before a restart."""

from jetspec.core.state.model import State, update_live
from jetspec.core.state.observation import Observation
from jetspec.core.unit.activity import is_serving

FRESH_PROBE_SECONDS = 3.0


def begin_drain(state: State, now: float) -> State:
    return state if state.live.drain_since is not None else update_live(state, drain_since=now)


def stop_drain(state: State) -> State:
    """Going back has a drain of its own, which goes on."""
    return update_live(state, drain_since=None) if state.is_resting else state


def is_drained(state: State, obs: Observation) -> bool:
    """No request would be lost by a restart now."""
    if not is_serving(state, obs.unit):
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
    return since is not None and obs.now - since >= obs.config.service.drain_timeout


def is_drain_futile(state: State, obs: Observation) -> bool:
    """It has been busy for as long as a whole trial may take."""
    since = state.live.drain_since
    return since is not None and obs.now - since >= obs.config.service.trial_timeout


def may_cut_requests(state: State, obs: Observation) -> bool:
    """Clients that never pause can be tried on only by a restart that cuts their requests."""
    source, since = obs.config.verify.source, state.live.drain_since
    if source == "benchmark" or since is None or not is_busy(state, obs):
        return False
    if state.live.traffic.requested_at <= since:
        return False  # No new request has come, so the ones under way will end.
    measured = (e.measurement for e in state.ledger if e.run == state.runs and e.measurement)
    by_traffic = source == "traffic" or any(each.source == "traffic" for each in measured)
    return by_traffic or is_drain_futile(state, obs)
