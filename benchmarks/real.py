"""The daemon against the real CPU vLLM under a real systemd, by editing the TOML file alone.

    python -m benchmarks.real [loop] [failures] [sweep] [head] [editing] [incumbent] [release]

As root, with nothing else running. A part takes 5 to 20 minutes on two cores. `release`
needs another vLLM, whose folder JETSPEC_OTHER_VLLM names.

vLLM runs in float32 and eager mode with a share of 0.25. Restarts are counted from the journal.
"""

import argparse
import json
import os
import sys
import time
from functools import partial
from pathlib import Path

from tests.harness.agent import install_source
from tests.harness.box import Box
from tests.harness.vllm_env import LARGE_MODEL, SMALL_MODEL, VllmEnv
from tests.vllm.device import EDITING, QUESTIONS, UNIT, RealDevice
from tests.vllm.head import HEAD, check_head_runs, ensure_head
from tests.vllm.recorder import Recorder

NGRAM = {"enabled": True, "method": "ngram"}
DEPTHS = range(1, 17)
CATALOGUE = f'[[eagle3]]\nmodel = "{HEAD["model"]}"\ntargets = ["{SMALL_MODEL}"]\n'
LIGHT_LOAD = {"load_concurrency": 2}


def make_workload(prompts, output_tokens):
    """Greedy: the toy head knows no other answers, and the CPU build accepts few sampled drafts."""
    return {"prompts": prompts, "output_tokens": output_tokens, "request": {"temperature": 0}}


def try_edit(device, title, reasons=(), restarts=None, **tables):
    """Prints how the edit ended; returns whether it was for one of `reasons`, at that cost."""
    began = time.monotonic()
    status, counted = device.apply(**tables)
    print(f"\n{title}: {status['reason']}, {counted} restarts, {time.monotonic() - began:.0f} s")
    print(f"  {status['message']}")
    print(f"  serving {status['serving']}, with {device.read_speculation()}")
    if result := status["verification"]:
        print_figures(result)
    print(f"  warnings: {[warning['reason'] for warning in status['warnings']]}")
    return status["reason"] in reasons and (counted, status["serving"]) == (restarts, 1)


def print_figures(result):
    for before, after in zip(result["baseline"]["runs"], result["candidate"]["runs"], strict=False):
        figures = ", ".join(
            f"{key} {before[key]:.1f} -> {after[key]:.1f}"
            for key in ("throughput_tok_s", "tpot_ms_p50")
        )
        print(f"  concurrency {after['concurrency']}: {figures}")
    cache = [result[side]["kv_cache_tokens"] for side in ("baseline", "candidate")]
    keys = ("throughput_gain_interval", "acceptance_rate", "agreement")
    print("  " + ", ".join(f"{key} {result[key]}" for key in keys) + f", KV cache {cache}")


def run_loop(box):
    device = RealDevice(box, LARGE_MODEL)
    unit = box.read(UNIT)
    editing, questions = make_workload(EDITING, 48), make_workload(QUESTIONS, 48)
    ngram = {**NGRAM, "num_speculative_tokens": 5}
    draft = {**NGRAM, "method": "draft_model", "model": SMALL_MODEL, "num_speculative_tokens": 3}
    # Alone it gains about the 10% below which it is NoGain, and under load it loses.
    put_back = ["NoGain", "LoadRegression"]
    return [
        try_edit(device, "ngram", ["Passed"], 1, speculation=ngram, workload=editing),
        try_edit(device, "off", ["Applied"], 1, speculation={"enabled": False}, workload=editing),
        try_edit(device, "draft_model", put_back, 2, speculation=draft, workload=questions),
        box.read(UNIT) == unit,
    ]


def run_failures(box):
    device = RealDevice(box, SMALL_MODEL, unseen_offline=True)
    quick = {"workload": make_workload(QUESTIONS, 16)}
    unknown = {**NGRAM, "extra": {"no_such_key": 2}}
    missing = {**NGRAM, "method": "draft_model", "model": "example/missing-draft"}
    high = {"gpu_memory_utilization": 0.99}
    return [
        try_edit(device, "unknown key", ["ConfigRejected"], 2, speculation=unknown, **quick),
        try_edit(device, "missing draft", ["DraftUnavailable"], 2, speculation=missing, **quick),
        try_edit(device, "share too high", ["OutOfMemory"], 2, memory=high, **quick),
    ]


def run_sweep(box):
    """The search first; then every depth that it did not try, against the same baseline."""
    device = RealDevice(box, SMALL_MODEL)
    # The load is kept light, and marginal gains are kept, so that no depth costs a way back.
    common = {
        "workload": make_workload(EDITING, 48),
        "verify": {"load_concurrency": 2, "on_marginal": "keep"},
    }
    status, restarts = device.apply(speculation=NGRAM, **common)
    chosen = (device.read_speculation() or {}).get("num_speculative_tokens")
    print(f"\nsearch: {status['reason']}, depth {chosen}, {restarts} restarts")
    searched = {print_attempt(attempt) for attempt in device.read_run(status)["attempts"]}
    print("sweep:")
    for depth in (depth for depth in DEPTHS if depth not in searched):
        status, _ = device.apply(speculation={**NGRAM, "num_speculative_tokens": depth}, **common)
        print_attempt(device.read_run(status)["attempts"][0])
    return [chosen is not None]


