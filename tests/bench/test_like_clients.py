"""The real benchmark against the simulated server: cache hits, lengths, repeats and refusals."""

import tracemalloc
from contextlib import suppress
from dataclasses import replace

import pytest

from jetspec.bench.measure import measure
from jetspec.config.model import Verify
from jetspec.config.records import Prompt
from jetspec.core.usage import Usage
from jetspec.reasons import Reason
from jetspec.server import stream
from jetspec.server.client import Endpoint, Rejected, call_server
from tests.bench.test_clients import EVERYTHING, SAMPLING, VISION
from tests.bench.test_measure import NGRAM, QUICK, ask, measure_server, write_job
from tests.harness.simulator import MODEL, run_simulator

RULES = " ".join(f"rule{n}" for n in range(2300))
TAILS = [f"{n} " * 300 for n in range(12)]
WITH_SYSTEM = tuple(
    Prompt(({"role": "system", "content": RULES}, {"role": "user", "content": each}))
    for each in TAILS
)
LIGHT = {"soundness_only": True, "verify": Verify(load_concurrency=2)}


def test_only_the_shared_prefix_is_cached_and_a_verdict_still_takes_at_most_130_requests():
    profile, options = VISION | {"block_size": 1100}, {"tools": True, "workload": SAMPLING}
    options |= {"prompts": WITH_SYSTEM, "profile": profile}
    before = measure_server(*EVERYTHING, **options).measurement
    head = {"method": "eagle3", "model": "example/head", "num_speculative_tokens": 3}
    after = measure_server(*EVERYTHING, speculative=head, baseline=before, **options).measurement
    assert [each.counts.single.cached for each in (before, after)] == [2200, 1100]
    assert [each.counts.repeated.cached for each in (before, after)] == [3300, 2200]
    assert before.requests + after.requests + 2 <= 130


@pytest.mark.parametrize("prompts", [ask(*(f"{RULES} {e}" for e in TAILS[:3])), WITH_SYSTEM[:1]])
def test_the_rest_of_a_prompt_is_never_cached_however_often_it_is_sent(prompts):
    assert measure_server(prompts=prompts, **LIGHT).measurement.counts.single.cached == 2288


@pytest.mark.parametrize(("theirs", "least", "most"), [(200, 3700, 4096), (6000, 5500, 6400)])
def test_the_long_prompt_is_as_long_as_the_clients_or_half_the_window(theirs, least, most):
    clients = Usage(requests=5, prompt_tokens=5 * theirs)
    counts = measure_server(clients=clients, prompts=ask("Why?"), **LIGHT).measurement.counts
    assert least <= counts.long.uncached <= most and counts.long.is_timed


def test_a_method_that_remembers_answers_is_timed_on_new_prompts_alone():
    suffix = {"method": "suffix", "num_speculative_tokens": 5}
    found = measure_server(speculative=suffix, verify=Verify(load_concurrency=2)).measurement
    assert len(found.get_rounds(1)) == 1
    assert found.acceptance.tokens_per_step < 1.3


def test_clients_that_only_the_candidate_refuses():
    body = stream.build_body(stream.CHAT, MODEL, ask("Where?")[0].messages, 4, {"min_p": 0.1})
    baseline = measure_server(clients=Usage(requests=30), **LIGHT).measurement
    assert baseline.counts.beside.refused == 0  # Though the probe with an image was refused.
    with run_simulator(profile=QUICK, speculative=NGRAM) as server:

        def send():
            with suppress(Rejected):
                call_server(
                    Endpoint(server.url), 30, stream.generate, stream.CHAT, body, stream.Reply()
                )

        def send_beside(progress):
            if progress.done % 4 == 0:
                send()

        result = measure(write_job(server, baseline=baseline, **LIGHT), send_beside)
    assert result.problem.reason is Reason.CONFIG_REJECTED


def test_a_wave_holds_one_copy_of_each_image():
    frame = {"type": "image_url", "image_url": {"url": "data:image/jpeg;base64," + "A" * 1_400_000}}
    prompts = (Prompt(({"role": "user", "content": [frame]},)),)
    with run_simulator(profile=VISION | {"answer_tokens": 2, "prefill_ms": 20}) as server:
        job = write_job(server, prompts=prompts, soundness_only=True)
        tracemalloc.start()
        try:
            result = measure(replace(job, verify=Verify(load_concurrency=32)))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert result.problem is None and peak < 20 << 20
