"""A throw-away container with a real systemd as its init, and a network of its own.

A test gets one from the fixtures in fixtures.py, and drives the agent in it with agent.py:

    @pytest.mark.systemd
    def test_a_power_cut(box):  # booted, with the working tree as /usr/bin/jetspec
        box.run("systemctl", "enable", "--now", "jetspec")
        box.cut()
        box.boot()
        assert wait_for_status(box, phase="settled")["reason"] == "UnitNotFound"

A box shares the host's kernel, so JETSPEC_SYSROOT is set for everything in it: no test may drop the
host's caches.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tests.harness.image import ensure_image
from tests.harness.tiers import TierUnavailable, find_cache

# The kernel is the host's. With this prefix set for every unit, generator and command, jetspec
# aims at a plain file and never at the real drop_caches.
SYSROOT = "/srv/sysroot"
ENVIRONMENT = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": "/root",
    "LANG": "C.UTF-8",
    "SYSTEMD_PAGER": "",
    "DEBIAN_FRONTEND": "noninteractive",
}
MANAGER_CONF = f"""\
[Manager]
DefaultEnvironment=JETSPEC_SYSROOT={SYSROOT}
ManagerEnvironment=JETSPEC_SYSROOT={SYSROOT}
"""
MEMORY = Path("/dev/shm")
MEMINFO = "MemTotal: 67108864 kB\nMemFree: 33554432 kB\nMemAvailable: 33554432 kB\n"


def wait_until(probe, timeout=60, what="the condition", interval=0.1):
    """The first true value that `probe()` returns."""
    deadline = time.monotonic() + timeout
    while not (value := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(interval)
    return value


def _find_boxes_folder():
    """In memory where there is room: a root on disk takes ten times as long to copy."""
    usable = MEMORY.is_dir() and not os.statvfs(MEMORY).f_flag & os.ST_NOEXEC
    return MEMORY if usable and shutil.disk_usage(MEMORY).free > 4 << 30 else find_cache()


def _remove_abandoned_boxes(parent):
    """A box that was switched off when its test was killed had no keeper to remove it."""
    for folder in parent.glob("jetspec-box-*-*"):
        if not Path("/proc", folder.name.split("-")[2]).exists():
            shutil.rmtree(folder, ignore_errors=True)


class Box:
    """Files may be written before `boot`. Use it as a context manager, or call `close`."""

    def __init__(self, image=None):
        image = image or ensure_image()
        engine = (image / "etc/docker").exists()
        parent = _find_boxes_folder()
        _remove_abandoned_boxes(parent)
        self.folder = Path(tempfile.mkdtemp(prefix=f"jetspec-box-{os.getpid()}-", dir=parent))
        self.root = self.folder / "root"
        self.init_pid = None
        self._keeper = None
        # runc needs a session keyring and its device filter. JetPack has cgroup v2.
        self._options = ["--system-call-filter=add_key keyctl bpf"] if engine else []
        self._variables = {"SYSTEMD_NSPAWN_UNIFIED_HIERARCHY": "1"} if engine else {}
        try:
            self._copy_image(image, overlay=parent == MEMORY)
        except BaseException:
            self.close()
            raise
        for manager in ("system", "user"):
            self.write(f"/etc/systemd/{manager}.conf.d/sysroot.conf", MANAGER_CONF)
        self.write("/etc/environment", f"JETSPEC_SYSROOT={SYSROOT}\n")
        self.write(f"{SYSROOT}/proc/meminfo", MEMINFO)
        self.write(f"{SYSROOT}/proc/sys/vm/drop_caches", "")

    def _copy_image(self, image, overlay):
        """With `overlay`, /usr starts empty and the keeper mounts the image's under it.

        That is most of the image. The rest is copied, since Docker cannot store on an overlay.
        """
        self.root.mkdir(mode=0o755)
        parts = [part for part in image.iterdir() if not (overlay and part.name == "usr")]
        subprocess.run(["cp", "-a", "--reflink=auto", *parts, self.root], check=True)
        if overlay:
            self.path("/usr").mkdir(mode=0o755)
            (self.folder / "lower").symlink_to(image / "usr")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def bind(self, source, target=None):
        """Shows a host path inside, read-only, from the next boot on."""
        self._options.append(f"--bind-ro={source}:{target or source}")

    def boot(self):
        assert self._keeper is None, "the box is already running"
        log = self.folder / "boot.log"
        name = self.folder.name.replace("_", "0")
        keeper = Path(__file__).with_name("keeper.py")
        command = ["unshare", "--mount", "--propagation=private", sys.executable, "-IS", keeper]
        with log.open("w") as errors:
            self._keeper = subprocess.Popen(
                [*command, name, self.root, *self._options],
                env=os.environ | self._variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                bufsize=0,
                start_new_session=True,
            )
        pid = self._keeper.stdout.readline()
        if not pid:
            self._reap()
            raise TierUnavailable(f"systemd-nspawn did not boot: {log.read_text()[-2000:]}")
        self.init_pid = int(pid)
        wait_until(self.path("/run/dbus/system_bus_socket").exists, what="the box's bus")
        self.run("systemctl", "is-system-running", "--wait", check=False)
        return self

    def enforce_memory_limits(self):
        """On cgroup v1, nspawn mounts the memory tree read-only and MemoryMax= is ignored."""
        if self.path("/sys/fs/cgroup/memory").is_dir():
            self.sh("mount -o remount,bind,rw /sys/fs/cgroup/memory && systemctl daemon-reexec")
            self.run("systemctl", "show", "--property=Version")

    def command(self, *argv, env=None, user=None):
        """The host command line that runs `argv` inside."""
        assert self.init_pid, "the box is not running"
        variables = dict(ENVIRONMENT)
        if user:
            uid = self.run("id", "-u", user).stdout.strip()
            variables |= {"HOME": f"/home/{user}", "XDG_RUNTIME_DIR": f"/run/user/{uid}"}
            argv = ("setpriv", f"--reuid={uid}", f"--regid={uid}", "--init-groups", *argv)
        variables |= {**(env or {}), "JETSPEC_SYSROOT": SYSROOT}
        enter = ["nsenter", f"--target={self.init_pid}", "--all", "--root", "--wd", "env", "-i"]
        return [*enter, *(f"{key}={value}" for key, value in variables.items()), *map(str, argv)]

    def run(self, *argv, check=True, input="", timeout=120, env=None, user=None):
        command = self.command(*argv, env=env, user=user)
        done = subprocess.run(command, input=input, capture_output=True, text=True, timeout=timeout)
        if check and done.returncode != 0:
            raise AssertionError(f"{argv} exited {done.returncode}:\n{done.stdout}{done.stderr}")
        return done

    def sh(self, script, **options):
        return self.run("sh", "-ec", script, **options)

    def fetch(self, url, key=None):
        """The page as a client inside gets it; empty on any failure."""
        header = ("--header", f"Authorization: Bearer {key}") if key else ()
        return self.run("curl", "--silent", "--fail", *header, url, check=False).stdout

    def show(self, unit, name):
        return self.run("systemctl", "show", "--value", f"--property={name}", unit).stdout.strip()

    def journal(self, *units, lines=200):
        chosen = [f"--unit={unit}" for unit in units]
        return self.run("journalctl", "--no-hostname", f"--lines={lines}", *chosen).stdout

    def path(self, inside):
        """A box's path as the host reaches it. An absolute symlink would lead out of the box."""
        root = Path(f"/proc/{self.init_pid}/root") if self.init_pid else self.root
        return root / str(inside).lstrip("/")

    def write(self, inside, content, mode=0o644):
        """Replaces a file atomically, as an editor or Ansible does."""
        target = self.path(inside)
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{target.name}.tmp")
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        draft.chmod(mode)
        draft.replace(target)

    def read(self, inside):
        return self.path(inside).read_text()

    def exists(self, inside):
        return os.path.lexists(self.path(inside))

    def power_off(self):
        os.kill(self.init_pid, signal.SIGRTMIN + 4)
        self._reap()

    def reboot(self):
        self.power_off()
        self.boot()

    def cut(self):
        """Cuts the power; `boot` restores it. /run is lost, but unsynced writes survive."""
        if self._keeper is not None:
            with suppress(BrokenPipeError):
                self._keeper.stdin.write(b"cut\n")
            self._reap()

    def close(self):
        self.cut()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _reap(self):
        self._keeper.wait(timeout=150)
        self._keeper.stdin.close()
        self._keeper.stdout.close()
        self._keeper = self.init_pid = None
