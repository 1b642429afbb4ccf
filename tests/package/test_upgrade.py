"""A device that an earlier release set up is upgraded, and loses no verdict and no uptime."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from jetspec import __version__
from tests.harness.agent import CONFIG, STATUS, apply_config, wait_for_status
from tests.harness.box import SYSROOT, wait_until
from tests.harness.tiers import (
    REPO,
    TierUnavailable,
    build_once,
    require_program,
    skip_if_unavailable,
)
from tests.package.device import (
    HOST_ARCH,
    SPECULATE,
    STARTS,
    install_package,
    list_dropins,
    set_profile,
)

pytestmark = pytest.mark.package

RELEASES = {
    "0.1.0": "f1706c03edb3ab43a75e13a44341ca87a947373f",
    "0.2.0": "e7179c82bf10403b5aea6bf84d9d96b811f1b236",
}
# Each release reads a different part of such a record: 0.1.0 leaves out its context.
PROMPTS = "".join(
    json.dumps({"instruction": f"Sum up report {n}.", "context": f"Dock {n} is shut."}) + "\n"
    for n in range(8)
)

FASTER = SPECULATE.replace("[workload]", '[workload]\nprompts = "prompts.jsonl"')
SLOWER = FASTER.replace('"ngram"', '"mtp"')
DEEPER = FASTER.replace("num_speculative_tokens = 3", "num_speculative_tokens = 7")
IRRELEVANT = "\n[service]\nmax_restarts = 5\n"
# Far from every threshold, so that a loaded machine cannot change a verdict.
PROFILE = {
    "drafts": {
        "ngram": {"acceptance": 1.0, "drafting": 1.0, "cost": 0.01},
        "mtp": {"acceptance": 0.5, "cost": 1.0},
    },
}


@pytest.fixture
def released_deb(release):
    commit = RELEASES[release]

    def build(folder):
        git = [require_program("git", "git"), "-C", REPO]
        require_program("dpkg-deb", "dpkg")
        archive = subprocess.run([*git, "archive", commit], capture_output=True)
        if archive.returncode:
            raise TierUnavailable(f"git does not have commit {commit}; fetch the whole history")
        with tempfile.TemporaryDirectory() as tree:
            subprocess.run(["tar", "-x", "-C", tree], input=archive.stdout, check=True)
            # Its Makefile builds a venv with the release's own pins, which its builder imports.
            make = [require_program("make", "make"), "-C", tree, "deb", f"PYTHON={sys.executable}"]
            variables = os.environ | {"DPKG_DEB_COMPRESSOR_LEVEL": "1"}
            subprocess.run([*make, f"ARCH={HOST_ARCH}"], env=variables, check=True)
            shutil.copytree(Path(tree, "dist"), folder, dirs_exist_ok=True)

    with skip_if_unavailable():
        (package,) = build_once("released-deb", f"{commit} {HOST_ARCH}", build).glob("*.deb")
    # apt and the Ansible role would take the same version for one that is installed already.
    subprocess.run(
        ["dpkg", "--compare-versions", __version__, "gt", package.name.split("_")[1]], check=True
    )
    return package


@pytest.fixture
def box(make_device, released_deb):
    device = make_device(PROFILE)
    # With less than its share free, each start would wait for memory.
    device.write(f"{SYSROOT}/proc/meminfo", "MemTotal: 67108864 kB\nMemAvailable: 62914560 kB\n")
    device.write("/etc/jetspec/prompts.jsonl", PROMPTS)
    install_package(device, released_deb)
    return device


@pytest.fixture
def upgrade(box, build_deb):
    """Returns the first status that the new agent settles on."""
    package = build_deb()

    def install():
        box.write("/var/tmp/next.deb", package.read_bytes())
        box.run("dpkg", "--unpack", "/var/tmp/next.deb")
        # No agent runs now, so any later status is the new one's.
        stopped = box.read(STATUS)
        box.run("dpkg", "--configure", "jetspec")
        wait_until(lambda: box.read(STATUS) != stopped, what="the new agent's status")
        return wait_for_status(box, phase="settled")

    return install


def apply_to_release(box, text):
    """Not `apply_config`, which holds the status to the schema of the working tree."""
    box.write(CONFIG, text)
    box.run("jetspec", "wait", "--timeout=100", check=False)
    status = json.loads(box.read(STATUS))
    assert status["phase"] == "settled"
    return status


def list_starts(box):
    """The method and depth of each start of vLLM, or None for a plain one."""

    def describe(argv):
        if "--speculative-config" not in argv:
            return None
        config = json.loads(argv[argv.index("--speculative-config") + 1])
        return config["method"], config["num_speculative_tokens"]

    return [describe(json.loads(line)) for line in box.read(STARTS).splitlines()]


def read_history(box):
    return json.loads(box.run("jetspec", "history", "--json").stdout)


def drop_new_fields(new, old):
    if isinstance(new, dict) and isinstance(old, dict):
        return {key: drop_new_fields(new[key], old[key]) for key in old if key in new}
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return list(map(drop_new_fields, new, old))
    return new


def check_same(new, old):
    assert drop_new_fields(new, old) == old


def pick_verdict(status):
    return {
        "reason": status["reason"],
        "verification": status["verification"],
        "verified": status["conditions"]["Verified"],
    }


def check_upgrade_costs_nothing(box, upgrade, before):
    """Neither the upgrade, nor an edit after it that bears on no verdict."""
    starts, history, dropins = list_starts(box), read_history(box), list_dropins(box)
    config = box.read(CONFIG)
    check_same(pick_verdict(upgrade()), pick_verdict(before))
    check_same(read_history(box), history)
    assert (list_starts(box), list_dropins(box), box.read(CONFIG)) == (starts, dropins, config)

    edited = apply_config(box, config + IRRELEVANT)
    assert edited["reason"] == before["reason"]
    check_same(edited["verification"], before["verification"])
    assert list_starts(box) == starts


@pytest.mark.parametrize("release", RELEASES)
def test_a_kept_change_stays_and_an_earlier_rejection_is_remembered(box, upgrade):
    rejected = apply_to_release(box, SLOWER)
    kept = apply_to_release(box, FASTER)
    assert (rejected["reason"], kept["reason"]) == ("NoGain", "Passed")
    check_upgrade_costs_nothing(box, upgrade, kept)

    starts = list_starts(box)
    recalled = apply_config(box, SLOWER)
    assert (recalled["reason"], list_starts(box)) == ("NoGain", starts)
    check_same(recalled["verification"], rejected["verification"])

    # The drop-in that the release wrote still starts the kept command.
    apply_config(box, FASTER)
    box.run("systemctl", "restart", "vllm")
    wait_until(lambda: list_starts(box) == [*starts, ("ngram", 3)], what="the kept command")
    assert apply_config(box, FASTER + IRRELEVANT)["reason"] == "Passed"
    assert list_starts(box) == [*starts, ("ngram", 3)]


# tests/formats has the states that the earlier releases leave in a trial, or after a rejection.
@pytest.mark.parametrize("release", list(RELEASES)[-1:])
def test_a_trial_goes_back_to_the_kept_change_and_is_done_again(box, upgrade):
    assert apply_to_release(box, FASTER)["reason"] == "Passed"
    history = read_history(box)
    # The trial, and only it, never gets ready: the upgrade cannot come too late.
    set_profile(box, {**PROFILE, "faults": [{"kind": "never_ready", "starts": [3]}]})
    box.write(CONFIG, DEEPER)
    starts = [None, ("ngram", 3), ("ngram", 7)]
    wait_until(lambda: list_starts(box) == starts, 120, "the trial")

    assert upgrade()["reason"] == "Passed"
    assert list_starts(box) == [*starts, ("ngram", 3), ("ngram", 7)]
    check_same(read_history(box)[: len(history)], history)
