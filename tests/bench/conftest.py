import pytest


@pytest.fixture(autouse=True)
def short_quiet(monkeypatch):
    """The simulator's clients leave no long gaps, so a server is soon known to be idle."""
    monkeypatch.setattr("jetspec.bench.sender.QUIET", 0.2)
