"""The shipped file and the manual stay in step with the models."""

import re
from pathlib import Path

import pytest
import tomli

from jetspec.config.load import list_keys, parse_config
from jetspec.config.model import Config
from jetspec.config.prompts import read_prompts

ROOT = Path(__file__).parents[2]
SHIPPED = (ROOT / "etc/jetspec.toml").read_text()
MANUAL = (ROOT / "docs/configuration.md").read_text()
PROMPTS = re.findall(r"(?m)\| `(.*)` \|$", (ROOT / "docs/prompts.md").read_text())
TABLES = list_keys(Config)
KEYS = {f"{t}.{key}".lstrip(".") for t in TABLES for key in TABLES[t]} - set(TABLES)
SETTING = re.compile(r"(?m)^# (([\w.]+) = .*)$")


def parse(text):
    return parse_config(text.encode(), Path("jetspec.toml"))


def default_of(key):
    table, _, name = key.rpartition(".")
    return getattr(getattr(Config(), table) if table else Config(), name)


def test_the_shipped_file_changes_nothing():
    assert tomli.loads(SHIPPED) == {}
    assert parse(SHIPPED) == Config()


def test_the_shipped_file_shows_every_key_with_its_default():
    shown = {".".join(key.split(".")[:2]): line for line, key in SETTING.findall(SHIPPED)}
    assert set(shown) == KEYS
    for key, line in shown.items():
        is_unset = default_of(key) in (None, (), {})
        assert line.endswith("# example") == is_unset
        assert (parse(line) == Config()) != is_unset


def test_lines_can_be_uncommented_and_tables_appended():
    assert parse(SETTING.sub(r"\1", SHIPPED)).speculation.enabled
    appended = SHIPPED + "[speculation]\nenabled = true\n"
    assert tomli.loads(appended) == {"speculation": {"enabled": True}}
    both = parse(appended.replace("# speculation.force = false", "speculation.force = true"))
    assert (both.speculation.enabled, both.speculation.force) == (True, True)


def test_the_manual_lists_every_key_with_its_default():
    listed = {}
    for section in MANUAL.partition("## Spellings")[0].split("\n### ")[1:]:
        table = re.match(r"(?:`\[(\w+)\]`)?", section)[1] or ""
        for key, default in re.findall(r"(?m)^\| `(\w+)` \| (\S+) \|", section):
            listed[f"{table}.{key}".lstrip(".")] = default.strip("`")
    assert set(listed) == KEYS
    for key, default in listed.items():
        if default == "unset":
            assert default_of(key) in (None, (), {})
        else:
            assert parse(f"{key} = {default}") == Config()


def test_every_key_is_described():
    schema = Config.model_json_schema()
    for table in (schema, *schema["$defs"].values()):
        assert table["description"]
        assert all(key.get("description") or "$ref" in key for key in table["properties"].values())


def test_the_manual_shows_each_format_of_prompts():
    assert len(PROMPTS) >= 9


@pytest.mark.parametrize("example", PROMPTS)
def test_the_manuals_prompts_can_be_read(tmp_path, example):
    (tmp_path / "prompts").write_text(example)
    for prompt in read_prompts(tmp_path / "prompts").prompts:
        assert prompt.messages[-1]["content"][0].isupper()
