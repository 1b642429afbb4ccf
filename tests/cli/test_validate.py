import json
import os
import subprocess
import sys

import pytest

from jetspec.config.load import parse_config, read_config


@pytest.fixture
def config(tmp_path):
    (tmp_path / "etc").mkdir()
    return tmp_path / "etc/jetspec.toml"


@pytest.fixture
def jetspec(config, tmp_path):
    def run(*argv):
        main = "import sys; from jetspec.cli.main import main; sys.exit(main())"
        environment = {
            **os.environ,
            "JETSPEC_CONFIG": str(config),
            "JETSPEC_SYSROOT": str(tmp_path),
        }
        command = [sys.executable, "-c", main, *map(str, argv)]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return run


def test_a_valid_file_and_its_prompts(config, jetspec):
    config.write_text('[workload]\nprompts = "p.txt"\n[speculation]\nmethod = "ngram"\n')
    config.with_name("p.txt").write_text("one\ntwo\none\n")
    done = jetspec("validate", "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["valid"], result["errors"]) == (0, True, [])
    assert (result["prompts"]["total"], result["prompts"]["sampled"]) == (3, 2)
    assert "enabled = true" in result["notes"][0]


def test_it_shows_what_was_read_and_what_was_not(config, jetspec):
    config.write_text('workload.prompts = "p.txt"')
    rows = [
        {"turns": ["marzipan", "b"], "tools": [1]},
        {"prompt": "ab", "seed": 0, "n": 2},
        {"text": ""},
    ]
    config.with_name("p.txt").write_text("\n".join(map(json.dumps, rows)))
    prompts = json.loads(jetspec("validate", "--json").stdout)["prompts"]
    assert prompts.pop("digest")
    assert prompts == {
        "total": 2,
        "sampled": 2,
        "format": "json",
        "characters": {"shortest": 2, "mean": 5, "longest": 8},
        "request_fields": ["seed", "tools"],
        "unused_fields": ["n"],
        "unused_turns": 1,
        "skipped_records": 1,
    }
    shown = jetspec("validate").stdout
    assert "seed, tools" in shown and "marzipan" not in shown


def test_every_mistake_is_listed_in_the_files_order(config, jetspec):
    config.write_text("[verify]\nload_concurrency = 0\n[service]\nunti = 1\n")
    done = jetspec("validate")
    assert (done.returncode, done.stdout) == (1, "")
    assert 0 < done.stderr.index("line 2") < done.stderr.index("line 4")


def test_the_files_that_it_names_are_checked(config, jetspec):
    config.write_text('workload.prompts = "p.jsonl"\nservice.api_key_file = "key"\n')
    config.with_name("p.jsonl").write_text("{")
    done = jetspec("validate", "--json")
    reasons = [error["reason"] for error in json.loads(done.stdout)["errors"]]
    assert (done.returncode, reasons) == (1, ["InvalidConfig"] * 2)


def test_a_temporary_copy_finds_files_beside_the_installed_one(config, jetspec, tmp_path):
    (tmp_path / "source").write_text('workload.prompts = "p.txt"\n')
    assert jetspec("validate", tmp_path / "source").returncode == 1
    config.with_name("p.txt").write_text("one\n")
    assert jetspec("validate", tmp_path / "source").returncode == 0


def test_config_prints_settings_that_read_back_the_same(config, jetspec):
    config.write_text(
        '[speculation]\nmethod = "EAGLE-3"\nmodel = ["a/b", \'/c "d"\']\n'
        'extra = {"a b" = [[1, 2], {c = "x\\ny"}]}\n[service]\nstart_timeout = "2m"\n'
    )
    assert parse_config(jetspec("config").stdout.encode(), config) == read_config(config)
    settings = json.loads(jetspec("config", "--json").stdout)
    assert (settings["service"]["start_timeout"], settings["verify"]["load_concurrency"]) == (
        120,
        8,
    )


def test_config_refuses_a_missing_file(config, jetspec):
    done = jetspec("config")
    assert (done.returncode, done.stdout) == (1, "")
    assert str(config) in done.stderr
