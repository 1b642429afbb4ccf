import signal
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jetspec.demo.simulator.profile import START_FAULTS
from jetspec.reasons import Reason
from jetspec.server.failures import MAX_LINE, read_failure
from tests.harness.simulator import run_simulator

RECORDINGS = Path(__file__).parents[1] / "recordings"
OOM, REJECTED, DRAFT = Reason.OUT_OF_MEMORY, Reason.CONFIG_REJECTED, Reason.DRAFT_UNAVAILABLE
HEALTHY = (RECORDINGS / "start-ok-draft-model.log").read_text()
STARTING = HEALTHY[: HEALTHY.index("INFO:     Started server")]
SERVING = HEALTHY[: HEALTHY.rindex("\n", 0, HEALTHY.index("[shutdown]")) + 1]
ERROR = "(EngineCore pid=7) ERROR 12-25 04:17:46 [core.py:1510] "
TOO_HIGH = (
    "ValueError: Free memory on device cuda:0 (43.5/61.37 GiB) on startup is less than desired "
    "GPU memory utilization (0.8, 49.1 GiB). Decrease GPU memory utilization"
)
TOO_SMALL = (
    "ValueError: To serve at least one request with the model's max seq len (8192), (4.5 GiB KV "
    "cache is needed, which is larger than the available KV cache memory (1.3 GiB)."
)
EAGLE = {"method": "eagle3", "model": "example/head", "num_speculative_tokens": 3}


@pytest.mark.parametrize(
    ("name", "reason", "remedy", "share", "quoted"),
    [
        ("start-share-too-high", OOM, "lower", 0.93, "(22.13/23.54 GiB)"),
        ("start-share-too-low", OOM, "raise", 0.12, "(-1.32/1.18 GiB)"),
        ("start-missing-draft", DRAFT, "back", None, "example/missing-head"),
        ("start-unknown-flag", REJECTED, "back", None, "--speculative-model x"),
        ("start-unknown-key", REJECTED, "back", None, "lookup"),
        ("start-unknown-method", REJECTED, "back", None, "eagle9"),
        ("h100/start-share-too-high", OOM, "lower", 0.96, "(77.5/79.18 GiB)"),
        ("h100/start-share-too-low", OOM, "raise", None, "for the cache blocks"),
        ("h100/start-context-too-long", OOM, "raise", None, "0.5 GiB KV cache is needed"),
        ("h100/start-weights-too-big", OOM, "lower", None, "allocate 122.07 GiB"),
        ("h100/start-kv-bytes-too-big", OOM, "lower", None, "allocate 125.00 GiB"),
        ("h100/start-ngram-async", REJECTED, "back", None, "async scheduling"),
    ],
)
@pytest.mark.parametrize("indented", [True, False])
def test_real_failures(name, reason, remedy, share, quoted, indented):
    log = (RECORDINGS / f"{name}.log").read_text()
    if not indented:
        log = "\n".join(line.strip() for line in log.splitlines())
    failure = read_failure(log, 1, None)
    assert (failure.finding.reason, failure.remedy) == (reason, remedy)
    assert failure.fitting_share == share
    assert quoted in failure.line
    assert failure.line in failure.finding.message
    assert "pid=" not in failure.line
    assert len(failure.line) <= MAX_LINE
    assert failure.finding.hint


def test_a_workers_own_error_is_quoted_and_not_one_of_its_shutdown():
    failure = read_failure((RECORDINGS / "0.20.0/start-warm-up-crash.log").read_text(), 1, None)
    assert failure.finding.reason is Reason.CRASHED
    assert failure.line.startswith("TypeError: _rejection_greedy_sample_kernel_impl")


