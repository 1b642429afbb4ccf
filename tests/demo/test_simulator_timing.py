"""The simulator's timing, against an H100's and against the cases that it must be able to show."""

import csv
import json
from pathlib import Path

import pytest

from jetspec.demo.simulator.cache import PrefixCache
from jetspec.demo.simulator.profile import parse_profile
from jetspec.demo.simulator.timing import H100, DraftProfile, Timing, count_cached

with (Path(__file__).parents[1] / "recordings/h100/timings.csv").open() as file:
    MEASURED = list(csv.DictReader(file))
HEAD = DraftProfile(acceptance=0.85, cost=0.05, load_penalty=0)


@pytest.mark.parametrize("row", MEASURED, ids=lambda row: "-".join(list(row.values())[:3]))
def test_the_h100_profile_gives_the_h100s_times(row):
    profile, prompt = parse_profile(json.dumps(H100)), int(row["prompt_tokens"])
    draft = profile.find_draft(row["method"], None), int(row["depth"])
    step, wave = (profile.time_step(prompt, batch, *draft) for batch in (1, 8))
    assert step == pytest.approx(float(row["step_ms"]), rel=0.02)
    assert wave == pytest.approx(float(row["step_ms_in_batch_of_8"]), rel=0.05)
    first_token = profile.time_first_token(prompt, *draft)
    assert first_token == pytest.approx(float(row["first_token_ms"]), rel=0.11)


def find_gain(timing, draft, prompt=100, answer=128, batch=1, cached=(0, 0)):
    before = timing.time_request(prompt, answer, cached[0], batch)
    return before / timing.time_request(prompt, answer, cached[1], batch, draft, 5) - 1


def test_a_lost_block_turns_a_short_answers_gain_into_a_loss():
    timing = Timing(step_ms=18, prefill_ms=20, prefill_ms_per_token=0.3)
    kept, lost = (count_cached(2300, 2320, 1648, drops) for drops in (False, True))
    assert (kept, lost) == (1648, 0)
    assert find_gain(timing, HEAD, 2320, 24, cached=(kept, kept)) > 0.3
    assert find_gain(timing, HEAD, 2320, 24, cached=(kept, lost)) < -0.2


def test_a_draft_can_lose_only_at_a_long_context():
    draft = DraftProfile(acceptance=0.85, cost=0.05, context_cost=0.18)
    assert find_gain(Timing(), draft) > 1
    assert find_gain(Timing(), draft, prompt=6000) < -0.3


def test_a_draft_can_pass_at_8_streams_and_lose_at_20():
    timing = Timing(batch_cost=0.01)
    draft = DraftProfile(acceptance=0.85, cost=0.05, load_penalty=0.074)
    assert find_gain(timing, draft, batch=8) > 0
    assert find_gain(timing, draft, batch=20) == pytest.approx(-0.41, abs=0.02)


def test_a_lookup_that_finds_nothing_still_pays_its_fixed_cost():
    draft = DraftProfile(drafting=0, **H100["drafts"]["ngram"])
    assert find_gain(Timing(prefill_ms=0), draft) == pytest.approx(1 / 1.16 - 1, abs=0.005)


def test_a_full_cache_keeps_the_start_of_its_latest_prompt():
    cache = PrefixCache(block_size=2, blocks=2)
    assert [cache.add(prompt, None) for prompt in ("abcdef", "abcdef", "wxyz", "ab")] == [
        0,
        4,
        0,
        0,
    ]
