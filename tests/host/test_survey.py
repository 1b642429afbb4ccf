"""systemd's view of a unit and the unit's files must be of the same moment."""

from types import SimpleNamespace

from jetspec.host.locations import find_locations
from jetspec.host.systemd.survey import Survey


def test_a_save_just_after_systemd_was_asked_has_it_asked_again(tmp_path, monkeypatch):
    unit, saves = tmp_path / "vllm.service", []
    unit.write_text("as loaded")

    def read_unit(name, frequent):
        properties = {"Names": [name], "NeedDaemonReload": unit.read_text() != "as loaded"}
        if saves:
            unit.write_text(saves.pop())
        return properties

    monkeypatch.setenv("JETSPEC_RUNTIME_DIR", str(tmp_path / "run"))
    survey = Survey(find_locations(), unit.name)
    survey.systemd = SimpleNamespace(read_unit=read_unit, read_manager=lambda _: [str(tmp_path)])
    assert not survey._read_together(True)[0]["NeedDaemonReload"]
    saves.append("edited")
    properties, files = survey._read_together(True)
    assert (properties["NeedDaemonReload"], files) == (True, {str(unit): "edited"})
