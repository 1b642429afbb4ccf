import argparse

import pytest

from jetspec.cli import init
from jetspec.command.launch import inspect_command
from jetspec.config.file import read_config
from jetspec.core.rules.runtimes import ORIN_IMAGE, UPSTREAM_IMAGE
from jetspec.host.locations import Locations
from jetspec.reasons import Reason, Refusal
from tests.command.shapes import SHAPES, Shape
from tests.command.units import make_unit, parse_shape
from tests.harness.boards import make_sysroot


def run_init(folder, *options, board="thor", l4t="38.2.0"):
    """With --model and --unit-dir, so that no systemd is asked."""
    parser = argparse.ArgumentParser()
    init.add_arguments(parser)
    fixed = ["--model=Qwen/Qwen3-8B", f"--unit-dir={folder}/units", "--cache=/srv/100%$HOME"]
    args = parser.parse_args([*fixed, *options])
    make_sysroot(folder / "board", board, l4t=l4t)
    args.locations = Locations(folder / "etc/jetspec.toml", folder, folder, folder / "board")
    return init.run(args)


def inspect_written(folder):
    shape = Shape("written", (folder / "units/vllm.service").read_text())
    return inspect_command(parse_shape(shape), "auto", {}.get)


@pytest.mark.parametrize(
    ("board", "l4t", "image", "length"),
    [
        ("thor", "38.2.0", UPSTREAM_IMAGE, 8192),
        ("orin-agx", "36.4.3", ORIN_IMAGE, 8192),
        ("orin-agx", "39.1.0", UPSTREAM_IMAGE, 8192),
        ("orin-nx", "36.4.3", ORIN_IMAGE, 4096),
        ("orin-nano", "39.1.0", UPSTREAM_IMAGE, 4096),
    ],
)
def test_the_unit_suits_the_board_and_can_be_managed(tmp_path, board, l4t, image, length):
    assert run_init(tmp_path, board=board, l4t=l4t) == 0
    launch = inspect_written(tmp_path)
    found = launch.deployment
    assert (found.image, found.max_model_len, found.model) == (image, length, "Qwen/Qwen3-8B")
    assert (found.container_name, found.can_fetch, launch.url_known) == ("vllm", True, True)
    assert launch.host_path("/root/.cache/vllm") == "/srv/100%$HOME/vllm"
    text = (tmp_path / "units/vllm.service").read_text()
    assert (" vllm serve " in text) == (image == ORIN_IMAGE)


@pytest.mark.parametrize(("options", "enabled"), [((), None), (("--enable",), True)])
def test_the_file_changes_nothing_unless_asked(tmp_path, options, enabled):
    run_init(tmp_path, "--unit=llm", *options)
    config = read_config(tmp_path / "etc/jetspec.toml")
    assert (config.service.unit, config.speculation.enabled) == ("llm.service", enabled)


def test_a_local_model_is_mounted(tmp_path):
    run_init(tmp_path, f"--model={tmp_path}")
    launch = inspect_written(tmp_path)
    assert launch.host_path(launch.deployment.model) == str(tmp_path)


def test_nothing_is_overwritten(tmp_path):
    config, unit = tmp_path / "etc/jetspec.toml", tmp_path / "units/vllm.service"
    config.parent.mkdir()
    config.write_text("paused = true\n")
    assert run_init(tmp_path) == 0
    written = unit.read_text()
    with pytest.raises(Refusal):
        run_init(tmp_path, "--model=other/model")
    assert (config.read_text(), unit.read_text()) == ("paused = true\n", written)


def test_a_failed_write_leaves_no_half(tmp_path):
    (tmp_path / "etc").touch()
    with pytest.raises(Refusal) as refusal:
        run_init(tmp_path)
    assert refusal.value.finding.reason is Reason.STORAGE_FAILED
    assert not list((tmp_path / "units").iterdir())


def test_a_dry_run_only_prints(tmp_path, capsys):
    assert run_init(tmp_path, "--dry-run") == 0
    assert UPSTREAM_IMAGE in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["board"]


@pytest.mark.parametrize(
    "option",
    [
        "--model=a\nExecStartPre=/bin/false",
        "--model=--privileged",
        "--model=",
        "--model=/absent",
        "--image=-v",
        "--unit=../x",
        "--port=0",
        "--host=a b",
        "--cache=/a:b",
    ],
)
def test_bad_input_writes_nothing(tmp_path, option):
    with pytest.raises(Refusal):
        run_init(tmp_path, option)
    assert [path.name for path in tmp_path.iterdir()] == ["board"]


def test_the_unit_is_found_by_what_it_runs():
    shapes = {shape.name: shape for shape in SHAPES}

    def choose(*names, asked=None):
        units = {f"{name}.service": parse_shape(shapes[name]) for name in names}
        units |= {"ssh.service": make_unit("/usr/sbin/sshd"), "vllm-ui.service": make_unit("/ui")}
        files = {path: text for name in names for path, text in shapes[name].files.items()}
        choice = init.choose_unit(units, asked, files.get)
        return choice.unit, choice.inject

    assert choose("docker") == ("docker.service", "auto")
    assert choose("wrapper") == ("wrapper.service", "environment")
    assert choose("hidden-wrapper") == ("hidden-wrapper.service", "auto")
    assert choose() == ("vllm-ui.service", "auto")
    assert choose("uv", "bash", asked="uv.service") == ("uv.service", "auto")
    for asked in (None, "absent.service"):
        with pytest.raises(Refusal) as refusal:
            choose("uv", "bash", asked=asked)
        assert refusal.value.finding.reason is Reason.UNIT_NOT_FOUND
