"""Bring what earlier releases stored up to the present format, as it is loaded.

No other module knows of an earlier format. Each `migrate_*` function takes a document's data and
its format version, and applies one step for each format since.

Format 1 stored a hash where later formats name each condition. A hash cannot be read back, so it
first stands in as a "command" that matches none. `name_conditions` then replaces each hash that
the agent's first observation reproduces.
"""

import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from jetspec.config.files import open_regular, open_text
from jetspec.config.prompts import MAX_BYTES, hash_prompts_file
from jetspec.core.ledger.conditions import (
    CHOICE,
    FIELDS,
    MEASUREMENT,
    RUN,
    SERVER,
    THRESHOLDS,
    TIMEOUTS,
    Conditions,
    complete,
    pick,
)
from jetspec.core.ledger.entries import Entry, Verdict
from jetspec.core.state.model import Identity, Kept, State
from jetspec.core.state.observation import Observation, read_conditions
from jetspec.core.usage import Usage, add_usage
from jetspec.reasons import Refusal
from jetspec.tuning import Tuning, digest

FORMAT_VERSION = 3

Json = dict[str, Any]

_HASH = "format 1: "
_TIMED_OUT = ("StartTimeout", "TrialTimeout")
_REJECTED = ("NoGain", "LoadRegression", "BadOutput")


def migrate_state(state: Json, version: int) -> Json:
    if version < 2:
        state = _state_to_2(state)
    if version < 3:
        state = _state_to_3(state)
    return state


def migrate_config(stored: Json, version: int, state_dir: Path) -> Json:
    """Migrate the last valid settings, and tie their sample of prompts to its file."""
    if version < 2:
        stored = {**stored, "config": stored["desired"]}
    if version < 3 and (named := stored["config"]["workload"]["prompts"]):
        if sum(len(json.dumps(each.get("request"))) for each in stored["prompts"]) > 4 << 20:
            # Format 2 set no limit on request fields, and so many get the agent killed.
            return {**stored, "prompts": None}
        with suppress(Refusal, OSError):
            if _is_source_of(Path(named), stored["prompts"], state_dir):
                stored = {**stored, "prompts_file_hash": hash_prompts_file(Path(named))}
    return stored


def _is_source_of(path: Path, sample: list[Json], state_dir: Path) -> bool:
    """Whether a prompts file is as the earlier agent read it, which stored no hash of it.

    That agent saved its state on each edit that it saw, so the file must be no newer. It also
    saw edits that it refused, so a stretch of each sampled question must still be in the file.
    """
    saved = (state_dir / name for name in ("desired.json", "state.json"))
    if path.stat().st_ctime_ns > max(each.stat().st_mtime_ns for each in saved if each.exists()):
        return False
    questions = (prompt["messages"][-1]["content"] for prompt in sample)
    # Letters, digits and spaces are spelt the same in every format.
    texts = (re.findall(r"[A-Za-z0-9 ]+", each) for each in questions if isinstance(each, str))
    missing = {max(runs, key=len).strip() for runs in texts if runs}
    with open_regular(path, MAX_BYTES, "") as raw, open_text(raw, "replace") as file:
        while missing and (chunk := file.read(1 << 20) + file.readline()):
            missing = {run for run in missing if run not in chunk}
    return not missing


def migrate_record(record: Json, version: int) -> Json:
    """Migrate the record in a drop-in, from which a lost state is rebuilt."""
    if version < 2:
        record = {"basis": "", **record, "kept": _kept_to_2(record["kept"])}
    if "format_1" in record["kept"]["conditions"]:
        # The other conditions are then taken to be the present ones.
        record["kept"]["conditions"] = {"speculation.enabled": True}
    return record


def _state_to_3(old: Json) -> Json:
    activity = old["activity"]
    if activity["kind"] == "trial":
        activity = {"kind": "trial", "intent": activity["intent"], "trial": activity}
    state: Json = _verdicts_to_3(_hashes_to_3({**old, "activity": activity}))
    if proof := state["kept"] and state["kept"]["proof"]:
        _add_lengths(proof, state["ledger"])
    return {**state, "ledger": [*map(_entry_to_3, state["ledger"])]}


def _add_lengths(proof: Json, ledger: list[Json]) -> None:
    """Give a proof's counters the context and batch of its trial, which only its slices had."""
    counts = proof["verification"] and proof["verification"]["acceptance"]
    measured = [e.get("measurement") or {} for e in ledger if e["number"] in proof["entries"]]
    if counts and measured and (slices := measured[-1].get("slices")):
        total = add_usage(Usage(*each) for each in slices)
        counts["prompt_tokens"] = total.prompt_tokens * counts["requests"] / max(total.requests, 1)
        steps = counts["generated_tokens"] - counts["accepted_tokens"]
        counts["iterations"] = steps / total.batch


