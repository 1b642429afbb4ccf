"""The ways people run vLLM under systemd, as unit files with the files beside them.

Each shape can be read without systemd (`tests.command.units.parse_shape`) or installed in a
container with a simulated vLLM (`tests.command.install.install_shape`).
"""

import json
from dataclasses import dataclass, field

MODEL = "example/target-8b"
KEY = "local-key-4f1d"
TOKEN = "hub-token-77c0"
OWN = {"method": "ngram", "num_speculative_tokens": 2}
OWN_JSON = json.dumps(OWN)
VLLM = "/opt/venv/bin/vllm"
DOCKER = "/usr/bin/docker"
UPSTREAM = "vllm/vllm-openai:latest"
ORIN = "ghcr.io/nvidia-ai-iot/vllm:latest-jetson-orin"


@dataclass(frozen=True)
class Shape:
    name: str
    service: str
    """The body of [Service]."""

    files: dict = field(default_factory=dict)
    dropin: str = ""
    unit: str = "vllm.service"
    inject: str = "auto"
    url: str = "http://127.0.0.1:8000"
    key: str | None = None
    speculative: dict | None = None
    share: float | None = None
    container: str | None = None
    hint: str | None = None
    """For a shape that is refused: something that the hint must hold."""

    @property
    def text(self):
        return f"[Service]\n{self.service}\n"

    @property
    def runtime(self):
        if self.inject == "environment":
            return "hidden"
        return "container" if self.container else "native"


def _write_compose(*command):
    service = {"image": UPSTREAM, "container_name": "llm", "ports": ["9100:8000"]}
    services = {"vllm": {**service, "command": [MODEL, *command]}}
    return {"/srv/llm/compose.yaml": json.dumps({"services": services})}


_WRAPPER = f"""#!/bin/bash
set -euo pipefail
PORT=${{PORT:-8100}}
source /opt/venv/bin/activate
exec vllm serve {MODEL} \\
    --port "$PORT" --gpu-memory-utilization 0.8"""
_COMPOSE = f"""Type=oneshot
RemainAfterExit=yes
WorkingDirectory=/srv/llm
ExecStart={DOCKER}-compose up -d
ExecStop={DOCKER}-compose down"""

