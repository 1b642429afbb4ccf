import json
import os
from dataclasses import replace

import pytest

from jetspec.command.launch import Launch
from jetspec.core.drafts.checkpoints import INDEX, parse_model_config
from jetspec.core.facts import Deployment, ModelReport
from jetspec.host.models.check import check_models
from tests.standins.hub import HEAD, run_hub, write_cached, write_model

REPO = "org/head"
SHARDS = {"a.safetensors": b"123", "b.safetensors": b"45"}
SHARDS_INDEX = {INDEX: json.dumps({"weight_map": {name: name for name in SHARDS}}).encode()}


def check_model(model, launch, **options):
    """As a draft: only the first model's card is looked for."""
    return check_models(["/no/served/model", model], launch, **options)[1]


@pytest.fixture
def hub():
    with run_hub() as hub:
        yield hub


@pytest.fixture
def launch(tmp_path, hub):
    def launch(**environment):
        return Launch(
            home=str(tmp_path),
            working_directory=str(tmp_path),
            environment={"HF_ENDPOINT": hub.url, **environment},
        )

    return launch


def contain(launch, *mounts):
    mounts = tuple((str(source), target) for source, target in mounts)
    deployment = Deployment(runtime="container")
    return replace(launch, engine="docker", home="/root", mounts=mounts, deployment=deployment)


def test_a_folder_needs_no_hub(tmp_path, hub, launch):
    for model in (str(write_model(tmp_path / REPO)), f"./{REPO}", REPO):
        assert check_model(model, launch()) == ModelReport(
            model, "local", parse_model_config(HEAD), 4096
        )
    assert hub.requests == []


def test_folders_that_cannot_load(tmp_path, hub, launch):
    write_model(tmp_path / "bare", files={})
    write_model(tmp_path / "half", files={"model-00001-of-00002.safetensors": b"1"})
    (tmp_path / "pipe").mkdir()
    os.mkfifo(tmp_path / "pipe/config.json")
    for model in ("./missing", "./bare", "./half", "./pipe", "not an id; $(x)"):
        assert check_model(model, launch()).state == "absent"
    assert hub.requests == []


def test_a_containers_path_is_followed_through_its_mounts(tmp_path, launch):
    on_host = write_model(tmp_path / "head")
    inside = contain(launch(), (tmp_path, "/models"), ("volume", "/data"))
    paths = ["/models/head", "/models/typo", str(on_host), "/data/head", "/in/the/image"]
    states = ["local", "absent", "absent", "unknown", "unknown"]
    assert [check_model(path, inside).state for path in paths] == states


@pytest.mark.parametrize(
    ("environment", "cache"),
    [
        ({}, ".cache/huggingface/hub"),
        ({"XDG_CACHE_HOME": "~/x"}, "x/huggingface/hub"),
        ({"HF_HOME": "$HOME/h", "XDG_CACHE_HOME": "~/x"}, "h/hub"),
        ({"HF_HUB_CACHE": "c", "HF_HOME": "~/h"}, "c"),
    ],
)
def test_the_services_cache_comes_before_the_hub(tmp_path, hub, launch, environment, cache):
    write_cached(tmp_path / cache, REPO)
    assert check_model(REPO, launch(**environment)).state == "local"
    assert hub.requests == []


def test_weights_are_sought_in_the_download_dir(tmp_path, hub, launch):
    hub.add(REPO)
    write_cached(tmp_path / ".cache/huggingface/hub", REPO)
    service = replace(launch(), download_dir=str(tmp_path / "weights"))
    assert check_model(REPO, service).state == "remote"
    write_cached(tmp_path / "weights", REPO)
    assert check_model(REPO, service).state == "local"


def test_a_partial_download_is_not_local(tmp_path, hub, launch):
    hub.add(REPO, files=SHARDS | SHARDS_INDEX | {"consolidated.safetensors": b"12345"})
    partial = {"a.safetensors": b"123", **SHARDS_INDEX}
    write_cached(tmp_path / ".cache/huggingface/hub", REPO, files=partial)
    assert check_model(REPO, launch()) == ModelReport(REPO, "remote", parse_model_config(HEAD), 5)


def test_offline_is_absent_only_where_the_cache_can_be_seen(hub, launch):
    hub.add(REPO)
    offline = launch(HF_HUB_OFFLINE="1")
    assert check_model(REPO, offline).state == "absent"
    assert check_model(REPO, contain(offline)).state == "unknown"
    assert hub.requests == []
    assert check_model(REPO, launch(HF_HUB_OFFLINE="0")).state == "remote"


def test_the_hub_knows_what_is_absent(hub, launch):
    hub.add("org/gguf", files={"model.gguf": b"1"})
    for model in ("org/typo", "org/gguf"):
        assert check_model(model, launch()).state == "absent"


def test_a_gated_draft_needs_the_services_own_token(tmp_path, hub, launch, monkeypatch):
    hub.add(REPO, token="hf_right")
    monkeypatch.setenv("HF_TOKEN", "hf_right")
    assert check_model(REPO, launch()).state == "gated"
    wrong = check_model(REPO, launch(HF_TOKEN="hf_wrong"))
    assert wrong.state == "gated"
    assert "hf_wrong" not in repr(wrong)
    assert check_model(REPO, launch(HF_TOKEN="hf_right")).state == "remote"
    (tmp_path / "token").write_text("hf_right\n")
    assert check_model(REPO, launch(HF_HOME=str(tmp_path))).state == "remote"
    assert check_model(REPO, contain(launch(), ("volume", "/root/.cache"))).state == "unknown"
    assert check_model(REPO, contain(launch())).state == "gated"


def test_behind_a_wrapper_nothing_is_known_to_be_missing(hub, launch):
    hub.add(REPO, token="hf_right")
    hidden = replace(launch(), deployment=Deployment(runtime="hidden"))
    assert {check_model(m, hidden).state for m in (REPO, "org/typo", "./x")} == {"unknown"}


def test_the_token_does_not_follow_a_redirect_elsewhere(hub, launch):
    with run_hub() as storage:
        hub.add(REPO, token="hf_right")
        storage.add(REPO)
        hub.redirect = storage.url
        assert check_model(REPO, launch(HF_TOKEN="hf_right")).config == parse_model_config(HEAD)
    assert [token for _, _, token in storage.requests] == [None]


def test_the_services_proxy_is_used(hub, launch):
    with run_hub() as proxy:
        proxy.add(REPO)
        assert check_model(REPO, launch(HTTP_PROXY=proxy.url)).state == "remote"
        assert hub.requests == []
        direct = launch(HTTP_PROXY=proxy.url, no_proxy="localhost,127.0.0.1")
        assert check_model(REPO, direct).state == "absent"


@pytest.mark.parametrize(
    "fault", [{"status": 500}, {"status": 429}, {"status": 403}, {"status": 200}, {"stall": "json"}]
)
def test_a_failing_hub_proves_nothing(hub, launch, fault):
    hub.add(REPO)
    vars(hub).update(fault)
    assert check_model(REPO, launch(), seconds=0.5).state == "unknown"


def test_bad_settings_prove_nothing_and_are_not_quoted(hub, launch):
    hub.add(REPO)
    for environment in ({"HF_ENDPOINT": "hunter2"}, {"HF_TOKEN": "hunter2\nx"}):
        report = check_model(REPO, launch(**environment))
        assert report.state == "unknown"
        assert "hunter2" not in report.detail
    hub.redirect = hub.url
    assert check_model(REPO, launch()).state == "unknown"
