import pytest

from jetspec.core.facts import Device
from jetspec.host.board import is_throttled, read_device
from tests.harness.boards import make_sysroot


@pytest.mark.parametrize(
    ("board", "l4t", "total"),
    [
        ("thor", "38.2.0", 122),
        ("orin-agx", "36.4.3", 61),
        ("orin-agx", "39.2.0", 61),
        ("orin-nx", "36.4.3", 15),
        ("orin-nano", "36.4.3", 7),
    ],
)
def test_each_board(tmp_path, board, l4t, total):
    make_sysroot(tmp_path, board, l4t=l4t, power_mode="MODE_30W", available_gib=1.5)
    assert read_device(tmp_path) == Device(board, l4t, "MODE_30W", total, 1.5)


@pytest.mark.parametrize(
    ("real", "compatible", "model", "board"),
    [
        ("orin-nx", "nvidia,p3767-0001", "NVIDIA Jetson Orin Nano Developer Kit", "orin-nx"),
        ("orin-agx", "nvidia,p3737-0000+p3701-0000-as-p3767-0004", "AGX Orin as Nano", "orin-nano"),
        ("orin-nano", "acme,box\0nvidia,tegra234", "Acme Orin Nano box", "orin-nano"),
        ("orin-agx", "acme,box\0nvidia,tegra234", "Acme box", "orin-agx"),
        ("orin-nx", "acme,box\0nvidia,tegra234", "Acme box", "orin-nx"),
        ("orin-nx", "nvidia,p3668-0000\0nvidia,tegra194", "NVIDIA Jetson Xavier NX", "unknown"),
    ],
)
def test_carrier_boards_and_emulation(tmp_path, real, compatible, model, board):
    tree = make_sysroot(tmp_path, real) / "proc/device-tree"
    (tree / "compatible").write_text(compatible + "\0")
    (tree / "model").write_text(model + "\0")
    assert read_device(tmp_path).board == board


def test_missing_and_unreadable_files_are_not_errors(tmp_path):
    (tmp_path / "proc/meminfo").mkdir(parents=True)
    assert read_device(tmp_path) == Device()
    assert not is_throttled(tmp_path)


def test_a_slowed_clock_is_throttling_and_a_fan_is_not(tmp_path):
    assert not is_throttled(make_sysroot(tmp_path, "orin-agx"))
    assert is_throttled(make_sysroot(tmp_path, "orin-agx", throttled=True))
