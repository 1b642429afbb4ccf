"""Read what board this is, and how it is doing, from the files that L4T provides."""

import re
from pathlib import Path

from jetspec.core.facts import Board, Device
from jetspec.host.files import read_text

# The small modules come first: an AGX Orin that emulates one names both.
_BY_COMPATIBLE: tuple[tuple[str, Board], ...] = (
    (r"p3767-000[01]", "orin-nx"),
    (r"p3767-000[345]", "orin-nano"),
    (r"p3701", "orin-agx"),
    (r"p3834|tegra264", "thor"),
)
_BY_MODEL: tuple[tuple[str, Board], ...] = (
    (r"\borin nx\b", "orin-nx"),
    (r"\borin nano\b", "orin-nano"),
    (r"\bagx orin\b", "orin-agx"),
    (r"\bjetson (agx )?thor\b", "thor"),
)
_LARGEST_SMALL_ORIN_GIB = 16


def read_device(sysroot: Path) -> Device:
    meminfo = _read(sysroot / "proc/meminfo")
    total = _find_gib(meminfo, "MemTotal")
    return Device(
        board=_read_board(sysroot, total),
        l4t=_read_l4t(sysroot),
        power_mode=_read_power_mode(sysroot),
        memory_total_gib=total,
        memory_available_gib=_find_gib(meminfo, "MemAvailable"),
    )


def is_throttled(sysroot: Path) -> bool:
    """Whether heat is holding a clock down. A spinning fan does not count."""
    return any(
        re.fullmatch(r"(cpufreq|devfreq)-.*|.*-throttle-alert", _read(device / "type").strip())
        and re.fullmatch(r"[1-9]\d*", _read(device / "cur_state").strip())
        for device in (sysroot / "sys/class/thermal").glob("cooling_device*")
    )


def _read_board(sysroot: Path, total_gib: float | None) -> Board:
    # Makers of carrier boards put their own name in `model`, so the module's number decides.
    compatible = _read(sysroot / "proc/device-tree/compatible").lower()
    model = _read(sysroot / "proc/device-tree/model").lower()
    for text, patterns in ((compatible, _BY_COMPATIBLE), (model, _BY_MODEL)):
        for pattern, board in patterns:
            if re.search(pattern, text):
                return board
    if "tegra234" not in compatible:
        return "dgx-spark" if _has_spark_gpu(sysroot) else "unknown"
    # Some Orin that names no module. The NX and the Nano have the same rules.
    return "orin-agx" if (total_gib or 0) > _LARGEST_SMALL_ORIN_GIB else "orin-nx"


def _has_spark_gpu(sysroot: Path) -> bool:
    """Look for its PCI id: a Spark has no device tree, and each maker gives it another name."""
    return any(
        _read(device / "vendor").strip() == "0x10de"
        and _read(device / "device").strip() == "0x2e12"
        for device in (sysroot / "sys/bus/pci/devices").glob("*")
    )


def _read_l4t(sysroot: Path) -> str | None:
    text = _read(sysroot / "etc/nv_tegra_release")
    match = re.search(r"\bR(\d+) \(\w+\), REVISION: (\d+)(?:\.(\d+))?", text)
    return f"{match[1]}.{match[2]}.{match[3] or 0}" if match else None


def _read_power_mode(sysroot: Path) -> str | None:
    status = re.search(r"pmode:0*(\d+)", _read(sysroot / "var/lib/nvpmodel/status"))
    if status is None:
        return None
    pattern = rf"(?m)^\s*<\s*POWER_MODEL\s+ID={status[1]}\s+NAME=([^\s>]+)"
    match = re.search(pattern, _read(sysroot / "etc/nvpmodel.conf"))
    return match[1] if match else None


def _find_gib(meminfo: str, name: str) -> float | None:
    match = re.search(rf"(?m)^{name}:\s*(\d+) kB", meminfo)
    return round(int(match[1]) / 2**20, 2) if match else None


def _read(path: Path) -> str:
    """Return a file's text, or nothing: sensors fail with EAGAIN or ENODATA while powered down."""
    return read_text(path) or ""
