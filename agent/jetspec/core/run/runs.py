"""Opening a run when the conditions change, and ending one on the operator's word."""

from dataclasses import replace

from jetspec.core.ledger.conditions import RUN, SERVER, SHARE, Change, holds, list_changes, pick
from jetspec.core.run.kept import set_kept
from jetspec.core.run.outcomes import end_early
from jetspec.core.run.trial import fail_trial
from jetspec.core.state.effects import Summary
from jetspec.core.state.model import Outcome, Run, State, update_live
from jetspec.core.state.observation import Observation, read_conditions
from jetspec.core.state.recording import close_run
from jetspec.core.unit.activity import (
    end_trial,
    find_kept,
    find_running,
    transition,
)
from jetspec.reasons import RETRY_HINT, Finding, Reason

BURST_SECONDS = 300.0
"""Edits closer together than this share one limit, until one of their runs reaches its end."""


def may_work(state: State, obs: Observation) -> bool:
    """jetspec is allowed to do more than go back."""
    return (
        obs.has_config
        and not obs.config.paused
        and obs.release is None
        and not obs.unit.edited
        and not (obs.unit.kept and obs.unit.kept.stale)
        and obs.unit.state != "missing"
        and obs.config.service.unit == state.unit
    )


def describe_hands_off(state: State, obs: Observation) -> Summary | None:
    """Summarize a unit that the operator has released, paused or edited."""
    if obs.release is not None:
        running = find_running(state, obs.unit)
        until = "" if running == obs.deployment.own else "; its next restart runs its own command"
        message = f"jetspec has let go of {state.unit}{until}."
        finding = Finding(
            Reason.RELEASED, message, "Run `jetspec retry` to have jetspec manage it again."
        )
        return Summary("settled", 1, finding)
    if obs.config.paused:
        paused = Finding(Reason.PAUSED, "jetspec only observes.", "Set paused = false.")
        return Summary("paused", 1 if obs.config_error else 0, obs.config_error or paused)
    if not obs.unit.edited:
        return None
    if not obs.config.asks_for_change and state.kept is None:
        observing = Finding(Reason.OBSERVING, "No change is asked for.")
        return Summary("settled", 1 if obs.config_error else 0, obs.config_error or observing)
    finding = Finding(
        Reason.UNIT_EDITED,
        f"{state.unit} was edited since vLLM started, and jetspec will not deploy that for you.",
        f"Run `systemctl daemon-reload` and `systemctl restart {state.unit}`.",
    )
    return Summary("waiting", 1, finding)


def obey_operator(state: State, obs: Observation) -> State:
    state = _obey_abort(open_run(_obey_release(state, obs), obs), obs)
    return end_trial(state) if obs.blocker or not may_work(state, obs) else state


def open_run(state: State, obs: Observation) -> State:
    """A new run supersedes the old, and inherits whatever its trial left running."""
    if not may_work(state, obs):
        return state
    old, kept, present = state.run, state.kept, read_conditions(obs, state.identity)
    # A run that is under way deals with a new vLLM itself.
    same = old and holds(old.conditions, present, ignoring=() if old.outcome else SERVER)
    if same and not state.reopen_for:
        return state
    changes = list_changes(old.conditions, present) if old else ()
    changes += (Change(state.reopen_for),) if state.reopen_for else ()
    retried = any(change.name == "retry" for change in changes)
    is_proven = state.is_resting and not obs.unit.runs_unproven
    running = find_running(state, obs.unit) if is_proven else None
    incumbent = running or find_kept(state, obs)
    run = Run(
        state.runs + 1,
        pick(present, RUN),
        obs.now_unix,
        obs.now,
        changes,
        incumbent,
        incumbent_has_share=kept is not None
        and kept.tuning == incumbent
        and pick(kept.conditions, SHARE) == pick(present, SHARE),
        inherited_restarts=0 if retried else _count_inherited(state, obs.now),
    )
    state = replace(end_trial(state), runs=run.id, run=run, reopen_for="")
    return update_live(state, reports={}, fetched={}, drain_since=None)


def _count_inherited(state: State, now: float) -> int:
    """Otherwise each save of the file would bring a new allowance of restarts."""
    old = state.run
    kept_failed = bool(state.ledger) and state.ledger[-1].while_kept
    if old is None or state.is_down or (kept_failed and old.outcome):
        return 0
    unfinished = old.outcome is None or old.outcome.finding.reason is Reason.RESTART_LIMIT
    in_burst = unfinished and 0 <= now - old.started_at < BURST_SECONDS
    return old.inherited_restarts + old.restarts if in_burst or not state.is_resting else 0


def _obey_abort(state: State, obs: Observation) -> State:
    # An abort that follows a save is meant for the run that the save is about to open.
    if obs.abort in ("", state.abort_seen) or obs.settling:
        return state
    state = replace(state, abort_seen=obs.abort)
    if state.trial:
        return fail_trial(state, obs, Finding(Reason.ABORTED, "the run was aborted", RETRY_HINT))
    if state.run is None or state.run.is_over:
        return state
    aborted = Outcome(Finding(Reason.ABORTED, "The run was aborted.", RETRY_HINT), False)
    return close_run(state, obs, end_early(state.run, state.kept, aborted))


def _obey_release(state: State, obs: Observation) -> State:
    if obs.release is None:
        return state
    if state.run and state.run.outcome is None:
        released = Finding(Reason.RELEASED, "The unit was released.")
        state = close_run(state, obs, Outcome(released, False))
    if obs.release in ("", state.release_seen):
        return state
    # With the command still kept, the unit would count as being where it should be.
    state = set_kept(replace(state, release_seen=obs.release), obs, None)
    return transition(state, "leave")
