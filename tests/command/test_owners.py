"""Which units count as starting a container. tests/systemd/test_init.py asks a real systemd."""

import shlex

import pytest

from jetspec.host.systemd.owners import _starts
from tests.command.shapes import UPSTREAM
from tests.command.test_containers import make_container
from tests.command.units import make_unit


@pytest.mark.parametrize(
    ("command", "starts"),
    [
        (f"docker run --name llm {UPSTREAM} c/d", True),
        (f"docker run --rm {UPSTREAM} a/b", True),
        ("docker start -a llm", True),
        ("docker run --unknown-option 1 --name=llm image", True),
        ("{script}", True),
        (f"docker run --name llm-service {UPSTREAM} a/b", False),
        (f"docker run --rm {UPSTREAM} c/d", False),
        ("docker logs --follow llm", False),
        ("/usr/bin/monitor --name llm", False),
    ],
)
def test_a_unit_is_known_by_what_it_starts(tmp_path, command, starts):
    script = tmp_path / "serve.sh"
    script.write_text('serve() {\n  docker run --rm \\\n    --name "llm" image\n}\nserve\n')
    unit = make_unit(*shlex.split(command.format(script=script)))
    assert _starts(unit, make_container()) == starts
