"""Each way for a trial to fail ends on the kept command, with its reason and its cost."""

import pytest

from tests.harness.box import SYSROOT
from tests.systemd.rig import COMMAND, NGRAM, TRIAL, read_tuning, render_unit
from tests.systemd.scenes import ALWAYS, Scene, on_trial

pytestmark = [pytest.mark.systemd, pytest.mark.timeout(900)]

LOG = "/srv/sim/vllm.log"
OLD_FAILURE = "torch.OutOfMemoryError: CUDA out of memory. This was last week.\n"
DEATH = "illegal memory access"
# One for each way in which a process ends: the fault, the reason, the restarts, and what the status
# must quote. tests/server/test_failures.py reads every kind of log.
FAILURES = [
    (
        on_trial("invalid_config"),
        "ConfigRejected",
        2,
        "validation error for SpeculativeConfig: lookup",
    ),
    # The share is lowered twice, and no more.
    (on_trial("killed"), "OutOfMemory", 4, "killed with no error"),
    (on_trial("crash_on_decode", exit_code=0), "Crashed", 2, DEATH),
    (on_trial("crash_on_decode", min_batch=4), "Crashed", 2, DEATH),
]


def reject(scene, good, fault):
    """Tries a candidate that has this fault; returns the status once `good` serves again."""
    scene.set_profile(faults=[fault])
    status = scene.settle(speculation=scene.make_candidate())
    assert (status["health"], status["serving"]) == (1, 1), (fault, status)
    assert scene.read_process() == good, fault
    assert status["service"]["speculative_config"] == good[0]
    assert not scene.box.exists(TRIAL)
    return status


def take_shares(scene):
    """The draft and the share of each start since the last call."""
    starts = map(read_tuning, scene.list_starts()[-scene.take_restarts() :])
    return [(speculative and speculative.get("model"), share) for speculative, share in starts]


def test_a_failure_is_read_from_the_journal_and_its_numbers_give_the_next_share(box):
    scene = Scene(box)
    good = scene.keep()
    for fault, reason, restarts, quoted in FAILURES:
        box.write(f"{SYSROOT}/proc/sys/vm/drop_caches", "")
        status = reject(scene, good, fault)
        seen = (status["reason"], status["run"]["restarts"], scene.take_restarts())
        assert seen == (reason, restarts, restarts), (fault, status["message"])
        assert quoted in status["message"] and status["hint"], fault
        assert box.read(f"{SYSROOT}/proc/sys/vm/drop_caches") == "3\n"

    scene.set_profile(memory={"free_share": 0.6})
    status = scene.settle(speculation={**NGRAM, "method": "eagle3", "model": "example/a"})
    assert status["reason"] == "Passed"
    assert take_shares(scene) == [("example/a", 0.75), ("example/a", 0.59)]
    before, after = (status["verification"][side] for side in ("baseline", "candidate"))
    tokens = 64 * 8192
    assert before["kv_cache_tokens"] == pytest.approx((0.8 - 0.1) * tokens, abs=16)
    assert after["kv_cache_tokens"] == pytest.approx((0.59 - 0.13) * tokens, abs=16)
    reasons = [attempt["reason"] for attempt in scene.read_record(status)["attempts"]]
    assert reasons == ["OutOfMemory", "Passed"]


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
        ("unknown_flag", "ConfigRejected", "unrecognized arguments"),
        ("crash_on_decode", "Crashed", DEATH),
    ]:
        status = reject(scene, good, on_trial(kind))
        seen = (status["reason"], status["run"]["restarts"], scene.take_restarts())
        assert seen == (reason, 2, 2), status["message"]
        assert quoted in status["message"]
