"""Looking for a draft from inside the agent's sandbox."""

import pytest

pytestmark = pytest.mark.systemd

CHECK = (
    "from jetspec.command.launch import Launch; from jetspec.host.models import check; "
    "reports = check.check_models(('/tmp/head', '/srv/head', '/srv/none'), Launch()); "
    "print(*(report.state for report in reports))"
)


def test_a_private_tmp_does_not_make_a_draft_look_missing(box):
    for folder in ("/tmp/head", "/srv/head"):
        box.sh(f"mkdir {folder}; cd {folder}; echo '{{}}' >config.json; echo >model.safetensors")
    for private, state in (("no", "local"), ("yes", "unknown")):
        sandbox = ("-p", f"PrivateTmp={private}", "-E", "PYTHONPATH=/usr/lib/jetspec")
        done = box.run("systemd-run", "-qP", "--wait", *sandbox, "python3", "-c", CHECK)
        assert done.stdout.split() == [state, "local", "absent"]
