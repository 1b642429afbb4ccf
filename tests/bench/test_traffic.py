"""Telling other traffic from ours, with counters that a real server has been known to give."""

import itertools

import pytest

from jetspec.bench.sender import IdleWatch
from jetspec.server.client import Broken
from jetspec.server.metrics import Metrics
from jetspec.server.stream import Reply

OURS = [Reply(tokens=100)]


def watch(*readings):
    """Each reading is requests in flight, tokens generated and requests finished."""
    looks = (Metrics(a, 0, b, c) for a, b, c in itertools.chain(readings, [readings[-1]] * 999))
    traffic = IdleWatch(lambda: next(looks), on_busy=lambda: None)
    traffic.begin()
    return traffic


def test_counters_that_trail_our_own_request_are_not_traffic():
    assert not watch((0, 0, 0), (1, 95, 0), (0, 104, 1)).was_touched(OURS)


def test_a_request_that_was_abandoned_shows_in_the_tokens_alone():
    assert watch((0, 0, 0), (0, 180, 1)).was_touched(OURS)


def test_counters_that_fall_mean_a_restart():
    with pytest.raises(Broken):
        watch((0, 500, 5), (0, 100, 1)).was_touched(OURS)
