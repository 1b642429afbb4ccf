"""The package on a device with no network, pip or compiler, under its own hardened unit."""

import re

import pytest

from jetspec import __version__
from tests.harness.agent import CONFIG, apply_config, wait_for_status
from tests.harness.box import wait_until
from tests.package.device import (
    PY3COMPILE,
    SPECULATE,
    UNIT,
    install_package,
    list_dropins,
    list_starts,
    set_profile,
    shorten_installs,
    wait_for_vllm,
)

pytestmark = pytest.mark.package

LIBRARY = "/usr/lib/jetspec"
NEXT_VERSION = f"{__version__}+next"


def list_leftovers(box):
    harness = r"\( -path /run/host -o -path /opt/simulator \) -prune"
    found = box.sh(f"find / /run -xdev {harness} -o -iname '*jetspec*' -print").stdout
    # systemd's own note of the unit's last invocation goes at the next boot.
    return [path for path in found.split() if not path.startswith("/run/systemd/units/")]


def wait_until_settled(box):
    box.run("jetspec", "wait", "--timeout", "90", check=False)
    return wait_for_status(box, phase="settled")


def check_hardened(box):
    report = box.run("systemd-analyze", "security", "jetspec").stdout
    assert float(re.search(r"exposure level for \S+ ([\d.]+)", report)[1]) <= 2.5
    assert box.run("systemd-analyze", "verify", "--man=no", "jetspec.service").stderr == ""
    assert box.show("jetspec", "MemoryMax") == str(256 * 2**20)


def test_install_keep_upgrade_reboot_remove_purge(make_device, build_deb):
    box = make_device()
    box.enforce_memory_limits()
    box.path(PY3COMPILE).unlink()
    install_package(box, build_deb())
    sources, compiled = (list(box.path(LIBRARY).rglob(f"*.{end}")) for end in ("py", "pyc"))
    assert len(sources) == len(compiled) > 0
    shorten_installs(box)
    assert wait_until_settled(box)["reason"] == "Observing"
    assert (list_starts(box), list_dropins(box)) == ([False], [])
    assert box.run("dpkg", "--verify", "jetspec").stdout == ""
    check_hardened(box)

    kept = apply_config(box, SPECULATE)
    assert (kept["reason"], list_starts(box)) == ("Passed", [False, True])
    dropins = list_dropins(box)
    box.run("systemctl", "reload", "jetspec")
    assert wait_until_settled(box)["reason"] == "Passed"
    assert box.show("jetspec", "NRestarts") == "0"

    old_agent = box.show("jetspec", "InvocationID")
    install_package(box, build_deb(version=NEXT_VERSION))
    assert box.show("jetspec", "InvocationID") not in ("", old_agent)
    assert wait_until_settled(box)["verification"] == kept["verification"]
    assert box.read(CONFIG) == SPECULATE
    assert (list_starts(box), list_dropins(box)) == ([False, True], dropins)

    box.reboot()
    rebooted = wait_for_status(box, phase="settled", reason="Passed")
    assert rebooted["verification"] == kept["verification"]
    assert list_starts(box) == [False, True, True]

    vllm = box.show("vllm", "InvocationID")
    removal = box.run("dpkg", "--remove", "jetspec")
    assert "drop-ins are removed" in removal.stdout
    assert removal.stderr == ""
    assert (box.show("vllm", "InvocationID"), list_dropins(box)) == (vllm, [])
    assert "--speculative-config" not in box.show("vllm", "ExecStart")
    assert box.show("jetspec", "ActiveState") == "inactive"
    assert box.read(CONFIG) == SPECULATE

    install_package(box, build_deb(version=NEXT_VERSION))
    assert wait_until_settled(box)["verification"] == kept["verification"]
    assert (box.show("vllm", "InvocationID"), list_dropins(box)) == (vllm, dropins)

    box.run("dpkg", "--purge", "jetspec")
    assert list_leftovers(box) == []
    assert box.read("/etc/systemd/system/vllm.service") == UNIT
    assert box.show("vllm", "InvocationID") == vllm


