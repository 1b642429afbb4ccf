"""The shape of status.json and of a run's record. Fields are added, never renamed or removed."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from jetspec.core.facts import Board
from jetspec.core.ledger.conditions import Value
from jetspec.core.state.effects import Phase
from jetspec.core.verdict.measurement import RunSummary
from jetspec.core.verdict.result import Comparison, SideSummary


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, json_schema_serialization_defaults_required=True)


class Note(_Part):
    reason: str
    message: str
    hint: str | None = None


class ConfigStatus(_Part):
    sha256: str | None = Field(description="Of the file's bytes as last read.")
    valid: bool
    error: str | None
    path: str | None = Field(default=None, description="The file that the agent reads.")


class Condition(_Part):
    status: bool
    reason: str
    since: str


class Conditions(_Part):
    Serving: Condition = Field(description="vLLM generates tokens.")
    InSync: Condition = Field(description="vLLM runs as the file asks.")
    Verified: Condition = Field(description="What runs was measured, and the verdict still holds.")


class DeviceStatus(_Part):
    board: Board
    l4t: str | None
    power_mode: str | None
    memory_available_gib: float | None


class ServiceStatus(_Part):
    unit: str
    model: str | None
    vllm_version: str | None
    gpu_memory_utilization: float | None
    speculative_config: dict[str, Any] | None
    kv_cache_tokens: int | None


class Trying(_Part):
    purpose: Literal["baseline", "speculate", "apply"]
    speculative_config: dict[str, Any] | None
    gpu_memory_utilization: float | None
    predicted_throughput_gain: float | None


class ProgressStatus(_Part):
    step: str
    done: int | None = Field(description="Requests, or bytes of a download.")
    total: int | None
    trial: Trying | None = Field(description="The candidate on trial.")
    attempts: int = Field(description="Candidates that this run has finished with.")
    seconds_left: int | None = Field(default=None, description="Of this measurement or start.")


@dataclass(frozen=True, kw_only=True)
class VerificationStatus(Comparison):
    """A verdict's figures, with the command that they are of and when it was measured."""

    verified_at: str
    verified_at_unix: int
    stale: Annotated[bool, Field(description="The power mode has changed since.")]
    speculative_config: dict[str, Any] | None
    gpu_memory_utilization: float | None


class LiveStatus(_Part):
    since_unix: int = Field(description="When the command was first kept.")
    requests: int
    tokens: int
    tpot_ms: float | None = Field(description="The mean time per output token.")
    acceptance_rate: float | None
    tokens_per_step: float | None
    gain: float | None = Field(description="Of whole requests, over no speculation; 0.5 is +50%.")
    seconds_saved: float | None = Field(description="Of the clients' waiting; negative if lost.")


class ChangeRecord(_Part):
    name: str = Field(description="A key of the file, or another condition such as vllm_version.")
    before: Value
    after: Value = Field(description="Both are null for a table, a file or a command.")


class RunStatus(_Part):
    id: int
    restarts: int
    max_restarts: int
    inherited_restarts: int = Field(description="Of runs that it cut short; they count too.")
    changes: list[ChangeRecord] = Field(description="Why it began. Empty for a unit's first run.")


class Status(_Part):
    schema_version: Literal[1] = 1
    updated_at: str = Field(description="When the file was written, in UTC.")
    updated_at_unix: int = Field(description="The same, in seconds.")
    observed_at_unix: float = Field(description="When the inputs behind this status were read.")
    generation: int = Field(description="Rises with the file, the prompts, the unit or a retry.")
    phase: Phase = Field(description="What jetspec is doing.")
    health: Literal[0, 1, 2] = Field(description="0 as asked, 1 not as asked, 2 vLLM is down.")
    serving: Literal[0, 1] = Field(description="1 while vLLM answers.")
    reason: str = Field(description="A stable name for the outcome. Releases may add names.")
    message: str = Field(description="One sentence, with the numbers.")
    hint: str | None = Field(description="What the operator can do.")
    config: ConfigStatus = Field(description="The desired-state file.")
    conditions: Conditions = Field(description="Three answers, each with the time it last changed.")
    device: DeviceStatus = Field(description="The board.")
    service: ServiceStatus = Field(description="What runs now.")
    run: RunStatus | None = Field(description="The latest run, as `jetspec history` numbers it.")
    progress: ProgressStatus | None = Field(description="The work under way.")
    verification: VerificationStatus | None = Field(
        description="The measurement that explains what runs or, after a rejection, the rejected."
    )
    baseline: SideSummary | None = Field(
        default=None, description="With no verification: what the run measured before it refused."
    )
    live: LiveStatus | None = Field(
        default=None, description="What the kept command has served to clients."
    )
    warnings: list[Note] = Field(description="What is worth knowing and stops nothing.")
    restarts_total: int = Field(description="Restarts of vLLM that jetspec has caused.")
    outage_seconds_total: float = Field(description="The time that they took.")


class AttemptRecord(Trying):
    reason: str
    message: str
    log_line: str | None
    recalled: bool
    verification: VerificationStatus | None


class MeasurementRecord(_Part):
    role: Literal["plain", "incumbent", "candidate", "repeat"]
    speculative_config: dict[str, Any] | None
    gpu_memory_utilization: float | None
    measured_at: str
    vllm_version: str | None
    runs: list[RunSummary] = Field(min_length=1)
    tokens_per_step: float | None


class RunRecord(_Part):
    schema_version: Literal[1] = 1
    id: int
    unit: str
    started_at: str
    ended_at: str | None
    model: str | None
    vllm_version: str | None
    restarts: int
    outcome: Note | None
    attempts: list[AttemptRecord]
    changes: list[ChangeRecord] = []
    measurements: list[MeasurementRecord] = []