MANAGED = [
    Shape("direct", f"ExecStart={VLLM} serve {MODEL} --gpu-memory-utilization 0.8", share=0.8),
    Shape(
        "python-module",
        "ExecStart=/opt/venv/bin/python -u -m vllm.entrypoints.openai.api_server \\\n"
        f"  --model {MODEL} --port=8001 --gpu_memory_utilization=0.7 --api-key {KEY}",
        url="http://127.0.0.1:8001",
        key=KEY,
        share=0.7,
    ),
    Shape("uv", f"ExecStart=/opt/bin/uv run --with vllm --no-sync vllm serve {MODEL}"),
    Shape("conda", f"ExecStart=/opt/bin/conda run --no-capture-output -n vllm vllm serve {MODEL}"),
    Shape(
        "env",
        f"ExecStart=/usr/bin/env VLLM_API_KEY={KEY} nice -n 5 vllm serve {MODEL} --host 0.0.0.0",
        key=KEY,
    ),
    Shape("ipv6", f"ExecStart=vllm serve {MODEL} --host ::1", url="http://[::1]:8000"),
    Shape(
        "variables",
        "Environment=PORT=1 SHARE=0.75\nEnvironmentFile=/etc/vllm.env\n"
        "EnvironmentFile=-/etc/absent.env\n"
        f"ExecStart={VLLM} serve ${{MODEL}} --port ${{PORT}} --api-key ${{KEY}} "
        "--gpu-memory-utilization ${SHARE}",
        {"/etc/vllm.env": f'# vLLM\nMODEL="{MODEL}"\nPORT=8002\nKEY={KEY}\nHF_TOKEN={TOKEN}\n'},
        url="http://127.0.0.1:8002",
        key=KEY,
        share=0.75,
    ),
    Shape(
        "extra",
        f"EnvironmentFile=/etc/vllm.env\nExecStart={VLLM} serve {MODEL} $EXTRA",
        {"/etc/vllm.env": f"EXTRA=--api-key {KEY} -sc '{OWN_JSON}' --gpu-memory-utilization 0.8\n"},
        key=KEY,
        speculative=OWN,
        share=0.8,
    ),
    Shape(
        "config-file",
        f"WorkingDirectory=/srv/llm\nExecStart={VLLM} serve --config vllm.yaml",
        {
            "/srv/llm/vllm.yaml": f"model: {MODEL}\nport: 8003\napi-key: {KEY}\n"
            f"gpu_memory_utilization: 0.6\nspeculative-config: {OWN_JSON}\n"
        },
        url="http://127.0.0.1:8003",
        key=KEY,
        speculative=OWN,
        share=0.6,
    ),
    Shape(
        "dotted",
        f"ExecStart={VLLM} serve {MODEL} --speculative-config.method ngram "
        "--speculative_config.num_speculative_tokens=2 --enforce-eager",
        speculative=OWN,
    ),
    Shape(
        "template",
        f"ExecStart={VLLM} serve {MODEL} --port %i --served-model-name 100%%",
        unit="vllm@8004.service",
        url="http://127.0.0.1:8004",
    ),
    Shape("prefixes", f"ExecStart=-@:{VLLM} llm serve {MODEL} --served-model-name $HOME"),
    Shape(
        "drop-in",
        f"ExecStart={VLLM} serve other/model",
        dropin=f"[Service]\nExecStart=\nExecStart={VLLM} serve {MODEL} --port 8005\n",
        url="http://127.0.0.1:8005",
    ),
    Shape(
        "bash",
        "ExecStart=/bin/bash -c '. /opt/venv/bin/activate && exec vllm serve "
        f"{MODEL} --gpu-memory-utilization 0.8 >>/var/log/vllm.log 2>&1'",
        share=0.8,
    ),
    Shape(
        "bash-sourced",
        "ExecStart=/bin/bash -c 'set -a; source /etc/vllm.env; cd /srv; "
        'vllm serve "$$MODEL" --api-key "$$(cat llm/key)" $$EXTRA 2>&1 | tee /var/log/vllm.log\'',
        {
            "/etc/vllm.env": f"MODEL={MODEL}\nEXTRA='--port 8006 --gpu-memory-utilization 0.7'\n",
            "/srv/llm/key": f"{KEY}\n",
        },
        url="http://127.0.0.1:8006",
        key=KEY,
        share=0.7,
    ),
    Shape(
        "docker",
        f"ExecStartPre=-{DOCKER} pull {UPSTREAM}\n"
        f"ExecStart={DOCKER} run --rm --name vllm --runtime nvidia --ipc=host "
        "-p 127.0.0.1:9100:8000 --env-file /etc/vllm.env -v /srv/hf:/root/.cache/huggingface "
        f"{UPSTREAM} --model {MODEL} --gpu-memory-utilization 0.8",
        {"/etc/vllm.env": f"VLLM_API_KEY={KEY}\nHF_TOKEN={TOKEN}\n"},
        url="http://127.0.0.1:9100",
        key=KEY,
        share=0.8,
        container="vllm",
    ),
    Shape(
        "docker-vllm-serve",
        f"ExecStartPre=-{DOCKER} rm -f vllm\nExecStart={DOCKER} run --network host --name vllm "
        f"{ORIN} vllm serve {MODEL} --port 8007 --speculative-config '{OWN_JSON}'",
        url="http://127.0.0.1:8007",
        speculative=OWN,
        container="vllm",
    ),
    Shape(
        "docker-config-file",
        f"ExecStart={DOCKER} run --rm --name=vllm -p9100:8008 "
        f"--mount type=bind,source=/srv/llm,target=/conf {UPSTREAM} --config /conf/vllm.yaml",
        {"/srv/llm/vllm.yaml": f"model: {MODEL}\nport: 8008\ngpu-memory-utilization: 0.6\n"},
        url="http://127.0.0.1:9100",
        share=0.6,
        container="vllm",
    ),
    Shape(
        "shell-docker-shell",
        "EnvironmentFile=/etc/vllm.env\n"
        f"ExecStart=/bin/sh -c 'exec docker run --rm --name vllm --net=host --entrypoint bash "
        f'{ORIN} -c "exec vllm serve {MODEL} --api-key $$KEY --gpu-memory-utilization 0.8"\'',
        {"/etc/vllm.env": f"KEY={KEY}\n"},
        key=KEY,
        share=0.8,
        container="vllm",
    ),
    Shape(
        "podman",
        "ExecStart=/usr/bin/podman run --name=systemd-vllm --replace --rm --cgroups split "
        f"--device nvidia.com/gpu=all --publish 9100:8000 docker.io/{UPSTREAM} {MODEL}",
        url="http://127.0.0.1:9100",
        container="systemd-vllm",
    ),
    Shape(
        "docker-detached",
        f"Type=oneshot\nRemainAfterExit=yes\nExecStart=-{DOCKER} rm -f vllm\n"
        f"ExecStart={DOCKER} run -dit --name vllm -p 8000:8000 {UPSTREAM} {MODEL}\n"
        f"ExecStop={DOCKER} stop vllm",
        container="vllm",
    ),
    Shape(
        "wrapper",
        "ExecStart=/srv/llm/serve.sh",
        {"/srv/llm/serve.sh": _WRAPPER + " ${JETSPEC_VLLM_ARGS:-}\n"},
        inject="environment",
        url="http://127.0.0.1:8100",
        share=0.8,
    ),
    Shape(
        "compose",
        _COMPOSE,
        _write_compose(
            "--speculative-config=${JETSPEC_SPECULATIVE_CONFIG:-null}",
            "--gpu-memory-utilization=${JETSPEC_GPU_MEMORY_UTILIZATION:-0.8}",
        ),
        inject="environment",
        url="http://127.0.0.1:9100",
        share=0.8,
        container="llm",
    ),
]

REFUSED = [
    Shape(
        "hidden-wrapper",
        "ExecStart=/srv/llm/serve.sh",
        {"/srv/llm/serve.sh": _WRAPPER + "\n"},
        url="http://127.0.0.1:8100",
        hint="$JETSPEC_VLLM_ARGS",
    ),
    Shape(
        "hidden-compose",
        _COMPOSE,
        _write_compose(),
        url="http://127.0.0.1:9100",
        hint="${JETSPEC_SPECULATIVE_CONFIG:-null}",
    ),
    Shape(
        "docker-start",
        f"ExecStartPre=-{DOCKER} create --name vllm --network host {UPSTREAM} {MODEL}\n"
        f"ExecStart={DOCKER} start -a vllm",
        hint="docker run",
    ),
    Shape(
        "computed-flags",
        f"ExecStart=/bin/bash -c 'exec vllm serve {MODEL} $$(echo --enforce-eager)'",
        hint="$JETSPEC_VLLM_ARGS",
    ),
    Shape(
        "shell-loop",
        f"ExecStart=/bin/bash -c 'while true; do vllm serve {MODEL} --port 8009; sleep 1; done'",
        url="http://127.0.0.1:8009",
        hint="$JETSPEC_VLLM_ARGS",
    ),
]

SHAPES = MANAGED + REFUSED
