"""What `jetspec bench --json` prints, and `--compare` reads back."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from jetspec.config.files import decode_text, open_regular
from jetspec.core.verdict.measurement import Measurement, RunSummary
from jetspec.core.verdict.result import Verification
from jetspec.reasons import Finding, Reason, Refusal

LIMIT = 8 << 20
HINT = "Save a baseline with `jetspec bench --json > OLD.json`."


@dataclass(frozen=True)
class BenchDocument:
    runs: tuple[RunSummary, ...]
    schema_version: int = 1
    model: str | None = None
    vllm_version: str | None = None
    speculating: bool | None = None
    acceptance_rate: float | None = None
    warnings: tuple[Finding, ...] = ()
    verification: Verification | None = None
    measurement: Measurement | None = None
    """Every request's timing, which a later comparison is paired with."""

    @property
    def baseline(self) -> Measurement:
        return self.measurement or Measurement(tuple(sorted(self.runs, key=_get_concurrency)))


def format_document(document: BenchDocument) -> str:
    return TypeAdapter(BenchDocument).dump_json(document, indent=2).decode()


def read_document(path: Path) -> BenchDocument:
    with open_regular(path, LIMIT, HINT) as file:
        data = file.read()
    try:
        values = json.loads(decode_text(data), parse_constant=str)
        if isinstance(values, dict):
            values.pop("verification", None)  # It is of another comparison.
        document = TypeAdapter(BenchDocument).validate_python(values)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the top"
        raise _refuse(path, f"at {where}, {first['msg'].lower()}") from error
    except (ValueError, RecursionError) as error:
        raise _refuse(path, "it is not JSON") from error
    if fault := _find_fault(document):
        raise _refuse(path, fault)
    return document


def _get_concurrency(run: RunSummary) -> int:
    return run.concurrency


def _find_fault(document: BenchDocument) -> str | None:
    if document.schema_version != 1:
        return f"its schema_version is {document.schema_version}, not 1"
    baseline = document.baseline
    if not baseline.runs or baseline.runs[0].concurrency != 1:
        return "it has no run at concurrency 1"
    for run in baseline.runs:
        if not 0 < run.throughput_tok_s < math.inf or not 0 <= run.tpot_ms_p50 < math.inf:
            return f"its figures at concurrency {run.concurrency} are not positive numbers"
    for level in baseline.levels:
        size = len(baseline.prompts) if level.concurrency == 1 else level.concurrency
        if any(len(each) != size for each in level.rounds) or not size:
            return f"a round at concurrency {level.concurrency} is incomplete"
        if not all(0 <= s.ttft <= s.latency < math.inf for each in level.rounds for s in each):
            return f"a time at concurrency {level.concurrency} is impossible"
    return None if len(baseline.kinds) == len(baseline.prompts) else "a prompt has no kind"


def _refuse(path: Path, fault: str) -> Refusal:
    return Refusal(Reason.BENCHMARK_FAILED, f"{path} is not a saved benchmark: {fault}.", HINT)