SIMULATED = {
    "share_too_high": (OOM, "lower", "less than desired GPU memory utilization"),
    "engine_budget": (OOM, "lower", "less than the engine's budget"),
    "cuda_oom": (OOM, "lower", "CUDA out of memory"),
    "killed": (OOM, "lower", "killed with no error"),
    "engine_killed": (OOM, "lower", "killed with no error"),
    "no_cache_blocks": (OOM, "raise", "No available memory for the cache blocks"),
    "kv_too_small": (OOM, "raise", "KV cache is needed"),
    "cpu_kv_negative": (OOM, "raise", "requested memory for kv (-"),
    "memory_profiling": (OOM, "again", "Error in memory profiling"),
    "invalid_config": (REJECTED, "back", "validation error for SpeculativeConfig: lookup"),
    "unknown_flag": (REJECTED, "back", "unrecognized arguments"),
    "bad_value": (REJECTED, "back", "cannot be converted"),
    "unsupported": (REJECTED, "back", "is not supported yet"),
    "quantized_head": (REJECTED, "back", "unquantized fp16/bf16 lm_head"),
    "missing_draft": (DRAFT, "back", "Invalid repository ID"),
    "gated_draft": (DRAFT, "back", "Cannot access gated repo"),
    "vocabulary": (DRAFT, "back", "same vocabulary size"),
    "crash_on_start": (Reason.CRASHED, "back", "no kernel image"),
}


def fail_to_start(*flags, profile):
    with run_simulator(*flags, profile=profile, speculative=EAGLE, wait=False) as simulator:
        code = simulator.process.wait(30)
        status, killed_by = (code, None) if code >= 0 else (None, -code)
        return read_failure(simulator.log, status, killed_by)


@pytest.mark.parametrize("kind", START_FAULTS)
def test_simulated_failures(kind):
    failure = fail_to_start(profile={"faults": [{"kind": kind}]})
    reason, remedy, quoted = SIMULATED[kind]
    assert (failure.finding.reason, failure.remedy) == (reason, remedy)
    assert quoted in failure.finding.message and failure.finding.hint
    assert "root cause" not in (failure.line or "")


def test_a_flag_that_needs_speculation_is_named():
    flag = "--per-request-spec-decode-metrics"
    with run_simulator(flag, "summary", wait=False) as simulator:
        status, log = simulator.process.wait(30), simulator.log
    failure = read_failure(log, status, None)
    assert (failure.finding.reason, failure.remedy) == (REJECTED, "back")
    assert flag in failure.finding.hint
    with run_simulator(flag, "summary", speculative=EAGLE) as simulator:
        assert simulator.process.poll() is None


@pytest.mark.parametrize("memory", [{"free_share": 0.613}, {"least_share": 0.765}])
def test_the_fitting_share_starts(memory):
    profile, flag = {"memory": memory}, "--gpu-memory-utilization"
    failure = fail_to_start(flag, "0.8", profile=profile)
    share = failure.fitting_share or 0.8 + failure.missing_gib / 64
    with run_simulator(flag, str(share), profile=profile, speculative=EAGLE) as simulator:
        assert simulator.process.poll() is None


@pytest.mark.parametrize(
    ("line", "remedy", "share"),
    [
        (TOO_HIGH, "lower", 0.69),
        (TOO_HIGH.replace(" cuda:0", ""), "lower", 0.69),
        (TOO_HIGH.replace("43.5/", "0.3/"), "lower", None),
        (TOO_HIGH.replace("/61.37", "/0"), "lower", None),
        (
            "ValueError: Free memory on device cuda:0 (20.0/100.0 GiB) on startup is less than the "
            "engine's budget after excluding external process's weights (0.8, 30.0 GiB).",
            "lower",
            0.69,
        ),
        (
            "ValueError: Available memory on node 0 (4.0/20.0 GiB) on kv cache allocation is less "
            "than requested memory for kv (8.0/10.0 GiB).",
            "lower",
            0.29,
        ),
        (TOO_SMALL, "raise", None),
        (
            'RuntimeError: NVML_SUCCESS == r INTERNAL ASSERT FAILED at "c10/cuda/'
            'CUDACachingAllocator.cpp":995, please report a bug to PyTorch.',
            "lower",
            None,
        ),
        (
            "RuntimeError: Engine core initialization failed. See root cause above. "
            "Failed core proc(s): {'EngineCore': -9}",
            "lower",
            None,
        ),
    ],
)
def test_memory_lines(line, remedy, share):
    failure = read_failure(STARTING + ERROR + line, 1, None)
    assert (failure.finding.reason, failure.remedy) == (OOM, remedy)
    assert (failure.line, failure.fitting_share) == (line, share)
    assert "jetson-inference-mem-tune" in failure.finding.hint


VALIDATING = (
    "Traceback (most recent call last):\n"
    '  File "vllm/engine/arg_utils.py", line 1, in create_engine_config\n    config = VllmConfig(\n'
)


