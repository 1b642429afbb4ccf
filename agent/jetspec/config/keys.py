"""Suggest the key that an unknown one was meant to be."""

import difflib
import re

from pydantic import BaseModel

from jetspec.config.model import Config

# What other tools call the same things.
_SYNONYMS = {
    "speculative": "speculation",
    "speculative_config": "speculation",
    "speculative_decoding": "speculation",
    "speculative_model": "model",
    "draft": "model",
    "draft_model": "model",
    "depth": "num_speculative_tokens",
    "tokens": "num_speculative_tokens",
    "share": "gpu_memory_utilization",
    "api_key": "api_key_file",
    "base_url": "url",
    "host": "url",
    "port": "url",
    "max_tokens": "output_tokens",
}
_IN_FREE_TABLES = {
    **dict.fromkeys(
        ("prompt_lookup_min", "prompt_lookup_max", "draft_tensor_parallel_size", "quantization"),
        "speculation.extra",
    ),
    **dict.fromkeys(("temperature", "top_p", "top_k", "seed"), "workload.request"),
}


def list_keys() -> dict[str, tuple[str, ...]]:
    """The keys of each table; those of the top level are under ""."""
    tables = {"": tuple(Config.model_fields)}
    for name, field in Config.model_fields.items():
        if isinstance(field.default, BaseModel):
            tables[name] = tuple(type(field.default).model_fields)
    return tables


def suggest_key(table: str, key: str) -> str:
    tables = list_keys()
    word = re.sub(r"[-\s]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key[:80])).lower().strip("_")
    word = _SYNONYMS.get(word, word)
    homes = {name: home for home, names in tables.items() for name in names} | _IN_FREE_TABLES
    close = (
        [word]
        if word in homes
        else difflib.get_close_matches(word, tables[table], 1, 0.7)
        or difflib.get_close_matches(word, list(homes), 1, 0.8)
    )
    if not close:
        return f"The keys here are {', '.join(tables[table])}."
    name, home = close[0], homes[close[0]]
    if name in tables:
        return f"Did you mean [{name}]?"
    if home == table:
        return f"Did you mean {name}?"
    return f"Did you mean {name} {f'under [{home}]' if home else 'above the first [table]'}?"
