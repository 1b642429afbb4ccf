"""What differs between releases of vLLM, as read from their source."""

from typing import Any

Release = tuple[int, ...]

PER_BATCH = "num_speculative_tokens_per_batch_size"
QUANTIZED_HEAD = "draft_lm_head_quantization"
HEADS = ("eagle", "eagle3", "mtp")
LOOKUPS = ("ngram", "ngram_gpu", "suffix")
_PARALLEL = ("dflash", "dspark")
_KEEP_BLOCK = "disable_eagle_block_drop"
_OLDEST, _NEWEST = (0, 0), (99, 0)
_SPANS = {
    "dflash": ((0, 20), _NEWEST),
    "dspark": ((0, 25), _NEWEST),
    "medusa": (_OLDEST, (0, 32)),
    "mlp_speculator": (_OLDEST, (0, 32)),
    PER_BATCH: ((0, 24), _NEWEST),
    _KEEP_BLOCK: ((0, 32), (0, 34)),
    QUANTIZED_HEAD: ((0, 33), _NEWEST),
}
_METHODS = (
    *("ngram", "medusa", "mlp_speculator", "draft_model", "suffix", "eagle", "eagle3"),
    *("deepseek_mtp", "qwen3_next_mtp", "qwen3_5_mtp", "mtp", "dflash", "ngram_gpu", "dspark"),
)
_KEYS = {
    *("method", "model", "num_speculative_tokens", "draft_tensor_parallel_size", "quantization"),
    *("max_model_len", "revision", "code_revision", "prompt_lookup_max", "prompt_lookup_min"),
    *("enforce_eager", "disable_padded_drafter_batch", "parallel_drafting", "moe_backend"),
    *("attention_backend", "rejection_sample_method", "draft_sample_method"),
    *(PER_BATCH, QUANTIZED_HEAD, _KEEP_BLOCK),
}


def list_methods(release: Release) -> list[str]:
    return [method for method in _METHODS if _is_in(release, method)]


def has_key(release: Release, key: str) -> bool:
    return (key in _KEYS and _is_in(release, key)) or key.startswith("suffix_decoding_")


def _is_in(release: Release, name: str) -> bool:
    first, last = _SPANS.get(name, (_OLDEST, _NEWEST))
    return first <= release <= last


def drops_cached_block(release: Release, config: dict[str, Any]) -> bool:
    """Return whether this --speculative-config gives up the last block of each cache hit."""
    if config.get(_KEEP_BLOCK) or release > (0, 34):
        return False
    return config["method"].endswith(HEADS) or (config["method"] in _PARALLEL and release < (0, 33))


def drafts_filler(release: Release, method: str) -> bool:
    """Return whether a step with no match is filled up with tokens that will be rejected."""
    return method in ("ngram", "ngram_gpu") and release >= (0, 34)


def drafts_past_batch_limit(release: Release, method: str) -> bool:
    """Return whether the draft runs at its full depth even where the batch limit lowers it."""
    return method not in LOOKUPS and release < (0, 32)


def count_step_budget(
    release: Release, config: dict[str, Any], sequences: int, batched_tokens: int
) -> int:
    """Return the tokens that a step may schedule. vLLM does not start unless there are some."""
    is_parallel = config["method"] in _PARALLEL or config.get("parallel_drafting")
    slots: int = config["num_speculative_tokens"] - 1 if is_parallel else 0
    slots += config["method"] == "draft_model"
    return batched_tokens - slots * sequences if release <= (0, 27) else batched_tokens