@pytest.mark.parametrize(
    ("ending", "reason", "remedy"),
    [
        ("ValueError: max_num_seqs (256) exceeds available Mamba cache blocks (90).", OOM, "raise"),
        ("ValueError: Cannot auto-fit max_model_len: not enough GPU memory", OOM, "raise"),
        ("ValueError: A new sentence. Try increasing `gpu_memory_utilization`.", OOM, "raise"),
        ("ValueError: A new sentence. Decrease --gpu-memory-utilization.", OOM, "lower"),
        ("RuntimeError: CUDA driver error: out of memory", OOM, "lower"),
        ("RuntimeError: Triton Error [CUDA]: out of memory", OOM, "lower"),
        ("RuntimeError: GPU driver error 2: out of memory", OOM, "lower"),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling it", OOM, "lower"),
        (
            "CalledProcessError: Command '['ninja', '-v']' returned non-zero exit status 137.",
            OOM,
            "lower",
        ),
        (
            "ValueError: MTP speculative decoding layer 4 weights missing from checkpoint.",
            DRAFT,
            "back",
        ),
        ("pydantic_core.ValidationError: 1 validation error for VllmConfig", REJECTED, "back"),
        ("NotImplementedError: Unsupported speculative method: 'mtp'", REJECTED, "back"),
        ("RuntimeError: Model does not support EAGLE3 interface", REJECTED, "back"),
        ("ModuleNotFoundError: No module named 'arctic_inference'", REJECTED, "back"),
        (
            "ValueError: moe_backend='marlin' is not supported for unquantized MoE.",
            REJECTED,
            "back",
        ),
        (VALIDATING + "KeyError: 'a sentence that no release has had'", REJECTED, "back"),
        (VALIDATING + "OSError: the hub could not be reached", Reason.CRASHED, "back"),
        ("RuntimeError: CUDA error: operation not supported", Reason.CRASHED, "back"),
        ("ImportError: no optional kernels\nKeyError: 'x'", Reason.CRASHED, "back"),
    ],
    ids=range(19),
)
def test_a_failed_start_is_read_by_its_kind(ending, reason, remedy):
    failure = read_failure(STARTING + ending, 1, None)
    assert (failure.finding.reason, failure.remedy) == (reason, remedy)
    assert failure.line in ending


def test_a_short_cache_says_how_much_it_lacks():
    assert read_failure(TOO_SMALL, 1, None).missing_gib == 3.2


@pytest.mark.parametrize(
    "prefix",
    [
        "",
        "[rank0]: ",
        "ERROR 12-13 10:41:28 [core.py:396] ",
        "\x1b[1;36m(EngineCore_DP0 pid=88)\x1b[0;0m ERROR 12-13 10:41:28 [core.py:396] ",
        "vllm-1  | (APIServer pid=1) ",
    ],
)
def test_prefixes_are_stripped(prefix):
    assert read_failure(f"{prefix}{TOO_HIGH}\r\n", 1, None).line == TOO_HIGH


@pytest.mark.parametrize(
    "log",
    [
        "",
        HEALTHY,
        STARTING,
        SERVING,
        "Free memory on device (50/61 GiB) on startup. Desired GPU memory utilization is (0.8, 49",
        "WARNING 12-25 04:07:35 [vllm.py:1] Async scheduling is not supported yet; turning it off",
        '  File "x.py", line 1, in f\n    except torch.OutOfMemoryError:\n',
        SERVING + "INFO 12-25 04:07:35 [logger.py:1] Received request: 'CUDA out of memory?'",
    ],
    ids=range(8),
)
def test_healthy_lines_explain_nothing(log):
    failure = read_failure(log, 1, None)
    assert (failure.finding.reason, failure.line) == (Reason.CRASHED, None)


def test_a_refused_request_is_not_the_cause_of_a_later_crash():
    log = (
        f"{SERVING}{ERROR}ValueError: logprobs is not supported yet\n"
        f"{ERROR}EngineCore encountered a fatal error.\n{ERROR}AssertionError: bad index\n"
        f"{ERROR}vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue.\n"
    )
    failure = read_failure(log, 0, None)
    assert (failure.finding.reason, failure.line) == (Reason.CRASHED, "AssertionError: bad index")


