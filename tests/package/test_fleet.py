"""The playbook against three containers. The canary searches, and the others get its export.

The second is slower with speculation, and rejects it.
"""

import json
import os
import re
import shlex
import subprocess

import pytest

from jetspec import __version__
from tests.harness.agent import CONFIG, read_status
from tests.harness.tiers import REPO
from tests.package.device import SLOW, SPECULATE, list_starts

pytestmark = pytest.mark.package

SEARCH = SPECULATE.replace("num_speculative_tokens = 3\n", "") + "\n[service]\nmax_restarts = 3\n"


def write_ssh(path, boxes):
    """A stand-in for ssh, whose last two arguments are the host and the command."""
    cases = "".join(
        f'{name}) exec {shlex.join(box.command("sh", "-c"))} "${{@: -1}}" ;;\n'
        for name, box in boxes.items()
    )
    path.write_text(f'#!/bin/bash\ncase "${{@: -2:1}}" in\n{cases}esac\nexit 255\n')
    path.chmod(0o755)


def test_a_rejection_stops_the_rollout_and_a_second_run_changes_nothing(
    make_device, build_deb, program, tmp_path
):
    playbook = program("ansible-playbook", "ansible-core")
    boxes = {"canary": make_device(), "slow": make_device(SLOW), "last": make_device()}
    write_ssh(tmp_path / "ssh", boxes)
    # By default Ansible polls a thousand times a second while a device works.
    (tmp_path / "ansible.cfg").write_text("[defaults]\ninternal_poll_interval = 0.05\n")

    def roll_out(*options, **variables):
        variables = {
            "ansible_user": "root",
            "ansible_python_interpreter": "/usr/bin/python3",
            "ansible_ssh_executable": str(tmp_path / "ssh"),
            "ansible_ssh_transfer_method": "piped",
            "ansible_pipelining": True,
            "jetspec_version": __version__,
            "jetspec_package_dir": str(build_deb().parent),
            "jetspec_config": SEARCH,
            "jetspec_search_on_canary": True,
        } | variables
        inventory = tmp_path / "inventory.json"
        group = {"hosts": dict.fromkeys(boxes), "vars": variables}
        inventory.write_text(json.dumps({"jetsons": group}))
        done = subprocess.run(
            [playbook, "-i", inventory, REPO / "packaging/ansible/rollout.yml", *options],
            env=os.environ | {"ANSIBLE_HOME": str(tmp_path), "LC_ALL": "C.UTF-8"},
            cwd=tmp_path,
            input="",
            capture_output=True,
            text=True,
        )
        print(done.stdout, done.stderr)
        recap = re.findall(r"^(\w+) +: ok=\d+ +changed=(\d+).*failed=(\d+)", done.stdout, re.M)
        changed = {host for host, count, _ in recap if count != "0"}
        failed = {host for host, _, count in recap if count != "0"}
        assert (done.returncode != 0) == bool(failed)
        return changed, failed

    assert roll_out() == ({"canary", "slow"}, {"slow"})
    assert read_status(boxes["canary"])["reason"] == "Passed"
    assert read_status(boxes["slow"])["reason"] == "NoGain"
    assert not boxes["last"].exists("/usr/bin/jetspec")

    lenient = {"jetspec_accepted_reasons": ["Passed", "NoGain"]}
    # The canary and a follower are both as asked already, and neither is changed.
    assert roll_out(**lenient) == ({"last"}, set())
    alike = {"jetspec_config": SEARCH, "jetspec_search_on_canary": False}
    assert roll_out("--check", "--limit=canary,last", **alike) == ({"last"}, set())
    assert roll_out(jetspec_config="[speculation]\nenabeld = true\n") == (set(), {"canary"})

    canary, slow, last = boxes.values()
    export = canary.run("jetspec", "export").stdout
    assert [box.read(CONFIG) for box in boxes.values()] == [SEARCH, export, export]
    found, verified = (read_status(box)["service"]["speculative_config"] for box in (canary, last))
    assert (verified, read_status(last)["reason"]) == (found, "Passed")
    assert len(list_starts(canary)) > 2
    assert (list_starts(slow), list_starts(last)) == ([False, True, False], [False, True])
