"""Work out from the flags how one start speculates, its memory, or why it fails."""

from dataclasses import dataclass, replace
from typing import Any

from jetspec.demo.simulator.flags import Flags
from jetspec.demo.simulator.profile import START_FAULTS, Fault, Profile

BLOCK_SIZE = 16
PER_BATCH = "num_speculative_tokens_per_batch_size"
_METHODS = (
    *("ngram", "medusa", "mlp_speculator", "draft_model", "suffix", "eagle", "eagle3"),
    *("deepseek_mtp", "qwen3_next_mtp", "qwen3_5_mtp", "mtp", "dflash", "ngram_gpu", "dspark"),
)
_KEYS = {
    *("method", "model", "num_speculative_tokens", "draft_tensor_parallel_size", "quantization"),
    *("max_model_len", "revision", "code_revision", "prompt_lookup_max", "prompt_lookup_min"),
    *("enforce_eager", "disable_padded_drafter_batch", "parallel_drafting", "moe_backend"),
    *("attention_backend", "rejection_sample_method", "draft_sample_method", PER_BATCH),
}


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


@dataclass(frozen=True)
class Startup:
    flags: Flags
    number: int
    share: float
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
            and fault.min_depth <= (asked.depth if asked else 0)
            and fault.min_share <= self.share
            and (fault.starts is None or self.number in fault.starts)
        )


class InvalidSpeculation(Exception):
    """The body of pydantic's error for SpeculativeConfig."""


def plan_launch(flags: Flags, profile: Profile, number: int) -> Startup:
    asked = None if flags.speculative is None else _validate(flags.speculative, profile.release)
    launch = Startup(flags, number, flags.share or profile.default_share, asked)
    speculation = None if launch.find_faults(profile, "ignore_speculation") else asked
    memory = profile.memory
    taken = memory.least_share
    if speculation:
        draft = profile.find_draft(speculation.method, speculation.model)
        taken += draft.memory
        if 0 < draft.window < flags.max_model_len:
            launch = replace(launch, flags=replace(flags, max_model_len=draft.window))
    gib = round(launch.share - taken, 9) * memory.total_gib
    if flags.kv_cache_bytes:
        gib = flags.kv_cache_bytes / 2**30
    tokens = int(gib * memory.tokens_per_gib) // BLOCK_SIZE * BLOCK_SIZE
    return replace(launch, speculation=speculation, kv_cache_gib=gib, kv_cache_tokens=tokens)


def find_start_fault(launch: Startup, profile: Profile) -> Fault | None:
    if launch.flags.spec_metrics and launch.asked is None:
        return Fault("needs_speculation")
    if faults := launch.find_faults(profile, *START_FAULTS):
        return faults[0]
    if launch.share > profile.memory.free_share:
        return Fault("share_too_high")
    if launch.kv_cache_tokens <= 0:
        return Fault("no_cache_blocks")
    if launch.kv_cache_tokens < launch.flags.max_model_len:
        return Fault("kv_too_small")
    return None


def _validate(config: dict[str, Any], release: tuple[int, ...]) -> Drafter:
    for key, value in config.items():
        known = key in _KEYS or key.startswith("suffix_decoding_")
        if not known or (key == PER_BATCH and release < (0, 24)):
            raise InvalidSpeculation(
                f"{key}\n  Unexpected keyword argument [type=unexpected_keyword_argument, "
                f"input_value={value!r}, input_type={type(value).__name__}]"
            )
    model = config.get("model")
    method = config.get("method") or _infer_method(str(model))
    if method not in _METHODS:
        raise InvalidSpeculation(
            f"method\n  Input should be {', '.join(map(repr, _METHODS[:-1]))} or {_METHODS[-1]!r} "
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
    return Drafter(method, model, depth, config)


def _infer_method(model: str) -> str:
    return next((m for m in ("ngram", "eagle3", "eagle") if m in model.lower()), "draft_model")
