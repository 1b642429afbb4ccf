"""What the benchmark's child process is asked, and what it answers."""

from dataclasses import dataclass

from jetspec.config.model import Prompt, Verify, Workload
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


@dataclass(frozen=True)
class Progress:
    step: str
    done: int
    total: int
    """In requests. It grows when a close call needs more."""

    busy: bool = False


@dataclass(frozen=True)
class MeasureResult:
    measurement: Measurement | None
    problem: Finding | None
