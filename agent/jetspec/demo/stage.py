"""The simulated device of `jetspec demo`: a server, a board, two drafts and two edits."""

import json
import os
import shlex
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

from jetspec.host.files import write_file

_MODEL = {"architectures": ["LlamaForCausalLM"], "vocab_size": 128256, "hidden_size": 4096}
_MODELS = {
    "llama-8b": _MODEL,
    "llama-8b-eagle3": {
        **_MODEL,
        "architectures": ["Eagle3LlamaForCausalLM"],
        "draft_vocab_size": 32000,
    },
    "llama-1b": {**_MODEL, "hidden_size": 2048},
}
_BOARD = {
    "proc/device-tree/compatible": "nvidia,p3834-0008\0nvidia,tegra264\0",
    "proc/meminfo": "MemTotal: 128000000 kB\nMemAvailable: 22400000 kB\n",
    "etc/nv_tegra_release": "# R38 (release), REVISION: 2.0\n",
}
_PROFILE = {"step_ms": 4, "start_seconds": 0.5}
_WORKLOAD = "[workload]\noutput_tokens = 32\n"


@dataclass(frozen=True)
class Edit:
    title: str
    text: str
    """What the operator writes."""


def set_stage(folder: Path) -> tuple[list[str], dict[str, str]]:
    """Write the device's files, and return the command and environment to run in `folder`."""
    for name, text in _BOARD.items():
        write_file(folder / "board" / name, text.encode(), durable=False)
    for name, config in _MODELS.items():
        write_file(folder / name / "config.json", json.dumps(config).encode(), durable=False)
        write_file(folder / name / "model.safetensors", b"simulated", durable=False)
    write_file(folder / "profile.json", json.dumps(_PROFILE).encode(), durable=False)
    launcher = f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m jetspec.demo.simulator "$@"\n'
    write_file(folder / "vllm", launcher.encode(), 0o755, durable=False)
    environment = {
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "JETSPEC_SIM_PROFILE": str(folder / "profile.json"),
        "HF_HUB_OFFLINE": "1",
    }
    flags = ["--host", "127.0.0.1", "--port", str(_find_free_port())]
    flags += ["--gpu-memory-utilization", "0.8"]
    return [str(folder / "vllm"), "serve", "./llama-8b", *flags], environment


def list_edits() -> list[Edit]:
    def ask(method: str, model: str) -> str:
        lines = ["enabled = true", f'method = "{method}"', f'model = "./{model}"']
        return "\n".join(["[speculation]", *lines, "num_speculative_tokens = 5", "", _WORKLOAD])

    return [
        Edit("The operator asks for an EAGLE-3 head", ask("eagle3", "llama-8b-eagle3")),
        Edit("The operator tries a small draft model instead", ask("draft_model", "llama-1b")),
    ]


def _find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
