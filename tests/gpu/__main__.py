"""Run jetspec's daemon against a CUDA vLLM with toy models, and check it with a plain client."""

import argparse
import json
import multiprocessing
import os
import random
import signal
import socket
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

from tests.gpu.cases import CASES, SURVEYS
from tests.gpu.checks import check_case
from tests.gpu.report import write_report
from tests.gpu.rig import Rig
from tests.gpu.stages import GpuStage, SimulatedStage
from tests.gpu.turns import Turns
from tests.harness.tiers import TierUnavailable

ALL = CASES | SURVEYS
PORTS = range(20000, 32000, 50)


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"names, or their beginnings: {', '.join(ALL)}")
    parser.add_argument("--python", help="the Python that has vLLM; else that of vllm on PATH")
    parser.add_argument(
        "--output", type=Path, default=Path("build/gpu"), help="for each run's files"
    )
    parser.add_argument("--side-by-side", type=int, help="servers at once; else as many as fit")
    parser.add_argument("--seconds", type=float, default=4 * 3600, help="when to give up")
    parser.add_argument("--rehearse", action="store_true", help="use the simulator, and no GPU")
    args = parser.parse_args()
    if unknown := [e for e in args.cases if not any(name.startswith(e) for name in ALL)]:
        parser.error(f"there is no case named {unknown[0]}")
    if args.side_by_side is not None and args.side_by_side < 1:
        parser.error("--side-by-side must be at least 1")
    wanted = (*args.cases, *(["sweep"] if any(map("search".startswith, args.cases)) else []))
    args.cases = [name for name in ALL if name.startswith(wanted)] or list(CASES)
    return args


def list_free_ports():
    """Yield the first port of a range for each case, below those that the kernel hands out.

    vLLM picks its inner ports some time before it binds them, so two starts could pick the same.
    """
    for port in random.sample(PORTS, len(PORTS)):
        with suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            yield port


def play_case(stage, folder, port, seconds):
    """Play one case, in a process of its own, since the daemon needs the main thread."""
    os.setsid()
    os.dup2(os.open(folder / "journal.log", os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
    case = ALL[folder.name]
    rig = Rig(stage, folder, Turns(stage.folder, seconds / 5), port, **case.server)
    try:
        case.play(rig)
        rig.record["finished"] = True
        rig.say("finished")
    except Exception as error:
        rig.record["error"] = f"It ended with {type(error).__name__}; see its logs."
        rig.say(traceback.format_exc())
    finally:
        rig.close()


def play_cases(stage, folders, side_by_side, seconds):
    waiting, running, deadline = list(folders), {}, stage.began + seconds
    ports = list_free_ports()
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < side_by_side:
                folder = waiting.pop(0)
                folder.mkdir()
                fork = multiprocessing.get_context("fork")
                process = fork.Process(target=play_case, args=(stage, folder, next(ports), seconds))
                process.start()
                running[process.sentinel] = process, folder
            for ended in wait(running, deadline - time.monotonic()):
                end_case(*running.pop(ended))
    except KeyboardInterrupt:
        print("Interrupted.")
    finally:
        for process, folder in running.values():
            end_case(process, folder)


def end_case(process, folder):
    process.kill()
    process.join()
    with suppress(FileNotFoundError, ProcessLookupError):
        os.killpg(int((folder / "server.pid").read_text()), signal.SIGKILL)


def read_record(folder):
    path = folder / "record.json"
    return json.loads(path.read_text()) if path.exists() else {}


def main():
    args = parse_arguments()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="jetspec-gpu-", ignore_cleanup_errors=True) as name:
        try:
            stage = (
                SimulatedStage(Path(name)) if args.rehearse else GpuStage(Path(name), args.python)
            )
        except TierUnavailable as missing:
            sys.exit(str(missing))
        output = args.output.resolve() / time.strftime("%Y%m%d-%H%M%S")
        output.mkdir(parents=True)
        folders = [output / case for case in args.cases]
        side_by_side = args.side_by_side or stage.count_side_by_side()
        print(f"{len(folders)} cases, {side_by_side} at a time, on {stage.machine}", flush=True)
        play_cases(stage, folders, side_by_side, args.seconds)
    records = {folder.name: read_record(folder) for folder in folders}
    checks = {case: check_case(case, records) for case in records}
    report = write_report(stage.machine, records, checks, time.monotonic() - stage.began)
    (output / "report.md").write_text(report)
    print(f"\n{report}\nThe report is {output / 'report.md'}, beside each case's logs.")
    sys.exit(not all(check.holds for case in checks.values() for check in case))


if __name__ == "__main__":
    main()
