"""Which command is kept. Nothing outside this file changes it.

`choose_kept` derives it from a run's verdicts. `review_kept` takes it away for what needs no
verdict, and must count even while no run may work: a failure, a release, or a lost drop-in.
"""

from collections.abc import Iterable
from dataclasses import replace

from jetspec.core.ledger.conditions import CHOICE, SHARE, SPECULATION, holds, pick
from jetspec.core.ledger.entries import Candidate, Verdict
from jetspec.core.run.search import find_winner
from jetspec.core.run.situation import Situation
from jetspec.core.state.model import Kept, Outcome, State, update_live
from jetspec.core.state.observation import Observation
from jetspec.core.state.recording import close_run, gather_evidence, publish_verdicts
from jetspec.core.unit.activity import end_trial, find_kept, find_running, runs_kept, transition
from jetspec.core.unit.tracking import add_blame
from jetspec.reasons import Finding, Reason
from jetspec.tuning import Tuning

DROP_IN_LOST = "drop_in"
MOST_CHOICES = 4


def choose_kept(
    situation: Situation, verdicts: list[Verdict], is_final: bool = True
) -> Kept | None:
    """Return the best command that has passed and is in force, or else what may stay.

    `is_final`: no more trials are coming, so a doubt counts against a command.
    """
    if situation.config.speculation.enabled is False:
        situation = replace(situation, kept=_switch_off(situation))
    if rejection := _find_rejection(situation, verdicts, is_final):
        situation = replace(situation, kept=_drop(situation, rejection))
    in_force = [each for each in verdicts if is_in_force(situation, each.tuning)]
    winner = find_winner(in_force, situation.config.verify)
    if winner is None:
        return situation.kept
    if winner.candidate.purpose == "apply":
        return _keep_applied(situation, winner)
    return _keep_winner(situation, winner, is_final)


def confirm_choice(situation: Situation) -> Verdict | None:
    """Return the proof of the kept command, if an earlier run chose it under these conditions."""
    kept, evidence = situation.kept, situation.evidence
    if not (kept and kept.conditions and kept.tuning.speculative) or evidence.list_this_run():
        return None
    if not holds(kept.conditions, evidence.present):
        return None
    # With the state lost, the drop-in's word is all there is.
    earlier = Verdict(
        Candidate(kept.tuning, "speculate"), Finding(Reason.PASSED, "it was proven earlier")
    )
    return replace(kept.proof or earlier, recalled=True)


def find_carried(situation: Situation) -> Tuning | None:
    """Return what an earlier run proved for this model and [speculation], at today's share."""
    choice, evidence, own = situation.choice, situation.evidence, situation.own
    if choice is None or not holds(pick(choice.conditions, SPECULATION), evidence.present):
        return None
    commands = (choice.tuning, *choice.fallbacks)
    if all(each.speculative != own.speculative for each in commands):
        return None  # The unit has new speculation of its own, which it was never set beside.
    same_share = own in commands and holds(pick(choice.conditions, SHARE), evidence.present)
    return choice.tuning if same_share else _move_to_share(situation, choice.tuning)


def _move_to_share(situation: Situation, tuning: Tuning) -> Tuning:
    """Give it today's share, or a higher one that served if that left too small a KV cache."""
    evidence, derived = situation.evidence, situation.shares.apply_to(tuning)
    least, most = derived.share or 0, situation.shares.plain.share or 0
    entries = [
        entry
        for entry in reversed(evidence.ledger)
        if least <= (entry.tuning.share or 0) <= most
        and holds(pick(entry.conditions, ("model",)), evidence.present)
    ]
    if not any(entry.failure and entry.failure.remedy == "raise" for entry in entries):
        return derived
    served = (e for e in entries if e.measurement and e.tuning.speculative == tuning.speculative)
    return next((entry.tuning for entry in served), derived)


def has_asked_share(situation: Situation) -> bool:
    """The kept command has the file's share, or one that a search adjusted from it to fit."""
    kept, tuning = situation.kept, situation.kept_tuning
    is_adjusted = kept and pick(kept.conditions, SHARE) == pick(situation.evidence.present, SHARE)
    return bool(is_adjusted) or tuning == situation.shares.apply_to(tuning)


def is_in_force(situation: Situation, tuning: Tuning) -> bool:
    """It is kept, or this run has measured it and it runs or ran before: it needs no new trial."""
    entries = situation.evidence.list_this_run()
    is_measured = any(entry.measurement and entry.tuning == tuning for entry in entries)
    is_at_hand = is_measured and tuning in (situation.running, situation.incumbent)
    return is_at_hand or tuning == situation.kept_tuning


def _find_rejection(
    situation: Situation, verdicts: list[Verdict], is_final: bool
) -> Verdict | None:
    """Return a verdict against the kept command: one of these, or else the ledger's."""
    tuning, config = situation.kept_tuning, situation.config
    # A search's verdict may only say that it lost to another command.
    found = [each for each in verdicts if each.tuning == tuning]
    found = [v for v in found if v.candidate.purpose == "apply" or v.is_acceptable(config.verify)]
    judged = situation.kept and config.speculation.enabled and situation.evidence.judge(tuning)
    verdict = next(iter(found), judged or None)
    if verdict is None or (verdict.finding.reason is Reason.INCONCLUSIVE and not is_final):
        return None
    return verdict if verdict.rejects(config.verify) else None


