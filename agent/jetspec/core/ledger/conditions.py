"""The named conditions under which something was measured, failed or was chosen.

Whatever is remembered stores the conditions that it depends on, and holds for as long as each of
them has the same value. They are compared name by name, so a status can say which one changed,
and a name that a later release adds cannot make anything earlier out of date.
"""

from collections.abc import Collection
from dataclasses import dataclass

Value = str | bool | int | float | None
Conditions = dict[str, Value]

VERSION = "vllm_version"
FIELDS = "workload.prompts.fields"
SERVER = ("model", VERSION)
"""Known only once vLLM answers. A unit can change them by pulling a new image."""

PROMPTS = ("workload.prompts", FIELDS, "workload.request")
REQUESTS = ("workload.output_tokens", *PROMPTS)
MEASUREMENT = (
    *SERVER,
    "command",
    "retry",
    "workload.concurrency",
    *REQUESTS,
    "verify.load_concurrency",
    "verify.source",
)
"""What a measurement, or a failure, depends on."""

THRESHOLDS = ("verify.min_throughput_gain", "verify.min_tpot_drop", "verify.disable_below")
JUDGING = (*THRESHOLDS, "verify.on_marginal")
"""These change a verdict, and need no new measurement."""

SHARE = ("memory.gpu_memory_utilization", "memory.draft_reserve")
SPECULATION = (
    "speculation.enabled",
    "speculation.method",
    "speculation.model",
    "speculation.num_speculative_tokens",
    "speculation.extra",
)
CHOICE = (*MEASUREMENT, *JUDGING, *SHARE, *SPECULATION)
"""What the choice of a command to keep depends on."""

TIMEOUTS = ("service.start_timeout", "service.trial_timeout")
RUN = (
    *CHOICE,
    *TIMEOUTS,
    "service.unit",
    "service.max_restarts",
    "speculation.force",
    "memory.min_free_gib",
    "unit_files",
    "endpoint",
    "manageable",
)
"""A change in any of these begins a run, which may still end on what is remembered."""

_HASHED = frozenset(
    {"command", "retry", "unit_files", "endpoint"}
    | {"workload.prompts", FIELDS, "workload.request", "speculation.extra"}
)


@dataclass(frozen=True)
class Change:
    name: str
    before: Value = None
    after: Value = None
    """Both are None for a condition that is stored only as a hash."""


def pick(conditions: Conditions, names: Collection[str]) -> Conditions:
    return {name: conditions[name] for name in names if name in conditions}


def omit(conditions: Conditions, names: Collection[str]) -> Conditions:
    return {name: value for name, value in conditions.items() if name not in names}


def list_differences(stored: Conditions, present: Conditions) -> list[str]:
    return [name for name, value in stored.items() if present.get(name, value) != value]


def holds(stored: Conditions, present: Conditions, ignoring: Collection[str] = ()) -> bool:
    return all(name in ignoring for name in list_differences(stored, present))


def list_changes(stored: Conditions, present: Conditions) -> tuple[Change, ...]:
    return tuple(
        Change(name) if name in _HASHED else Change(name, stored[name], present[name])
        for name in list_differences(stored, present)
    )


def complete(stored: Conditions, present: Conditions, names: Collection[str]) -> Conditions:
    """A condition that was not known, or not yet defined, is taken to have been as it is now."""
    missing = [name for name in names if name not in stored and name in present]
    return {**stored, **pick(present, missing)} if missing else stored
