import fcntl
import os
import subprocess
import sys

import pytest

from jetspec import __version__
from tests.harness.fixtures import box, make_box
from tests.harness.tiers import REPO, find_cache, require_program, skip_if_unavailable
from tests.package.device import HOST_ARCH, prepare_device

__all__ = ["box", "make_box"]


def pytest_collection_modifyitems(items):
    """The longest test goes first and the many short ones last, so no core idles at the end."""
    places = {"test_fleet.py": -1, "test_init.py": 1, "test_shapes.py": 2}
    items.sort(key=lambda item: places.get(item.path.name, 0))


@pytest.fixture(scope="session")
def build_deb(tmp_path_factory):
    """Builds each package once a run, however many workers ask for it."""
    base = tmp_path_factory.getbasetemp()
    output = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "dist"
    output.mkdir(exist_ok=True)

    def build(arch=HOST_ARCH, version=__version__):
        with skip_if_unavailable():
            require_program("dpkg-deb", "dpkg")
        package = output / f"jetspec_{version}_{arch}.deb"
        with (output / f".{arch}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not package.exists():
                options = [f"--version={version}", f"--output={output}", f"--cache={find_cache()}"]
                builder = REPO / "packaging/deb/build.py"
                # Most of a build is xz at its default level.
                variables = os.environ | {"DPKG_DEB_COMPRESSOR_LEVEL": "1"}
                subprocess.run([sys.executable, builder, arch, *options], env=variables, check=True)
        return package

    return build


@pytest.fixture
def make_device(make_box):
    """Makes a box that serves a simulated vLLM, and has no jetspec yet."""

    def make(profile=None):
        device = make_box(source=False)
        prepare_device(device, profile or {})
        return device

    return make


@pytest.fixture
def program():
    def find(name, package):
        with skip_if_unavailable():
            return require_program(name, package)

    return find
