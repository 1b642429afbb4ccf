"""What jetspec is doing to the unit: the transitions, and where the unit stands.

    resting     Nothing is under way.
    trial       A candidate is being started or measured.
    away        The unit may run another command than the kept one. A trial or going back is next.
    returning   It has been restarted on the kept command, which does not serve yet.
    down        Even the kept command does not serve, and it has no fallback.

Only a trial wants another command than the kept one, so "leave" is all that going back takes.
"""

from dataclasses import replace
from typing import Any, Literal, get_args

from jetspec.core.state.model import Activity, ActivityKind, State, Trial
from jetspec.core.state.observation import Observation, UnitView
from jetspec.tuning import Tuning

Event = Literal["begin_trial", "leave", "restart", "forget_restart", "give_up", "rest"]

_ANY = get_args(ActivityKind)
_UNCHANGED = {kind: kind for kind in _ANY}

TRANSITIONS: dict[Event, dict[ActivityKind, ActivityKind]] = {
    "begin_trial": {"resting": "trial", "away": "trial"},
    # What runs, or is starting, is no longer known to be what should.
    "leave": dict.fromkeys(_ANY, "away"),
    "restart": {**_UNCHANGED, "resting": "returning", "away": "returning"},
    # The converger then issues a new restart, unless the wanted command runs.
    "forget_restart": {**_UNCHANGED, "returning": "away"},
    "give_up": {"away": "down", "returning": "down"},
    "rest": dict.fromkeys(_ANY, "resting"),
}
_CLEAR_THE_INTENT = ("begin_trial", "forget_restart", "rest")


def transition(state: State, event: Event, **fields: Any) -> State:
    """Apply an event, and set these fields of the activity. One that the table lacks is a bug."""
    old = state.activity
    kind = TRANSITIONS[event][old.kind]
    new = old if kind == old.kind else Activity(kind, old.intent)
    if event in _CLEAR_THE_INTENT:
        new = replace(new, intent=None)
    return replace(state, activity=replace(new, **fields))


def update_activity(state: State, **fields: Any) -> State:
    return replace(state, activity=replace(state.activity, **fields))


def update_trial(state: State, trial: Trial) -> State:
    assert state.trial is not None and state.trial.candidate == trial.candidate
    return update_activity(state, trial=trial)


def end_trial(state: State) -> State:
    return transition(state, "leave") if state.trial else state


def find_kept(state: State, obs: Observation) -> Tuning:
    return state.kept.tuning if state.kept else obs.deployment.own


def find_wanted(state: State, obs: Observation) -> Tuning:
    """Return the command that should run: the trial's if there is a trial, else the kept one."""
    return state.trial.candidate.tuning if state.trial else find_kept(state, obs)


def find_running(state: State, unit: UnitView) -> Tuning | None:
    return state.running.tuning if unit.state == "up" and state.running else None


def runs_kept(state: State, obs: Observation) -> bool:
    return find_running(state, obs.unit) == find_kept(state, obs)


def is_returning(state: State, obs: Observation) -> bool:
    """The latest restart was for the kept command, even if a trial of that command issued it."""
    intent = state.activity.intent
    return intent is not None and intent.tuning == find_kept(state, obs)


def is_away(state: State, obs: Observation) -> bool:
    """The unit is on another command, or dead, and going back has not begun."""
    away = state.activity.kind == "away"
    return away and not runs_kept(state, obs) and not is_returning(state, obs)


def is_serving(state: State, unit: UnitView) -> bool:
    health = state.live.health
    return unit.state == "up" and health.ready_at is not None and health.answering
