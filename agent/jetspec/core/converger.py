"""The converger: from the wanted command and what is on disk and running, to the next effect.

The order is what makes a kill at any point safe. The kept drop-in is written before the trial's
is removed; systemd is reloaded before it is asked to restart; and the intent to restart is in
the returned state, which the shell saves before it acts.
"""

from dataclasses import replace

from jetspec.core.effects import Effect, Reload, Restamp, Restart, SetKept, SetOverride, Tidy
from jetspec.core.gates import begin_drain, is_drain_over, is_drained
from jetspec.core.observation import Observation, Stamp
from jetspec.core.position import find_good, find_running, update_live
from jetspec.core.state import Move, State
from jetspec.core.tracking import count_restart
from jetspec.core.tuning import Tuning

REISSUE_SECONDS = 5.0
MOST_ISSUES = 3


def converge(state: State, obs: Observation, hold: bool) -> tuple[State, Effect | None]:
    """`hold`: the next trial is moments away, so do not go back in between."""
    if effect := _converge_kept(state, obs) or _converge_override(state, obs):
        return state, effect
    unit = obs.unit
    if unit.prepared and not state.displaced and not _runs_unproven(obs):
        return state, Tidy()
    if unit.reload_needed:
        return state, Reload()
    if hold or unit.state not in ("up", "dead"):
        return state, None
    return _converge_process(state, obs)


def has_given_up(state: State, obs: Observation) -> bool:
    """systemd took our restart several times, and no new process came of it."""
    move = state.move
    return move is not None and move.issues >= MOST_ISSUES and _is_overdue(move, obs)


def _converge_kept(state: State, obs: Observation) -> Effect | None:
    file, kept = obs.unit.kept, state.kept
    if obs.unit.kept_locked or (kept and file and file.stale):
        return None
    if kept is None or (kept.tuning == obs.deployment.own and not obs.unit.edited):
        return SetKept(None) if file else None
    wanted = replace(kept, proof=None, written=False)
    if obs.unit.edited or (file and file.kept == wanted and not file.outdated):
        return None
    return SetKept(wanted)


def _converge_override(state: State, obs: Observation) -> Effect | None:
    unit, good = obs.unit, find_good(state, obs)
    durable = unit.kept.kept.tuning if unit.kept and not unit.kept.stale else obs.deployment.own
    if unit.stamp == Stamp("trial", good.token) and unit.state == "up":
        return Restamp()
    if state.trial and state.trial.candidate.tuning != good:
        wanted = SetOverride(state.trial.candidate.tuning, "trial")
    elif durable != good and not unit.edited:
        wanted = SetOverride(good, "kept")
    else:
        return SetOverride(None) if unit.override else None
    assert wanted.tuning is not None
    return None if unit.override == Stamp(wanted.kind, wanted.tuning.token) else wanted


def _converge_process(state: State, obs: Observation) -> tuple[State, Effect | None]:
    wanted = state.trial.candidate.tuning if state.trial else find_good(state, obs)
    move = state.move
    if move and move.tuning == wanted and not was_undone(state, obs, move):
        if move.issues < MOST_ISSUES and _is_overdue(move, obs):
            again = replace(move, at=obs.now, issues=move.issues + 1)
            return replace(state, move=again), _restart(state, obs, wanted)
        return state, None
    if not (state.displaced or _runs_unproven(obs)) or find_running(state, obs) == wanted:
        return state, None
    state = replace(state, displaced=True)
    if state.trial is None:
        state = begin_drain(state, obs)
        if not (is_drained(state, obs) or is_drain_over(state, obs)):
            return state, None
    state = count_restart(update_live(state, drain_since=None), obs)
    state = replace(state, move=Move(wanted, obs.unit.invocation, obs.now))
    return state, _restart(state, obs, wanted)


def was_undone(state: State, obs: Observation, move: Move) -> bool:
    """Another restart got in ahead of the move, or came after it, with another command."""
    if move.invocation is None or state.trial or obs.unit.state != "up":
        return False
    raced = _runs_unproven(obs) or obs.unit.invocation != move.invocation
    return raced and find_running(state, obs) != move.tuning


def _runs_unproven(obs: Observation) -> bool:
    return (
        obs.unit.stamp is not None
        and obs.unit.stamp.kind == "trial"
        and obs.unit.state != "stopped"
    )


def _is_overdue(move: Move, obs: Observation) -> bool:
    idle = obs.unit.state in ("up", "dead")
    return move.invocation is None and idle and obs.now - move.at >= REISSUE_SECONDS


def _restart(state: State, obs: Observation, tuning: Tuning) -> Restart:
    share = None if obs.deployment.fixed_kv_cache else tuning.share or state.default_share
    return Restart(share, revive=obs.unit.state == "dead")
