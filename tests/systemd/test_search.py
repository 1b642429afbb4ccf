"""`enabled = true` alone: finding the draft, downloading it, and searching for the depth."""

import json
import sysconfig

import pytest

from tests.harness.box import wait_until
from tests.systemd.rig import KEPT, Rig, read_tuning
from tests.systemd.slow_hub import HEAD, SIZE, TARGET, TOKEN, is_downloading, start_hub

pytestmark = pytest.mark.systemd

CACHE = f"/home/llm/.cache/huggingface/hub/models--{HEAD.replace('/', '--')}"
KEY = "local-key-4f1d"
# Deeper is far faster, so the search goes up whatever the machine's noise.
DEEP = {"acceptance": 0.99, "cost": 0.0, "drafting": 1.0}
UNIT = f"""[Service]
User=llm
Group=users
SupplementaryGroups=staff
EnvironmentFile=/etc/vllm.env
Environment=JETSPEC_SIM_PROFILE=/srv/sim/profile.json HF_ENDPOINT=http://127.0.0.1:8080
ExecStart=/opt/venv/bin/vllm serve {TARGET} --gpu-memory-utilization 0.8 --api-key {KEY}
[Install]
WantedBy=multi-user.target
"""
LIBRARY = "/opt/venv/lib"


def install_service(box):
    """A virtualenv with the hub's own library, a user to run it, and a hub that holds back."""
    box.sh("useradd -m llm; chown llm /srv/sim; chown root:staff /home/llm; chmod 770 /home/llm")
    box.write("/opt/venv/pyvenv.cfg", "")
    box.write("/opt/venv/bin/vllm", '#!/bin/sh\nexec /usr/local/bin/vllm "$@"\n', mode=0o755)
    python = f'#!/bin/sh\nPYTHONPATH={LIBRARY} exec /usr/bin/python3 "$@"\n'
    box.write("/opt/venv/bin/python", python, mode=0o755)
    box.write("/etc/vllm.env", f"HF_TOKEN='{TOKEN}'\nHF_HUB_DISABLE_XET=1\n", mode=0o600)
    start_hub(box)


def list_tried(rig):
    """The speculation of each start after the first."""
    return [read_tuning(argv)[0] for argv in rig.list_starts()[1:]]


def test_a_head_is_found_downloaded_ahead_and_searched_with_no_secret_shown(make_box):
    box = make_box(boot=False)
    box.bind(sysconfig.get_path("purelib"), LIBRARY)
    rig = Rig(box.boot())
    install_service(box)
    rig.start(UNIT, {"drafts": {"eagle3": DEEP}, "step_ms": 10})
    tables = {"speculation": {"enabled": True}, "workload": {"output_tokens": 32}}

    rig.write_config(**tables, paused=True)
    plan = json.loads(rig.jetspec("plan", "--json").stdout)
    first = plan["candidates"][0]
    assert (first["model"], first["download"], first["starts_at"]) == (HEAD, True, 3)
    assert [hold["reason"] for hold in plan["waits_for"]] == ["Paused"] and not box.exists(CACHE)

    rig.write_config(**tables)
    rig.wait_for(is_downloading, serving=1)
    shown = [box.run("systemctl", "show", "jetspec-fetch").stdout]
    rig.jetspec("abort")
    assert (rig.wait()["reason"], rig.count_restarts()) == ("Aborted", 0)
    wait_until(lambda: box.show("jetspec-fetch", "ActiveState") == "inactive")

    rig.jetspec("retry")
    status = rig.wait_for(is_downloading, serving=1)
    assert (status["progress"]["total"], rig.count_restarts()) == (SIZE, 0)
    box.write("/run/flow", "")
    status = rig.wait()
    assert status["reason"] == "Passed", status["message"]
    (weights,) = box.path(CACHE).glob("snapshots/*/model.safetensors")
    owner = box.run("stat", "-Lc%s %U:%G", CACHE / weights.relative_to(box.path(CACHE))).stdout
    assert owner.strip() == f"{SIZE} llm:users"
    assert not box.exists("/run/jetspec/fetch.env")

    tried = list_tried(rig)
    assert None not in tried and {each["model"] for each in tried} == {HEAD}
    assert tried[0]["num_speculative_tokens"] == 3 < tried[-1]["num_speculative_tokens"]
    assert rig.read_running() == (status["service"]["speculative_config"], 0.75)
    assert len(tried) == status["run"]["restarts"] <= plan["restarts"]["at_most"]

    run = str(status["run"]["id"])
    attempts = json.loads(rig.jetspec("history", run, "--json").stdout)["attempts"]
    best = max(attempts, key=lambda attempt: attempt["verification"]["throughput_gain"])
    assert best["speculative_config"] == tried[-1]
    assert attempts[0]["predicted_throughput_gain"] is None
    assert attempts[1]["predicted_throughput_gain"] > attempts[0]["verification"]["throughput_gain"]
    story = rig.jetspec("history", run).stdout
    bars = [line for line in story.splitlines() if "█" in line]
    assert len(bars) == sum(a["speculative_config"]["num_speculative_tokens"] for a in attempts)

    shown += [story, json.dumps(plan), rig.jetspec("plan").stdout, rig.jetspec("status").stdout]
    shown += [box.journal("jetspec", "jetspec-fetch", "init.scope", lines=10000)]
    files = [*box.path("/var/lib/jetspec").rglob("*"), *box.path("/run/jetspec").rglob("*")]
    # Going back needs the environment file as it was, so this copy has it, for root alone.
    copy = box.path("/run/jetspec/copy-vllm.service")
    assert (copy.stat().st_uid, copy.stat().st_mode & 0o077) == (0, 0)
    shown += [path.read_text() for path in files if path.is_file() and path != copy]
    assert not [text for text in shown if KEY in text or "77c0" in text]
    assert box.path(KEPT).stat().st_mode & 0o077 == 0 and "77c0" not in box.read(KEPT)
