"""Fake sysroots with the files that each Jetson provides."""

from pathlib import Path

# name: (compatible, model, L4T release, GiB)
BOARDS = {
    "thor": (
        "nvidia,p4071-0000+p3834-0008 nvidia,p3834-0008 nvidia,tegra264",
        "NVIDIA Jetson AGX Thor Developer Kit",
        "38.2.0",
        122,
    ),
    "orin-agx": (
        "nvidia,p3737-0000+p3701-0005 nvidia,p3701-0005 nvidia,tegra234",
        "NVIDIA Jetson AGX Orin Developer Kit",
        "36.4.3",
        61,
    ),
    "orin-nx": (
        "nvidia,p3768-0000+p3767-0000 nvidia,p3767-0000 nvidia,tegra234",
        "NVIDIA Jetson Orin NX Engineering Reference Developer Kit",
        "36.4.3",
        15,
    ),
    "orin-nano": (
        "nvidia,p3768-0000+p3767-0005-super nvidia,p3767-0005 nvidia,tegra234",
        "NVIDIA Jetson Orin Nano Engineering Reference Developer Kit Super",
        "36.4.3",
        7,
    ),
    "dgx-spark": (None, None, None, 119),
    "unknown": (None, None, None, 64),
}


def make_sysroot(
    path, board="thor", *, l4t=None, power_mode="MAXN", available_gib=None, throttled=False
):
    """Write a board's files under `path`, and return it. Call it again to change them."""
    path = Path(path)
    compatible, model, release, total = BOARDS[board]
    available = total / 2 if available_gib is None else available_gib
    files = {
        "proc/meminfo": f"MemTotal: {total << 20} kB\nMemFree: 4096 kB\n"
        f"MemAvailable: {round(available * 2**20)} kB\n",
        "proc/sys/vm/drop_caches": "",
    }
    if compatible:
        major, revision = (l4t or release).split(".", 1)
        files |= {
            "proc/device-tree/compatible": compatible.replace(" ", "\0") + "\0",
            "proc/device-tree/model": model + "\0",
            "etc/nv_tegra_release": f"# R{major} (release), REVISION: {revision}, GCID: 1\n",
            "var/lib/nvpmodel/status": "pmode:0002",
            "etc/nvpmodel.conf": "< POWER_MODEL ID=0 NAME=MODE_10W >\nCPU_ONLINE CORE_0 1\n"
            f"< POWER_MODEL ID=2 NAME={power_mode} >\n",
            "sys/class/thermal/cooling_device0/type": "pwm-fan\n",
            "sys/class/thermal/cooling_device0/cur_state": "3\n",
            "sys/class/thermal/cooling_device1/type": "devfreq-17000000.gpu\n",
            "sys/class/thermal/cooling_device1/cur_state": f"{int(throttled)}\n",
        }
    gpu = "sys/bus/pci/devices/000f:01:00.0"
    files[f"{gpu}/vendor"] = "0x10de\n"
    files[f"{gpu}/device"] = "0x2e12\n" if board == "dgx-spark" else "0x2330\n"
    for name, text in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_text(text)
    return path
