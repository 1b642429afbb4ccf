"""The Debian root folder that every box starts as a copy of."""

import shutil
import subprocess
from pathlib import Path

from tests.harness.tiers import build_once, require_program, require_root

SUITE = "bookworm"
PACKAGES = (
    "systemd systemd-sysv systemd-container dbus dbus-user-session libpam-systemd"
    " python3 python3-apt procps curl libnuma1 libgomp1"
)
# The kernel is shared with the host, so nothing that tunes it may run. The rest is just noise.
MASKED = (
    "systemd-sysctl.service",
    "systemd-binfmt.service",
    "systemd-modules-load.service",
    "proc-sys-fs-binfmt_misc.automount",
    "proc-sys-fs-binfmt_misc.mount",
    "console-getty.service",
    "apt-daily.timer",
    "apt-daily-upgrade.timer",
)
# Every box would copy the manuals, and every daemon-reload run the generators for disks and ttys.
EMPTIED = ("usr/share/doc", "usr/share/info", "usr/share/man", "usr/lib/systemd/system-generators")


def ensure_image() -> Path:
    require_root()
    return build_once("image", repr((SUITE, PACKAGES, MASKED, EMPTIED)), _bootstrap) / "root"


def _bootstrap(folder: Path) -> None:
    mmdebstrap = require_program("mmdebstrap", "mmdebstrap")
    root = folder / "root"
    options = ["--quiet", "--mode=root", "--variant=apt", f"--include={PACKAGES}"]
    options += ["--dpkgopt=path-exclude=/usr/share/locale/*", "--dpkgopt=force-unsafe-io"]
    # Its own mount namespace: an interrupted build leaves nothing mounted in the cache.
    subprocess.run(["unshare", "--mount", mmdebstrap, *options, SUITE, root], check=True)
    (root / "var/log/journal").mkdir(exist_ok=True)
    for unit in MASKED:
        (root / "etc/systemd/system" / unit).symlink_to("/dev/null")
    for name in EMPTIED:
        shutil.rmtree(root / name)
        (root / name).mkdir()


if __name__ == "__main__":
    print(ensure_image())
