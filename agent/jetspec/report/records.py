"""Runs and their attempts, as they are published."""

import json
import re
import time
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any, Literal

from jetspec.command.redact import mask_urls
from jetspec.core.ledger.conditions import VERSION, Value
from jetspec.core.ledger.entries import Candidate, Entry, Verdict
from jetspec.core.state.model import Run, State
from jetspec.core.verdict.machine import count_tokens_per_step
from jetspec.core.verdict.result import Comparison
from jetspec.reasons import Finding
from jetspec.report.document import (
    AttemptRecord,
    ChangeRecord,
    MeasurementRecord,
    Note,
    RunRecord,
    Trying,
    VerificationStatus,
)

MOST_TEXT = 700
MOST_NAME = 255
MOST_VALUE = 60
MOST_CHANGES = 8
MOST_CONFIG = 1500
MOST_ENTRIES = 32

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def format_time(unix: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(unix))


def shorten(text: str, most: int = MOST_TEXT) -> str:
    """Cut text to about `most` bytes of JSON, so that the status stays within its size limit."""
    data = _CONTROLS.sub(" ", text).encode(errors="replace")
    # JSON spends two bytes on each of these.
    most -= min(most // 2, data.count(b'"') + data.count(b"\\"))
    return data[:most].decode(errors="ignore") + ("..." if len(data) > most else "")


def build_note(finding: Finding) -> Note:
    hint = finding.hint and shorten(finding.hint)
    message = shorten(mask_urls(finding.message))
    return Note(reason=finding.reason.value, message=message, hint=hint)


def bound_config(config: dict[str, Any] | None) -> dict[str, Any] | None:
    """Return a speculative config fit to publish: a long one is cut down to its main keys."""
    if config is None:
        return None
    if isinstance(model := config.get("model"), str):
        config = {**config, "model": mask_urls(model)}
    # Indented widely, since it sits deep in the status. JSON may hold what UTF-8 cannot.
    text = json.dumps(config, default=str, indent=8, ensure_ascii=False)
    with suppress(UnicodeEncodeError):
        if len(text.encode()) <= MOST_CONFIG:
            return config
    main = {key: config.get(key) for key in ("method", "model", "num_speculative_tokens")}
    return {
        key: shorten(value, MOST_NAME) if isinstance(value, str) else value
        for key, value in main.items()
        if isinstance(value, str) or (isinstance(value, int) and value.bit_length() < 64)
    }


def build_trying(candidate: Candidate) -> Trying:
    return Trying(
        purpose=candidate.purpose,
        speculative_config=bound_config(candidate.tuning.speculative),
        gpu_memory_utilization=candidate.tuning.share,
        predicted_throughput_gain=_round(candidate.predicted_gain),
    )


def build_verification(verdict: Verdict, stale: bool = False) -> VerificationStatus | None:
    """Return a verdict's published figures, cut to the status's size limit."""
    result, tuning = verdict.verification, verdict.tuning
    if result is None:
        return None
    if incumbent := result.incumbent:
        incumbent = replace(
            incumbent, speculative_config=bound_config(incumbent.speculative_config)
        )
    kinds = list(result.gain_per_kind.items())[:MOST_ENTRIES]
    result = replace(
        result,
        incumbent=incumbent,
        gain_per_kind={kind[:40]: gain for kind, gain in kinds},
        acceptance_per_position=result.acceptance_per_position[:MOST_ENTRIES],
    )
    return VerificationStatus(
        **{each.name: getattr(result, each.name) for each in fields(Comparison)},
        verified_at=format_time(verdict.at_unix),
        verified_at_unix=int(verdict.at_unix),
        stale=stale,
        speculative_config=bound_config(tuning.speculative),
        gpu_memory_utilization=tuning.share,
    )


def build_changes(run: Run) -> list[ChangeRecord]:
    def bound(value: Value) -> Value:
        return shorten(mask_urls(value), MOST_VALUE) if isinstance(value, str) else value

    return [
        ChangeRecord(name=each.name, before=bound(each.before), after=bound(each.after))
        for each in run.changes[:MOST_CHANGES]
    ]


def build_record(state: State, run: Run) -> RunRecord:
    identity = state.identity
    model = run.conditions.get("model") if run.outcome else None
    version = run.conditions.get(VERSION) if model else identity and identity.version
    entries = [entry for entry in state.ledger if entry.run == run.id and entry.measurement]
    return RunRecord(
        id=run.id,
        unit=state.unit,
        started_at=format_time(run.started_unix),
        ended_at=None if run.ended_unix is None else format_time(run.ended_unix),
        model=_text(model or (identity and identity.model)),
        vllm_version=_text(version),
        restarts=run.restarts,
        outcome=build_note(run.outcome.finding) if run.outcome else None,
        attempts=[_build_attempt(verdict) for verdict in run.verdicts],
        changes=build_changes(run),
        measurements=[_build_measurement(e, entries[:n]) for n, e in enumerate(entries)],
    )


def _build_measurement(entry: Entry, earlier: list[Entry]) -> MeasurementRecord:
    assert entry.measurement is not None
    role: Literal["plain", "incumbent", "candidate", "repeat"]
    if any(each.tuning == entry.tuning for each in earlier):
        role = "repeat"
    elif entry.candidate.purpose != "baseline":
        role = "candidate"
    else:
        role = "incumbent" if entry.tuning.speculative else "plain"
    return MeasurementRecord(
        role=role,
        speculative_config=bound_config(entry.tuning.speculative),
        gpu_memory_utilization=entry.tuning.share,
        measured_at=format_time(entry.at_unix),
        vllm_version=_text(entry.conditions.get(VERSION)),
        runs=list(entry.measurement.runs),
        tokens_per_step=_round(count_tokens_per_step(entry.measurement)),
    )


def _text(value: object) -> str | None:
    return value if isinstance(value, str) else None


def _build_attempt(verdict: Verdict) -> AttemptRecord:
    line = verdict.failure.line if verdict.failure else None
    return AttemptRecord(
        **dict(build_trying(verdict.candidate)),
        reason=verdict.finding.reason.value,
        message=shorten(mask_urls(verdict.finding.message)),
        log_line=shorten(line) if line else None,
        recalled=verdict.recalled,
        verification=build_verification(verdict),
    )


def _round(value: float | None) -> float | None:
    return None if value is None else round(value, 4)
