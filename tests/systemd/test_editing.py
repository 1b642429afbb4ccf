"""The operator keeps editing a unit that jetspec manages: nothing is masked, nothing deployed."""

import json

import pytest

from tests.harness.agent import apply_config
from tests.harness.box import wait_until
from tests.systemd.rig import COMMAND, KEPT, NGRAM, TRIAL, UNIT, Rig, render_config, render_unit

pytestmark = pytest.mark.systemd

BREATH = "systemctl daemon-reload && systemctl restart vllm"
VARIABLES = "/etc/vllm.env"
YAML = "/etc/vllm.yaml"


def serve(model):
    return render_unit(COMMAND.replace("example/model", model))


def start_kept(box, unit=None):
    rig = Rig(box)
    assert (rig.start(unit, speculation=NGRAM)["reason"], rig.count_restarts()) == ("Passed", 1)
    return rig


def check_running(rig, status, reason, restarts, method):
    """By the status and by the server's own account."""
    assert (status["reason"], rig.count_restarts()) == (reason, restarts), status["message"]
    speculative, share = rig.read_running()
    assert (speculative and speculative["method"]) == method
    assert status["service"]["speculative_config"] == speculative
    assert share in (None, status["service"]["gpu_memory_utilization"])


def wait_edited(rig):
    status = rig.wait_for(phase="waiting", reason="UnitEdited")
    assert status["health"] == 1
    return status


def test_an_edit_in_a_trial_or_with_a_restart_in_one_breath_runs_as_written(box):
    rig = Rig(box)
    rig.start(profile={"faults": [{"kind": "never_ready", "starts": [2]}]})
    rig.write_config(speculation=NGRAM)
    wait_until(lambda: rig.count_restarts() == 1)
    # Going back starts what served, and the edit waits for the operator's restart.
    box.write(UNIT, serve("example/first"))
    rig.wait_for(reason="UnitEdited", serving=1)
    assert rig.list_starts()[2:] == rig.list_starts()[:1] and not box.exists(TRIAL)
    box.sh(BREATH)
    check_running(rig, rig.wait(), "Passed", 4, "ngram")
    assert "example/first" in rig.list_starts()[3]

    for agent_down, model in ((False, "example/second"), (True, "example/third")):
        before = rig.count_restarts()
        if agent_down:
            rig.systemctl("stop", "jetspec")
        box.sh(f"cat >{UNIT} && {BREATH}", input=serve(model))
        wait_until(lambda before=before: rig.count_restarts() > before)
        assert rig.list_starts()[before + 1][-3:] == [model, "--gpu-memory-utilization", "0.8"]
        if agent_down:
            plan = json.loads(rig.jetspec("plan", "--json").stdout)
            assert model in plan["command"]["before"][0] and model in plan["command"]["after"][0]
            rig.systemctl("start", "jetspec")
        status = rig.wait()
        check_running(rig, status, "Passed", before + 2, "ngram")
        assert status["service"]["model"] == model and model in rig.list_starts()[-1]
        assert box.read(UNIT) == serve(model) and model in box.read(KEPT)


