"""Fixtures for the tiers that boot containers. A tier's conftest.py imports them."""

from contextlib import ExitStack, contextmanager, suppress

import pytest

from tests.harness.agent import install_simulator, install_source
from tests.harness.box import Box
from tests.harness.engine import ensure_engine_image
from tests.harness.tiers import skip_if_unavailable


@contextmanager
def _supply_boxes():
    """A function that makes any number of boxes, which are removed when the block ends.

    `source` and `simulator` put the working tree's jetspec and its simulated `vllm` inside.
    `engine` adds a real Docker engine, with images that run the simulator.
    Each journal is printed at the end, which pytest shows only for a failure.
    """

    def print_journal(box):
        with suppress(Exception):
            print(box.journal(lines=300))

    with ExitStack() as stack:

        def make(*, source=True, simulator=True, engine=False, boot=True):
            with skip_if_unavailable():
                box = stack.enter_context(Box(ensure_engine_image() if engine else None))
                stack.callback(print_journal, box)
                if source:
                    install_source(box)
                if simulator:
                    install_simulator(box)
                return box.boot() if boot else box

        yield make


@pytest.fixture
def make_box():
    with _supply_boxes() as make:
        yield make


@pytest.fixture(scope="module")
def make_shared_box():
    """For a box that the tests of one file use in turn."""
    with _supply_boxes() as make:
        yield make


@pytest.fixture
def box(make_box):
    """A booted box with jetspec and the simulator in it. Neither is started."""
    return make_box()
