"""jetspec's client beside the real `vllm bench serve`: the same figures, for how much work.

Both send the same prompts to one simulated server with a fixed step time. Run it as
`python -m benchmarks.client`, on an otherwise idle machine.

The step is 8 ms, and each level has 24 requests of 128 tokens. The other client needs a run for
each level, and its CPU time is their sum. The figures must agree within 2%, for a tenth of the CPU
time and memory.
"""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from jetspec.bench.job import MeasureJob
from jetspec.bench.prompts import load_built_in
from jetspec.config.model import Verify, Workload
from jetspec.server.client import Endpoint
from tests.harness.simulator import MODEL, run_simulator
from tests.harness.vllm_env import SMALL_MODEL, ensure_vllm

STEP_MS = 8
TOKENS = Workload().output_tokens
REQUESTS = 24
"""At each level, as jetspec sends them for a baseline."""


@dataclass(frozen=True)
class Cost:
    cpu_seconds: float
    peak_mib: float


def run_counted(argv, folder, stdin="", env=None):
    """The output of a process, and what it and its children cost."""
    (folder / "in").write_text(stdin)
    with (folder / "in").open() as source, (folder / "out").open("w") as sink:
        process = subprocess.Popen(argv, stdin=source, stdout=sink, stderr=sink, env=env)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    output = (folder / "out").read_text()
    if process.returncode:
        raise RuntimeError(f"{argv[0]} failed:\n{output[-3000:]}")
    return output, Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def run_jetspec(url, folder):
    job = MeasureJob(Endpoint(url), Workload(), Verify(), None, str(folder), False, None)
    stdin = TypeAdapter(MeasureJob).dump_json(job).decode()
    output, cost = run_counted([sys.executable, "-m", "jetspec.bench"], folder, stdin)
    result = json.loads(output.splitlines()[-1])["result"]
    if result["problem"]:
        raise RuntimeError(result["problem"]["message"])
    return result["measurement"]["runs"], cost


def run_vllm(vllm, url, concurrency, folder):
    texts = [prompt.messages[0]["content"] for prompt in load_built_in()]
    texts = texts[:concurrency] if concurrency > 1 else texts
    # ShareGPT's format, since the plain one needs pandas. The second turn is never sent.
    turns = [[{"value": texts[n % len(texts)]}, {"value": "unused"}] for n in range(REQUESTS)]
    (folder / "prompts.json").write_text(json.dumps([{"conversations": t} for t in turns]))
    flags = f"""
        --backend openai-chat --base-url {url} --endpoint /v1/chat/completions --model {MODEL}
        --tokenizer {SMALL_MODEL} --dataset-name sharegpt --dataset-path prompts.json
        --disable-shuffle --sharegpt-output-len {TOKENS} --num-prompts {REQUESTS} --temperature 0
        --max-concurrency {concurrency} --disable-tqdm --save-result --result-filename result.json
    """.split()
    argv = [vllm.program, "bench", "serve"]
    argv += [folder / flag if flag.endswith(".json") else flag for flag in flags]
    _, cost = run_counted(argv, folder, env=os.environ | vllm.environment)
    result = json.loads((folder / "result.json").read_text())
    if result["completed"] != REQUESTS:
        raise RuntimeError(f"vllm bench serve completed {result['completed']} of {REQUESTS}")
    return result, cost


def list_rows():
    """What was measured, jetspec's figure, vLLM's, and the least and most for their ratio."""
    vllm = ensure_vllm()
    profile = {"step_ms": STEP_MS, "batch_cost": 0}
    with tempfile.TemporaryDirectory() as name, run_simulator(profile=profile) as server:
        runs, ours = run_jetspec(server.url, Path(name))
        others = [run_vllm(vllm, server.url, run["concurrency"], Path(name)) for run in runs]
    for run, (result, _) in zip(runs, others, strict=True):
        at = f"at concurrency {run['concurrency']}"
        yield f"tok/s {at}", run["throughput_tok_s"], result["output_throughput"], 0.98, 1.02
        yield f"TPOT p50 {at}, ms", run["tpot_ms_p50"], result["median_tpot_ms"], 0.98, 1.02
    yield "client CPU, s", ours.cpu_seconds, sum(cost.cpu_seconds for _, cost in others), 0, 0.1
    yield "peak memory, MiB", ours.peak_mib, max(cost.peak_mib for _, cost in others), 0, 0.1


def main():
    rows = list(list_rows())
    print(f"Simulated server, {STEP_MS} ms a step, {REQUESTS} requests of {TOKENS} tokens a level")
    print(f"{'':32}{'jetspec':>9}{'vllm':>9}{'ratio':>8}  target")
    missed = False
    for label, ours, theirs, least, most in rows:
        miss = not least <= ours / theirs <= most
        missed |= miss
        target = f"{least} to {most}" if least else f"<= {most}"
        print(f"{label:32}{ours:9.2f}{theirs:9.2f}{ours / theirs:8.3f}  {target}{' MISSED' * miss}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
