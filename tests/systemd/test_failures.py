"""Each way for a trial to fail ends on the kept command, with its reason and its cost."""

import pytest

from tests.harness.box import SYSROOT
from tests.systemd.rig import COMMAND, KEPT, NGRAM, TRIAL, read_tuning, render_unit
from tests.systemd.scenes import ALWAYS, OWN, Scene, on_trial

pytestmark = [pytest.mark.systemd, pytest.mark.timeout(900)]

LOG = "/srv/sim/vllm.log"
OLD_FAILURE = "torch.OutOfMemoryError: CUDA out of memory. This was last week.\n"
# The simulator's fault, the reason, the restarts, and what the status must quote.
START_FAILURES = [
    ("invalid_config", "ConfigRejected", 2, "validation error for SpeculativeConfig: lookup"),
    ("unknown_flag", "ConfigRejected", 2, "unrecognized arguments"),
    ("bad_value", "ConfigRejected", 2, "cannot be converted"),
    ("unsupported", "ConfigRejected", 2, "is not supported yet"),
    ("missing_draft", "DraftUnavailable", 2, "Invalid repository ID"),
    ("gated_draft", "DraftUnavailable", 2, "Cannot access gated repo"),
    ("vocabulary", "DraftUnavailable", 2, "same vocabulary size"),
    ("crash_on_start", "Crashed", 2, "no kernel image"),
    ("memory_profiling", "OutOfMemory", 3, "Error in memory profiling"),
    # ngram runs at the whole share, which is never exceeded.
    ("no_cache_blocks", "OutOfMemory", 2, "No available memory for the cache blocks"),
    ("kv_too_small", "OutOfMemory", 2, "KV cache is needed"),
    ("cpu_kv_negative", "OutOfMemory", 2, "requested memory for kv (-"),
    # Lowered twice, and no more.
    ("share_too_high", "OutOfMemory", 4, "less than desired GPU memory utilization"),
    ("engine_budget", "OutOfMemory", 4, "less than the engine's budget"),
    ("cuda_oom", "OutOfMemory", 4, "CUDA out of memory"),
    ("killed", "OutOfMemory", 4, "killed with no error"),
]


def reject(scene, good, fault, **tables):
    """Tries a candidate that has this fault; returns the status once `good` serves again."""
    scene.set_profile(faults=[fault])
    status = scene.settle(speculation=scene.make_candidate(), **tables)
    assert (status["health"], status["serving"]) == (1, 1), (fault, status)
    assert scene.read_process() == good, fault
    assert status["service"]["speculative_config"] == good[0]
    assert not scene.box.exists(TRIAL)
    return status


def take_shares(scene):
    """The draft and the share of each start since the last call."""
    starts = map(read_tuning, scene.list_starts()[-scene.take_restarts() :])
    return [(speculative and speculative.get("model"), share) for speculative, share in starts]


def test_every_failed_start_is_read_from_the_journal(box):
    scene = Scene(box)
    good = scene.keep()
    for kind, reason, restarts, quoted in START_FAILURES:
        box.write(f"{SYSROOT}/proc/sys/vm/drop_caches", "")
        status = reject(scene, good, on_trial(kind))
        seen = (status["reason"], status["run"]["restarts"], scene.take_restarts())
        assert seen == (reason, restarts, restarts), (kind, status["message"])
        assert quoted in status["message"] and status["hint"], kind
        assert box.read(f"{SYSROOT}/proc/sys/vm/drop_caches") == "3\n"


def test_every_failure_after_a_clean_start(box):
    scene = Scene(box)
    good = scene.keep()
    death = "illegal memory access"
    for fault, tables, reason, quoted in [
        (on_trial("crash_on_decode"), {}, "Crashed", death),
        (on_trial("crash_on_decode", exit_code=0), {}, "Crashed", death),
        (on_trial("crash_on_decode", past_tokens=2048), {}, "Crashed", death),
        (on_trial("crash_on_decode", min_batch=4), {}, "Crashed", death),
        (on_trial("hang"), {}, "Hung", ""),
        (on_trial("garble"), {}, "BadOutput", ""),
        (on_trial("ignore_speculation"), {}, "NotApplied", ""),
        (on_trial("never_ready"), {"service": {"start_timeout": 8}}, "StartTimeout", ""),
        (
            on_trial("hang", after_requests=2),
            {"service": {"trial_timeout": 2, "drain_timeout": 0}},
            "TrialTimeout",
            "",
        ),
    ]:
        status = reject(scene, good, fault, **tables)
        seen = (status["reason"], status["run"]["restarts"], scene.take_restarts())
        assert seen == (reason, 2, 2), (fault, status["message"])
        assert quoted in status["message"], fault


