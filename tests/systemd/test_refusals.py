"""What cannot work is refused before any restart, by the agent and by `plan` alike."""

import json

import pytest

from tests.harness.boards import make_sysroot
from tests.harness.box import SYSROOT
from tests.standins.hub import write_model
from tests.systemd.rig import COMMAND, KEPT, NGRAM, TRIAL, Rig, render_unit

pytestmark = pytest.mark.systemd

HOSTILE = "/srv/a \"b' %n $(touch /run/hit) `touch hit` ${HOME}; touch hit \\x"
DIRECTIVE = "a\nExecStartPre=/bin/touch /run/hit\n"
HEAD = {**NGRAM, "method": "eagle3", "model": HOSTILE, "extra": {"revision": DIRECTIVE}}


def check_refused(rig, reason, **tables):
    status = rig.apply(**tables)
    assert (status["reason"], status["health"], rig.count_restarts()) == (reason, 1, 0)
    assert status["hint"] and not rig.box.exists(KEPT) and not rig.box.exists(TRIAL)
    done = rig.jetspec("plan", "--json")
    plan = json.loads(done.stdout)
    assert (done.returncode, plan["outcome"]["reason"]) == (1, reason)
    assert plan["restarts"]["at_most"] == 0


def test_a_refusal_costs_no_restart_and_a_late_draft_is_picked_up(box):
    rig = Rig(box, "orin-nano")
    # Through a shell, where a name has the most ways to become a command.
    rig.start(render_unit(f"/bin/bash -c 'cd /run && exec {COMMAND} 2>&1'"))
    check_refused(rig, "UnsupportedBoard", speculation={**HEAD, "force": True})
    make_sysroot(box.path(SYSROOT), "orin-agx", available_gib=1.9)
    check_refused(rig, "LowMemory", speculation=NGRAM)
    check_refused(rig, "HighConcurrency", speculation=NGRAM, workload={"concurrency": 8})
    make_sysroot(box.path(SYSROOT), "orin-agx", available_gib=60)
    check_refused(rig, "NoDraft", speculation={"enabled": True, "method": "eagle3"})
    rig.set_profile(prefill_ms=100, step_ms=1)
    check_refused(rig, "PrefillBound", speculation=NGRAM, workload={"output_tokens": 8})
    rig.set_profile()

    broken = rig.apply(speculation={**HEAD, "model": DIRECTIVE})
    assert (broken["reason"], rig.count_restarts()) == ("InvalidConfig", 0)
    check_refused(rig, "DraftUnavailable", speculation=HEAD)
    write_model(box.path(HOSTILE))
    rig.wait_for(phase="settled", reason="Passed")
    running = rig.read_running()[0]
    assert (running["model"], running["revision"], rig.count_restarts()) == (HOSTILE, DIRECTIVE, 1)
    directives = [line.partition("=")[0] for line in box.read(KEPT).splitlines() if line[0] != "#"]
    assert directives == ["[Service]", "ExecStartPre", "ExecStart", "ExecStart"]
    assert not box.exists("/run/hit")
