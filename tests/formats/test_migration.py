"""The core takes up a state of format 1 where that release left it, at no cost.

Each file in 1/states is what that release's core saved in the virtual world of tests/core.
"""

import json
from dataclasses import replace
from pathlib import Path

from jetspec.core.state.recording import gather_evidence
from jetspec.core.warnings import find_proof
from jetspec.daemon.state_file import open_store
from jetspec.host.locations import find_locations
from jetspec.host.migrations import migrate_state, name_conditions
from jetspec.reasons import Reason
from jetspec.tuning import Tuning
from tests.core.driver import Driver
from tests.core.scenario import EAGLE, HEAD, NGRAM, list_restarts, settle
from tests.core.world import World

SHARE = {"gpu_memory_utilization": 0.6}


def load(name):
    store = open_store(find_locations())
    store.path = Path(__file__).parent / f"1/states/{name}.json"
    return store.load()


def upgrade(name, fates=None, **tables):
    """The old agent has stopped, so the kept command runs."""
    state, world = load(name), World(fates)
    if state.kept:
        world.kept = (replace(state.kept, proof=None, written=False), world.files)
        world.kept_own = world.own
    world.reload()
    world.starts += [None] * 8  # So that no invocation has the name of one in the file.
    world.start()
    world.starts[:] = world.starts[-1:]
    world.advance(3000)
    driver = Driver(world, **tables)
    driver.agents, driver.saved = 10, state
    driver.oracle.trust(world.process.tuning)
    restart_agent(driver)
    return driver


def restart_agent(driver):
    driver.saved = name_conditions(driver.saved, driver.observe())
    driver.start_agent()


def test_a_proof_of_format_2_learns_how_long_its_prompts_were():
    old = json.loads((Path(__file__).parent / "2/state.json").read_text())["data"]
    entry = next(e for e in old["ledger"] if e["number"] in old["kept"]["proof"]["entries"])
    entry["measurement"]["slices"] = [[2.0, 1, 6000, 0, 16, 1.0, 0.5, 6, 5, 15, 10]]
    counts = migrate_state(old, 2)["kept"]["proof"]["verification"]["acceptance"]
    assert counts["prompt_tokens"] == 6000 * counts["requests"]


def test_a_kept_command_keeps_its_run_and_its_proof():
    driver = upgrade("kept", speculation=EAGLE, memory=SHARE)
    assert (settle(driver), driver.state.run.id) == (Reason.PASSED, 1)
    assert find_proof(driver.state, driver.observe()).gain == 0.6
    assert driver.world.kept[0].conditions["command"] == driver.world.describe().fingerprint
    driver.edit(speculation=EAGLE, memory=SHARE, service={"max_restarts": 5})
    assert (settle(driver), list_restarts(driver), driver.measured) == (Reason.PASSED, [], [])


def test_its_baseline_serves_the_next_candidate():
    driver = upgrade("kept", speculation=EAGLE, memory=SHARE)
    settle(driver)
    driver.edit(speculation=NGRAM, memory=SHARE)
    assert (settle(driver), list_restarts(driver)) == (Reason.PASSED, [("ngram", 5, 0.6)])


def test_its_baseline_was_of_bare_prompts_and_does_not_serve_for_whole_requests():
    driver = upgrade("kept", speculation=EAGLE, memory=SHARE)
    obs = driver.observe()
    assert gather_evidence(driver.state, obs).find_baseline(Tuning())
    stored = replace(obs, fields_digest="tools")
    assert not gather_evidence(name_conditions(load("kept"), stored), stored).find_baseline(
        Tuning()
    )


def test_it_is_verified_in_place_on_a_new_vllm():
    driver = upgrade("kept", speculation=EAGLE, memory=SHARE)
    settle(driver)
    starts = driver.world.upgrade("0.33.0")
    assert (settle(driver), len(driver.world.starts)) == (Reason.PASSED, starts)
    assert len(driver.measured) == 1


def test_it_falls_back_to_the_share_that_was_asked_for():
    driver = upgrade("kept", speculation=EAGLE, memory=SHARE)
    settle(driver)
    assert driver.world.kept[0].fallbacks == (Tuning(None, 0.6), Tuning(None, 0.8))


def test_a_file_that_changed_with_the_upgrade_begins_a_run():
    driver = upgrade("kept", speculation=EAGLE, memory=SHARE, workload={"output_tokens": 64})
    assert (settle(driver), driver.world.process.tuning.speculative) == (Reason.NO_GAIN, None)


def test_rejections_are_remembered_for_this_file_and_for_another():
    driver = upgrade("rejected", speculation=EAGLE)
    assert (settle(driver), driver.state.run.id) == (Reason.NO_GAIN, 2)
    driver.edit(speculation=NGRAM, workload={"output_tokens": 256})
    restart_agent(driver)
    assert settle(driver) is Reason.START_TIMEOUT
    driver.edit(speculation=EAGLE)
    assert (settle(driver), list_restarts(driver), driver.measured) == (Reason.NO_GAIN, [], [])
    assert driver.state.run.outcome.verdict.recalled
    assert driver.state.run.outcome.verdict.gain == -0.2


def test_a_remembered_timeout_still_yields_to_a_longer_one():
    tables = {"speculation": NGRAM, "workload": {"output_tokens": 256}}
    driver = upgrade("rejected", **tables)
    assert settle(driver) is Reason.START_TIMEOUT
    driver.edit(**tables, service={"start_timeout": "2h"})
    assert settle(driver) is Reason.PASSED


def test_a_trial_is_redone_in_the_same_run():
    driver = upgrade("mid-trial", {"ngram": "slow"}, speculation=NGRAM)
    assert (settle(driver), driver.state.run.id) == (Reason.NO_GAIN, 2)
    assert list_restarts(driver) == [("ngram", 5, 0.8), ("eagle3", 5, 0.75)]


def test_a_kept_command_that_had_just_failed_is_not_tried_again():
    driver = upgrade("falling-back", {HEAD: "hangs"}, speculation=EAGLE)
    assert settle(driver) is Reason.HUNG
    driver.edit(speculation=EAGLE, service={"max_restarts": 5})
    assert (settle(driver), list_restarts(driver)) == (Reason.HUNG, [])
