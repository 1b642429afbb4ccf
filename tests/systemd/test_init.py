import pytest

from tests.command.install import install_docker, reload_and_run
from tests.command.shapes import MODEL
from tests.harness.boards import make_sysroot
from tests.harness.box import SYSROOT, wait_until

pytestmark = pytest.mark.systemd


@pytest.mark.parametrize(("board", "l4t"), [("thor", "38.2.0"), ("orin-agx", "36.4.3")])
def test_the_written_unit_serves_and_is_found_again(box, board, l4t):
    install_docker(box)
    make_sysroot(box.path(SYSROOT), board, l4t=l4t)
    box.run("jetspec", "init", "--model", MODEL, "--unit", "llm")
    reload_and_run(box, "llm.service")
    wait_until(lambda: box.fetch("http://127.0.0.1:8000/v1/models"))

    shipped = box.read("/etc/jetspec/jetspec.toml")
    assert box.run("jetspec", "init", check=False).returncode == 1
    assert box.read("/etc/jetspec/jetspec.toml") == shipped
    box.run("jetspec", "init", "--config", "/root/new.toml")
    assert 'unit = "llm.service"' in box.read("/root/new.toml")
