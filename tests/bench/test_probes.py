"""Probes of a model that thinks before it answers, on the simulated server."""

from dataclasses import replace

import pytest

from jetspec.config.model import Verify, Workload
from jetspec.core.verdict.judge import judge_soundness
from jetspec.core.verdict.soundness import find_bad_output
from jetspec.reasons import Reason
from tests.bench.test_measure import NGRAM, TOOLS, ask, list_reasons, measure_server

THINKS_150 = {"reasoning": True, "answer_tokens": 300, "step_ms": 0}
QUESTION = ask("Why is the sky blue?")


def measure_thinker(*faults, profile=THINKS_150, **changes):
    profile = profile | {"faults": [{"kind": kind} for kind in faults]}
    speculative = NGRAM if "baseline" in changes else None
    job = {"tools": True, "soundness_only": True, "prompts": QUESTION, **changes}
    return measure_server(*TOOLS, profile=profile, speculative=speculative, **job).measurement


@pytest.fixture(scope="module")
def baseline():
    return measure_thinker()


def test_a_sound_candidate_passes_with_every_answer_reached(baseline):
    candidate = measure_thinker(baseline=baseline)
    assert find_bad_output(baseline.answers, candidate.answers) is None
    reached = [each for each in candidate.answers if each.probe in ("json", "tool", "calls")]
    assert all(each.tokens > 150 and not each.leanings for each in reached)
    assert (len(reached), list_reasons(candidate.warnings)) == (8, [])


@pytest.mark.parametrize("fault", ["broken_json", "lost_first_arguments"])
def test_what_breaks_after_the_thought_is_bad_output(baseline, fault):
    candidate = measure_thinker(fault, baseline=baseline)
    assert judge_soundness(baseline, candidate).finding.reason is Reason.BAD_OUTPUT


def test_two_calls_are_judged_alone_at_any_load():
    small = {"verify": Verify(load_concurrency=2)}
    baseline = measure_thinker(**small)
    candidate = measure_thinker("lost_first_arguments", baseline=baseline, **small)
    assert find_bad_output(baseline.answers, candidate.answers).reason is Reason.BAD_OUTPUT


def test_the_clients_own_json_is_checked_too():
    request = {"response_format": {"type": "json_object"}}
    prompts = tuple(replace(each, request=request) for each in ask("Where is it?", "And now?"))
    job = {"prompts": prompts, "workload": Workload(output_tokens=256), "tools": False}
    baseline = measure_thinker(**job)
    candidate = measure_thinker("broken_json", baseline=baseline, **job)
    timed = [each for each in candidate.answers if each.probe is None]
    assert find_bad_output(baseline.answers, timed).reason is Reason.BAD_OUTPUT


def test_a_thought_that_outlasts_the_probe_is_a_warning():
    endless = measure_thinker(profile=THINKS_150 | {"answer_tokens": 4000}, tools=False)
    assert list_reasons(judge_soundness(None, endless).warnings) == [Reason.ANSWERS_UNCHECKED]
