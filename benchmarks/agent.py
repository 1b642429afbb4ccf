"""What the agent itself costs: memory, CPU and writes at rest, growth, outage, and start-up time.

It runs as the shipped unit under a real systemd, in a container, beside the simulated vLLM. Run
it as root: `python -m benchmarks.agent [PART ...]`. `outage` and `status` need an idle machine.

Each part has a container of its own, with the code compiled as the package compiles it. It exits 1
on a missed target.

    idle    A trial of eagle3 is kept, and the agent is left for three minutes at the default
            watch_interval. Memory is the highest Rss, shared libraries included. CPU includes the
            agent's children, and not systemd's work in answering them. Writes are the changed
            files on the container's disk, and the agent's lines in the journal; vLLM's own log
            of the probe is not counted.
    growth  200 edits each open a run that ends on the remembered verdict. Then 1,000 prompts are
            replaced by 10,000, and those by four images of 1.4 MB; a whole run follows each time.
    outage  Three starts fail. The figure runs from the end of one vLLM process to the start of
            the next, by the journal's clock. Dropping caches and waiting for memory take no time
            here, as they would on a board.
    status  The medians of 50 alternating starts of the command and of a bare Python. Then ten
            saves by rename, each timed until its hash is in the status.
"""

import argparse
import hashlib
import json
import os
import random
import shutil
import statistics
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass

import tomli_w

from benchmarks import frames
from jetspec.config.model import Verify
from jetspec.host.history import MOST_RECORDS
from tests.harness.agent import CONFIG, ensure_libraries, install_simulator, install_source
from tests.harness.box import Box
from tests.harness.tiers import REPO
from tests.systemd.rig import NGRAM, Rig, render_unit

LIBRARY = "/usr/lib/jetspec"
STATE = "/var/lib/jetspec"
PROMPTS = "/etc/jetspec/prompts.jsonl"
EAGLE3 = {**NGRAM, "method": "eagle3", "model": "example/head"}
USUAL_PROMPTS = 1000
WATCH_INTERVAL = Verify().watch_interval
IDLE_SECONDS = 3 * WATCH_INTERVAL
RECONCILES = 200
MOST_MIB = 64
FLAT_MIB = 1
SAVES = 10
STARTS = 50

STARTED = "39f53479d3a045ac8e11786248231fbf"
STOPPED = "9d1aaa27d60140bd96365438aad20286"
EXITED = "98e322203f7a4ed290d09fe03c09fe15"

TIME_STARTS = """
import json, subprocess, sys, time
def run(argv):
    began = time.perf_counter()
    subprocess.run(argv, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began
commands = (["/usr/bin/jetspec", "status", "--json"], ["/usr/bin/python3", "-c", "pass"])
print(json.dumps([[run(argv) for argv in commands] for _ in range(int(sys.argv[1]))]))
"""


@dataclass(frozen=True)
class Row:
    label: str
    figure: float
    most: float | None = None

    @property
    def missed(self):
        return self.most is not None and self.figure > self.most


@contextmanager
def open_rig():
    """Copied and compiled, as the package does it: compiling at each start costs megabytes."""
    with Box() as box:
        install_source(box)
        install_simulator(box)
        box.boot().run("umount", "--recursive", LIBRARY)
        copy = {"ignore": shutil.ignore_patterns("__pycache__"), "dirs_exist_ok": True}
        shutil.copytree(ensure_libraries(), box.path(LIBRARY), **copy)
        shutil.copytree(REPO / "agent/jetspec", box.path(f"{LIBRARY}/jetspec"), **copy)
        for compiled in box.path(f"{LIBRARY}/tomli").glob("*.so"):
            compiled.unlink()  # The package has the pure form.
        box.run("python3", "-m", "compileall", "-q", LIBRARY)
        # As on a board once vLLM has let go of its memory, so that no start waits for it.
        yield Rig(box, available_gib=56)


def ask(**tables):
    """Speculation, at the default watch interval."""
    verify = {"watch_interval": WATCH_INTERVAL}
    return {"speculation": NGRAM, "verify": verify, "workload": {"output_tokens": 16}, **tables}


