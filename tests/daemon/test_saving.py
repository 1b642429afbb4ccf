"""However the file is saved, the daemon notices, and only a valid one takes effect."""

import json
import os
import subprocess

import pytest

from jetspec.core.unit.health import LONGEST_PAUSE
from jetspec.daemon.config_reader import ConfigReader
from jetspec.host.locations import Locations
from tests.daemon.stage import Stage, hash_text

OLD, NEW = "[memory]\nmin_free_gib = 3\n", "[memory]\nmin_free_gib = 4\n"
PAUSED = "paused = true\n"


@pytest.fixture
def stage(tmp_path):
    with Stage(tmp_path) as stage:
        yield stage


def by_rename(config):
    config.write_text(OLD)
    return lambda: subprocess.run(["sed", "-i", "s/3/4/", config], check=True)


def with_a_backup(config):
    """vim: for a moment there is no file."""
    config.write_text(OLD)

    def save():
        config.rename(f"{config}~")
        config.write_text(NEW)

    return save


def from_another_folder(config):
    """Ansible."""
    config.write_text(OLD)
    (fresh := config.parent.parent / "upload").write_text(NEW)
    return lambda: fresh.replace(config)


def in_place(config):
    config.write_text(OLD)
    return lambda: config.write_text(NEW)


def through_a_symlink(config):
    (folder := config.parent.parent / "dotfiles").mkdir()
    config.symlink_to("../dotfiles/real.toml")
    return by_rename(folder / "real.toml")


def write_versions(config):
    folders = [config.parent.parent / name for name in ("one", "two")]
    for folder, text in zip(folders, (OLD, NEW), strict=True):
        folder.mkdir()
        (folder / config.name).write_text(text)
    config.parent.rmdir()
    return folders


def by_swapping_a_symlinked_folder(config):
    """A Kubernetes ConfigMap, or a deployment's `current` link."""
    old, new = write_versions(config)
    config.parent.symlink_to(old.name)
    (link := config.parent.with_name("next")).symlink_to(new.name)
    return lambda: link.replace(config.parent)


def by_swapping_the_folder(config):
    old, new = write_versions(config)
    old.rename(config.parent)
    return lambda: (config.parent.rename(old), new.rename(config.parent))


@pytest.mark.parametrize(
    "prepare",
    [
        by_rename,
        with_a_backup,
        from_another_folder,
        in_place,
        through_a_symlink,
        by_swapping_a_symlinked_folder,
        by_swapping_the_folder,
    ],
)
def test_a_save_is_noticed_without_the_idle_poll(stage, prepare):
    save = prepare(stage.config)
    stage.start()
    last = stage.wait_until_asleep()
    save()
    stage.wait_for(lambda status: status["config"]["sha256"] == hash_text(NEW))
    first = next(s for s in stage.list_statuses() if s["config"]["sha256"] == hash_text(NEW))
    assert first["observed_at_unix"] < last["observed_at_unix"] + LONGEST_PAUSE - 1
    assert first["phase"] != "settled"


def test_a_bad_file_leaves_the_last_valid_one_in_force(stage):
    stage.save(PAUSED)
    stage.start(phase="paused")

    def check(text):
        status = stage.wait_for_file(text, phase="paused")
        assert (status["reason"], status["health"]) == ("InvalidConfig", 1)
        assert not status["config"]["valid"] and str(stage.config) in status["config"]["error"]

    for text in ("", "paused = maybe\n", "pawsed = false\n"):
        stage.save(text)
        stage.reload()
        check(text)
    stage.config.unlink()
    stage.reload()
    check(None)

    stage.stop()
    stage.save("[service\n")
    stage.start(phase="paused")
    check("[service\n")

    mended = stage.apply("paused = false\n")
    assert (mended["reason"], mended["config"]["error"]) == ("Observing", None)


def test_a_bad_prompts_file_is_a_bad_file_until_it_is_mended(stage):
    stage.save(PAUSED)
    stage.start(phase="paused")
    stage.save('[workload]\nprompts = "later/prompts.txt"\n')
    stage.reload()
    stage.wait_for(phase="paused", reason="InvalidConfig")

    (stage.config.parent / "later").mkdir()
    (stage.config.parent / "later/prompts.txt").write_text("Say something.\n")
    stage.wait_for(phase="settled", reason="Observing")


def test_generation_rises_with_each_input_and_with_nothing_else(stage):
    text, prompts = '[workload]\nprompts = "prompts.txt"\n', stage.config.with_name("prompts.txt")
    prompts.write_text("The first.\n")
    stage.save(text)
    status = stage.start()

    def wait_for_rise():
        return stage.wait_for(lambda s: s["generation"] > status["generation"], phase="settled")

    stage.save(f"# a remark\n{text}")
    status = wait_for_rise()

    # As `cp -p` does it: the same size, inode and modification time.
    before = prompts.stat()
    prompts.write_text("The other.\n")
    os.utime(prompts, ns=(before.st_atime_ns, before.st_mtime_ns))
    status = wait_for_rise()
    assert "The other." in json.dumps(json.loads((stage.folder / "state/desired.json").read_text()))

    assert stage.jetspec("retry").returncode == 0
    status = wait_for_rise()

    stage.save(f"# a remark\n{text}")
    stage.reload()
    stage.wait_for(lambda s: s["observed_at_unix"] > status["observed_at_unix"])
    stage.stop()
    assert stage.start()["generation"] == status["generation"]


def test_the_sample_of_prompts_stays_on_disk_and_outlasts_its_file(tmp_path):
    (tmp_path / "p.txt").write_text("Say something.\n")
    config = tmp_path / "jetspec.toml"
    config.write_text('workload.prompts = "p.txt"\n')
    locations = Locations(config, tmp_path, tmp_path, tmp_path)
    reader = ConfigReader(locations)
    for edit in ("", "paused = true\n"):
        config.write_text(edit + config.read_text())
        reader.refresh(0, at_once=False)
        reader.refresh(10, at_once=False)
    assert (reader.loaded.config.paused, reader.loaded.prompts) == (True, None)
    (tmp_path / "p.txt").unlink()
    (prompt,) = ConfigReader(locations).load_prompts()
    assert prompt.messages[0]["content"] == "Say something."
