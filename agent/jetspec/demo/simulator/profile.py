"""How the simulated server behaves: a JSON file, named by JETSPEC_SIM_PROFILE.

Its keys are the fields of `Profile`. It is read again whenever it changes, so a running server
can be made to slow down, hang or crash.

With no profile, ngram, eagle3 and mtp pass, and draft_model gives no gain. `timing` has the formula
for a step's time. A fault's `kind` is one of START_FAULTS or OTHER_FAULTS.
"""

import json
import sys
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, TypeVar

from jetspec.demo.simulator.timing import DraftProfile, Timing

T = TypeVar("T")

START_FAULTS = (
    "share_too_high",
    "engine_budget",
    "cuda_oom",
    "killed",
    "engine_killed",
    "no_cache_blocks",
    "kv_too_small",
    "cpu_kv_negative",
    "memory_profiling",
    "invalid_config",
    "unknown_flag",
    "bad_value",
    "unsupported",
    "quantized_head",
    "missing_draft",
    "gated_draft",
    "vocabulary",
    "crash_on_start",
)
OTHER_FAULTS = (
    "never_ready",
    "ignore_speculation",
    "ignore_sigterm",
    "crash",
    "crash_on_decode",
    "hang",
    "loop",
    "empty",
    "garble",
    "broken_tools",
    "lost_arguments",
    "lost_first_arguments",
    "broken_json",
    "leaked_tools",
    "error",
    "no_cache_hits",
    "metrics_error",
    "asleep",
    "paused",
)
FEATURES = ("cache_hit", "response_format", "adapter", "image")
_SHAPES: dict[str, type] = {"drafts": dict, "faults": list, "starts": list, "version": str}


class ProfileError(Exception):
    pass


_DRAFTS = {
    "ngram": DraftProfile(drafting=0.85, memory=0.0),
    "ngram_gpu": DraftProfile(drafting=0.85, memory=0.0),
    "suffix": DraftProfile(acceptance=0.95, cost=0.04, unseen=0.05, memory=0.0),
    "draft_model": DraftProfile(acceptance=0.7, cost=0.65),
}


@dataclass(frozen=True)
class MemoryProfile:
    total_gib: float = 64.0
    free_share: float = 1.0
    """A start that asks for more fails."""

    least_share: float = 0.1
    """What the weights take; the KV cache gets the rest of the share."""

    tokens_per_gib: int = 8192


@dataclass(frozen=True)
class Fault:
    """It strikes where every one of its conditions holds."""

    kind: str
    when: str = "always"
    """Or "speculating", or "plain"."""

    draft: str | None = None
    """Only with this method or draft model."""

    key: str | None = None
    """Only with this key in --speculative-config."""

    min_depth: int = 0
    min_share: float = 0.0
    starts: list[int] | None = None
    """Only on these starts, counted from 1 in `starts_file`."""

    after_requests: int = 0
    after_seconds: float = 0.0
    past_tokens: int = 0
    min_batch: int = 0
    feature: str | None = None
    """Only on a request that uses it."""

    exit_code: int = 1


@dataclass(frozen=True)
class Profile(Timing):
    noise: float = 0.0
    """The standard deviation of a request's speed, as a share of it."""

    start_seconds: float = 0.0
    stop_seconds: float = 0.0
    version: str = "0.32.0"
    default_share: float = 0.92
    """From 0.34 there is none: vLLM takes what is free."""

    block_size: int = 16
    """Tokens in a block of the prefix cache. A hybrid model has over a thousand."""

    chat_template: bool = True
    reasoning: bool = False
    """Each chat answer opens with a thought of half of `answer_tokens`."""

    vision: bool = False
    answer_tokens: int = 256
    copy: float = 0.85
    """How much of an answer repeats the prompt, while the prompt lasts."""

    drafts: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Fields of `DraftProfile` by method or by draft model; the model's come last."""

    memory: MemoryProfile = field(default_factory=MemoryProfile)
    faults: tuple[Fault, ...] = ()
    starts_file: str | None = None
    """Each start appends its arguments here, as a line of JSON."""

    requests_file: str | None = None
    """The same for the body of each request."""

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(int(part) for part in self.version.split(".")[:2] if part.isdigit())

    def find_draft(self, method: str, model: str | None) -> DraftProfile:
        changes = {**self.drafts.get(method, {}), **self.drafts.get(model or "", {})}
        return replace(_DRAFTS.get(method, DraftProfile()), **changes)


def parse_profile(text: str) -> Profile:
    try:
        profile = _build(Profile, json.loads(text))
    except ValueError as error:
        raise ProfileError(f"it is not JSON: {error}") from error
    if not isinstance(profile.block_size, int) or profile.block_size < 1:
        raise ProfileError(f"block_size is {profile.block_size}; use a whole number of at least 1")
    for changes in profile.drafts.values():
        _build(DraftProfile, changes)
    faults = tuple(_build(Fault, fault) for fault in profile.faults)
    for fault in faults:
        if fault.kind not in START_FAULTS + OTHER_FAULTS:
            kinds = ", ".join(START_FAULTS + OTHER_FAULTS)
            raise ProfileError(f"{fault.kind!r} is not a fault; use one of {kinds}")
        if fault.when not in ("always", "speculating", "plain"):
            raise ProfileError(f"when is {fault.when!r}; use always, speculating or plain")
        if fault.feature not in (None, *FEATURES):
            raise ProfileError(f"feature is {fault.feature!r}; use one of {', '.join(FEATURES)}")
        if fault.starts is not None and profile.starts_file is None:
            raise ProfileError("a fault names starts, which needs a starts_file to count them")
    return replace(profile, memory=_build(MemoryProfile, profile.memory), faults=faults)


def _build(kind: type[T], given: object) -> T:
    if isinstance(given, kind):
        return given
    if not isinstance(given, dict):
        raise ProfileError(f"{given!r} is not an object with the keys of a {kind.__name__}")
    defaults = {f.name: f.default for f in fields(kind)}  # type: ignore[arg-type]
    for key, value in given.items():
        if key not in defaults:
            raise ProfileError(f"{key!r} is not a key; use one of {', '.join(defaults)}")
        if not isinstance(value, _SHAPES.get(key, object)):
            raise ProfileError(f"{key} is {value!r}; use a {_SHAPES[key].__name__}")
        numbers = value if key == "acceptance" and value and isinstance(value, list) else [value]
        is_numeric = key == "acceptance" or type(defaults[key]) in (int, float)
        if is_numeric and not all(
            isinstance(number, int | float) and number >= 0 for number in numbers
        ):
            raise ProfileError(f"{key} is {value!r}; use a number of at least 0")
    try:
        return kind(**given)
    except TypeError as error:
        raise ProfileError(str(error)) from error


class ProfileFile:
    """The last valid profile in a file."""

    def __init__(self, path: str | None) -> None:
        self._path = Path(path) if path else None
        try:
            self._text = self._path.read_text() if self._path else "{}"
        except OSError as error:
            raise ProfileError(error.strerror) from error
        self.current = parse_profile(self._text)

    def refresh(self) -> None:
        if self._path is None:
            return
        try:
            text = self._path.read_text()
        except OSError:
            return
        if not text or text == self._text:
            return
        try:
            self.current = parse_profile(text)
        except ProfileError as error:
            print(f"The changed profile is ignored: {error}.", file=sys.stderr, flush=True)
        # Set last: another thread must not take the old profile for this text.
        self._text = text
