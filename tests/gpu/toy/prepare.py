"""`prepare.py FOLDER`, in vLLM's Python: describe the GPU, and write the toy models' files."""

import ctypes
import json
import math
import random
import re
import sys
import timeit
from importlib.metadata import version
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tokenizers import ByteLevelBPETokenizer

LEAST_LAYERS, LEAST_STEP_SECONDS = 8, 0.0047
VOCABULARY, CYCLE, HEAD_SIZE, END = 8192, 384, 128, "<|end|>"
JSON_TOKENS = '{}":,t'
"""Preferred wherever a grammar rules the next word out, so that a JSON answer soon ends."""

# With no closing marker, the prompt's last word decides where in the cycle the answer begins.
TEMPLATE = "{% for message in messages %}{{ '\\n' + message['content'] }}{% endfor %}"


def describe_gpu():
    gpu, driver = torch.cuda.get_device_properties(0), ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver))
    release = Path("/proc/driver/nvidia/version")
    found = re.search(r"\d+\.\d+(\.\d+)?", release.read_text() if release.exists() else "")
    cuda = f"CUDA {driver.value // 1000}.{driver.value % 1000 // 10}"
    return {
        "gpu": gpu.name,
        "memory_gib": round(gpu.total_memory / 2**30, 1),
        "integrated": bool(gpu.is_integrated),
        "driver": f"{found[0]}, {cuda}" if found else cuda,
        "vllm": version("vllm"),
        "torch": str(torch.__version__),
    }


def count_layers(hidden):
    """Return how many layers make a step slow enough that the GPU sets the pace, not the CPU."""
    # As many weights as one layer has.
    matrix = torch.ones(hidden * 25 // 2, hidden, dtype=torch.bfloat16, device="cuda")
    vector = matrix[:1].clone()
    # item() waits for the GPU.
    layer = min(timeit.repeat(lambda: (vector @ matrix.T)[0, 0].item(), number=1, repeat=50))
    return max(LEAST_LAYERS, math.ceil(LEAST_STEP_SECONDS / layer))


def write_models(folder, hidden, layers):
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        topics.values(), VOCABULARY, min_frequency=1, show_progress=False, special_tokens=[END]
    )
    ids = tokenizer.get_vocab()
    words = [token[1:] for token in sorted(ids) if re.fullmatch("Ġ[a-z]{4,}", token)]
    words = [word for word in words if len(tokenizer.encode(f" {word}").ids) == 1]
    random.Random(0).shuffle(words)
    (folder / "words.json").write_text(json.dumps([words[:CYCLE], words[CYCLE:]]))
    cycle = [ids[f"Ġ{word}"] for word in words[:CYCLE]]
    head = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "draft_vocab_size": VOCABULARY,
        "norm_before_residual": True,
    }
    models = {
        "target": (describe_llama(hidden, hidden * 7 // 2, layers), 0.0),
        "head": (describe_llama(hidden, hidden // 2, 1) | head, 0.2),
        "draft": (describe_llama(hidden // 2, hidden, 4), 0.3),
    }
    for name, (config, wrong) in models.items():
        files = {
            "config.json": config,
            "recital.json": plan_recital(ids, cycle, wrong),
            "generation_config.json": {"temperature": 0.6, "top_p": 0.9},
            "tokenizer_config.json": {
                "tokenizer_class": "PreTrainedTokenizerFast",
                "eos_token": END,
                "chat_template": TEMPLATE,
            },
            "model.safetensors": "The weights are made on the GPU.",
        }
        (folder / name).mkdir()
        tokenizer.save(str(folder / name / "tokenizer.json"))
        for file, content in files.items():
            (folder / name / file).write_text(json.dumps(content))


def describe_llama(hidden, width, layers):
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": VOCABULARY,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": hidden // HEAD_SIZE,
        "num_key_value_heads": 8,
        "head_dim": HEAD_SIZE,
        "max_position_embeddings": 131072,
        "rope_theta": 500000.0,
        "tie_word_embeddings": False,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }


def plan_recital(ids, cycle, wrong):
    """Return each token's place, and each place's next token, of which a share is `wrong`."""
    place = [token % CYCLE for token in range(VOCABULARY)]
    for index, token in enumerate(cycle):
        place[token] = index
    misses = set(random.Random(1).sample(range(CYCLE), round(wrong * CYCLE)))
    following = [cycle[(index + 1 + 100 * (index in misses)) % CYCLE] for index in range(CYCLE)]
    # A quotation mark has a place of its own, which closes the string that it opened.
    place[ids['"']] = CYCLE
    return {"place": place, "next": [*following, ids['"']], "json": [ids[e] for e in JSON_TOKENS]}


def main(folder):
    if not torch.cuda.is_available():
        sys.exit(f"The PyTorch of {sys.executable} finds no CUDA GPU.")
    machine = describe_gpu()
    is_large = machine["memory_gib"] > 70 and not machine["integrated"]
    machine["hidden_size"] = 8192 if is_large else 4096
    machine["layers"] = count_layers(machine["hidden_size"])
    write_models(folder, machine["hidden_size"], machine["layers"])
    (folder / "machine.json").write_text(json.dumps(machine))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
