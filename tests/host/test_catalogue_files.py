"""The operator's drafts in catalogue.d, and the served model's card."""

import pytest

from jetspec.cli.main import main
from jetspec.command.launch import Launch
from jetspec.core.facts import ModelCard, ModelReport
from jetspec.host.models.catalogue import read_catalogue
from jetspec.host.models.check import check_models
from jetspec.reasons import Reason
from tests.standins.hub import TARGET, WEIGHTS, run_hub, write_cached, write_model

MINE = """[[dflash]]
model = "/srv/draft"
targets = ["/model", "Qwen3-8B"]
num_speculative_tokens = 7
extra = { moe_backend = "triton" }
"""
CARD = {**WEIGHTS, "README.md": b"---\nbase_model: Qwen/Qwen3-8B\n---\n"}


def find(folder, model="/model"):
    return [each.entry for each in read_catalogue(folder).find(ModelReport(model, "unknown"))]


@pytest.mark.parametrize(
    "data",
    [
        MINE.encode(),
        MINE.replace("\n", "\r\n").encode("utf-16"),
        MINE.replace("[[dflash]]", "[DFlash]").replace("7", '"7"').encode("utf-8-sig"),
    ],
    ids=["plain", "windows", "loose"],
)
def test_an_entry_comes_before_the_published_ones(tmp_path, data):
    (tmp_path / "mine.toml").write_bytes(data)
    (entry,) = find(tmp_path)
    assert (entry.method, entry.model, entry.depth) == ("dflash", "/srv/draft", 7)
    assert entry.extra == {"moe_backend": "triton"}
    assert find(tmp_path, "Qwen/Qwen3-8B") == [entry, *find(None, "Qwen/Qwen3-8B")]


def test_an_edit_is_seen_and_other_files_are_not(tmp_path):
    for name in ("mine.toml~", ".#mine.toml", "mine.toml.dpkg-old"):
        (tmp_path / name).write_text(MINE)
    assert find(tmp_path) == find(tmp_path / "missing") == []
    (tmp_path / "mine.toml").write_text(MINE)
    assert len(find(tmp_path)) == 1


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("[[dflash]]", "[[dflsh]]", "dflsh"),
        ("[[dflash]]", "[[ngram]]", "ngram"),
        ("[[dflash]]", "[[dflash]", "line 1"),
        ("[[dflash]]", "", "model"),
        ("targets", "target", "target"),
        ('model = "/srv/draft"', "", "model"),
        ('["/model", "Qwen3-8B"]', "[]", "targets"),
        ('"/model"', '"Qwen3-*"', "targets"),
        ("= 7", "= 0", "num_speculative_tokens"),
        ("moe_backend", "method", "extra.method"),
        ("num_speculative_tokens = 7", "min_vllm_version = 0.30", "min_vllm_version"),
    ],
)
def test_a_bad_file_is_named_and_left_out(tmp_path, old, new, named):
    (tmp_path / "bad.toml").write_text(MINE.replace(old, new))
    (tmp_path / "good.toml").write_text(MINE.replace("/srv/draft", "/srv/other"))
    (problem,) = read_catalogue(tmp_path).problems
    assert problem.reason is Reason.INVALID_CONFIG and problem.hint
    assert named in problem.message.partition("bad.toml")[2]
    assert [entry.model for entry in find(tmp_path)] == ["/srv/other"]


def test_validate_checks_the_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JETSPEC_CONFIG", str(tmp_path / "jetspec.toml"))
    (tmp_path / "jetspec.toml").write_text("# Nothing yet.\n")
    (tmp_path / "catalogue.d").mkdir()
    for text, code in ((MINE, 0), ("[[dflash]]", 1)):
        (tmp_path / "catalogue.d/mine.toml").write_text(text)
        assert main(["validate"]) == code


def test_the_card_is_read_from_a_folder_the_cache_or_the_hub(tmp_path):
    write_cached(tmp_path / "hub", "a/cached", TARGET, CARD)
    write_cached(tmp_path / "hub", "a/bare", TARGET)
    with run_hub() as hub:
        hub.add("a/bare", TARGET, CARD)
        launch = Launch(environment={"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path)})
        for model in (str(write_model(tmp_path / "model", TARGET, CARD)), "a/cached", "a/bare"):
            assert check_models([model], launch)[0].card == ModelCard("Qwen/Qwen3-8B", False)
        assert len(hub.requests) == 1


def test_a_draft_in_mistrals_format_is_not_called_missing(tmp_path):
    with run_hub() as hub:
        hub.add("a/eagle", files={"params.json": b'{"dim": 4096}'})
        del hub.repos["a/eagle"]["config.json"]
        launch = Launch(environment={"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path)})
        assert check_models(["a/eagle"], launch)[0].state == "unknown"
