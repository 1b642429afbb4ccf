"""What jetspec is doing to the unit. Every change of `State.activity` is in this file.

    from \\ by   begin_trial   leave   note_restart   give_up   come_to_rest
    Resting     Trial         Away    Returning                Resting
    Trial                     Away    Trial                    Resting
    Away        Trial         Away    Returning      Down      Resting
    Returning                 Away    Returning      Down      Resting
    Down                      Away    Down                     Resting

Only a Trial wants another command than the kept one. So `leave` is all that going back takes,
whatever ended the trial, and no activity but Resting lets the matter drop.
"""

from dataclasses import replace

from jetspec.core.ledger.entries import Candidate
from jetspec.core.state.model import (
    Away,
    Down,
    Intent,
    Resting,
    Returning,
    State,
    Trial,
    update_live,
)
from jetspec.reasons import Finding


def begin_trial(state: State, candidate: Candidate, agent: str, now: float) -> State:
    assert isinstance(state.activity, Resting | Away)
    return update_live(replace(state, activity=Trial(candidate, agent, now)), drain_since=None)


def update_trial(state: State, trial: Trial) -> State:
    assert state.trial is not None and state.trial.candidate == trial.candidate
    return replace(state, activity=trial)


def leave(state: State) -> State:
    """What runs, or is starting, is no longer known to be what should."""
    return replace(state, activity=Away(state.activity.intent))


def end_trial(state: State) -> State:
    return leave(state) if state.trial else state


def note_restart(state: State, intent: Intent) -> State:
    """A restart was issued, issued again, or seen to bring a process."""
    activity = state.activity
    if isinstance(activity, Trial | Down):
        return replace(state, activity=replace(activity, intent=intent))
    return replace(state, activity=Returning(intent))


def note_process(state: State, invocation: str) -> State:
    """The restart that was issued has brought this process."""
    activity = state.activity
    assert not isinstance(activity, Resting) and activity.intent is not None
    intent = replace(activity.intent, invocation=invocation)
    return replace(state, activity=replace(activity, intent=intent))


def forget_restart(state: State) -> State:
    """So that the converger issues a new one, if the wanted command does not run."""
    activity = state.activity
    if isinstance(activity, Resting):
        return state
    if isinstance(activity, Returning):
        return replace(state, activity=Away())
    return replace(state, activity=replace(activity, intent=None))


def note_reboot(state: State) -> State:
    """A trial is left for its own module to end, which knows it by the agent that began it."""
    state = forget_restart(state)
    return update_trial(state, replace(state.trial, agent="")) if state.trial else state


def give_up(state: State, finding: Finding) -> State:
    assert isinstance(state.activity, Away | Returning)
    return replace(state, activity=Down(finding, state.activity.intent))


def come_to_rest(state: State) -> State:
    return replace(state, activity=Resting())
