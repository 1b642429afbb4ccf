"""The check of a release's source, on a few lines that stand for one."""

from tests.vllm.source import (
    Source,
    check_depth_ceiling,
    check_log,
    check_methods,
    check_metrics,
    check_sampling,
)

SPECULATIVE = 'SpeculativeMethod = Literal["ngram", "mtp"]'


def check(rule, **files):
    return " ".join(rule(Source("0.35.0", {"vllm/config/speculative.py": SPECULATIVE, **files})))


def test_a_renamed_metric_is_found():
    problems = check(check_metrics, a='"vllm:x", ("vllm:prompt_tokens", "vllm:request_success_2")')
    assert "vllm:request_success_total" in problems
    assert "vllm:prompt_tokens_total" not in problems


def test_a_method_that_has_gone_is_found():
    problems = check(check_methods)
    assert "eagle3" in problems
    assert "mtp" not in problems and "medusa" not in problems


def test_a_reworded_error_is_found_and_one_that_is_only_broken_over_lines_is_not():
    text = 'raise ValueError(f"{n} exceeds available " "Mamba cache blocks")'
    assert "Mamba" not in check(check_log, a=text)
    assert "Mamba" in check(check_log, a=text.replace("available", "the free"))


def test_a_new_kind_of_rejection_sampling_is_found():
    text = 'RejectionSampleMethod = Literal["standard", "fly", "loose"]'
    problems = check(check_sampling, **{"vllm/config/speculative.py": text})
    assert "loose" in problems and "fly" not in problems


def test_a_ceiling_on_the_depth_that_has_come_back_is_found():
    text = 'raise ValueError("or decrease" " num_speculative_tokens or max_num_seqs.")'
    assert check(check_depth_ceiling, a=text) and not check(check_depth_ceiling)