def test_no_edit_is_deployed_and_status_says_what_runs_without_our_drop_in(box):
    rig = start_kept(box)
    kept = rig.read_status()
    proof = kept["verification"]

    commented = apply_config(box, "# a remark\n" + render_config(speculation=NGRAM))
    assert commented["generation"] > kept["generation"]
    check_running(rig, commented, "Passed", 1, "ngram")

    box.write(UNIT, f"# a remark\n\n{render_unit()}; another\n")
    check_running(rig, rig.wait(), "Passed", 1, "ngram")
    rig.systemctl("daemon-reload")
    check_running(rig, rig.wait(), "Passed", 1, "ngram")

    box.write(UNIT, render_unit(f"{COMMAND} --port 8001"))
    wait_edited(rig)
    assert "8001" not in box.show("vllm", "ExecStart")
    rig.systemctl("daemon-reload")
    # Neither a new wish nor a new agent is a reason to restart it.
    rig.write_config(speculation={**NGRAM, "num_speculative_tokens": 4})
    rig.systemctl("restart", "jetspec")
    check_running(rig, wait_edited(rig), "UnitEdited", 1, "ngram")
    (hold,) = json.loads(rig.jetspec("plan", "--json").stdout)["waits_for"]
    assert hold["reason"] == "UnitEdited"
    rig.write_config(speculation=NGRAM)
    rig.systemctl("restart", "jetspec")

    box.write(UNIT, render_unit())
    rig.systemctl("daemon-reload")
    undone = rig.wait()
    check_running(rig, undone, "Passed", 1, "ngram")
    assert undone["verification"] == proof
    rig.systemctl("restart", "vllm")
    check_running(rig, rig.wait(), "Passed", 2, "ngram")

    # A restart with no reload runs the old command, so the edit still waits.
    box.write("/etc/systemd/system/vllm.service.d/override.conf", "[Service]\nNice=1\n")
    rig.systemctl("restart", "vllm")
    wait_until(lambda: rig.count_restarts() == 3)
    check_running(rig, wait_edited(rig), "UnitEdited", 3, "ngram")
    box.run("rm", "/etc/systemd/system/vllm.service.d/override.conf")
    check_running(rig, rig.wait(), "Passed", 3, "ngram")

    box.run("rm", KEPT)
    check_running(rig, rig.wait(), "NotApplied", 3, "ngram")
    rig.systemctl("restart", "vllm")
    check_running(rig, rig.wait(), "NotApplied", 4, None)

    rig.jetspec("retry")
    check_running(rig, rig.wait(), "Passed", 5, "ngram")
    rig.systemctl("stop", "jetspec")
    box.sh("systemctl revert vllm && systemctl restart vllm && systemctl start jetspec")
    check_running(rig, rig.wait(), "NotApplied", 6, None)

    rig.jetspec("retry")
    check_running(rig, rig.wait(), "Passed", 7, "ngram")
    later = "/etc/systemd/system/vllm.service.d/zzz.conf"
    theirs = json.dumps({"method": "mtp", "num_speculative_tokens": 1})
    text = f"[Service]\nExecStart=\nExecStart={COMMAND} --speculative-config '{theirs}'\n"
    box.sh(f"cat >{later} && {BREATH}", input=text)
    status = rig.wait()
    check_running(rig, status, "UnitNotManageable", 8, "mtp")
    assert later in status["message"] and not box.exists(KEPT)


def test_a_changed_environment_or_config_file_is_an_edit_too(box):
    box.write(VARIABLES, "SHARE=0.8\n")
    box.write(YAML, "model: example/model\n")
    command = f"/usr/local/bin/vllm serve --config {YAML} --gpu-memory-utilization ${{SHARE}}"
    rig = start_kept(box, render_unit(command, f"EnvironmentFile={VARIABLES}"))

    box.write(VARIABLES, "SHARE=0.6\n")
    check_running(rig, wait_edited(rig), "UnitEdited", 1, "ngram")
    # No generator runs for this restart, so jetspec has to take its own command out of the way.
    rig.systemctl("restart", "vllm")
    check_running(rig, rig.wait(), "Passed", 3, "ngram")
    assert rig.read_running()[1] == 0.6

    # The kept draft cannot start with the new model, and the unit has no Restart=.
    rig.set_profile(faults=[{"kind": "vocabulary", "when": "speculating"}])
    rig.systemctl("stop", "jetspec")
    box.write(YAML, "model: example/second\n")
    rig.systemctl("restart", "vllm")
    wait_until(lambda: box.show("vllm", "ActiveState") == "failed")
    rig.systemctl("start", "jetspec")
    status = rig.wait()
    assert (status["health"], status["service"]["model"]) == (1, "example/second")
    assert rig.read_running() == (None, 0.6) and not box.exists(KEPT)

    before = rig.count_restarts()
    box.write(VARIABLES, "# a remark\nSHARE=0.6\n")
    box.write(YAML, "model: example/second\n\n# a remark\n")
    check_running(rig, rig.wait(), status["reason"], before, None)
