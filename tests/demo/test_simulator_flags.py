import shlex

import pytest

from jetspec.demo.simulator.flags import UsageError, parse_flags
from jetspec.demo.simulator.profile import ProfileError, parse_profile

MTP = {"method": "mtp", "num_speculative_tokens": 3}
JSON = """'{"method": "mtp", "num_speculative_tokens": 3}'"""


def parse(line, environ=None, version=(0, 32)):
    return parse_flags(shlex.split(line), environ or {}, version)


@pytest.mark.parametrize(
    "words",
    [
        f"--speculative-config {JSON}",
        f"--speculative_config={JSON}",
        f"-sc {JSON}",
        f"""-sc '{{"method": "ngram"}}' --speculative-config {JSON}""",
        "--speculative-config.method mtp --speculative_config.num_speculative_tokens=3",
        "-sc.method mtp --spec-tokens 3",
        "--spec-method mtp --spec_tokens=3",
    ],
)
def test_spellings_of_speculation(words):
    assert parse(f"serve m {words}").speculative == MTP


@pytest.mark.parametrize(
    "line",
    [
        "serve m --gpu-memory-utilization 0.9 --gpu_memory_utilization=0.5",
        "serve --enforce-eager m --dtype auto -tp 1 -O3 --device-memory-utilization 0.5",
        "--model m --seed -1 --served-model-name a b --gpu-memory-utilization .5",
    ],
)
def test_model_and_share(line):
    assert (parse(line).model, parse(line).share) == ("m", 0.5)


@pytest.mark.parametrize("nothing", ["null", "None", "''"])
def test_a_later_flag_cancels_speculation(nothing):
    assert parse(f"serve m -sc {JSON} --speculative-config {nothing}").speculative is None


def test_the_old_flags_need_an_old_version():
    line = "serve m --speculative-model d --num-speculative-tokens 3"
    assert parse(line, version=(0, 7)).speculative == {"model": "d", "num_speculative_tokens": 3}
    with pytest.raises(UsageError):
        parse(line)


def test_per_request_metrics_need_a_new_version():
    line = "serve m --per-request-spec-decode-metrics"
    assert parse(f"{line} detailed").spec_metrics
    assert not parse(f"{line} none").spec_metrics
    with pytest.raises(UsageError):
        parse(f"{line} detailed", version=(0, 20))


def test_a_speculator_repo_needs_no_flag():
    assert parse("serve org/m-speculator.eagle3").speculative["method"] == "eagle3"


def test_the_command_line_beats_the_config_file(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "model: m\nport: 1\nmax_model_len: 4K\ndisable-log-stats: true\n"
        "speculative-config: {method: mtp, num_speculative_tokens: 3}\n"
    )
    flags = parse(f"serve --port 2 --config {tmp_path}/c.yaml")
    assert (flags.model, flags.port, flags.max_model_len) == ("m", 2, 4096)
    assert (flags.speculative, flags.log_stats) == (MTP, False)


def test_the_key_flag_beats_the_environment():
    assert parse("m", {"VLLM_API_KEY": "e"}).api_keys == ("e",)
    assert parse("m --api-key a b", {"VLLM_API_KEY": "e"}).api_keys == ("a", "b")


@pytest.mark.parametrize(
    "words",
    [
        "-sc {method:mtp}",
        "-sc [1]",
        '-sc {"method": "mtp"}',
        f"-sc {JSON} --spec-method mtp",
        f"--speculation-config {JSON}",
        "--speculative-config",
        "--port",
        "--per-request-spec-decode-metrics",
        "--per-request-spec-decode-metrics all",
        "--gpu-memory-utilization most",
        "--config /nowhere.yaml",
        "--lora-modules nameless",
        "stray",
    ],
)
def test_mistakes_are_refused(words):
    with pytest.raises(UsageError):
        parse(f"serve m {words}")


@pytest.mark.parametrize(
    "text",
    [
        "{",
        "[]",
        '{"step": 1}',
        '{"step_ms": "fast"}',
        '{"drafts": {"ngram": {"costs": 1}}}',
        '{"drafts": []}',
        '{"drafts": {"ngram": {"acceptance": []}}}',
        '{"faults": 1}',
        '{"block_size": 0}',
        '{"version": 0.32}',
        '{"memory": {"free_share": -1}}',
        '{"faults": [{}]}',
        '{"faults": [{"kind": "melt"}]}',
        '{"faults": [{"kind": "hang", "when": "never"}]}',
        '{"faults": [{"kind": "hang", "starts": [1]}]}',
    ],
)
def test_a_bad_profile_is_refused(text):
    with pytest.raises(ProfileError):
        parse_profile(text)
