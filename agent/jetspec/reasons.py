"""The stable names of outcomes and warnings. They are public: add, never rename."""

from dataclasses import dataclass
from enum import Enum

RETRY_HINT = "Run `jetspec retry` to try it again."
FINAL_PHASES = ("settled", "paused")
"""The agent has done all that it will with its present inputs."""

BETWEEN_STEPS = "Preparing the next step."


class Reason(str, Enum):
    # As asked.
    OBSERVING = "Observing"
    APPLIED = "Applied"
    PASSED = "Passed"
    MARGINAL = "Marginal"

    # Refused, with no restart.
    UNSUPPORTED_BOARD = "UnsupportedBoard"
    WRONG_RUNTIME = "WrongRuntime"
    HIGH_CONCURRENCY = "HighConcurrency"
    PREFILL_BOUND = "PrefillBound"
    LOW_MEMORY = "LowMemory"
    NO_DRAFT = "NoDraft"
    DRAFT_UNAVAILABLE = "DraftUnavailable"
    UNIT_NOT_MANAGEABLE = "UnitNotManageable"
    UNIT_NOT_FOUND = "UnitNotFound"
    INVALID_CONFIG = "InvalidConfig"
    RELEASED = "Released"
    RESTART_LIMIT = "RestartLimit"
    STORAGE_FAILED = "StorageFailed"
    BENCHMARK_FAILED = "BenchmarkFailed"
    REQUEST_PARAMETERS = "RequestParameters"
    NO_METRICS = "NoMetrics"

    # Gone back.
    NO_GAIN = "NoGain"
    LOAD_REGRESSION = "LoadRegression"
    BAD_OUTPUT = "BadOutput"
    OUT_OF_MEMORY = "OutOfMemory"
    CONFIG_REJECTED = "ConfigRejected"
    CRASHED = "Crashed"
    HUNG = "Hung"
    START_TIMEOUT = "StartTimeout"
    NOT_APPLIED = "NotApplied"
    INTERRUPTED = "Interrupted"
    ABORTED = "Aborted"
    TRIAL_TIMEOUT = "TrialTimeout"
    INCONCLUSIVE = "Inconclusive"
    CONTEXT_REDUCED = "ContextReduced"
    REGRESSED = "Regressed"

    # vLLM is down.
    NOT_SERVING = "NotServing"
    UNIT_STOPPED = "UnitStopped"
    REVERT_FAILED = "RevertFailed"

    # vLLM runs, and would not answer a plain client.
    ASLEEP = "Asleep"
    REFUSING = "Refusing"

    # Not settled.
    BUSY = "Busy"
    DEFERRED = "Deferred"
    OUTSIDE_WINDOW = "OutsideWindow"
    UNIT_EDITED = "UnitEdited"
    PREPARING = "Preparing"
    STARTING = "Starting"
    MEASURING = "Measuring"
    PAUSED = "Paused"
    AGENT_STOPPED = "AgentStopped"

    # Only ever warnings.
    POWER_MODE = "PowerMode"
    UNTRIED = "Untried"
    STALE_VERDICT = "StaleVerdict"
    DRAFT_UNCHECKED = "DraftUnchecked"
    DRAFT_WINDOW = "DraftWindow"
    DRAFT_NOT_FETCHED = "DraftNotFetched"
    UNNAMED_CONTAINER = "UnnamedContainer"
    CACHE_NOT_MOUNTED = "CacheNotMounted"
    PULLS_AT_START = "PullsAtStart"
    MISSING_AT_BOOT = "MissingAtBoot"
    UNUSED_DRAFT = "UnusedDraft"
    PROMPTS_SKIPPED = "PromptsSkipped"
    SLOWER = "Slower"
    CACHE_HITS_LOST = "CacheHitsLost"
    ANSWERS_UNCHECKED = "AnswersUnchecked"
    UNSTEADY = "Unsteady"
    OTHER_UNIT = "OtherUnit"
    STATE_REBUILT = "StateRebuilt"


@dataclass(frozen=True)
class Finding:
    """A reason, one sentence with the numbers, and what the operator can do about it."""

    reason: Reason
    message: str
    hint: str | None = None


class Refusal(Exception):
    """Something that jetspec will not do; trying again unchanged cannot help."""

    def __init__(self, reason: Reason, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.finding = Finding(reason, message, hint)