def expect(status, reason):
    if status["reason"] != reason:
        raise RuntimeError(f"expected {reason}, got {status['reason']}: {status['message']}")
    return status


def read_resident_mib(box):
    text = box.read(f"/proc/{box.show('jetspec', 'MainPID')}/smaps_rollup")
    return int(text.partition("Rss:")[2].split()[0]) / 1024


def read_cpu_seconds(box):
    """User and system time, its own and that of every child that it has run."""
    stat = box.read(f"/proc/{box.show('jetspec', 'MainPID')}/stat").rpartition(") ")[2].split()
    return sum(map(int, stat[11:15])) / os.sysconf("SC_CLK_TCK")


def list_changed(box, since_ns):
    """On the box's disk, which /run is not. The journal is counted apart, by who wrote to it."""
    return [
        path
        for folder, folders, files in os.walk(box.root)
        for path in (f"{folder}/{name}" for name in (*folders, *files))
        if os.lstat(path).st_ctime_ns > since_ns and "/var/log/journal" not in path
    ]


def read_journal(box, *matches):
    lines = box.run("journalctl", "--output=json", *matches).stdout.splitlines()
    return [json.loads(line) for line in lines]


def measure_idle(rig):
    box = rig.box
    # The draft is looked up over HTTPS, as on a device, though no hub answers in the box.
    hub = f"Environment=HF_ENDPOINT=https://127.0.0.1:9 SSL_CERT_FILE={LIBRARY}/certifi/cacert.pem"
    expect(rig.start(render_unit(service=hub), **ask(speculation=EAGLE3)), "Passed")
    resident = [read_resident_mib(box)]
    time.sleep(2)
    said, cpu = len(read_journal(box, "--unit=jetspec")), read_cpu_seconds(box)
    began = time.time_ns()
    while time.time_ns() - began < IDLE_SECONDS * 1e9:
        time.sleep(5)
        resident.append(read_resident_mib(box))
    share = (read_cpu_seconds(box) - cpu) / ((time.time_ns() - began) / 1e9)
    status = expect(rig.read_status(), "Passed")
    if time.time() - status["updated_at_unix"] > 30:
        raise RuntimeError("the agent has stopped writing its status")
    yield Row("settled: resident, MiB", max(resident), MOST_MIB)
    yield Row("settled: CPU with children, % of one core", 100 * share, 0.3)
    yield Row("settled: files changed outside /run", len(list_changed(box, began)), 0)
    yield Row("settled: journal lines", len(read_journal(box, "--unit=jetspec")) - said, 0)


def write_prompts(box, count):
    """About 1 kB each."""
    draw = random.Random(count)
    words = [f"word{n}" for n in range(1000)]
    lines = (json.dumps({"prompt": " ".join(draw.choices(words, k=128))}) for _ in range(count))
    box.write(PROMPTS, "\n".join(lines))


def save(rig, tables):
    text = tomli_w.dumps(tables)
    rig.box.write(CONFIG, text)
    return lambda status: status["config"]["sha256"] == hashlib.sha256(text.encode()).hexdigest()


def wait_for_next_run(rig, last):
    status = rig.wait_for(lambda s: s["run"]["id"] > last["run"]["id"], phase="settled")
    return expect(status, "Passed")


