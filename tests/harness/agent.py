"""jetspec in a box: put there from the working tree, and watched from outside."""

import compileall
import functools
import hashlib
import json
import os
import subprocess
import sys

import jsonschema

from jetspec.cli.schema import build_status_schema
from tests.harness.box import wait_until
from tests.harness.image import SUITE
from tests.harness.tiers import REPO, build_once

BOX_PYTHON = {"bookworm": "3.11", "trixie": "3.13"}[SUITE]
CONFIG = "/etc/jetspec/jetspec.toml"
STATUS = "/run/jetspec/status.json"
# The package's layout, so that the shipped launcher and units run unchanged.
SHIPPED = {
    "/usr/bin/jetspec": "packaging/jetspec",
    "/usr/lib/systemd/system/jetspec.service": "systemd/jetspec.service",
    "/usr/lib/systemd/system/jetspec@.service": "systemd/jetspec@.service",
    "/usr/lib/systemd/user/jetspec.service": "systemd/user/jetspec.service",
    "/usr/lib/systemd/system-generators/jetspec-generator": "systemd/jetspec-generator",
    "/usr/lib/systemd/user-generators/jetspec-generator": "systemd/jetspec-generator",
    CONFIG: "etc/jetspec.toml",
}
# Up to systemd 252 the sandbox's fresh /proc has the host's boot id, and not the container's.
_BIND_BOOT_ID = (
    "[Unit]\nRequires=boot-id.service\nAfter=boot-id.service\n"
    "[Service]\nBindReadOnlyPaths=/run/boot-id:/proc/sys/kernel/random/boot_id\n"
)
OWN_BOOT_ID = {
    "boot-id.service": "[Service]\nType=oneshot\nRemainAfterExit=yes\n"
    "ExecStart=cp /proc/sys/kernel/random/boot_id /run/boot-id\n",
    "jetspec.service.d/boot-id.conf": _BIND_BOOT_ID,
    "jetspec@.service.d/boot-id.conf": _BIND_BOOT_ID,
}
SIMULATOR = """\
#!/bin/sh
PYTHONPATH={library} exec /usr/bin/python3 -B -m jetspec.demo.simulator "$@"
"""


def ensure_libraries():
    """The pinned dependencies for the box's Python, with an empty folder to mount the source on."""
    pins = REPO / "requirements/runtime.txt"

    def install(folder):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--require-hashes"]
        target = [f"--target={folder}", f"--python-version={BOX_PYTHON}"]
        # With this set, bytecode is checked by its source's hash, so it suits any copy of a file.
        variables = os.environ | {"SOURCE_DATE_EPOCH": "315532800"}
        subprocess.run([*pip, *target, "--requirement", pins], env=variables, check=True)
        (folder / "jetspec").mkdir()

    # pip compiles bytecode for the Python that runs it, so that is part of the recipe.
    recipe = repr((sys.version_info[:2], BOX_PYTHON, pins.read_text()))
    return build_once("libraries", recipe, install)


@functools.cache
def _compile_source():
    """A box cannot write bytecode there, and would compile the source anew for every command."""
    source = REPO / "agent/jetspec"
    compileall.compile_dir(source, quiet=1)
    return source


def _bind_source(box, library):
    box.bind(ensure_libraries(), library)
    box.bind(_compile_source(), f"{library}/jetspec")


def install_source(box):
    """Call before the boot. The agent's unit is left disabled."""
    _bind_source(box, "/usr/lib/jetspec")
    for target, source in SHIPPED.items():
        content = (REPO / source).read_bytes()
        box.write(target, content, mode=0o755 if content.startswith(b"#!") else 0o644)
    for name, text in OWN_BOOT_ID.items() if SUITE == "bookworm" else ():
        box.write(f"/usr/lib/systemd/system/{name}", text)
    # Before each start jetspec flushes the disks, which here would be all of the host's.
    box.write("/usr/local/bin/sync", "#!/bin/sh\n", mode=0o755)


def install_simulator(box):
    """Call before the boot. It has its own mount, so it outlives a removal of the package."""
    _bind_source(box, "/opt/simulator")
    box.write("/usr/local/bin/vllm", SIMULATOR.format(library="/opt/simulator"), mode=0o755)


@functools.cache
def _load_status_validator():
    return jsonschema.Draft202012Validator(build_status_schema())


def validate_status(status):
    _load_status_validator().validate(status)
    return status


@functools.lru_cache(maxsize=1)
def _check_status_text(text):
    """A wait reads the same text again and again, and the schema is slow."""
    validate_status(json.loads(text))
    return text


def read_status(box, path=STATUS):
    """The status, checked against the published schema; None if there is no file yet."""
    try:
        return json.loads(_check_status_text(box.read(path)))
    except FileNotFoundError:
        return None


def wait_for_status(box, accept=lambda status: True, *, timeout=120, path=STATUS, **fields):
    """The first status that has these top-level `fields` and that `accept` likes."""

    def probe():
        status = read_status(box, path)
        if status and all(status[key] == fields[key] for key in fields) and accept(status):
            return status
        return None

    try:
        return wait_until(probe, timeout, f"a status with {fields}", interval=0.05)
    except TimeoutError as late:
        raise AssertionError(f"{late}; the last was {read_status(box, path)}") from None


def apply_config(box, text, *, timeout=120):
    """Writes the desired state, and returns the status once the agent has settled on it."""
    box.write(CONFIG, text)
    digest = hashlib.sha256(text.encode()).hexdigest()
    return wait_for_status(
        box, lambda status: status["config"]["sha256"] == digest, timeout=timeout, phase="settled"
    )
