"""What a model's config.json and list of files say about it."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from jetspec.core.facts import ModelConfig

INDEX = "model.safetensors.index.json"
_SPECULATORS = {"peagle": "eagle3", "dflash2": "dflash"}
_MTP_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")
_MTP_WITH_NO_KEY = ("qwen3_next", "longcat_flash")
_FEWEST_LAYERS_OF_A_MODEL = 6


def parse_model_config(config: Mapping[str, Any]) -> ModelConfig:
    # Multimodal models and the speculators format keep the language model's figures one level in.
    flat = dict(config)
    for name in ("llm_config", "text_config", "transformer_layer_config"):
        if isinstance(inner := config.get(name), dict):
            flat |= {key: value for key, value in inner.items() if value is not None}
    method = _tell_method(config, flat)
    return ModelConfig(
        method=method,
        vocab_size=_count(flat, "vocab_size"),
        hidden_size=_count(flat, "hidden_size"),
        target_hidden_size=_count(flat, "target_hidden_size", "backbone_hidden_size"),
        window=_count(flat, "max_position_embeddings"),
        fixed_depth=_tell_depth(method, flat),
        has_mtp=bool(_count(flat, *_MTP_KEYS)) or config.get("model_type") in _MTP_WITH_NO_KEY,
    )


def choose_weights(names: Iterable[str], index: Mapping[str, Any] | None) -> list[str]:
    """The files that vLLM loads: those in the index, else the first format at the top level."""
    shards = (index or {}).get("weight_map")
    if isinstance(shards, dict) and shards:
        return sorted({str(name) for name in shards.values()})
    top = sorted(n for n in names if "/" not in n and not re.match(r"training_|optimizer|sched", n))
    by_format = ([n for n in top if n.endswith(end)] for end in (".safetensors", ".bin", ".pt"))
    return next(filter(None, by_format), [])


def _tell_method(config: Mapping[str, Any], flat: Mapping[str, Any]) -> str | None:
    if isinstance(stated := config.get("speculators_model_type"), str):
        return _SPECULATORS.get(stated, stated)
    kind = str(config.get("model_type", ""))
    architectures = str(config.get("architectures", "")).lower()
    for method in ("dspark", "dflash", "eagle3", "medusa"):
        if method in architectures or method == kind:
            return method
    if kind == "mlp_speculator":
        return kind
    if kind.endswith(("_mtp", "_assistant")):
        return "mtp"
    # The first EAGLE-3 heads call themselves Llama, and differ only in a reduced vocabulary.
    if _count(flat, "draft_vocab_size"):
        return "eagle3"
    layers = _count(flat, "num_hidden_layers") or 0
    whole = layers >= _FEWEST_LAYERS_OF_A_MODEL and "eagle" not in architectures
    return "draft_model" if whole else None


def _tell_depth(method: str | None, flat: Mapping[str, Any]) -> int | None:
    """Only a draft trained to emit a whole block fixes the depth; others run a token at a time."""
    if method in ("medusa", "mlp_speculator"):
        return _count(flat, "n_predict", "num_heads", "medusa_num_heads")
    if method not in ("dflash", "dspark"):
        return None
    try:
        return _count(flat["speculators_config"]["proposal_methods"][0], "speculative_tokens")
    except (LookupError, TypeError, AttributeError):
        block = _count(flat, "block_size", "dspark_block_size")
        return block - 1 if method == "dflash" and block and block > 1 else block


def _count(config: Mapping[str, Any], *keys: str) -> int | None:
    values = (config.get(key) for key in keys)
    return next((value for value in values if type(value) is int and value > 0), None)
