"""`jetspec plan` changes nothing, and what it foretells is what then happens."""

import json

import pytest

from tests.harness.agent import CONFIG
from tests.systemd.rig import COMMAND, KEPT, NGRAM, UNIT, Rig, render_config, render_unit

pytestmark = pytest.mark.systemd

NEXT = "/srv/next.toml"
OWN = json.dumps({"method": "ngram", "num_speculative_tokens": 2})
SLOW = {**NGRAM, "method": "draft_model", "model": "example/small"}


def ask_plan(rig, user=None, **tables):
    rig.box.write(NEXT, render_config(**tables))
    done = rig.jetspec("plan", "--json", "--config", NEXT, user=user)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def list_reasons(notes):
    return [note["reason"] for note in notes]


def check_foretold(rig, reason, count, restarts, **tables):
    before, plan = rig.count_restarts(), ask_plan(rig, **tables)
    assert rig.apply(**tables)["reason"] == reason
    assert plan["restarts"][count] == rig.count_restarts() - before == restarts
    if count == "if_kept":
        assert ask_plan(rig, **tables)["command"]["before"] == plan["command"]["after"]
    return plan


def check_with_no_agent_no_wish_and_no_server(rig):
    box = rig.box
    missing = rig.jetspec("plan")
    assert (missing.returncode, "vllm.service" in missing.stderr) == (1, True)

    box.write(UNIT, render_unit())
    listing = "find /etc /run/systemd/system /run/jetspec /var/lib/jetspec -printf '%p %T@\\n' || :"
    files = box.sh(listing).stdout
    idle = ask_plan(rig)
    assert (idle["outcome"]["reason"], idle["restarts"]["at_most"]) == ("Observing", 0)
    assert idle["command"]["before"] == idle["command"]["after"]
    assert {"PowerMode", "DraftNotFetched"} <= set(list_reasons(idle["rules"]))
    assert [each["method"] for each in idle["candidates"] if not each["refusal"]] == ["ngram"]
    down = ask_plan(rig, speculation={"enabled": True})
    assert (list_reasons(down["waits_for"]), down["restarts"]["if_kept"]) == (["NotServing"], 1)
    text = rig.jetspec("plan", NEXT)
    (added,) = [line for line in text.stdout.splitlines() if line.startswith(("+", "-"))]
    assert text.returncode == 0 and '"num_speculative_tokens":5' in added.replace(" ", "")
    assert "thor" in text.stdout and all(rule["rule"] in text.stdout for rule in down["rules"])
    blind = ask_plan(rig, service={"inject": "environment"})
    assert blind["rules"][0]["reason"] == "NotApplied"
    assert box.sh(listing).stdout == files and box.show("vllm", "ActiveState") == "inactive"


def check_a_copy_has_the_installed_drafts_and_prompts(rig):
    box, drafts = rig.box, "/etc/jetspec/catalogue.d/own.toml"
    box.write(drafts, '[[eagle3]]\nmodel = "example/own"\ntargets = ["example/model"]\n')
    box.write("/etc/jetspec/own.txt", "Say hello.\n")
    box.write(NEXT, render_config(workload={"prompts": "own.txt"}))
    plan = json.loads(box.run("jetspec", "plan", "--json", NEXT).stdout)
    assert "example/own" in [each["model"] for each in plan["candidates"]]
    box.run("rm", drafts)


def check_with_no_rights_or_a_lost_drop_in(rig, **tables):
    box = rig.box
    public = ask_plan(rig, user="nobody", **tables)
    assert list_reasons(public["warnings"]) == ["StorageFailed"]
    assert public["command"] == ask_plan(rig, **tables)["command"]
    box.run("chmod", "600", KEPT)
    private = rig.jetspec("plan", user="nobody")
    assert (private.returncode, private.stdout, KEPT in private.stderr) == (1, "", True)

    rig.systemctl("stop", "jetspec")
    box.run("rm", KEPT)
    orphaned = rig.jetspec("plan", "--config", CONFIG)
    assert orphaned.returncode == 1 and "daemon-reload" in orphaned.stderr


def test_the_restarts_and_the_command_are_as_foretold(box):
    rig = Rig(box, "thor", power_mode="MODE_30W", available_gib=120)
    check_with_no_agent_no_wish_and_no_server(rig)
    check_a_copy_has_the_installed_drafts_and_prompts(rig)
    rig.start(render_unit(f"{COMMAND} --speculative-config '{OWN}'"))
    # The unit's own speculation has to make way for a baseline, once.
    check_foretold(rig, "NoGain", "if_rejected", 3, speculation=SLOW)
    check_foretold(rig, "Passed", "if_kept", 1, speculation=NGRAM)
    remembered = check_foretold(rig, "NoGain", "at_most", 0, speculation=SLOW)
    assert remembered["outcome"]["reason"] == "NoGain"
    check_foretold(rig, "Applied", "if_kept", 1, speculation={"enabled": False})
    check_foretold(rig, "Applied", "if_kept", 1, memory={"gpu_memory_utilization": 0.7})
    check_with_no_rights_or_a_lost_drop_in(rig, memory={"gpu_memory_utilization": 0.7})