def test_instances_are_upgraded_removed_and_purged_too(make_device, build_deb):
    box = make_device()
    install_package(box, build_deb())
    box.write("/etc/jetspec/llm.toml", SPECULATE)
    box.write("/etc/jetspec/idle.toml", 'service.unit = "other"\n')
    box.sh("systemctl disable --now jetspec; systemctl enable --now jetspec@llm")
    box.run("systemctl", "start", "jetspec@idle")
    wait = ("jetspec", "wait", "--instance", "llm", "--timeout", "90")
    box.run(*wait)
    dropins, units = list_dropins(box), ("jetspec@llm", "jetspec@idle")
    agents = {box.show(unit, "InvocationID") for unit in units}

    install_package(box, build_deb(version=NEXT_VERSION))
    assert agents.isdisjoint(box.show(unit, "InvocationID") for unit in units)
    assert [box.show(unit, "ActiveState") for unit in units] == ["active", "active"]
    box.run(*wait)

    assert box.run("dpkg", "--remove", "jetspec").stderr == ""
    assert [box.show(unit, "ActiveState") for unit in units] == ["inactive", "inactive"]
    assert list_dropins(box) == []
    install_package(box, build_deb(version=NEXT_VERSION))
    box.run(*wait)
    assert (list_starts(box), list_dropins(box)) == ([False, True], dropins)

    box.run("dpkg", "--purge", "jetspec")
    yours = {"/etc/jetspec", "/etc/jetspec/llm.toml", "/etc/jetspec/idle.toml"}
    assert set(list_leftovers(box)) <= yours and box.exists("/etc/jetspec/llm.toml")


def test_an_upgrade_or_a_removal_ends_a_trial(make_device, build_deb):
    box = make_device({"faults": [{"kind": "never_ready", "when": "speculating"}]})
    newer = build_deb(version=NEXT_VERSION)
    install_package(box, build_deb())

    def check_trial_ends(change, *argv):
        before = list_starts(box)
        box.write(CONFIG, SPECULATE)
        box.run("systemctl", "start", "jetspec")
        wait_until(lambda: list_starts(box) == [*before, True], 120, "the trial")
        change(*argv)
        wait_for_vllm(box)
        assert list_starts(box) == [*before, True, False]
        assert "--speculative-config" not in box.show("vllm", "ExecStart")

    # Disabled, so that the new agent does not begin the trial again before we have looked.
    box.run("systemctl", "disable", "jetspec")
    check_trial_ends(install_package, box, newer)
    assert box.show("jetspec", "UnitFileState") == "disabled"
    check_trial_ends(box.run, "dpkg", "--remove", "jetspec")


def test_removal_works_when_jetspec_itself_is_broken(make_device, build_deb):
    box = make_device()
    install_package(box, build_deb())
    box.run("systemctl", "stop", "jetspec")
    box.write("/etc/systemd/system/vllm.service.d/zz-jetspec-1-kept.conf", "[Service]\n")
    box.write("/etc/systemd/system/vllm.service.d/theirs.conf", "[Service]\n")
    box.write("/usr/bin/jetspec", "#!/bin/sh\nexit 1\n", mode=0o755)
    box.run("dpkg", "--purge", "jetspec")
    assert list_leftovers(box) == []
    assert box.exists("/etc/systemd/system/vllm.service.d/theirs.conf")


def test_a_users_agent_is_upgraded_and_released_too(make_box, build_deb):
    box = make_box(source=False)
    set_profile(box, {})
    shorten_installs(box)
    install_package(box, build_deb())
    box.sh("useradd -m ops; loginctl enable-linger ops; systemctl start user@$(id -u ops)")
    files = {".config/systemd/user/vllm.service": UNIT, ".config/jetspec/jetspec.toml": SPECULATE}
    for path, text in files.items():
        box.sh(f"cd; mkdir -p $(dirname {path}); cat >{path}", input=text, user="ops")
    box.sh("systemctl --user start vllm; systemctl --user enable --now jetspec", user="ops")
    box.run("jetspec", "wait", "--user", "--timeout", "100", user="ops")
    find_dropins = ("find", "/home/ops", "/run/user", "-name", "zz-jetspec-*")
    assert box.run(*find_dropins).stdout != ""

    show_agent = ("systemctl", "--user", "show", "--property=InvocationID", "jetspec")
    old_agent = box.run(*show_agent, user="ops").stdout
    install_package(box, build_deb(version=NEXT_VERSION))
    assert box.run(*show_agent, user="ops").stdout != old_agent
    box.run("jetspec", "wait", "--user", "--timeout", "100", user="ops")

    box.run("dpkg", "--remove", "jetspec")
    assert box.run(*find_dropins).stdout == ""
    assert list_starts(box) == [False, True]
