"""The status names the drafts that jetspec downloaded and did not keep."""

import shlex
from dataclasses import replace

from jetspec.command.launch import Launch
from jetspec.core.facts import ModelReport
from jetspec.core.state.effects import Fetch
from jetspec.core.state.observation import Done
from jetspec.daemon.downloads import Downloads
from jetspec.host.locations import Locations
from jetspec.reasons import Reason
from tests.core.driver import Driver
from tests.core.scenario import EAGLE, HEAD, settle
from tests.core.world import World


def test_a_draft_is_named_until_it_is_removed_unless_it_is_kept(tmp_path):
    driver = Driver(World(), speculation=EAGLE)
    settle(driver)
    state, obs, cache = driver.state, driver.observe(), tmp_path / "my hub"
    locations = Locations(*[tmp_path] * 4)
    for model in (HEAD, "example/loser"):
        (cache / f"models--{model.replace('/', '--')}").mkdir(parents=True)
        done = Done(Fetch(ModelReport(model, "remote", size_bytes=1_500_000_000)))
        launch = Launch(environment={"HF_HUB_CACHE": str(cache)})
        Downloads(locations).note(state, replace(obs, done=done), launch)

    (warning,) = Downloads(locations).warn_of_unused(state, obs)
    assert warning.reason is Reason.UNUSED_DRAFT and "example/loser (1.5 GB)" in warning.message
    loser = cache / "models--example--loser"
    assert shlex.split(warning.hint.split("`")[1]) == ["sudo", "rm", "-r", str(loser)]
    loser.rmdir()
    assert Downloads(locations).warn_of_unused(state, obs) == []