def _entry_to_3(entry: Json) -> Json:
    """Drop a verdict of format 1. A pass is derived again, and a rejection becomes a failure."""
    verdict, measurement = entry.get("verdict"), entry.get("measurement")
    entry = {key: value for key, value in entry.items() if key != "verification"}
    conditions = dict(entry["conditions"])
    if verdict and verdict["finding"]["reason"] in _REJECTED:
        return {**entry, "problem": verdict["finding"], "verification": verdict["verification"]}
    if measurement and FIELDS in conditions and not measurement.get("has_fields"):
        conditions[FIELDS] = ""  # Format 1 sent the prompts without their request fields.
    return {**entry, "conditions": {k: v for k, v in conditions.items() if k not in THRESHOLDS}}


def _verdicts_to_3(value: Any) -> Any:
    """Give every verdict the shape of the published one."""
    if isinstance(value, list):
        return [_verdicts_to_3(each) for each in value]
    if not isinstance(value, dict):
        return value
    value = {key: _verdicts_to_3(each) for key, each in value.items()}
    old = value.get("verification")
    if not (isinstance(old, dict) and isinstance(old.get("baseline"), list)):
        return value
    new = {
        **old,
        "baseline": {"runs": old["baseline"], "kv_cache_tokens": value["kv_cache_tokens_before"]},
        "candidate": {"runs": old["candidate"], "kv_cache_tokens": value["kv_cache_tokens_after"]},
        "gain_per_kind": {e["kind"]: e["throughput_gain"] for e in old["gain_per_kind"]},
        "gain_per_concurrency": {str(e["concurrency"]): e["throughput_gain"] for e in old["loads"]},
    }
    if counts := old["acceptance"]:
        drafts, positions = counts["drafts"], counts["accepted_per_position"]
        new["acceptance_rate"] = round(counts["accepted_tokens"] / (counts["draft_tokens"] or 1), 4)
        new["acceptance_per_position"] = [round(n / drafts, 4) for n in positions if drafts]
    if incumbent := old.get("incumbent"):
        new["incumbent"] = {**incumbent, "speculative_config": incumbent["tuning"]["speculative"]}
    return {**value, "verification": new}


def _hashes_to_3(data: Any) -> Any:
    if isinstance(data, list):
        return [*map(_hashes_to_3, data)]
    if not isinstance(data, dict):
        return data
    found = {key: _hashes_to_3(value) for key, value in data.items() if key != "format_1"}
    return {**found, "command": _HASH + data["format_1"]} if "format_1" in data else found


def _state_to_2(old: Json) -> Json:
    run, kept, blamed = old["run"], old["kept"], old["blamed"]
    proof = kept and kept["proof"]
    this_run = [each for each in run["attempts"] if not each["recalled"]] if run else []
    earlier = [each for each in (proof, *old["remembered"], blamed) if each]
    attempts = {_identify(each): (each, 0) for each in earlier}
    attempts |= {_identify(each): (each, run["id"]) for each in this_run}
    baselines = [_baseline_to_2(old["baseline"])] if old["baseline"] else []
    numbers = {key: number for number, key in enumerate(attempts, len(baselines) + 1)}

    def to_verdict(attempt: Json | None) -> Json | None:
        return attempt and _verdict_to_2(attempt, numbers.get(_identify(attempt), 0))

    entries = [_entry_to_2(each, n, numbers[key]) for key, (each, n) in attempts.items()]
    return {
        **old,
        "kept": kept and {**kept, **_kept_to_2(kept), "proof": to_verdict(proof)},
        "ledger": baselines + entries,
        "run": run
        and {
            **run,
            "conditions": {"format_1": run["key"], **_name_server(run["identity"])},
            "verdicts": [*map(to_verdict, run["attempts"])],
            "outcome": run["outcome"]
            and {**run["outcome"], "verdict": to_verdict(run["outcome"]["attempt"])},
        },
        "activity": _activity_to_2(old),
        "survived_boot": old["steady"],
    }


def _kept_to_2(old: Json) -> Json:
    return {
        "tuning": old["tuning"],
        "fallbacks": [old["fallback"]] if old["fallback"] else [],
        "conditions": {"format_1": old["goal"]} if old["goal"] else {},
    }


def _verdict_to_2(attempt: Json, number: int) -> Json:
    return {**attempt, "conditions": _hash_conditions(attempt), "entries": [number]}


def _entry_to_2(attempt: Json, run: int, number: int) -> Json:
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
        "verdict": _verdict_to_2(attempt, number),
    }


def _baseline_to_2(old: Json) -> Json:
    candidate = {"tuning": {}, "purpose": "baseline"}
    conditions = {"format_1": old["fingerprint"]}
    return {**old, "number": 1, "candidate": candidate, "conditions": conditions}


def _activity_to_2(old: Json) -> Json:
    if old["trial"]:
        return {**old["trial"], "kind": "trial", "intent": old["move"]}
    if old["stranded"]:
        return {"kind": "down", "finding": old["stranded"], "intent": old["move"]}
    return {"kind": "away", "intent": old["move"]} if old["displaced"] else {"kind": "resting"}


