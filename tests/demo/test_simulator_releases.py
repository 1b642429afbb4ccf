"""What the simulator does as each release of vLLM would, and the counters that show it."""

import json

import pytest

from jetspec.demo.simulator.engine import Decoder
from jetspec.demo.simulator.flags import parse_flags
from jetspec.demo.simulator.launch import InvalidSpeculation, find_start_fault, plan_launch
from jetspec.demo.simulator.profile import ProfileFile, parse_profile
from tests.demo.test_simulator import (
    EAGLE,
    HTTP,
    INSTANT,
    NGRAM,
    PER_BATCH,
    RECORDINGS,
    ask,
    count,
    read_samples,
    say,
)
from tests.harness.simulator import run_simulator

DFLASH = EAGLE | {"method": "dflash", "num_speculative_tokens": 8}
MTP = {"method": "mtp", "num_speculative_tokens": 3}
CHEAP = MTP | {"draft_lm_head_quantization": "fp8"}
SHARED = [f" word{n}" for n in range(50)]


def start(version, speculative=None, *words, **profile):
    """A decoder with no process round it."""
    profiles = ProfileFile(None)
    profiles.current = current = parse_profile(json.dumps({"version": version, **profile}))
    words = ["serve", "m", *words, *(["-sc", json.dumps(speculative)] if speculative else [])]
    return Decoder(plan_launch(parse_flags(words, {}, current.release), current, 1), profiles)


def decode(decoder, tokens=400):
    """Return how many steps an answer took."""
    return len(list(decoder.generate(SHARED, [" a"] * tokens, 0, lambda: False)))


@pytest.mark.parametrize(
    ("version", "speculative", "cached"),
    [
        ("0.32.0", None, 48),
        ("0.32.0", NGRAM, 48),
        ("0.34.0", MTP, 32),
        ("0.34.0", EAGLE, 32),
        ("0.34.0", EAGLE | {"disable_eagle_block_drop": True}, 48),
        ("0.35.0", EAGLE, 48),
        ("0.32.0", DFLASH, 32),
        ("0.33.0", DFLASH, 48),
    ],
)
def test_a_shared_prefix_hits_in_whole_blocks(version, speculative, cached):
    decoder = start(version, speculative)
    assert decoder.use_cache([*SHARED, " one"], None) == 0
    assert decoder.use_cache([*SHARED, " two"], None) == cached
    assert decoder.use_cache([*SHARED, " two"], "salt") == 0


@pytest.mark.parametrize(
    ("speculative", "words", "fails", "starts"),
    [
        (DFLASH | {"num_speculative_tokens": 9}, [], "0.27.1", "0.28.0"),
        (DFLASH, ["--max-num-seqs", "300"], "0.20.2", "0.28.0"),
        (DFLASH, [], "0.19.1", "0.20.2"),
        (CHEAP, [], "0.32.0", "0.33.0"),
        (NGRAM, ["--async-scheduling"], "0.32.0", "0.33.0"),
    ],
)
def test_what_only_some_releases_start(speculative, words, fails, starts):
    with pytest.raises(InvalidSpeculation):
        start(fails, speculative, *words)
    assert start(starts, speculative, *words).launch.speculation


def test_a_quantized_head_is_cheaper_or_fails_as_the_profile_says():
    faults = [{"kind": "quantized_head", "key": "draft_lm_head_quantization"}]
    found = []
    for speculative in (MTP, CHEAP):
        decoder = start("0.33.0", speculative, faults=faults)
        launch, profile = decoder.launch, decoder.profiles.current
        fault = find_start_fault(launch, profile)
        found.append((launch.speculation.find_draft(profile).cost, fault and fault.kind))
    assert found == [(0.12, None), (0.06, "quantized_head")]


def test_filler_lowers_ngrams_acceptance_and_not_its_yield():
    found = {}
    for version in ("0.33.0", "0.34.0"):
        drafts = {"ngram": {"acceptance": 0.97, "drafting": 0.36}}
        decoder = start(version, NGRAM, drafts=drafts, **INSTANT)
        steps, counters = decode(decoder, 2000), decoder.counters
        found[version] = steps, sum(counters.accepted) / counters.draft_tokens
    assert found["0.33.0"][0] == found["0.34.0"][0]
    assert [rate for _, rate in found.values()] == pytest.approx([0.91, 0.33], abs=0.02)


def test_suffix_is_fast_only_on_a_prompt_that_it_has_answered():
    decoder = start("0.32.0", NGRAM | {"method": "suffix"}, **INSTANT)
    first, second = decode(decoder), decode(decoder)
    assert first > 300 and second < 100


@pytest.mark.parametrize(("version", "cost"), [("0.28.0", 1.36), ("0.32.0", 1.0)])
def test_a_batch_limit_saves_the_drafts_time_only_from_0_32(monkeypatch, version, cost):
    waits = []
    monkeypatch.setattr("time.monotonic", lambda: 0.0)
    monkeypatch.setattr("time.sleep", waits.append)
    decode(start(version, EAGLE | {PER_BATCH: [[1, 256, 0]]}, step_ms=1000), 2)
    assert waits[1] - waits[0] == pytest.approx(cost)


@pytest.mark.parametrize(("version", "label"), [("0.33.0", "0.92"), ("0.34.0", "None")])
def test_the_label_of_a_share_that_is_not_set(version, label):
    assert f'gpu_memory_utilization="{label}"' in start(version).render_metrics()


def test_the_counters_show_the_clients_lengths_hits_and_refusals():
    flag, prompt = "--enable-prompt-tokens-details", "".join(SHARED)
    with run_simulator(flag, profile=INSTANT, speculative=EAGLE) as simulator:
        say(simulator, prompt=prompt)
        usage = ask(simulator, prompt=prompt + " again").json()["usage"]
        assert usage["prompt_tokens_details"] == {"cached_tokens": 32}
        assert count(simulator, "prefix_cache_hits_total") == [32]
        assert count(simulator, "request_prompt_tokens_sum") == [101]
        assert count(simulator, "request_prompt_tokens_bucket")[4:7] == [0, 1, 2]
        assert ask(simulator, min_p=0.05).status_code == 400
        simulator.set_profile({"version": "0.35.0"})
        assert ask(simulator, min_p=0.05).status_code == 200
        samples = read_samples(HTTP.get(f"{simulator.url}/metrics").text)
    answers = {s.labels["status"]: s.value for s in samples if s.name == "http_requests_total"}
    assert answers == {"2xx": 3, "4xx": 1}
    real = read_samples((RECORDINGS / "h100/metrics-eagle3.prom").read_text())
    labels = {sample.name: set(sample.labels) for sample in real}
    assert all(set(sample.labels) <= labels[sample.name] for sample in samples)
