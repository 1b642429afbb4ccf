"""The migration from format 1, which stored a hash where format 2 names its conditions.

`migrate_state` changes the shape, and leaves each hash in place of the conditions. A hash cannot
be read back, but it can be recognised: whenever the present conditions give the same one,
`name_conditions` writes them in. So a verdict for another workload waits until that returns.
"""

from dataclasses import replace
from typing import Any

from jetspec.core.ledger.conditions import (
    CHOICE,
    FORMAT_1,
    MEASUREMENT,
    RUN,
    THRESHOLDS,
    TIMEOUTS,
    Conditions,
    omit,
    pick,
)
from jetspec.core.ledger.entries import Entry, Ledger, Verdict
from jetspec.core.state.model import Identity, Kept, Run, State
from jetspec.core.state.observation import Observation, read_conditions
from jetspec.tuning import Tuning, digest

Json = dict[str, Any]

_TIMED_OUT = ("StartTimeout", "TrialTimeout")


def migrate_state(old: Json) -> Json:
    run, kept, blamed = old["run"], old["kept"], old["blamed"]
    proof = kept and kept["proof"]
    this_run = [each for each in run["attempts"] if not each["recalled"]] if run else []
    earlier = [each for each in (proof, *old["remembered"], blamed) if each]
    attempts = {_identify(each): (each, 0) for each in earlier}
    attempts |= {_identify(each): (each, run["id"]) for each in this_run}
    baselines = [_migrate_baseline(old["baseline"])] if old["baseline"] else []
    numbers = {key: number for number, key in enumerate(attempts, len(baselines) + 1)}

    def migrate_verdict(attempt: Json | None) -> Json | None:
        return attempt and _migrate_verdict(attempt, numbers.get(_identify(attempt), 0))

    entries = [_migrate_entry(each, n, numbers[key]) for key, (each, n) in attempts.items()]
    return {
        **old,
        "kept": kept and {**kept, **migrate_kept(kept), "proof": migrate_verdict(proof)},
        "ledger": baselines + entries,
        "run": run
        and {
            **run,
            "conditions": {FORMAT_1: run["key"], **_name_server(run["identity"])},
            "verdicts": [*map(migrate_verdict, run["attempts"])],
            "outcome": run["outcome"]
            and {**run["outcome"], "verdict": migrate_verdict(run["outcome"]["attempt"])},
        },
        "activity": _migrate_activity(old),
        "survived_boot": old["steady"],
    }


def migrate_config(old: Json) -> Json:
    return {**old, "config": old["desired"]}


def migrate_kept(old: Json) -> Json:
    """Of the state, or of a drop-in's record."""
    return {
        "tuning": old["tuning"],
        "fallbacks": [old["fallback"]] if old["fallback"] else [],
        "conditions": {FORMAT_1: old["goal"]} if old["goal"] else {},
    }


def name_conditions(
    state: State, obs: Observation
) -> tuple[Ledger, Run | None, Kept | None] | None:
    """None where nothing of format 1 is left."""
    run, kept = state.run, state.kept
    stored: list[Entry | Run | Kept | None] = [*state.ledger, run, kept]
    if not obs.has_config or not any(each and FORMAT_1 in each.conditions for each in stored):
        return None
    present, named = read_conditions(obs, state.identity), _list_hashes(obs, state.identity)

    def name(conditions: Conditions, names: tuple[str, ...] = ()) -> Conditions:
        found = named.get(str(conditions.get(FORMAT_1)))
        if found is None:
            return conditions
        return {**pick(present, found + names), **omit(conditions, (FORMAT_1,))}

    def name_verdict(verdict: Verdict) -> Verdict:
        return replace(verdict, conditions=name(verdict.conditions))

    def name_entry(entry: Entry) -> Entry:
        if entry.candidate.purpose == "baseline" and entry.measurement:
            return _name_baseline(entry, obs, state.identity, present)
        # A stored verdict cannot be derived again, so it holds only for its thresholds.
        return replace(entry, conditions=name(entry.conditions, THRESHOLDS * bool(entry.verdict)))

    if run:
        verdicts = tuple(map(name_verdict, run.verdicts))
        run = replace(run, conditions=name(run.conditions), verdicts=verdicts)
    if kept:
        proof = kept.proof and name_verdict(kept.proof)
        kept = _name_kept(replace(kept, proof=proof), name(kept.conditions), obs)
    return tuple(map(name_entry, state.ledger)), run, kept


def _name_kept(kept: Kept, conditions: Conditions, obs: Observation) -> Kept:
    asked = obs.config.memory.gpu_memory_utilization
    if conditions is kept.conditions:
        return kept
    # Format 1 fell back to the unit's own share, whatever share was asked for.
    first = (Tuning(None, asked),) if asked and Tuning(None, asked) not in kept.fallbacks else ()
    return replace(kept, conditions=conditions, fallbacks=first + kept.fallbacks)


