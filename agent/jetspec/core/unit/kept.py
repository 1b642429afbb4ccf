"""Which command is kept. `set_kept` is the one place that changes it.

The planner's plan names the command to keep. Between plans, `review_kept` follows the facts that
need no plan, and that must count even while jetspec may not work.
"""

from collections.abc import Iterable
from dataclasses import replace

from jetspec.core.state.model import Kept, Outcome, State, update_live
from jetspec.core.state.observation import Observation
from jetspec.core.state.recording import close_run, gather_evidence, publish_verdicts
from jetspec.core.unit.activity import (
    end_trial,
    find_kept,
    find_running,
    runs_kept,
    transition,
)
from jetspec.core.unit.blame import add_blame
from jetspec.reasons import Finding, Reason
from jetspec.tuning import Tuning

DROP_IN_LOST = "drop_in"


def build_kept(commands: Iterable[Tuning], own: Tuning) -> Kept | None:
    """The first command, with the others as its fallbacks. The unit's own alone needs no record."""
    first, *rest = {tuning.token: tuning for tuning in commands}.values()
    if first == own and not rest:
        return None
    return Kept(first, tuple(rest), is_own=first == own)


def set_kept(state: State, obs: Observation, kept: Kept | None, restart: bool = True) -> State:
    """`restart=False` leaves what runs alone until someone else restarts the unit."""
    before, old = find_kept(state, obs), state.kept
    if kept and old and (kept.tuning, kept.is_own) == (old.tuning, old.is_own):
        kept = replace(kept, written=kept.written or old.written)
    state = replace(state, kept=kept)
    if find_kept(state, obs) == before:
        return state
    state = update_live(replace(state, survived_boot=True, boots_lost=0), deaths=())
    return transition(state, "leave") if restart and not runs_kept(state, obs) else state


def review_kept(state: State, obs: Observation) -> State:
    kept, file, unit = state.kept, obs.unit.kept, obs.unit
    if kept is None:
        return state
    on_disk = file is not None and file.kept.tuning == kept.tuning
    if obs.release is not None:
        return _let_go(state, obs)
    if kept.is_own and kept.tuning != obs.deployment.own and unit.state != "missing":
        return set_kept(state, obs, None, restart=False)
    # Until their restart the operator may still undo an edit, and nothing is lost.
    if file and file.stale and not (unit.edited and on_disk):
        return set_kept(state, obs, None, restart=False)
    if kept.fallbacks and _has_just_failed(state, kept):
        return _fall_back(state, obs, kept)
    if _was_passed_over(state, obs, kept) and (on_disk or not kept.written):
        # Putting it back is an outage, which a run plans like any other.
        return replace(set_kept(state, obs, None, restart=False), reopen_for=DROP_IN_LOST)
    if on_disk and not kept.written and not kept.is_own:
        return set_kept(state, obs, replace(kept, written=True))
    if file or not kept.written:
        return state
    finding = Finding(
        Reason.NOT_APPLIED,
        f"Someone removed the drop-in that kept {kept.tuning.describe()}.",
        "Run `jetspec retry` to put it back, or `jetspec release` to leave the unit alone.",
    )
    return close_run(_let_go(end_trial(state), obs), obs, Outcome(finding, False))


def restore_kept(state: State, obs: Observation) -> State:
    """Its drop-in was damaged, or went with the package. Nobody meant that: it is written again."""
    if state.kept is None:
        return state
    if state.run and state.run.conditions.get("unit_files", obs.unit.files) != obs.unit.files:
        return set_kept(state, obs, None, restart=False)
    return replace(state, kept=replace(state.kept, written=False))


def _was_passed_over(state: State, obs: Observation, kept: Kept) -> bool:
    """vLLM was started while the drop-in was missing or damaged."""
    unit, facts, tuning = obs.unit, state.live.health.facts, kept.tuning
    if unit.state != "up" or unit.stamp or unit.edited or obs.blocker or facts is None:
        return False
    # On a full /run a start can take the drop-in and leave no stamp, so the server is asked too.
    shown = facts.speculating == bool(tuning.speculative) and tuning.share in (None, facts.share)
    return state.is_resting and not shown and find_running(state, unit) != tuning


def _let_go(state: State, obs: Observation) -> State:
    intent = state.activity.intent
    if runs_kept(state, obs) and not (intent and not intent.invocation):
        state = transition(state, "rest")  # What runs is proven: leave it be.
    return set_kept(state, obs, None, restart=False)


def _has_just_failed(state: State, kept: Kept) -> bool:
    last = state.ledger[-1] if state.ledger else None
    if last is None or (last.tuning, last.run) != (kept.tuning, state.runs):
        return False
    return last.is_failure


def _fall_back(state: State, obs: Observation, kept: Kept) -> State:
    verdict = gather_evidence(state, obs).restate(state.ledger[-1])
    cause = verdict.finding
    verb = "failed after it was kept" if kept.proof else "failed"
    verb = "stopped paying" if cause.reason is Reason.REGRESSED else verb
    message = (
        f"{kept.tuning.describe()} {verb}, and gave way to {kept.fallbacks[0].describe()}: "
        f"{cause.message.rstrip('.')}."
    )
    state = set_kept(state, obs, build_kept(kept.fallbacks, obs.deployment.own))
    state = add_blame(state, state.ledger[-1])
    if find_running(state, obs.unit) != find_kept(state, obs):
        state = transition(state, "forget_restart")
    outcome = Outcome(replace(cause, message=message), False, verdict)
    return close_run(publish_verdicts(state, (verdict,)), obs, outcome)
