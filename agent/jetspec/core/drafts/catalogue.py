"""Find the published drafts for a served model, whatever its build or folder is called."""

import re
from dataclasses import dataclass

_PUBLISHERS = frozenset(
    {"ai", "deepseek", "google", "huggingfacetb", "llama", "meta", "nvidia", "openai", "qwen"}
    | {"redhatai", "unsloth"}
)
# Words that name a number format or a file format. Any other word may mean other weights.
_BUILD_WORD = re.compile(
    r"(nv|mx|b)?(fp|f)\d+|u?int\d+|w\d+(a(fp)?\d+)?(kv\d+)?|a\d+|e\dm\d|\d+bits?|g\d+|\d+g|i?q\d"
    r"|nvfp4a16|mxfp4a16|nf4|awq|gptq|gguf|bnb|marlin|gemm|autoround|quantized|quant|dynamic|static"
    r"|block|kv|qat|hf|unsloth|safetensors|k|m|s|0"
)


@dataclass(frozen=True)
class Entry:
    method: str
    model: str
    targets: tuple[str, ...]
    """Names of the models it drafts for, without their publisher."""


@dataclass(frozen=True)
class Catalogue:
    entries: tuple[Entry, ...] = ()

    def find(self, method: str, target: str) -> tuple[str, ...]:
        names = _list_names(target)
        return tuple(
            entry.model
            for entry in self.entries
            if entry.method == method and any("".join(_split(t)) in names for t in entry.targets)
        )


def _split(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower())


def _list_names(target: str) -> set[str]:
    """The target's name, with and without leading publishers and trailing build words."""
    cached = re.search(r"models--[^/]+?--([^/]+)", target)
    words = _split(cached[1] if cached else target.rstrip("/").rpartition("/")[2])
    start, end = 0, len(words)
    while start < end and words[start] in _PUBLISHERS:
        start += 1
    while start < end and _BUILD_WORD.fullmatch(words[end - 1]):
        end -= 1
    return {"".join(words[i:j]) for i in range(start + 1) for j in range(end, len(words) + 1)}
