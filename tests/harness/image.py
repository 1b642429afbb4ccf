"""The Debian root folder that every box starts as a copy of."""

import os
import shutil
import subprocess
from pathlib import Path

from tests.harness.tiers import build_once, require_program, require_root

SUITE = os.environ.get("JETSPEC_BOX_SUITE", "bookworm")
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


def add_packages(root: Path, packages: str) -> None:
    """Installs into a root that is not running, with the host's network and apt settings."""
    script = f"""
        mount --rbind /dev "$0/dev"
        mount -t proc proc "$0/proc"
        for file in /etc/resolv.conf /etc/hosts; do
            touch "$0$file"
            mount --bind "$file" "$0$file"
        done
        printf '#!/bin/sh\\nexit 101\\n' >"$0/usr/sbin/policy-rc.d"
        chmod +x "$0/usr/sbin/policy-rc.d"
        chroot "$0" apt-get update -qq
        chroot "$0" apt-get install -qq --no-install-recommends {packages} >/dev/null
        rm -r "$0/usr/sbin/policy-rc.d" "$0"/var/lib/apt/lists/* "$0"/var/cache/apt/*
    """
    environment = os.environ | {"DEBIAN_FRONTEND": "noninteractive", "LC_ALL": "C"}
    subprocess.run(["unshare", "--mount", "sh", "-ec", script, root], check=True, env=environment)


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
