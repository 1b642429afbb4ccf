"""What the benchmark's child process is asked, and what it answers."""

from dataclasses import dataclass, field
from typing import Literal

from jetspec.config.model import Verify, Workload
from jetspec.config.records import Prompt
from jetspec.core.usage import Usage
from jetspec.core.verdict.measurement import Measurement
from jetspec.reasons import Finding
from jetspec.server.client import Endpoint


@dataclass(frozen=True)
class MeasureJob:
    endpoint: Endpoint
    workload: Workload
    verify: Verify
    prompts: tuple[Prompt, ...] | None
    """None: the built-in set."""

    sysroot: str
    tools: bool
    baseline: Measurement | None
    full: bool = False
    """Take the whole sample even if the verdict is clear sooner."""

    soundness_only: bool = False
    """Just enough to judge the answers and notice a slow-down: too little for a baseline."""

    stall_seconds: float = 120
    budget_seconds: float = 900
    """After this long, nothing more is measured to settle a close call or to outlast drift."""

    source: Literal["auto", "benchmark", "traffic"] = "benchmark"
    patience_seconds: float = 0
    """How long other requests may hold the benchmark up, and clients the timing of traffic."""

    seen: tuple[Usage, ...] = ()
    """Slices of this server's traffic that are known already."""

    clients: Usage = field(default_factory=Usage)
    counted: Usage | None = None
    """What clients have sent, and this server's counters when that was last added up."""


@dataclass(frozen=True)
class Progress:
    step: str
    done: int
    total: int
    """In requests, or slices of traffic. It grows when a close call needs more."""

    busy: bool = False
    """Other requests have held it up for too long."""


@dataclass(frozen=True)
class MeasureResult:
    measurement: Measurement | None
    problem: Finding | None
