"""A look at the unit is reused only while nothing can have come of it."""

import json
from pathlib import Path

import pytest

from jetspec.core.state.observation import UnitView
from jetspec.daemon import unit_cache
from jetspec.host.service import UnitReading
from jetspec.report.document import Status

KEPT = json.loads((Path(__file__).parents[1] / "report/kept.json").read_text())


class CountingService:
    looks, frequent = 0, None

    def observe(self, unit, inject, frequent):
        self.looks, self.frequent = self.looks + 1, frequent
        return UnitReading(UnitView(unit, "up"))


def count_looks(status=KEPT, unit="vllm.service", woken=False):
    service = CountingService()
    eyes = unit_cache.UnitCache(service)
    eyes.look("vllm.service", "auto", woken=True)
    if status:
        eyes.note(Status(**status))
    eyes.look(unit, "auto", woken)
    return service.looks


def test_a_quiet_cycle_at_rest_reuses_it_while_it_is_young(monkeypatch):
    assert count_looks() == 1
    monkeypatch.setattr(unit_cache, "MOST_AGE_SECONDS", 0)
    assert count_looks() == 2


@pytest.mark.parametrize(
    "change",
    [
        {"woken": True},
        {"unit": "other.service"},
        {"status": KEPT | {"phase": "measuring"}},
        {"status": KEPT | {"health": 1}},
        {"status": None},
    ],
)
def test_any_other_looks_afresh(change):
    assert count_looks(**change) == 2


@pytest.mark.parametrize("phase", ["settled", "paused", "restarting", "waiting"])
def test_a_status_that_ends_a_wait_rests_on_no_earlier_answer_of_the_engine(phase):
    service = CountingService()
    eyes = unit_cache.UnitCache(service)
    eyes.note(Status(**KEPT | {"phase": phase}))
    eyes.look("vllm.service", "auto", woken=True)
    assert service.frequent == (phase in ("restarting", "waiting"))
