"""The real downloader, in a real process, with the hub's own library against a fake hub."""

import sys
import threading
from dataclasses import replace

import pytest

from jetspec.command.launch import Launch
from jetspec.core.facts import Deployment, ModelReport
from jetspec.host.models.check import check_models
from jetspec.host.models.fetch import fetch_model
from jetspec.host.process import start_program, stop_afterwards
from jetspec.reasons import Reason
from tests.standins.hub import run_hub

REPO = "org/head"
FILES = {"model.safetensors": b"w" * 5000, "pytorch_model.bin": b"b", "code.py": b"#"}


@pytest.fixture
def hub():
    with run_hub() as hub:
        hub.add(REPO, files=FILES, token="hf_right")
        yield hub


@pytest.fixture
def launch(tmp_path, hub):
    environment = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_TOKEN": "hf_right"}
    return Launch(
        environment=environment,
        secrets=("hf_right",),
        python=(sys.executable,),
        python_environment={**environment, "HOME": str(tmp_path), "HF_HUB_DISABLE_XET": "1"},
    )


class Fetch:
    def __init__(self, launch, report=None, cancel=False, **options):
        self.processes, self.progress, cancelled = [], [], threading.Event()

        def spawn(argv, environment):
            self.processes.append(start_program(argv, env=environment))
            return stop_afterwards(self.processes[-1])

        def progress(done, total):
            self.progress.append((done, total))
            if cancel:
                cancelled.set()

        report = report or check_models([REPO], launch)[0]
        self.finding = fetch_model(report, launch, spawn, progress, cancelled, **options)
        self.reason = self.finding and self.finding.reason
        assert all(process.poll() is not None for process in self.processes)


def script(launch, code):
    return replace(launch, python=(sys.executable, "-c", code))


@pytest.mark.parametrize("folder", [None, "weights"])
def test_only_what_vllm_loads_is_fetched_to_where_it_looks(tmp_path, launch, folder):
    launch = replace(launch, download_dir=folder and str(tmp_path / folder))
    fetch = Fetch(launch)
    assert fetch.finding is None
    assert fetch.progress[-1] == (5000, 5000)
    assert "hf_right" not in str(fetch.processes[0].args)
    assert check_models([REPO], launch)[0].state == "local"
    names = {path.name for path in tmp_path.glob("**/snapshots/*/*")}
    assert names == {"config.json", "model.safetensors"}


def test_a_lapsed_token_does_not_hide_a_public_draft(hub, launch):
    hub.add(REPO, files=FILES)
    lapsed = {**launch.python_environment, "HF_TOKEN": "hf_lapsed"}
    launch = replace(launch, environment=lapsed, python_environment=lapsed)
    assert check_models([REPO], launch)[0].state == "remote"
    assert Fetch(launch).finding is None
    assert check_models([REPO], launch)[0].state == "local"


def test_a_full_disk_stops_it_before_it_starts(launch):
    fetch = Fetch(launch, ModelReport(REPO, "remote", size_bytes=1 << 60))
    assert (fetch.reason, fetch.processes) == (Reason.DRAFT_UNAVAILABLE, [])


def test_a_download_that_the_hub_refuses_is_unavailable(launch):
    launch = replace(launch, python_environment={**launch.python_environment, "HF_TOKEN": "hf_no"})
    assert Fetch(launch).reason is Reason.DRAFT_UNAVAILABLE


@pytest.mark.parametrize(
    "change",
    [
        {"python": None},
        {"python": ("/no/such/python",)},
        {"python": (sys.executable, "-IS")},
        {"deployment": Deployment(can_fetch=False)},
    ],
)
def test_without_the_means_vllm_is_left_to_fetch_it(launch, change):
    assert Fetch(replace(launch, **change)).reason is Reason.DRAFT_NOT_FETCHED


def test_the_last_words_of_a_crash_are_shown_without_secrets(launch):
    finding = Fetch(script(launch, "raise SystemExit('no image for hf_right')")).finding
    assert finding.reason is Reason.DRAFT_NOT_FETCHED
    assert "no image for" in finding.message
    assert "hf_right" not in finding.message


def test_cancelling_ends_the_process_and_leaves_nothing_that_looks_whole(hub, launch):
    hub.stall = ".safetensors"
    assert Fetch(launch, cancel=True).reason is Reason.DRAFT_NOT_FETCHED
    assert check_models([REPO], launch)[0].state == "remote"


def test_what_an_earlier_try_left_is_removed_and_not_counted(tmp_path, launch):
    blobs = tmp_path / "hf/hub/models--org--head/blobs"
    blobs.mkdir(parents=True)
    (blobs / "0123.abcd.incomplete").write_bytes(bytes(4000))
    fetch = Fetch(launch)
    assert fetch.finding is None and fetch.progress[0][0] < 4000
    assert not list(blobs.glob("*.incomplete"))


def test_a_stalled_download_is_given_up(launch):
    stuck = ("/bin/sh", "-c", "while echo jetspec bytes 7; do /bin/sleep 0.05; done")
    fetch = Fetch(replace(launch, python=stuck), stall_seconds=2)
    assert (fetch.reason, fetch.progress) == (Reason.DRAFT_UNAVAILABLE, [(7, 5000)])
