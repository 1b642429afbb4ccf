"""Work out from the flags how one start speculates, its memory, or why it fails."""

from dataclasses import dataclass, replace
from typing import Any

from jetspec.demo.simulator import releases
from jetspec.demo.simulator.flags import Flags
from jetspec.demo.simulator.profile import START_FAULTS, Fault, Profile
from jetspec.demo.simulator.releases import PER_BATCH, QUANTIZED_HEAD
from jetspec.demo.simulator.timing import DraftProfile

_LARGE_GPU_GIB = 70
"""From this much memory, vLLM's default batch is four times as large."""


@dataclass(frozen=True)
class Drafter:
    """A valid --speculative-config."""

    method: str
    model: str | None
    depth: int
    config: dict[str, Any]

    def depth_at(self, batch: int) -> int:
        depth = self.depth
        for first, _last, tokens in self.config.get(PER_BATCH) or ():
            if batch >= first:
                depth = min(tokens, self.depth)
        return depth

    def find_draft(self, profile: Profile) -> DraftProfile:
        draft = profile.find_draft(self.method, self.model)
        scale = draft.quantized_head if self.config.get(QUANTIZED_HEAD) else 1
        return replace(draft, cost=draft.cost * scale)


@dataclass(frozen=True)
class Startup:
    flags: Flags
    number: int
    share: float
    max_num_seqs: int
    block_size: int
    asked: Drafter | None
    """What the flags ask for, which decides the faults."""

    speculation: Drafter | None = None
    """What the server does."""

    kv_cache_gib: float = 0.0
    kv_cache_tokens: int = 0

    def find_faults(self, profile: Profile, *kinds: str) -> list[Fault]:
        return [f for f in profile.faults if f.kind in kinds and self._is_subject_to(f)]

    def _is_subject_to(self, fault: Fault) -> bool:
        asked = self.asked
        return (
            fault.when != ("plain" if asked else "speculating")
            and fault.draft in ((None, asked.method, asked.model) if asked else (None,))
            and fault.key in (None, *(asked.config if asked else ()))
            and fault.min_depth <= (asked.depth if asked else 0)
            and fault.min_share <= self.share
            and (fault.starts is None or self.number in fault.starts)
        )


class InvalidSpeculation(Exception):
    """The body of pydantic's error, and the name of the configuration that it is about."""

    def __init__(self, body: str, config: str = "SpeculativeConfig") -> None:
        super().__init__(body)
        self.config = config


def plan_launch(flags: Flags, profile: Profile, number: int) -> Startup:
    asked = None if flags.speculative is None else _validate(flags.speculative, profile.release)
    memory = profile.memory
    scale = 4 if memory.total_gib >= _LARGE_GPU_GIB else 1
    batched_tokens = flags.max_num_batched_tokens or 2048 * scale
    sequences = flags.max_num_seqs or min(256 * scale, batched_tokens)
    if asked:
        _check_scheduling(asked, flags, profile.release, sequences, batched_tokens)
    default_share = memory.free_share if profile.release >= (0, 34) else profile.default_share
    share = flags.share or default_share
    launch = Startup(flags, number, share, sequences, profile.block_size, asked)
    speculation = None if launch.find_faults(profile, "ignore_speculation") else asked
    taken = memory.least_share
    if speculation:
        draft = profile.find_draft(speculation.method, speculation.model)
        taken += draft.memory
        if 0 < draft.window < flags.max_model_len:
            launch = replace(launch, flags=replace(flags, max_model_len=draft.window))
    gib = round(launch.share - taken, 9) * memory.total_gib
    if flags.kv_cache_bytes:
        gib = flags.kv_cache_bytes / 2**30
    tokens = int(gib * memory.tokens_per_gib) // launch.block_size * launch.block_size
    return replace(launch, speculation=speculation, kv_cache_gib=gib, kv_cache_tokens=tokens)


def find_start_fault(launch: Startup, profile: Profile) -> Fault | None:
    if launch.flags.spec_metrics and launch.asked is None:
        return Fault("needs_speculation")
    if faults := launch.find_faults(profile, *START_FAULTS):
        return faults[0]
    if launch.share > profile.memory.free_share:
        return Fault("share_too_high")
    if launch.kv_cache_gib > profile.memory.free_share * profile.memory.total_gib:
        return Fault("cuda_oom")
    if launch.kv_cache_tokens <= 0:
        return Fault("no_cache_blocks")
    if launch.kv_cache_tokens < launch.flags.max_model_len:
        return Fault("kv_too_small")
    return None


def _validate(config: dict[str, Any], release: tuple[int, ...]) -> Drafter:
    for key, value in config.items():
        if not releases.has_key(release, key):
            raise InvalidSpeculation(
                f"{key}\n  Unexpected keyword argument [type=unexpected_keyword_argument, "
                f"input_value={value!r}, input_type={type(value).__name__}]"
            )
    model = config.get("model")
    method = config.get("method") or _infer_method(str(model))
    methods = releases.list_methods(release)
    if method not in methods:
        raise InvalidSpeculation(
            f"method\n  Input should be {', '.join(map(repr, methods[:-1]))} or {methods[-1]!r} "
            f"[type=literal_error, input_value={method!r}, input_type=str]"
        )
    if method == "draft_model" and (0, 10) <= release <= (0, 14):
        raise InvalidSpeculation(
            "  Value error, Speculative decoding with draft model is not supported yet."
        )
    if model is None and not method.endswith(("ngram", "ngram_gpu", "suffix", "mtp")):
        raise InvalidSpeculation(
            "  Value error, num_speculative_tokens was provided but without speculative model."
        )
    if config.get(QUANTIZED_HEAD) and not method.endswith(releases.HEADS):
        raise InvalidSpeculation(
            f"  Value error, {QUANTIZED_HEAD} is not supported for method {method!r}."
        )
    depth = config.get("num_speculative_tokens")
    if not isinstance(depth, int) or depth < 1:
        raise InvalidSpeculation(
            "num_speculative_tokens\n  Input should be greater than 0 "
            f"[type=greater_than, input_value={depth!r}, input_type={type(depth).__name__}]"
        )
    ranges = config.get(PER_BATCH) or []
    if not isinstance(ranges, list) or not all(
        isinstance(row, list) and [type(cell) for cell in row] == [int] * 3 for row in ranges
    ):
        raise InvalidSpeculation(f"{PER_BATCH}\n  Input should be a valid list [type=list_type]")
    return Drafter(method, model, depth, {**config, "method": method})


def _check_scheduling(
    asked: Drafter, flags: Flags, release: tuple[int, ...], sequences: int, batched_tokens: int
) -> None:
    if flags.async_scheduling and asked.method in ("ngram", "suffix") and release <= (0, 32):
        raise InvalidSpeculation(
            "  Value error, Currently, async scheduling is only supported with EAGLE/MTP/Draft "
            "Model/NGram GPU/DSpark kind of speculative decoding",
            "VllmConfig",
        )
    budget = releases.count_step_budget(release, asked.config, sequences, batched_tokens)
    if budget <= 0:
        raise InvalidSpeculation(
            f"  Value error, max_num_scheduled_tokens is set to {budget} based on the speculative "
            "decoding settings, which does not allow any tokens to be scheduled. Increase "
            "max_num_batched_tokens to accommodate the additional draft token slots, or decrease "
            "num_speculative_tokens or max_num_seqs.",
            "VllmConfig",
        )


def _infer_method(model: str) -> str:
    return next((m for m in ("ngram", "eagle3", "eagle") if m in model.lower()), "draft_model")
