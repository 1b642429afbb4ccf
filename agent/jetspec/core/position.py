"""Where the unit stands in relation to the last good command."""

from dataclasses import replace
from typing import Any

from jetspec.core.observation import Observation
from jetspec.core.state import Kept, State
from jetspec.core.tuning import Tuning


def find_good(state: State, obs: Observation) -> Tuning:
    return state.kept.tuning if state.kept else obs.deployment.own


def find_plain(state: State, obs: Observation) -> Tuning:
    """The command without speculation that is best known to start."""
    good = find_good(state, obs)
    if good.speculative is None:
        return good
    if state.kept and state.kept.fallback:
        return state.kept.fallback
    return Tuning(None, obs.deployment.own.share)


def find_running(state: State, obs: Observation) -> Tuning | None:
    if obs.unit.state == "up" and state.running:
        return state.running.tuning
    return None


def is_home(state: State, obs: Observation) -> bool:
    return find_running(state, obs) == find_good(state, obs)


def is_returning(state: State, obs: Observation) -> bool:
    return state.move is not None and state.move.tuning == find_good(state, obs)


def is_away(state: State, obs: Observation) -> bool:
    """A trial has left the unit on another command, or dead, and no way back has begun."""
    return state.displaced and not is_home(state, obs) and not is_returning(state, obs)


def is_serving(state: State, obs: Observation) -> bool:
    health = state.live.health
    return obs.unit.state == "up" and health.ready_at is not None and health.answering


def keep_plain(tuning: Tuning | None, obs: Observation) -> Kept | None:
    """A last good command without speculation; the unit's own share is what it falls back to."""
    own = obs.deployment.own
    if tuning is None or tuning == own:
        return None
    fallback = Tuning(None, own.share)
    return Kept(tuning, fallback if fallback != tuning else None)


def update_live(state: State, **changes: Any) -> State:
    return replace(state, live=replace(state.live, **changes))


def update_run(state: State, **changes: Any) -> State:
    return replace(state, run=replace(state.run, **changes)) if state.run else state
