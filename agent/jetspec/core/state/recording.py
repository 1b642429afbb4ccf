"""Writing to the ledger and to the run, and reading the ledger back as evidence."""

from dataclasses import replace
from typing import Any

from jetspec.core.ledger.conditions import (
    MEASUREMENT,
    SERVER,
    TIMEOUTS,
    Conditions,
    holds,
    omit,
    pick,
)
from jetspec.core.ledger.entries import Candidate, Entry, Verdict, add_entry
from jetspec.core.ledger.evidence import Evidence
from jetspec.core.state.model import Kept, Outcome, State, update_run
from jetspec.core.state.observation import Observation, read_conditions
from jetspec.reasons import Reason

_TIMED_OUT = (Reason.START_TIMEOUT, Reason.TRIAL_TIMEOUT)


def gather_evidence(state: State, obs: Observation) -> Evidence:
    present = {**read_conditions(obs, state.identity), "run": state.runs}
    choice, mode = find_choice(state, present), obs.device.power_mode
    proof = choice.proof if choice else None
    return Evidence(state.ledger, present, obs.config.verify, state.runs, mode, proof)


def find_choice(state: State, present: Conditions) -> Kept | None:
    """Return what an earlier run last chose for this model, unless a retry came since."""
    this_run = {entry.number for entry in state.ledger if entry.run == state.runs}
    for choice in state.choices:
        is_earlier = choice.proof is None or this_run.isdisjoint(choice.proof.entries)
        if is_earlier and holds(pick(choice.conditions, ("model", "retry")), present):
            return choice
    return None


def record_entry(state: State, obs: Observation, candidate: Candidate, **facts: Any) -> State:
    """`facts` are the fields of the entry that say what happened."""
    number = state.ledger[-1].number + 1 if state.ledger else 1
    entry = Entry(number, state.runs, candidate, {}, obs.now_unix, obs.device.power_mode, **facts)
    entry = _aim_memory_hint(entry) if obs.deployment.fixed_kv_cache else entry
    present, reason = read_conditions(obs, state.identity), entry.problem and entry.problem.reason
    conditions = pick(present, MEASUREMENT + (TIMEOUTS if reason in _TIMED_OUT else ()))
    if reason in (Reason.BENCHMARK_FAILED, Reason.ASLEEP):
        conditions["run"] = state.runs  # It says nothing of the command, so it is not remembered.
    if entry.while_kept:
        # It may have failed on a new vLLM, which shows itself only when another command serves.
        conditions = omit(conditions, SERVER)
    proofs = [each.proof for each in (state.kept, *state.earlier_choices) if each and each.proof]
    needed = [number for proof in proofs for number in (*proof.entries, *proof.compared_with)]
    ledger = add_entry(state.ledger, replace(entry, conditions=conditions), needed)
    return replace(state, ledger=ledger)


def _aim_memory_hint(entry: Entry) -> Entry:
    """Name the flag that sizes a fixed KV cache, since the share then frees nothing."""
    problem, failure = entry.problem, entry.failure
    if not (problem and failure and failure.remedy in ("lower", "raise")) or failure.fitting_share:
        return entry
    verb = "Lower" if failure.remedy == "lower" else "Raise"
    hint = f"{verb} --kv-cache-memory-bytes in the unit, or lower --max-model-len."
    return replace(entry, problem=replace(problem, hint=hint))


def publish_verdicts(state: State, verdicts: tuple[Verdict, ...]) -> State:
    """Adds them to the run in the order of their entries; a repeat revises the earlier one."""
    if state.run is None:
        return state
    known = {each.entries[:1]: each for each in (*state.run.verdicts, *verdicts)}
    return update_run(state, verdicts=tuple(known[key] for key in sorted(known)))


def close_run(state: State, obs: Observation, outcome: Outcome) -> State:
    if state.run is None:
        return state
    # A vLLM that a trial's start has brought is part of this run, and begins no other.
    server = pick(read_conditions(obs, state.identity), SERVER)
    conditions = {**state.run.conditions, **server}
    if outcome.verdict and not any(name in outcome.verdict.conditions for name in SERVER):
        conditions = omit(conditions, SERVER)
    return update_run(state, outcome=outcome, ended_unix=obs.now_unix, conditions=conditions)