def _identify(attempt: Json) -> str:
    """Name an attempt. It is stored in several places, where only these two fields may differ."""
    return digest({key: v for key, v in attempt.items() if key not in ("recalled", "context")})


def _name_server(identity: Json | None) -> Json:
    return {"model": identity["model"], "vllm_version": identity["version"]} if identity else {}


def _hash_conditions(attempt: Json) -> Json:
    """Return its hash as conditions. A kept command's failure had none until another served."""
    timed_out = attempt["finding"]["reason"] in _TIMED_OUT
    found = f"{attempt['context']} {attempt['timeouts']}" if timed_out else attempt["context"]
    return {"format_1": found} if attempt["context"] else {}


def name_conditions(state: State, obs: Observation) -> State:
    """Finish a loaded state's migration with the first observation that has the settings."""
    present, hashes = read_conditions(obs, state.identity), _list_hashes(obs, state.identity)

    def name(conditions: Conditions, also: tuple[str, ...] = ()) -> Conditions:
        # Up to format 2, credentials and log settings counted as part of the command.
        if conditions.get("command") == obs.deployment.source_digest:
            return {**conditions, "command": present["command"]}
        names = hashes.get(_find_hash(conditions) or "")
        return {**conditions, **pick(present, names + also)} if names else conditions

    def name_verdict(verdict: Verdict) -> Verdict:
        return replace(verdict, conditions=name(verdict.conditions))

    def name_entry(entry: Entry) -> Entry:
        if (
            entry.candidate.purpose == "baseline"
            and entry.measurement
            and _find_hash(entry.conditions)
        ):
            return _name_baseline(entry, obs, state.identity, present)
        is_rejection = bool(entry.problem and entry.measurement)
        return replace(entry, conditions=name(entry.conditions, THRESHOLDS * is_rejection))

    state = replace(state, ledger=tuple(map(name_entry, state.ledger)))
    if run := state.run:
        conditions, verdicts = name(run.conditions), tuple(map(name_verdict, run.verdicts))
        if _find_hash(conditions):  # Something has changed, and the hash cannot say what.
            conditions, state = {}, replace(state, reopen_for="settings")
        state = replace(state, run=replace(run, conditions=conditions, verdicts=verdicts))
    if (kept := state.kept) and kept.conditions:
        conditions, proof = name(kept.conditions), kept.proof and name_verdict(kept.proof)
        if _find_hash(kept.conditions) and not _find_hash(conditions):
            kept = _fall_back_to_asked_share(kept, obs)
        conditions = {} if _find_hash(conditions) else complete(conditions, present, CHOICE)
        state = replace(state, kept=replace(kept, conditions=conditions, proof=proof))
    return state


def _find_hash(conditions: Conditions) -> str | None:
    command = str(conditions.get("command"))
    return command.removeprefix(_HASH) if command.startswith(_HASH) else None


def _fall_back_to_asked_share(kept: Kept, obs: Observation) -> Kept:
    """Format 1 fell back to the unit's own share, whatever share was asked for."""
    asked = Tuning(None, obs.config.memory.gpu_memory_utilization)
    if asked.share is None or asked in kept.fallbacks:
        return kept
    return replace(kept, fallbacks=(asked, *kept.fallbacks))


def _name_baseline(
    entry: Entry, obs: Observation, identity: Identity | None, present: Conditions
) -> Entry:
    """A baseline's hash also covers its speculation and power mode, which were not stored."""
    mode, server = obs.device.power_mode, identity and (identity.model, identity.version)
    for tuning in (Tuning(None, obs.deployment.own.share), obs.deployment.own):
        found = digest(_hash_workload(obs), server, mode, tuning.speculative)
        if _find_hash(entry.conditions) == found:
            candidate = replace(entry.candidate, tuning=tuning)
            conditions = {**pick(present, MEASUREMENT), FIELDS: ""}
            return replace(entry, candidate=candidate, conditions=conditions, power_mode=mode)
    return entry


def _list_hashes(obs: Observation, identity: Identity | None) -> dict[str, tuple[str, ...]]:
    """Return format 1's hashes of the present conditions, with the names that each stood for."""
    service, speculation = obs.config.service, obs.config.speculation
    memory, verify = obs.config.memory, obs.config.verify
    keys = {"enabled", "method", "model", "num_speculative_tokens", "extra"}
    request = digest(
        speculation.model_dump(include=keys) if speculation.enabled else None,
        speculation.enabled,
        (memory.gpu_memory_utilization, memory.stated_reserve),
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
        run: tuple(name for name in RUN if name not in SERVER),
    }


def _hash_workload(obs: Observation) -> str:
    workload = obs.config.workload
    return digest(
        obs.deployment.source_digest,
        (workload.concurrency, workload.output_tokens, workload.request, obs.prompts_digest),
        obs.config.verify.load_concurrency,
    )