def run_race(box, prompts, output_tokens, expected):
    """The toy head is in catalogue.d, and the file names no method."""
    box.bind(ensure_head(), HEAD["model"])
    box.write("/etc/jetspec/catalogue.d/head.toml", CATALOGUE)
    device = RealDevice(box, SMALL_MODEL, quick=True)
    workload = make_workload(prompts, output_tokens)
    status, restarts = device.apply(
        speculation={"enabled": True}, workload=workload, verify=LIGHT_LOAD
    )
    running = device.read_speculation() or {}
    print(f"\n{prompts}: {status['reason']}, {restarts} restarts, with {running}")
    print(f"  warnings: {[warning['reason'] for warning in status['warnings']]}")
    print(box.run("jetspec", "history", status["run"]["id"]).stdout)
    return [(status["reason"], running.get("method")) == ("Passed", expected)]


def run_incumbent(box):
    """A unit that already runs the toy head: one restart to measure without it, one to return."""
    box.bind(ensure_head(), HEAD["model"])
    flags = f"--speculative-config '{json.dumps(HEAD)}'"
    device = RealDevice(box, SMALL_MODEL, quick=True, flags=flags)
    arguments, unit, first = device.read_arguments(), box.read(UNIT), device.wait()
    assert (first["reason"], first["service"]["speculative_config"]) == ("Observing", HEAD)
    assert try_edit(
        device,
        "the unit's own head",
        ["Passed"],
        2,
        speculation={"enabled": True},
        service={"max_restarts": 2},
        workload=make_workload(QUESTIONS, 13),
        verify=LIGHT_LOAD,
    )
    status = device.wait()
    check_head_runs(device, status)
    roles = [each["role"] for each in device.read_run(status)["measurements"]]
    found = device.read_arguments(), box.read(UNIT), device.list_dropins()
    return [roles == ["incumbent", "plain"], found == (arguments, unit, [])]


def run_release(box, folder):
    """A pass, a failed start and the way back, on another release than the pinned one.

    What the server said is saved in tests/recordings, where the tests of the readers find it.
    """
    # Some releases compile their sampler even in eager mode, and a box has no compiler.
    box.write(f"{UNIT}.d/eager.conf", "[Service]\nEnvironment=TORCHDYNAMO_DISABLE=1\n")
    device = RealDevice(box, SMALL_MODEL, quick=True, vllm=VllmEnv(folder))
    version = device.wait()["service"]["vllm_version"].partition("+")[0]
    print(f"vLLM {version}")
    recorder = Recorder(box, version, SMALL_MODEL, folder)
    recorder.save_server("plain")
    common = {"workload": make_workload(EDITING, 32), "verify": LIGHT_LOAD}
    ngram = {**NGRAM, "num_speculative_tokens": 5}
    unknown = {**ngram, "extra": {"no_such_key": 2}}
    if passed := try_edit(device, "ngram", ["Passed"], 1, speculation=ngram, **common):
        recorder.save_server("ngram")
    back = try_edit(device, "unknown key", ["ConfigRejected"], 2, speculation=unknown, **common)
    recorder.save_start("unknown-key", "no_such_key")
    return [passed, back]


def print_attempt(attempt):
    depth, result = attempt["speculative_config"]["num_speculative_tokens"], attempt["verification"]
    print(f"  depth {depth}: {attempt['reason']}, predicted {attempt['predicted_throughput_gain']}")
    if result:
        print(f"  measured {result['throughput_gain']}")
        print_figures(result)
    return depth


def run_parts(parts, description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    names = parser.parse_args().parts or list(parts)
    if unknown := set(names) - set(parts):
        parser.error(f"there is no part named {unknown.pop()}")
    sys.stdout.reconfigure(line_buffering=True)
    results = []
    for name in names:
        with Box() as box:
            install_source(box)
            results += parts[name](box)
    sys.exit(0 if all(results) else 1)


def main():
    parts = {"loop": run_loop, "failures": run_failures, "sweep": run_sweep}
    parts["head"] = partial(run_race, prompts=QUESTIONS, output_tokens=24, expected="eagle3")
    parts["editing"] = partial(run_race, prompts=EDITING, output_tokens=32, expected="ngram")
    parts["incumbent"] = run_incumbent
    if other := os.environ.get("JETSPEC_OTHER_VLLM"):
        parts["release"] = partial(run_release, folder=Path(other).absolute())
    run_parts(parts, __doc__)


if __name__ == "__main__":
    main()
