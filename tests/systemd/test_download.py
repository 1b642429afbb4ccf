"""A draft's download in a container of a real engine, with the hub's own library."""

import sysconfig

import pytest

from tests.harness.box import wait_until
from tests.harness.engine import ORIN
from tests.systemd.docked import Docked
from tests.systemd.rig import render_unit
from tests.systemd.slow_hub import HEAD, SIZE, TARGET, TOKEN, is_downloading, start_hub

pytestmark = pytest.mark.systemd

BLOBS = f"/srv/models/models--{HEAD.replace('/', '--')}/blobs"
RUN = (
    "docker run --rm --name vllm --network host -v /srv/models:/data/models/huggingface "
    "-v /opt/library:/library -e PYTHONPATH=/library -e HF_ENDPOINT=http://127.0.0.1:8080 "
    f"--env-file /etc/hub.env {ORIN} vllm serve {TARGET} --gpu-memory-utilization 0.8"
)


def test_a_download_that_is_cut_short_leaves_no_container_and_no_partial_file(make_box):
    box = make_box(engine=True, boot=False)
    box.bind(sysconfig.get_path("purelib"), "/opt/library")
    scene = Docked(box.boot(), board="orin-agx", l4t="36.4.3")
    start_hub(box)
    box.write("/etc/hub.env", f"HF_TOKEN={TOKEN}\n", mode=0o600)
    scene.start(render_unit(RUN))

    def list_blobs():
        return [path.stat().st_size for path in box.path(BLOBS).iterdir()]

    def is_clean():
        return len(scene.engine("ps", "-aq").split()) == 1 and len(list_blobs()) == 1

    scene.ask(speculation={"enabled": True, "method": "eagle3", "num_speculative_tokens": 3})
    scene.wait_for(is_downloading)
    wait_until(lambda: len(list_blobs()) == 2, what="the config, and part of the weights")
    assert box.show("jetspec-fetch", "MemoryMax") == str(512 << 20)
    scene.jetspec("abort")
    wait_until(is_clean, what="the download to end")

    scene.jetspec("retry")
    wait_until(lambda: len(list_blobs()) == 2, what="a second download")
    scene.systemctl("kill", "--signal=STOP", "jetspec")
    scene.systemctl("stop", "--no-block", "jetspec")
    scene.kill("jetspec")
    wait_until(is_clean, what="the download to end")

    box.write("/run/flow", "")
    scene.systemctl("start", "jetspec")
    status = scene.wait()
    assert (status["reason"], scene.count_restarts()) == ("Passed", 1), status["message"]
    assert max(list_blobs()) == SIZE and len(list_blobs()) == 2