@pytest.mark.parametrize(
    ("log", "status", "killed_by", "oom_killed", "reason"),
    [
        (STARTING, 137, None, False, OOM),
        (SERVING, None, signal.SIGKILL, False, OOM),
        (SERVING + ERROR + "ValueError: a bad request", 137, None, False, OOM),
        (SERVING + ERROR + "torch.OutOfMemoryError: CUDA out of memory.", 0, None, False, OOM),
        (STARTING + "KeyError: 'x'", 1, None, True, OOM),
        (STARTING + "KeyError: 'x'", 137, None, False, Reason.CRASHED),
        (HEALTHY, None, signal.SIGKILL, False, Reason.CRASHED),
        (STARTING, None, signal.SIGSEGV, False, Reason.CRASHED),
        ("", None, None, False, Reason.CRASHED),
    ],
    ids=range(9),
)
def test_kills(log, status, killed_by, oom_killed, reason):
    assert read_failure(log, status, killed_by, oom_killed).finding.reason is reason


@pytest.mark.parametrize(
    ("before", "exits", "reason"),
    [
        ("", "{}", OOM),
        ("", "{'EngineCore': -9}", OOM),
        ("", "{'EngineCore': -11}", Reason.CRASHED),
        ("!!!!!!! Segfault encountered !!!!!!!", "{}", Reason.CRASHED),
        ("KeyError: 'x'", "{}", Reason.CRASHED),
        (f"{ERROR}EngineCore failed to start.", "{}", Reason.CRASHED),
    ],
    ids=range(6),
)
def test_an_engine_that_vanishes_with_no_error_was_killed_for_memory(before, exits, reason):
    last = "RuntimeError: Engine core initialization failed. See root cause above. Failed core"
    log = f"{STARTING}\n{before}\n{last} proc(s): {exits}"
    assert read_failure(log, 1, None).finding.reason is reason


UNKNOWN_METHOD = (RECORDINGS / "start-unknown-method.log").read_text()


@pytest.mark.parametrize(
    ("log", "at_fault"),
    [
        (UNKNOWN_METHOD.replace("eagle9", "medusa"), True),
        ("vllm: error: unrecognized arguments: --speculative-config {}", True),
        ("ModuleNotFoundError: No module named 'arctic_inference'", True),
        (UNKNOWN_METHOD, False),
        ((RECORDINGS / "start-unknown-key.log").read_text(), False),
        ((RECORDINGS / "h100/start-ngram-async.log").read_text(), False),
        ("ValueError: moe_backend='marlin' is not supported for unquantized MoE.", False),
    ],
    ids=range(7),
)
def test_the_hint_speaks_of_the_runtime_only_if_it_is_at_fault(log, at_fault):
    finding = read_failure(log, 1, None).finding
    assert (finding.reason, "vllm/vllm-openai" in finding.hint) == (REJECTED, at_fault)


@pytest.mark.parametrize(
    "clean_up",
    [
        "Error: No such container: vllm",
        "Error response from daemon: No such container: vllm",
        'Error: no container with name or ID "vllm" found: no such container',
    ],
)
def test_the_units_own_clean_up_is_never_the_cause(clean_up):
    line = 'docker: Error response from daemon: error adding custom device "/dev/video0".'
    assert read_failure(f"{clean_up}\n{line}\n{clean_up}\n", 127, None).line == line


def test_a_launcher_is_quoted():
    line = 'docker: Error response from daemon: Conflict. The name "/vllm" is already in use.'
    assert read_failure(f"{line}\n\nRun 'docker run --help' for more\n", 125, None).line == line


@pytest.mark.parametrize("words", ["--api-key s3cret", "--api_key=s3cret", "hf_" + "s3cret" * 6])
def test_secrets_are_not_quoted(words):
    failure = read_failure(f"vllm: error: unrecognized arguments: {words} --other", 2, None)
    assert "s3cret" not in repr(failure)
    assert "--other" in failure.line


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.text() | st.sampled_from([ERROR, TOO_HIGH, TOO_SMALL, "\n", "OSError: "])))
def test_any_log_gives_one_short_line(parts):
    failure = read_failure("".join(parts), 1, None)
    assert len(failure.line or "") <= MAX_LINE
    assert failure.finding.message.isprintable()
    assert failure.fitting_share is None or 0 < failure.fitting_share <= 1
