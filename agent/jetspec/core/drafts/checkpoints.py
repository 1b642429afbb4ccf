"""Parse a model's config.json, its card and its list of files."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import yaml

from jetspec.core.facts import ModelCard, ModelConfig, Shape

INDEX = "model.safetensors.index.json"
CARD = "README.md"
_MAX_FRONT_MATTER = 16 << 10
_SPECULATORS = {"peagle": "eagle3", "dflash2": "dflash", "dspine": "dflash"}
_MTP_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")
_MTP_WITH_NO_KEY = ("qwen3_next", "longcat_flash")
_FEWEST_LAYERS_OF_A_MODEL = 6


def parse_model_config(config: Mapping[str, Any]) -> ModelConfig:
    # Multimodal models and the speculators format keep the language model's figures one level in.
    flat = dict(config)
    for name in ("llm_config", "text_config", "transformer_layer_config"):
        if isinstance(inner := config.get(name), dict):
            flat |= {key: value for key, value in inner.items() if value is not None}
    method = _read_method(config, flat)
    return ModelConfig(
        method=method,
        vocab_size=_read_count(flat, "vocab_size"),
        hidden_size=_read_count(flat, "hidden_size"),
        target_hidden_size=_read_count(flat, "target_hidden_size", "backbone_hidden_size"),
        window=_read_count(flat, "max_position_embeddings"),
        block=_read_block(method, flat),
        mtp_layers=_read_count(flat, *_MTP_KEYS)
        or int(config.get("model_type") in _MTP_WITH_NO_KEY),
        shape=_read_shape(config, flat),
        min_vllm_version=_read_first_release(flat) if method == "dflash" else None,
        shares_plain_head=_shares_plain_head(config, flat),
    )


def parse_card(text: str) -> ModelCard | None:
    """Parse the YAML at the head of a README. Return None unless it names one base model."""
    head = re.match(r"\ufeff?\s*---\s*\n(.*?)\n---", text[:_MAX_FRONT_MATTER], re.DOTALL)
    try:
        # Every value is read as text, so that no odd date or tag elsewhere in it matters.
        fields = yaml.load(head[1], yaml.BaseLoader) if head else None
    except (yaml.YAMLError, RecursionError):
        return None
    if not isinstance(fields, dict):
        return None
    base = fields.get("base_model")
    base = base[0] if isinstance(base, list) and len(base) == 1 else base
    if not (base and isinstance(base, str)):
        return None
    return ModelCard(base[:200], fields.get("base_model_relation") == "quantized")


def choose_weights(names: Iterable[str], index: Mapping[str, Any] | None) -> list[str]:
    """Return the files that vLLM loads: those in the index, else the top level's first format."""
    shards = (index or {}).get("weight_map")
    if isinstance(shards, dict) and shards:
        return sorted({str(name) for name in shards.values()})
    top = sorted(n for n in names if "/" not in n and not re.match(r"training_|optimizer|sched", n))
    by_format = ([n for n in top if n.endswith(end)] for end in (".safetensors", ".bin", ".pt"))
    return next(filter(None, by_format), [])


def _read_method(config: Mapping[str, Any], flat: Mapping[str, Any]) -> str | None:
    if isinstance(stated := config.get("speculators_model_type"), str):
        return _SPECULATORS.get(stated, stated)
    kind = str(config.get("model_type", ""))
    architectures = str(config.get("architectures", "")).lower()
    for method in ("dspark", "dflash", "eagle3", "medusa"):
        if method in architectures or method == kind:
            return method
    if kind == "mlp_speculator":
        return kind
    # Muse Glimmer's assistant drafts a whole block, as DFlash does; Gemma's goes token by token.
    if "dflash_config" in config or _is_block_assistant(kind, architectures, config):
        return "dflash"
    if kind.endswith(("_mtp", "_assistant")):
        return "mtp"
    # The first EAGLE-3 heads call themselves Llama, and differ only in a reduced vocabulary.
    if _read_count(flat, "draft_vocab_size"):
        return "eagle3"
    layers = _read_count(flat, "num_hidden_layers") or 0
    whole = layers >= _FEWEST_LAYERS_OF_A_MODEL and "eagle" not in architectures
    return "draft_model" if whole else None


def _is_block_assistant(kind: str, architectures: str, config: Mapping[str, Any]) -> bool:
    if kind == "muse_glimmer_assistant" or "museglimmerassistant" in architectures:
        return True
    return kind.endswith("_assistant") and bool(_read_count(config, "block_size"))


def _read_shape(config: Mapping[str, Any], flat: Mapping[str, Any]) -> Shape | None:
    kind = config.get("model_type")
    width, layers, tokens = (
        _read_count(flat, key) for key in ("hidden_size", "num_hidden_layers", "vocab_size")
    )
    if not (isinstance(kind, str) and width and layers and tokens):
        return None
    return Shape(kind.removesuffix("_text"), width, layers, tokens)


def _read_block(method: str | None, flat: Mapping[str, Any]) -> int | None:
    if method in ("medusa", "mlp_speculator"):
        return _read_count(flat, "n_predict", "num_heads", "medusa_num_heads")
    if method not in ("dflash", "dspark"):
        return None
    try:
        return _read_count(flat["speculators_config"]["proposal_methods"][0], "speculative_tokens")
    except (LookupError, TypeError, AttributeError):
        inner = flat.get("dflash_config")
        keys = {**flat, **inner} if isinstance(inner, dict) else flat
        # The first place of a DFlash block holds the token that is already known.
        block = _read_count(keys, "block_size", "dspark_block_size")
        return block - 1 if method == "dflash" and block and block > 1 else block


def _shares_plain_head(config: Mapping[str, Any], flat: Mapping[str, Any]) -> bool:
    dtype = flat.get("dtype") or flat.get("torch_dtype")
    has_own = "draft_vocab_size" in flat or config.get("model_type") == "gemma4_assistant"
    if has_own or "float32" in (dtype, flat.get("head_dtype")):
        return False
    quantized = flat.get("quantization_config")
    if not isinstance(quantized, dict) or flat.get("tie_word_embeddings"):
        return True
    # These two formats quantize every linear layer that they do not list.
    spared = quantized.get("ignore", quantized.get("exclude_modules"))
    if spared is not None and quantized.get("quant_method") in ("compressed-tensors", "modelopt"):
        return "lm_head" in str(spared)
    return quantized.get("lm_head") is not True


def _read_first_release(flat: Mapping[str, Any]) -> str | None:
    """Return the first vLLM that has a DFlash draft's sliding windows, if it uses any."""
    layers, own = flat.get("layer_types"), flat.get("dflash_config")
    slides = [kind == "sliding_attention" for kind in layers] if isinstance(layers, list) else []
    if any(slides):
        return "0.25" if all(slides) else "0.26"
    return "0.25" if isinstance(own, dict) and own.get("use_swa") else None


def _read_count(config: Mapping[str, Any], *keys: str) -> int | None:
    values = (config.get(key) for key in keys)
    return next((value for value in values if type(value) is int and value > 0), None)
