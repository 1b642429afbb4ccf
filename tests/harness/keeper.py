"""Runs one boot of a box, and ends it even if the test that asked for it is killed.

Usage, in a private mount namespace: keeper.py NAME ROOT [NSPAWN_OPTION ...]

It prints the pid of the box's init, then waits. A line on stdin cuts the power. End of file means
that the test is gone, so the box's folder is removed as well.
"""

import os
import platform
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")


def list_own_cgroups():
    """This process's folder in each hierarchy. A box goes below, so our limits bind it too."""
    unified = (CGROUPS / "cgroup.controllers").exists()
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, path = line.split(":", 2)
        mount = CGROUPS if unified else CGROUPS / (controller.removeprefix("name=") or "unified")
        if controller not in ("cpuset", "freezer") and mount.is_dir():
            yield mount / path.lstrip("/")


def mount_usr(root):
    """Puts the image's /usr under the box's own files, if the box has a link to it."""
    lower, work, usr = root.parent / "lower", root.parent / "work", root / "usr"
    if lower.exists():
        work.mkdir(exist_ok=True)
        options = f"lowerdir={lower},upperdir={usr},workdir={work}"
        subprocess.run(["mount", "-t", "overlay", "-o", options, "overlay", usr], check=True)


def start_nspawn(name, root, options, cgroups):
    def enter_cgroups():
        for cgroup in cgroups:
            (cgroup / "cgroup.procs").write_text(str(os.getpid()))

    # The image's own systemd-nspawn: installing one on the host would upgrade the host's systemd.
    libraries = root / "usr/lib" / f"{platform.machine()}-linux-gnu"
    loader = next(libraries.glob("ld-linux-*"))
    command = [loader, "--library-path", f"{libraries}:{libraries}/systemd"]
    command += [root / "usr/bin/systemd-nspawn", f"--directory={root}", f"--machine={name}"]
    command += ["--boot", "--register=no", "--keep-unit", "--private-network", "--console=passive"]
    command += ["--link-journal=no", "--resolv-conf=off", "--timezone=off", *options]
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=sys.stderr, preexec_fn=enter_cgroups
    )


def find_init(nspawn):
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            head, _, tail = path.read_text().rpartition(") ")
            if head.endswith("(systemd") and int(tail.split()[1]) == nspawn.pid:
                return int(path.parent.name)
    return None


def wait_for_end(nspawn):
    """Returns once the box has stopped or must; true if the test is gone."""
    init = None
    while nspawn.poll() is None:
        if init is None and (init := find_init(nspawn)):
            with suppress(BrokenPipeError):
                os.write(1, f"{init}\n".encode())
        if select.select([0], [], [], 0.05)[0]:
            orphaned = not os.read(0, 64)
            if init and find_init(nspawn) == init:
                # The kernel then kills the whole pid namespace at once, as a power cut would.
                os.kill(init, signal.SIGKILL)
                with suppress(subprocess.TimeoutExpired):
                    nspawn.wait(30)
            return orphaned
    return False


def remove_cgroup(cgroup):
    for _ in range(600):
        if not cgroup.exists():
            return
        for folder, _, _ in os.walk(cgroup, topdown=False):
            with suppress(OSError):
                for pid in Path(folder, "cgroup.procs").read_text().split():
                    os.kill(int(pid), signal.SIGKILL)
                Path(folder).rmdir()
        time.sleep(0.05 if cgroup.exists() else 0)
    raise TimeoutError(f"{cgroup} is still in use")


def main(name, root, *options):
    root = Path(root)
    cgroups = [parent / name for parent in list_own_cgroups()]
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/run"], check=True)  # for nspawn's own state
    mount_usr(root)
    try:
        for cgroup in cgroups:
            cgroup.mkdir()
        orphaned = wait_for_end(start_nspawn(name, root, options, cgroups))
    finally:
        for cgroup in cgroups:
            remove_cgroup(cgroup)
    if orphaned:
        subprocess.run(["umount", "--quiet", "--lazy", root / "usr"])
        shutil.rmtree(root.parent, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