def measure_growth(rig):
    box, workload = rig.box, {"output_tokens": 16, "prompts": PROMPTS}
    write_prompts(box, USUAL_PROMPTS)
    first = expect(rig.start(profile={"vision": True}, **ask(workload=workload)), "Passed")
    before = read_resident_mib(box)
    for turn in range(1, RECONCILES + 1):
        # A change of meaning, so a run and a record each; the verdict is remembered.
        is_read = save(rig, ask(workload=workload, memory={"min_free_gib": 2 + turn / 1000}))
        rig.systemctl("reload", "jetspec")
        last = expect(rig.wait_for(is_read, phase="settled"), "Passed")
    if last["run"]["id"] - first["run"]["id"] != RECONCILES:
        raise RuntimeError(f"{RECONCILES} edits ended on run {last['run']['id']}")
    after = read_resident_mib(box)
    files = [path for path in box.path(STATE).rglob("*") if path.is_file()]
    yield Row(f"{RECONCILES} reconciles: resident, MiB", after, MOST_MIB)
    yield Row(f"{RECONCILES} reconciles: growth, MiB", after - before, FLAT_MIB)
    records = sum(path.parent.name == "runs" for path in files)
    yield Row(f"{RECONCILES} reconciles: records of runs", records, MOST_RECORDS)
    size = sum(path.stat().st_size for path in files) / 1024
    yield Row(f"{RECONCILES} reconciles: state folder, KiB", size, 1024)
    write_prompts(box, 10 * USUAL_PROMPTS)
    last = wait_for_next_run(rig, last)
    large = read_resident_mib(box)
    yield Row("ten times the prompts: resident, MiB", large, MOST_MIB)
    yield Row("ten times the prompts: growth, MiB", large - after, FLAT_MIB)
    box.write(PROMPTS, frames.write_prompts(4))
    wait_for_next_run(rig, last)
    yield Row("four camera frames as prompts: resident, MiB", read_resident_mib(box), MOST_MIB)


def list_gaps(box):
    """Seconds from each end of a vLLM process to the start of the next, by systemd's journal."""
    gaps, ended = [], None
    for entry in read_journal(box, "UNIT=vllm.service"):
        kind, at = entry.get("MESSAGE_ID"), int(entry["__MONOTONIC_TIMESTAMP"]) / 1e6
        if kind in (STOPPED, EXITED) and ended is None:
            ended = at
        elif kind == STARTED and ended is not None:
            gaps.append(at - ended)
            ended = None
    return gaps


def measure_outage(rig):
    faults = [{"kind": "invalid_config", "when": "speculating"}]
    expect(rig.start(profile={"faults": faults}, **ask(speculation={})), "Observing")
    for depth in (2, 3, 4):
        status = rig.apply(**ask(speculation={**NGRAM, "num_speculative_tokens": depth}))
        expect(status, "ConfigRejected")
    gaps = list_gaps(rig.box)
    if len(gaps) != 6:
        raise RuntimeError(f"three failed trials left {len(gaps)} restarts in the journal")
    yield Row("outage: a trial's start, worst of 3, s", max(gaps[0::2]), 2)
    yield Row("outage: going back after a failed start, worst of 3, s", max(gaps[1::2]), 2)


def measure_status(rig):
    expect(rig.start(**ask()), "Passed")
    pairs = json.loads(rig.box.run("python3", "-c", TIME_STARTS, STARTS).stdout)
    ours, bare = map(statistics.median, zip(*pairs, strict=True))
    yield Row("status --json, ms", 1000 * ours, 300)
    yield Row("python3 -c pass, ms", 1000 * bare)
    waits = []
    for turn in range(1, SAVES + 1):
        began, is_read = time.monotonic(), save(rig, ask(memory={"min_free_gib": 2 + turn / 100}))
        rig.wait_for(is_read)
        waits.append(time.monotonic() - began)
        rig.wait_for(is_read, phase="settled")
    yield Row(f"from a save to its sha256 in status, worst of {SAVES}, s", max(waits), 2)


PARTS = {
    "idle": measure_idle,
    "growth": measure_growth,
    "outage": measure_outage,
    "status": measure_status,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    names = parser.parse_args().parts or list(PARTS)
    if unknown := [name for name in names if name not in PARTS]:
        parser.error(f"there is no part named {unknown[0]}; choose from {', '.join(PARTS)}")
    print(f"{'The real agent, a simulated vLLM':58}{'figure':>8}  target")
    missed = False
    for name in names:
        with open_rig() as rig:
            for row in PARTS[name](rig):
                missed |= row.missed
                target = "" if row.most is None else f"<= {row.most:g}{' MISSED' * row.missed}"
                print(f"{row.label:58}{round(row.figure, 3):8.4g}  {target}", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