def _name_baseline(
    entry: Entry, obs: Observation, identity: Identity | None, present: Conditions
) -> Entry:
    """Its hash also covers the speculation and the power mode, which were not stored beside it."""
    mode, server = obs.device.power_mode, identity and (identity.model, identity.version)
    for tuning in (Tuning(None, obs.deployment.own.share), obs.deployment.own):
        found = digest(_hash_workload(obs), server, mode, tuning.speculative)
        if entry.conditions.get(FORMAT_1) == found:
            candidate = replace(entry.candidate, tuning=tuning)
            conditions = pick(present, MEASUREMENT)
            return replace(entry, candidate=candidate, conditions=conditions, power_mode=mode)
    return entry


def _list_hashes(obs: Observation, identity: Identity | None) -> dict[str, tuple[str, ...]]:
    """Format 1's hashes of the present conditions, each with the names that it stood for."""
    service, speculation = obs.config.service, obs.config.speculation
    memory, verify = obs.config.memory, obs.config.verify
    keys = {"enabled", "method", "model", "num_speculative_tokens", "extra"}
    request = digest(
        speculation.model_dump(include=keys) if speculation.enabled else None,
        speculation.enabled,
        (memory.gpu_memory_utilization, memory.draft_reserve),
        verify.on_marginal,
    )
    thresholds = (verify.min_throughput_gain, verify.min_tpot_drop, verify.disable_below)
    test = digest(_hash_workload(obs), thresholds, obs.retry)
    timeouts = digest(service.start_timeout, service.trial_timeout)
    context = digest(test, identity and (identity.model, identity.version))
    run = digest(
        request,
        test,
        timeouts,
        (service.unit, service.max_restarts),
        (speculation.force, memory.min_free_gib),
        (obs.unit.files, obs.endpoint_digest, obs.unmanageable is None),
    )
    return {
        context: MEASUREMENT,
        f"{context} {timeouts}": MEASUREMENT + TIMEOUTS,
        digest(request, context): CHOICE,
        run: RUN,
    }


def _hash_workload(obs: Observation) -> str:
    workload = obs.config.workload
    return digest(
        obs.deployment.fingerprint,
        (workload.concurrency, workload.output_tokens, workload.request, obs.prompts_digest),
        obs.config.verify.load_concurrency,
    )


def _identify(attempt: Json) -> str:
    """The same attempt is stored in several places, where only these two fields may differ."""
    return digest({key: v for key, v in attempt.items() if key not in ("recalled", "context")})


def _name_server(identity: Json | None) -> Json:
    return {"model": identity["model"], "vllm_version": identity["version"]} if identity else {}


def _hash_conditions(attempt: Json) -> Json:
    """A kept command's failure had no hash until another command served."""
    timed_out = attempt["finding"]["reason"] in _TIMED_OUT
    found = f"{attempt['context']} {attempt['timeouts']}" if timed_out else attempt["context"]
    return {FORMAT_1: found} if attempt["context"] else {}


def _migrate_verdict(attempt: Json, number: int) -> Json:
    return {**attempt, "conditions": _hash_conditions(attempt), "entries": [number]}


def _migrate_entry(attempt: Json, run: int, number: int) -> Json:
    entry = {**attempt, "number": number, "run": run, "conditions": _hash_conditions(attempt)}
    result = attempt["verification"]
    if result is None:
        if attempt["finding"]["reason"] == "BenchmarkFailed":
            entry["conditions"]["run"] = run
        return {**entry, "problem": attempt["finding"], "while_kept": not attempt["context"]}
    summary = {"runs": result["candidate"], "acceptance": result["acceptance"]}
    return {
        **entry,
        "measurement": {**summary, "prefill_fraction": attempt["prefill_fraction"]},
        "kv_cache_tokens": attempt["kv_cache_tokens_after"],
        "verdict": _migrate_verdict(attempt, number),
    }


def _migrate_baseline(old: Json) -> Json:
    candidate = {"tuning": {}, "purpose": "baseline"}
    return {
        **old,
        "number": 1,
        "candidate": candidate,
        "conditions": {FORMAT_1: old["fingerprint"]},
    }


def _migrate_activity(old: Json) -> Json:
    if old["trial"]:
        return {**old["trial"], "kind": "trial", "intent": old["move"]}
    if old["stranded"]:
        return {"kind": "down", "finding": old["stranded"], "intent": old["move"]}
    return {"kind": "away", "intent": old["move"]} if old["displaced"] else {"kind": "resting"}
