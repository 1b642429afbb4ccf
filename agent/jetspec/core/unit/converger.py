"""The converger: from the wanted command and what is on disk and running, to the next effect.

The order is what makes a kill at any point safe. The kept drop-in is written before the trial's
is removed; systemd is reloaded before it is asked to restart; and the intent to restart is in
the returned state, which the shell saves before it acts.
"""

from dataclasses import replace

from jetspec.core.ledger.entries import Candidate
from jetspec.core.state.effects import (
    Effect,
    Reload,
    RemovePreparation,
    Restamp,
    Restart,
    SetKept,
    SetOverride,
)
from jetspec.core.state.model import Intent, Kept, State, update_live
from jetspec.core.state.observation import Observation, Stamp, UnitState, UnitView
from jetspec.core.unit import hooks
from jetspec.core.unit.activity import find_kept, find_running, find_wanted, transition
from jetspec.core.unit.gate import wait_at_gate
from jetspec.core.unit.tracking import count_restart
from jetspec.tuning import Tuning

REISSUE_SECONDS = 5.0
MOST_ISSUES = 3


def converge(state: State, obs: Observation, hold: bool) -> tuple[State, Effect | None]:
    """`hold`: the next trial is moments away, so do not go back in between."""
    unit = obs.unit
    if unit.stamp_outdated and not obs.blocker:
        return state, Restamp("trial")
    if effect := _converge_kept(state.kept, obs) or _converge_override(state, obs):
        return state, effect
    if unit.prepared and state.is_resting and not unit.runs_unproven:
        return state, RemovePreparation()
    if unit.reload_needed:
        return state, Reload()
    if hold or unit.state not in ("up", "dead"):
        return state, None
    return _converge_process(state, obs)


def clear_orphans(unit: UnitView) -> Effect:
    """The unit's own command shows again only once systemd has none of our drop-ins loaded."""
    return SetKept(None) if unit.kept else SetOverride(None) if unit.override else Reload()


def has_given_up(intent: Intent | None, obs: Observation) -> bool:
    """systemd took our restart several times, and no new process came of it."""
    return intent is not None and intent.issues >= MOST_ISSUES and _is_overdue(intent, obs)


def was_undone(state: State, unit: UnitView) -> bool:
    """Another restart got in ahead of ours, or came after it, with another command."""
    intent = state.activity.intent
    if intent is None or intent.invocation is None or state.trial or unit.state != "up":
        return False
    raced = unit.runs_unproven or unit.invocation != intent.invocation
    return raced and find_running(state, unit) != intent.tuning


def _converge_kept(kept: Kept | None, obs: Observation) -> Effect | None:
    file = obs.unit.kept
    if obs.unit.kept_locked or (kept and file and file.stale):
        return None
    if kept is None or (kept.tuning == obs.deployment.own and not obs.unit.edited):
        return SetKept(None) if file else None
    wanted = replace(kept, proof=None, written=False)
    if obs.unit.edited or (file and file.kept == wanted and not file.outdated):
        return None
    return SetKept(wanted)


def _converge_override(state: State, obs: Observation) -> Effect | None:
    unit, kept = obs.unit, find_kept(state, obs)
    durable = unit.kept.kept.tuning if unit.kept and not unit.kept.stale else obs.deployment.own
    if unit.stamp == Stamp("trial", kept.token) and unit.state == "up":
        return Restamp("kept")
    if state.trial and state.trial.candidate.tuning != kept:
        wanted = SetOverride(state.trial.candidate.tuning, "trial")
    elif durable != kept and not unit.edited:
        wanted = SetOverride(kept, "kept")
    else:
        return SetOverride(None) if unit.override else None
    assert wanted.tuning is not None
    return None if unit.override == Stamp(wanted.kind, wanted.tuning.token) else wanted


def _converge_process(state: State, obs: Observation) -> tuple[State, Effect | None]:
    wanted = find_wanted(state, obs)
    unit, intent = obs.unit, state.activity.intent
    if intent and intent.tuning == wanted and not was_undone(state, unit):
        if intent.issues < MOST_ISSUES and _is_overdue(intent, obs):
            again = replace(intent, at=obs.now, issues=intent.issues + 1)
            return transition(state, "restart", intent=again), _restart(state, obs, wanted)
        return state, None
    if (state.is_resting and not unit.runs_unproven) or find_running(state, unit) == wanted:
        return state, None
    if state.is_resting:
        # A run gets one turn to put its next trial in place, which saves going back first.
        return transition(state, "leave"), None
    # A trial has passed the gate before it began.
    if state.trial is None and (
        wait := wait_at_gate(state, obs, "return", Candidate(wanted, "apply"))
    ):
        return wait.state, wait.effect
    state = count_restart(update_live(hooks.end_delay(state), drain_since=None), obs.now)
    state = transition(state, "restart", intent=Intent(wanted, unit.invocation, obs.now))
    return state, _restart(state, obs, wanted)


def _is_overdue(intent: Intent, obs: Observation) -> bool:
    idle = obs.unit.state in ("up", "dead")
    return intent.invocation is None and idle and obs.now - intent.at >= REISSUE_SECONDS


def _restart(state: State, obs: Observation, tuning: Tuning) -> Restart:
    share = None if obs.deployment.fixed_kv_cache else tuning.share or state.default_share
    return Restart(share, revive=obs.unit.state == "dead")


def needs_restart(
    state: UnitState, stamp: Stamp | None, kept_token: str | None, had_trial: bool
) -> bool:
    """Tell `jetspec recover`, which has no state, if a restart must follow the trial's removal."""
    if state in ("missing", "stopped", "stopping"):
        return False
    if stamp and stamp.kind == "trial":
        # A process that passed is proven, though the agent died before it could say so.
        return state == "dead" or stamp.token != kept_token
    return state == "dead" and had_trial
