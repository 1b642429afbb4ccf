"""A box as an operator's device: a vLLM unit of their own, and the package installed by dpkg."""

import json
import platform

from tests.harness.box import wait_until
from tests.systemd.rig import CLEAR_GAIN, NGRAM, SPEED, render_config

HOST_ARCH = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine())
STARTS = "/var/tmp/starts.jsonl"
UNIT = """\
[Service]
Environment=JETSPEC_SIM_PROFILE=/etc/simulator.json
ExecStart=/usr/local/bin/vllm serve example/target-8b --port 8000 --gpu-memory-utilization 0.8
Restart=always
[Install]
WantedBy=multi-user.target
"""
SPECULATE = render_config(speculation=NGRAM, verify={"watch_interval": 60})
FAST = {**SPEED, "drafts": {"ngram": CLEAR_GAIN}}
SLOW = {"drafts": {"ngram": {"acceptance": 0.05, "cost": 0.5}}}
# Compiling the bundled libraries is most of an install. The simulator's mount has their bytecode.
PY3COMPILE = "/usr/local/bin/py3compile"
_COPY_BYTECODE = r"""#!/bin/sh -e
dpkg --listfiles jetspec | grep -v '^/usr/lib/jetspec/jetspec/' |
    sed -nE 's|^/usr/lib/jetspec/(.*/)?([^/]+)[.]py$|\1__pycache__/\2.cpython-311.pyc|p' |
    tar -c -C /opt/simulator --ignore-failed-read -T - 2>/dev/null | tar -x -C /usr/lib/jetspec
exec /usr/bin/py3compile /usr/lib/jetspec/jetspec
"""


def shorten_installs(box):
    box.write(PY3COMPILE, _COPY_BYTECODE, mode=0o755)


def prepare_device(box, profile):
    shorten_installs(box)
    set_profile(box, profile)
    box.write("/etc/systemd/system/vllm.service", UNIT)
    box.run("systemctl", "enable", "--now", "vllm")
    wait_for_vllm(box)


def set_profile(box, profile):
    box.write("/etc/simulator.json", json.dumps({**FAST, **profile, "starts_file": STARTS}))


def wait_for_vllm(box):
    wait_until(lambda: box.fetch("http://127.0.0.1:8000/v1/models"), what="vLLM", interval=0.2)


def install_package(box, package):
    box.write("/var/tmp/package.deb", package.read_bytes())
    return box.run("dpkg", "--install", "/var/tmp/package.deb")


def list_starts(box):
    """Whether each start of vLLM so far speculated."""
    return ["--speculative-config" in line for line in box.read(STARTS).splitlines()]


def list_dropins(box):
    folders = ("/etc/systemd/system", "/run/systemd/system")
    return box.run("find", *folders, "-name", "zz-jetspec-*").stdout.split()
