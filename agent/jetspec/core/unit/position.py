"""Where the unit stands in relation to the kept command."""

from jetspec.core.state.model import Away, State
from jetspec.core.state.observation import Observation, UnitView
from jetspec.tuning import Tuning


def find_kept(state: State, obs: Observation) -> Tuning:
    return state.kept.tuning if state.kept else obs.deployment.own


def find_running(state: State, unit: UnitView) -> Tuning | None:
    return state.running.tuning if unit.state == "up" and state.running else None


def runs_kept(state: State, obs: Observation) -> bool:
    return find_running(state, obs.unit) == find_kept(state, obs)


def is_returning(state: State, obs: Observation) -> bool:
    """The latest restart was for the kept command, which a trial of it may have issued."""
    intent = state.activity.intent
    return intent is not None and intent.tuning == find_kept(state, obs)


def is_away(state: State, obs: Observation) -> bool:
    """The unit is on another command, or dead, and no way back has begun."""
    away = isinstance(state.activity, Away)
    return away and not runs_kept(state, obs) and not is_returning(state, obs)


def is_serving(state: State, unit: UnitView) -> bool:
    health = state.live.health
    return unit.state == "up" and health.ready_at is not None and health.answering
