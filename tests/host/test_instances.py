"""What keeps the instances of one device apart."""

from pathlib import Path

import pytest

from jetspec.cli.main import main
from jetspec.core.state.observation import UnitView
from jetspec.host import leases
from jetspec.host.leases import TURN, Lease
from jetspec.host.locations import find_locations
from jetspec.host.service import UnitReading
from jetspec.host.systemd.dropins import Dropins, list_touched_units, render_prepare
from jetspec.host.systemd.managed import ManagedUnit
from jetspec.host.systemd.survey import Survey
from jetspec.reasons import Reason
from tests.harness.tiers import REPO


@pytest.fixture
def locate(tmp_path, monkeypatch):
    for name in ("HOME", "XDG_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME"):
        monkeypatch.delenv(name, raising=False)
    return lambda instance: find_locations(True, instance=instance)


def test_a_lease_has_one_holder_until_it_is_dropped_or_lapses(locate, monkeypatch):
    plain, vlm = Lease(locate(""), TURN), Lease(locate("vlm"), TURN)
    assert (vlm.take(), vlm.take(), plain.take()) == (None, None, "jetspec@vlm.service")
    plain.drop()
    assert plain.find_other() == "jetspec@vlm.service"
    vlm.drop()
    assert (plain.take(), vlm.take()) == (None, "jetspec.service")
    monkeypatch.setattr(leases, "LEASE_SECONDS", 0)
    assert vlm.take() is None


def test_a_drop_in_belongs_to_the_instance_that_wrote_it(locate):
    released = Dropins(locate(""), "old.service").kept
    released.parent.mkdir(parents=True)
    released.write_text((REPO / "tests/formats/1/kept.conf").read_text())
    prepared = Dropins(locate("vlm"), "vlm.service").prepare
    prepared.parent.mkdir(parents=True)
    prepared.write_text(render_prepare(locate("vlm"), False, 0, 1, []))
    touched = [list_touched_units(locate(name)) for name in ("", "vlm", "vl")]
    assert touched == [["old.service"], ["vlm.service"], []]


def test_a_unit_that_the_file_no_longer_names_is_reported_while_it_has_a_drop_in(
    locate, monkeypatch
):
    monkeypatch.setattr(
        Survey, "look", lambda self, *_: UnitReading(UnitView(self.unit, "missing"))
    )
    kept, service = Dropins(locate(""), "old.service").kept, ManagedUnit(locate(""))
    kept.parent.mkdir(parents=True)
    kept.write_text((REPO / "tests/formats/2/kept.conf").read_text())
    (warning,) = service.observe("new.service", "auto").warnings
    assert warning.reason is Reason.OTHER_UNIT and "release --unit old.service" in warning.hint
    assert not service.observe("old.service", "auto").warnings
    kept.unlink()
    assert not service.observe("new.service", "auto").warnings


@pytest.mark.parametrize("folder", ["systemd", "systemd/user"])
def test_the_template_is_the_plain_unit_with_a_name(folder):
    plain, template = (Path(REPO, folder, f"jetspec{at}.service").read_text() for at in ("", "@"))
    assert template.count(" --instance=%i") == 2
    assert template.replace(" --instance=%i", "").replace(" (%i)", "") == plain


@pytest.mark.parametrize("name", ["", "jetspec", "../x", "a b", "vlm.toml", "x" * 33])
def test_a_bad_name_is_a_usage_error(name):
    with pytest.raises(SystemExit) as ended:
        main(["--instance", name, "status"])
    assert ended.value.code == 3


def test_a_request_reaches_only_an_instance_that_exists(tmp_path, monkeypatch, capsys):
    for name, path in (("CONFIG", "jetspec.toml"), ("STATE_DIR", "state"), ("RUNTIME_DIR", "run")):
        monkeypatch.setenv(f"JETSPEC_{name}", str(tmp_path / path))
    assert (main(["retry", "--instance", "vlm"]), list(tmp_path.iterdir())) == (1, [])
    (tmp_path / "vlm.toml").write_text("paused = true\n")
    assert main(["retry", "--instance", "vlm"]) == 0
    assert list(tmp_path.rglob("retry")) == [tmp_path / "state/instances/vlm/retry"]
    assert "`jetspec wait --instance vlm`" in capsys.readouterr().out


def test_a_users_files_follow_xdg_and_our_variables_come_first(locate, tmp_path, monkeypatch):
    monkeypatch.setenv("JETSPEC_STATE_DIR", str(tmp_path / "moved"))
    monkeypatch.setenv("JETSPEC_CONFIG", "")
    found = locate("")
    assert found.config == tmp_path / "HOME/.config/jetspec/jetspec.toml"
    assert found.status == tmp_path / "XDG_RUNTIME_DIR/jetspec/status.json"
    assert found.state_dir == tmp_path / "moved"
