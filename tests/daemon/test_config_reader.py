"""Which settings and which sample of prompts are in force."""

import pytest

from jetspec.cli.main import main
from jetspec.daemon.config_reader import ConfigReader
from jetspec.host.locations import Locations

NAMED = 'workload.prompts = "p.txt"\nservice.api_key_file = "key"\n'
ON = NAMED + "speculation.enabled = true\n"
OFF = [NAMED + "speculation.enabled = false\n", ON + "paused = true\n"]


@pytest.fixture
def locations(tmp_path):
    (tmp_path / "p.txt").write_text("Say something.\n")
    (tmp_path / "key").write_text("abc\n")
    return Locations(tmp_path / "jetspec.toml", tmp_path, tmp_path, tmp_path)


def save(locations, text, reader=None):
    locations.config.write_text(text)
    reader = reader or ConfigReader(locations)
    reader.refresh(0, at_once=True)
    return reader


@pytest.mark.parametrize("off", OFF)
@pytest.mark.parametrize("name", ["p.txt", "key"])
def test_switching_off_needs_no_other_file(locations, name, off):
    reader = save(locations, ON)
    before = reader.loaded
    locations.config.with_name(name).unlink()
    save(locations, off, reader)
    assert reader.error is None and reader.loaded.config != before.config
    # Nothing that was measured has changed, and the server still wants its key.
    assert (reader.loaded.prompts_digest, reader.api_key) == (before.prompts_digest, "abc")
    assert save(locations, off).loaded == reader.loaded
    assert main(["validate", str(locations.config)]) == 0

    save(locations, ON, reader)
    assert name in reader.error.message and reader.loaded.config != before.config
    assert main(["validate", str(locations.config)]) == 1


@pytest.mark.parametrize("off", OFF)
def test_switching_off_needs_no_earlier_sample(locations, off):
    locations.config.with_name("p.txt").unlink()
    reader = save(locations, off)
    assert (reader.error, reader.load_prompts()) == (None, None)


def test_the_same_bytes_under_another_suffix_are_read_again(locations):
    for name in ("p.txt", "p.csv"):
        locations.config.with_name(name).write_text("prompt\nSay something.\n")
    assert len(save(locations, ON).load_prompts()) == 2
    assert len(save(locations, ON.replace("p.txt", "p.csv")).load_prompts()) == 1