def test_the_share_moves_the_way_that_the_failure_points(box):
    scene = Scene(box)
    scene.keep()

    def try_drafts(*models, **profile):
        scene.set_profile(**profile)
        speculation = {**NGRAM, "method": "eagle3", "model": list(models)}
        return scene.settle(speculation=speculation)

    # The line's own numbers give the share that fits, in one step.
    status = try_drafts("example/a", memory={"free_share": 0.6})
    assert status["reason"] == "Passed"
    assert take_shares(scene) == [("example/a", 0.75), ("example/a", 0.59)]
    before, after = (status["verification"][side] for side in ("baseline", "candidate"))
    tokens = 64 * 8192
    assert before["kv_cache_tokens"] == pytest.approx((0.8 - 0.1) * tokens, abs=16)
    assert after["kv_cache_tokens"] == pytest.approx((0.59 - 0.13) * tokens, abs=16)

    status = try_drafts("example/b", drafts={"example/b": {"memory": 0.66}})
    assert status["reason"] == "Passed"
    assert take_shares(scene) == [("example/b", 0.75), ("example/b", 0.8)]

    status = try_drafts(
        "example/c", "example/d", faults=[{"kind": "cuda_oom", "draft": "example/c"}]
    )
    assert (status["reason"], scene.read_process()[0]["model"]) == ("Passed", "example/d")
    lowered = [("example/c", share) for share in (0.75, 0.7, 0.65)]
    assert take_shares(scene) == [*lowered, ("example/d", 0.75)]
    reasons = [attempt["reason"] for attempt in scene.read_record(status)["attempts"]]
    assert reasons == ["OutOfMemory"] * 3 + ["Passed"]


@pytest.mark.parametrize(
    "unit",
    [
        render_unit(service=f"StandardOutput=append:{LOG}\n{ALWAYS}"),
        render_unit(f"/bin/sh -c 'exec {COMMAND} >>{LOG} 2>&1'"),
    ],
    ids=["append-and-restart-always", "redirection"],
)
def test_a_log_file_is_read_from_where_this_start_began(box, unit):
    scene = Scene(box)
    box.write(LOG, OLD_FAILURE)
    # The unit's own command leaves no mark of where its part of the file begins.
    status = scene.start(unit, profile={"faults": [{"kind": "crash_on_start"}]})
    assert status["reason"] == "NotServing" and "last week" not in status["message"]
    # Under Restart=, this simulator can die several times between two looks of the agent.
    scene.wait_for(lambda status: "no kernel image" in status["message"], reason="NotServing")

    scene.set_profile()
    scene.systemctl("restart", "vllm")
    scene.ask(speculation=NGRAM)
    scene.wait_for(phase="settled", reason="Passed")
    good = scene.read_process()
    scene.take_restarts()
    for kind, reason, quoted in [
        ("vocabulary", "DraftUnavailable", "same vocabulary size"),
        ("unknown_flag", "ConfigRejected", "unrecognized arguments"),
        ("crash_on_decode", "Crashed", "illegal memory access"),
    ]:
        status = reject(scene, good, on_trial(kind))
        seen = (status["reason"], status["run"]["restarts"], scene.take_restarts())
        assert seen == (reason, 2, 2), status["message"]
        assert quoted in status["message"]


def test_when_the_last_good_command_fails_too_there_is_no_storm(box):
    scene = Scene(box)
    scene.start()
    scene.set_profile(faults=[{"kind": "crash_on_start"}])
    status = scene.settle(speculation=NGRAM, service={"max_restarts": 3})
    assert (status["reason"], status["health"], status["serving"]) == ("RevertFailed", 2, 0)
    assert "no kernel image" in status["message"]
    assert not box.exists(KEPT) and not box.exists(TRIAL)

    # One more try is within the run's restarts. The next would be due ten seconds later.
    spent = scene.wait_for(lambda s: s["run"]["restarts"] == 3, reason="RevertFailed")
    later = scene.wait_for(lambda s: s["updated_at_unix"] > spent["updated_at_unix"] + 12)
    assert (later["reason"], scene.take_restarts()) == ("RevertFailed", 3)

    scene.set_profile()
    scene.systemctl("start", "vllm")
    status = scene.wait_for(phase="settled", serving=1)
    assert (status["reason"], status["health"]) == ("Crashed", 1)
    assert (scene.read_process(), scene.take_restarts()) == (OWN, 1)
