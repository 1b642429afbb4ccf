"""A device in a box: the simulated vLLM as vllm.service, and the agent's shipped unit."""

import json

import tomli_w

from jetspec.cli.wait import await_status
from jetspec.host.locations import find_locations
from jetspec.reasons import FINAL_PHASES
from tests.harness.agent import CONFIG, apply_config, read_status, validate_status, wait_for_status
from tests.harness.boards import make_sysroot
from tests.harness.box import SYSROOT

UNIT = "/etc/systemd/system/vllm.service"
KEPT = "/etc/systemd/system/vllm.service.d/zz-jetspec-1-kept.conf"
TRIAL = "/run/systemd/system/vllm.service.d/zz-jetspec-2-trial.conf"
PROFILE = "/srv/sim/profile.json"
STARTS = "/srv/sim/starts.jsonl"
COMMAND = "/usr/local/bin/vllm serve example/model --gpu-memory-utilization 0.8"
NGRAM = {"enabled": True, "method": "ngram", "num_speculative_tokens": 3}
# Far from every threshold, so that a loaded machine cannot change a verdict.
CLEAR_GAIN = {"acceptance": 0.95, "cost": 0.02, "drafting": 1.0}
# A batch is slow, so that its time is the simulator's sleep and not the wait for a busy CPU.
SPEED = {"step_ms": 5, "batch_cost": 1.0, "prefill_ms_per_token": 0.001}


def render_unit(command=COMMAND, service=""):
    return (
        "[Unit]\nDescription=Simulated vLLM\n\n[Service]\n"
        # A hub that is not there: a draft's id cannot be checked, and nothing leaves the box.
        f"Environment=JETSPEC_SIM_PROFILE={PROFILE} HF_ENDPOINT=http://127.0.0.1:9\n"
        f"ExecStart={command}\n{service}\n\n[Install]\nWantedBy=multi-user.target\n"
    )


def render_config(**tables):
    """Few and short answers and a quick watch, unless the tables say otherwise."""
    quick = {
        "workload": {"output_tokens": 16, "request": {"temperature": 0}},
        "verify": {"watch_interval": 1, "load_concurrency": 4},
    }
    merged = {name: {**keys, **tables.get(name, {})} for name, keys in quick.items()}
    return tomli_w.dumps({**tables, **merged})


def read_tuning(argv):
    """The speculation and the share among a server's arguments."""

    def read(flag):
        return json.loads(argv[argv.index(flag) + 1]) if flag in argv else None

    return read("--speculative-config"), read("--gpu-memory-utilization")


class Rig:
    def __init__(self, box, board="orin-agx", **board_options):
        self.box = box
        # With less than its share free, each start would wait for memory.
        make_sysroot(box.path(SYSROOT), board, **{"available_gib": 60, **board_options})
        self.set_profile()

    def start(self, unit=None, profile=None, **tables):
        """Enables and starts both units; returns the first settled status."""
        self.set_profile(**(profile or {}))
        self.box.write(UNIT, unit or render_unit())
        self.box.write(CONFIG, render_config(**tables))
        self.systemctl("enable", "--now", "vllm", "jetspec")
        return self.wait()

    def set_profile(self, **profile):
        drafts = {"ngram": CLEAR_GAIN, "eagle3": CLEAR_GAIN, **profile.pop("drafts", {})}
        profile = {**SPEED, "starts_file": STARTS, "drafts": drafts, **profile}
        self.box.write(PROFILE, json.dumps(profile))

    def write_config(self, **tables):
        self.box.write(CONFIG, render_config(**tables))

    def apply(self, **tables):
        return apply_config(self.box, render_config(**tables))

    def wait(self, timeout=120):
        """As `jetspec wait` does, without the cost of starting it hundreds of times."""
        locations = find_locations()._replace(runtime_dir=self.box.path("/run/jetspec"))
        status = await_status(locations, timeout, lambda now: now["phase"] in FINAL_PHASES)
        assert status, f"not settled: {self.read_status()}"
        return validate_status(status)

    def wait_for(self, accept=lambda status: True, **fields):
        return wait_for_status(self.box, accept, **fields)

    def read_status(self):
        return read_status(self.box)

    def jetspec(self, *argv, **options):
        return self.box.run("jetspec", *argv, check=False, **options)

    def systemctl(self, *argv, **options):
        return self.box.run("systemctl", *argv, **options)

    def list_starts(self):
        """The arguments of each start of the server, by its own account."""
        return [json.loads(line) for line in self.box.read(STARTS).splitlines()]

    def count_restarts(self):
        return len(self.list_starts()) - 1

    def read_running(self):
        """The speculation and the share that the latest process was given."""
        return read_tuning(self.list_starts()[-1])