def _drop(situation: Situation, rejection: Verdict) -> Kept | None:
    kept, own = situation.kept, situation.own
    if kept is None:
        return None
    if rejection.candidate.purpose != "apply" and kept.tuning.speculative == own.speculative:
        # The unit's own speculation is not jetspec's to remove, though it has no proof now.
        return _build_kept([kept.tuning, own], own)
    # The last resort, after the unit's own command, is only for a failure to serve.
    count = kept.fallbacks.index(own) + 1 if own in kept.fallbacks else len(kept.fallbacks)
    return _build_kept(kept.fallbacks[:count], own) if count else kept


def _switch_off(situation: Situation) -> Kept | None:
    """Keep the plain command at once, with no proof: this is the operator's way out of trouble."""
    served, own, evidence = situation.kept_tuning, situation.own, situation.evidence
    plain = [
        tuning
        for tuning in (situation.shares.plain, Tuning(None, own.share))
        if not ((verdict := evidence.judge_applied(tuning)) and verdict.rejects(evidence.verify))
    ]
    if served.speculative is None or not plain:
        return situation.kept
    # Some of vLLM's flags need speculation, and then only a command that has it will start.
    return _build_kept([*plain, served, *([own] if own.speculative else [])], own)


def _keep_winner(situation: Situation, winner: Verdict, is_final: bool) -> Kept:
    """A command that ran before is marked as chosen only once the search from it has ended."""
    kept, chosen = situation.kept, pick(situation.evidence.present, CHOICE)
    if winner.tuning == situation.own and not (kept and kept.tuning == winner.tuning):
        kept = Kept(situation.own, is_own=True)
    if kept is None or kept.tuning != winner.tuning:
        kept = Kept(winner.tuning, _list_fallbacks(situation, winner.tuning), chosen)
    return replace(kept, proof=winner, conditions=chosen if is_final else kept.conditions)


def _keep_applied(situation: Situation, verdict: Verdict) -> Kept | None:
    own, old, tuning = situation.own, situation.kept, verdict.tuning
    if old and tuning.speculative not in (None, own.speculative):
        # Only the share has moved, so the earlier proof of its speed goes with it.
        proof = old.proof and replace(old.proof, candidate=Candidate(tuning, "speculate"))
        conditions = {**old.conditions, **pick(situation.evidence.present, SHARE)}
        return Kept(tuning, _list_fallbacks(situation, tuning), conditions, proof)
    # It falls back only to the unit's own share, so speculation that is off stays off.
    kept = _build_kept([tuning, Tuning(tuning.speculative, own.share)], own)
    return kept and replace(kept, proof=verdict)


def _list_fallbacks(situation: Situation, tuning: Tuning) -> tuple[Tuning, ...]:
    own, shares = situation.own, situation.shares
    commands = [shares.as_unit_has_it, own, *([shares.plain] if own.speculative else [])]
    return tuple({each.token: each for each in commands if each != tuning}.values())


def _build_kept(commands: Iterable[Tuning], own: Tuning) -> Kept | None:
    """Keep the first command, and fall back on the others. The unit's own alone needs no record."""
    first, *rest = {tuning.token: tuning for tuning in commands}.values()
    return None if first == own and not rest else Kept(first, tuple(rest), is_own=first == own)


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
        return fall_back(state, obs)
    if _started_without_drop_in(state, obs, kept) and (on_disk or not kept.written):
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
    """Have the drop-in written again if it was damaged, or went with the package."""
    if state.kept is None or not (obs.reinstalled or (obs.unit.orphaned and obs.unit.kept)):
        return state
    if state.run and state.run.conditions.get("unit_files", obs.unit.files) != obs.unit.files:
        return set_kept(state, obs, None, restart=False)
    return replace(state, kept=replace(state.kept, written=False))


def fall_back(state: State, obs: Observation) -> State:
    """Keep the first fallback, and end the run on the failure that the ledger ends with."""
    kept, verdict = state.kept, gather_evidence(state, obs).restate(state.ledger[-1])
    assert kept is not None
    cause, fallback = verdict.finding, kept.fallbacks[0]
    verb = "failed after it was kept" if kept.proof else "failed"
    verb = "stopped being faster" if cause.reason is Reason.REGRESSED else verb
    message = (
        f"{kept.tuning.describe(fallback)} {verb}, and was replaced by "
        f"{fallback.describe(kept.tuning)}: {cause.message.rstrip('.')}."
    )
    state = set_kept(state, obs, _build_kept(kept.fallbacks, obs.deployment.own))
    state = add_blame(state, state.ledger[-1])
    if not runs_kept(state, obs):
        state = transition(state, "forget_restart")
    outcome = Outcome(replace(cause, message=message), False, verdict)
    return close_run(publish_verdicts(state, (verdict,)), obs, outcome)


def set_kept(state: State, obs: Observation, kept: Kept | None, restart: bool = True) -> State:
    """`restart=False` leaves what runs alone until someone else restarts the unit."""
    before, old = find_kept(state, obs), state.kept
    if kept and old and (kept.tuning, kept.is_own) == (old.tuning, old.is_own):
        kept = replace(kept, written=kept.written or old.written)
    if old and (kept is None or (kept.tuning, kept.conditions) != (old.tuning, old.conditions)):
        # It may be wanted again after an edit, so the latest choice for each model is remembered.
        models = [each.conditions.get("model") for each in state.choices]
        latest = [each for at, each in enumerate(state.choices) if models.index(models[at]) == at]
        state = replace(state, earlier_choices=tuple(latest[:MOST_CHOICES]))
    state = replace(state, kept=kept)
    if find_kept(state, obs) == before:
        return state
    state = update_live(replace(state, survived_boot=True, boots_lost=0), deaths=())
    return transition(state, "leave") if restart and not runs_kept(state, obs) else state


def _started_without_drop_in(state: State, obs: Observation, kept: Kept) -> bool:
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
