"""Logs in vLLM's shape: harmless lines that look alarming, and causes far above the last line."""

import os
import time

from jetspec.demo.simulator.launch import Startup
from jetspec.demo.simulator.profile import Profile

_ENGINE_FAILED = (
    "RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}"
)


def log(text: str, level: str = "INFO", process: str = "APIServer") -> None:
    stamp = time.strftime("%m-%d %H:%M:%S")
    prefix = f"({process} pid={os.getpid()}) {level} {stamp} [simulator.py:1] "
    _write("\n".join(prefix + line for line in text.splitlines()))


def _write(text: str) -> None:
    os.write(2, f"{text}\n".encode(errors="replace"))


def _traceback(error: str, frames: int = 16) -> str:
    frame = '  File "vllm/v1/engine/core.py", line {}, in run\n    return self.run()\n    ^^^^^^\n'
    body = "".join(frame.format(100 + 37 * n) for n in range(frames))
    return f"Traceback (most recent call last):\n{body}{error}"


def log_banner(model: str, profile: Profile) -> None:
    log(f"Simulated vLLM, version {profile.version}, model {model}: no model is loaded")
    log(
        "Found ulimit of 20000 and failed to automatically increase. This can cause fd limit "
        "errors like `OSError: [Errno 24] Too many open files`.",
        "WARNING",
    )


def log_ready(launch: Startup, profile: Profile) -> None:
    total = profile.memory.total_gib
    log(
        f"Free memory on device ({profile.memory.free_share * total:.2f}/{total:.2f} GiB) on "
        f"startup. Desired GPU memory utilization is ({launch.share}, "
        f"{launch.share * total:.2f} GiB).\n"
        f"Available KV cache memory: {launch.kv_cache_gib:.2f} GiB\n"
        f"GPU KV cache size: {launch.kv_cache_tokens:,} tokens",
        process="EngineCore",
    )
    log(f"Starting vLLM server on http://{launch.flags.host}:{launch.flags.port}")
    _write("INFO:     Application startup complete.")


def log_usage_error(message: str) -> None:
    _write(f"usage: vllm [-h] [-v] {{chat,complete,serve,bench}} ...\nvllm: error: {message}")


def log_invalid_speculation(body: str, config: str = "SpeculativeConfig") -> None:
    _write(
        _traceback(
            "pydantic_core._pydantic_core.ValidationError: 1 validation error for "
            f"{config}\n{body}\n    For further information visit pydantic's manual"
        )
    )


def log_error(error: str) -> None:
    _write(_traceback(error))


def log_engine_death(error: str) -> None:
    log(f"EngineCore encountered a fatal error.\n{_traceback(error)}", "ERROR", "EngineCore")
    log(
        _traceback(
            "vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue. "
            "See stack trace (above) for the root cause."
        ),
        "ERROR",
    )
    _write(f"INFO:     Shutting down\nINFO:     Finished server process [{os.getpid()}]")


def log_start_fault(kind: str, launch: Startup, profile: Profile) -> None:
    draft = (launch.asked and launch.asked.model) or launch.flags.model
    if kind == "unknown_flag":
        log_usage_error("unrecognized arguments: --speculative-config")
    elif kind == "bad_value":
        log_usage_error(
            "argument --speculative-config: Value {method:ngram} cannot be converted to "
            "<function loads>."
        )
    elif kind == "invalid_config":
        log_invalid_speculation(
            "lookup\n  Unexpected keyword argument [type=unexpected_keyword_argument]"
        )
    elif kind == "needs_speculation":
        log_invalid_speculation(
            "  Value error, --per-request-spec-decode-metrics requires speculative decoding to be "
            "enabled (via --speculative-config). [type=value_error, input_type=ArgsKwargs]",
            "VllmConfig",
        )
    elif kind == "missing_draft":
        log_invalid_speculation(
            f"  Value error, Invalid repository ID or local directory specified: '{draft}'.\n"
            "Please verify the following requirements:\n"
            "1. Provide a valid Hugging Face repository ID."
        )
    elif kind == "vocabulary":
        log_invalid_speculation(
            "  Value error, Target and draft model should have the same vocabulary size. "
            "Target model vocab_size=152064. Draft model vocab_size=151936."
        )
    elif kind == "gated_draft":
        log_error(
            "OSError: You are trying to access a gated repo.\n401 Client Error.\n\n"
            f"Cannot access gated repo for url {draft}/resolve/main/config.json.\n"
            f"Access to model {draft} is restricted."
        )
    elif kind == "engine_killed":
        log_error(_ENGINE_FAILED)
    else:
        cause = _traceback(_describe_engine_fault(kind, launch, profile))
        log(f"EngineCore failed to start.\n{cause}", "ERROR", "EngineCore")
        _write(_traceback(_ENGINE_FAILED, frames=24))


def _describe_engine_fault(kind: str, launch: Startup, profile: Profile) -> str:
    total, share = profile.memory.total_gib, launch.share
    # A fault that the profile forces still needs numbers that bear it out.
    free_share = profile.memory.free_share if profile.memory.free_share < share else share * 0.9
    free, asked = free_share * total, share * total
    needed = launch.flags.max_model_len / profile.memory.tokens_per_gib
    left = launch.kv_cache_gib if 0 < launch.kv_cache_gib < needed else needed / 2
    return {
        "share_too_high": f"ValueError: Free memory on device cuda:0 ({free:.2f}/{total:.2f} GiB) "
        f"on startup is less than desired GPU memory utilization ({share}, {asked:.2f} GiB).",
        "engine_budget": f"ValueError: Free memory on device cuda:0 ({free:.2f}/{total:.2f} GiB) "
        "on startup is less than the engine's budget after excluding external process's weights "
        f"({share}, {asked:.2f} GiB).",
        "cuda_oom": "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.96 GiB. "
        f"GPU 0 has a total capacity of {total:.2f} GiB of which 412.00 MiB is free.",
        "no_cache_blocks": "ValueError: No available memory for the cache blocks. "
        "Try increasing `gpu_memory_utilization` when initializing the engine.",
        "kv_too_small": "ValueError: To serve at least one request with the model's max seq len "
        f"({launch.flags.max_model_len}), ({needed:.2f} GiB KV cache is needed, which is larger "
        f"than the available KV cache memory ({left:.2f} GiB).",
        "cpu_kv_negative": f"ValueError: Available memory on node 0 ({free:.2f}/{total:.2f} GiB) "
        f"on kv cache allocation is less than requested memory for kv (-1.32/{asked:.2f} GiB).",
        "memory_profiling": "AssertionError: Error in memory profiling. Initial free memory "
        f"{free:.2f} GiB, current free memory {free + 1:.2f} GiB.",
        "unsupported": "NotImplementedError: Speculative decoding with this model "
        "is not supported yet.",
        "quantized_head": "ValueError: Quantizing an lm_head copy needs an unquantized fp16/bf16 "
        "lm_head without bias.",
        "crash_on_start": "RuntimeError: CUDA error: no kernel image is available for execution "
        "on the device",
    }[kind]
