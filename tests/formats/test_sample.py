"""An upgrade keeps the sample of prompts, since another one would start a new run.

Each desired-N.json in dolly/ is what the release with format N stored for the prompts beside it.
Format 1 sent no context, and format 2 read no category.
"""

import json
import os
import shutil
from pathlib import Path

import pytest

from jetspec.config.load import read_config
from jetspec.config.prompts import read_prompts
from jetspec.daemon.config_reader import ConfigReader, load_config
from jetspec.host.locations import Locations

DOLLY = Path(__file__).with_name("dolly")


class Device:
    def __init__(self, folder, version):
        self.prompts, self.stored = folder / "prompts.jsonl", folder / "desired.json"
        self.locations = Locations(folder / "jetspec.toml", folder, folder, folder)
        self.locations.config.write_text('workload.prompts = "prompts.jsonl"\n')
        shutil.copy(DOLLY / "prompts.jsonl", folder)
        text = (DOLLY / f"desired-{version}.json").read_text()
        self.stored.write_text(text.replace("/etc/jetspec", str(folder)))
        self.old = json.loads(text)["data"]

    def start_agent(self):
        reader = ConfigReader(self.locations)
        reader.refresh(0, at_once=True)
        assert reader.error is None
        return reader

    def add_prompt(self):
        self.prompts.write_text(self.prompts.read_text() + '{"prompt": "One more."}\n')


@pytest.fixture(params=[1, 2])
def device(tmp_path, request):
    return Device(tmp_path, request.param)


def test_the_stored_sample_stays_until_the_files_content_changes(device):
    digest = device.old["prompts_digest"]
    assert read_prompts(device.prompts).digest != digest
    planned = load_config(read_config(device.locations.config), device.locations)
    reader = device.start_agent()
    assert reader.loaded.prompts_digest == planned.prompts_digest == digest
    assert [list(p.messages) for p in reader.load_prompts()] == [
        p["messages"] for p in device.old["prompts"]
    ]

    device.prompts.write_bytes(device.prompts.read_bytes())
    device.locations.config.write_text("paused = true\n" + device.locations.config.read_text())
    assert device.start_agent().loaded.prompts_digest == digest

    device.add_prompt()
    assert device.start_agent().loaded.prompts_digest == read_prompts(device.prompts).digest


@pytest.mark.parametrize("edit", ["unseen", "refused"])
def test_an_edit_that_the_earlier_agent_did_not_adopt_takes_effect(device, edit):
    if edit == "unseen":
        device.add_prompt()
        os.utime(device.stored, (0, 0))
    else:
        device.prompts.write_text('{"prompt": "Another."}\n{"prompt": "cut')
        device.stored.with_name("state.json").touch()
    assert device.start_agent().loaded.prompts_digest == read_prompts(device.prompts).digest


def test_a_file_that_was_only_touched_keeps_its_sample(device):
    os.utime(device.stored, (0, 0))
    device.stored.with_name("state.json").touch()
    assert device.start_agent().loaded.prompts_digest == device.old["prompts_digest"]


def test_a_sample_too_large_for_the_agents_memory_is_drawn_again(tmp_path):
    device = Device(tmp_path, 2)
    document = json.loads(device.stored.read_text())
    document["data"]["prompts"][0]["request"] = {"tools": ["x" * (5 << 20)]}
    device.stored.write_text(json.dumps(document))
    assert device.start_agent().load_prompts() == read_prompts(device.prompts).prompts
