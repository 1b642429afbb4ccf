"""Kills and power cuts in every phase, under a real systemd: `python -m benchmarks.chaos`.

It needs root. The server is the simulator. Candidates of depth 4 are always unsound, so none may
be left in force; one of depth 3 may be, once the history says that it passed. The agent is kept
down after each blow, so that the first check shows what the device does without it.

It exits 1 if a check fails, or a death is noticed too late.

Each round waits for a phase and then for a random moment. It is clean if the running and the loaded
command are both proven, with the agent down and again once it has settled; if the state is whole;
and if status.json, read about every 10 ms, always parsed.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from tests.harness.agent import STATUS, install_simulator, install_source
from tests.harness.box import Box, wait_until
from tests.systemd.rig import KEPT, TRIAL, read_tuning, render_unit
from tests.systemd.scenes import ALWAYS, OWN, STATE, Scene, name_trial, on_trial

PHASES = ("baseline", "draining", "restarting", "measuring", "keeping", "reverting", "settled")
KINDS = ("kill", "cut")
NOTICE_TARGET_SECONDS = 5.0
# The longest wait between seeing a phase and striking, which spreads the blows over its steps.
SPREAD_SECONDS = {"baseline": 0.5, "draining": 0.2, "restarting": 0.4, "measuring": 0.3}
SPREAD_SECONDS |= {"keeping": 0.05, "reverting": 0.3, "settled": 0.5}
SETTINGS = {"verify": {"watch_interval": 60, "load_concurrency": 2}}


@dataclass(frozen=True)
class Round:
    phase: str
    kind: str
    delay: float
    with_kept: bool
    """The kept command is jetspec's, and not the unit's own."""


@dataclass(frozen=True)
class Result:
    round: Round
    problem: str | None


def plan_rounds(count, seed):
    chance = random.Random(seed)
    # Seven phases against two kinds: any fourteen in a row are all different.
    first, rounds = chance.randrange(14), []
    for n in range(first, first + count):
        phase = PHASES[n % len(PHASES)]
        needs_kept = phase in ("draining", "keeping")
        with_kept = needs_kept or (phase != "baseline" and chance.random() < 0.8)
        delay = chance.uniform(0, SPREAD_SECONDS[phase])
        rounds.append(Round(phase, KINDS[n % len(KINDS)], delay, with_kept))
    chance.shuffle(rounds)
    return sorted(rounds, key=lambda each: each.with_kept)


class StatusReader(threading.Thread):
    """Reads status.json a hundred times a second, from its first appearance in each boot."""

    def __init__(self, box):
        super().__init__(daemon=True)
        self.box, self.reads, self.unreadable = box, 0, 0
        self._lock, self._done, self._seen = threading.Lock(), threading.Event(), False

    def run(self):
        while not self._done.wait(0.01):
            with self._lock:
                try:
                    json.loads(self.box.read(STATUS))["reason"]
                    self.reads, self._seen = self.reads + 1, True
                except FileNotFoundError:
                    self.unreadable += self._seen
                except (OSError, ValueError, KeyError):
                    self.unreadable += 1

    @contextmanager
    def power_off(self):
        with self._lock:
            yield
            self._seen = False

    def stop(self):
        self._done.set()
        self.join()


class Device:
    def __init__(self, box):
        self.box, self.scene, self.reader = box, Scene(box), StatusReader(box)
        self.good = OWN
        box.write("/etc/systemd/system/jetspec.service.d/down.conf", "[Service]\nRestart=no\n")
        self.scene.start(render_unit(service=ALWAYS), **SETTINGS)
        self.scene.systemctl("disable", "jetspec")
        self.reader.start()

    def time_death(self, pause):
        """Seconds from a SIGKILL of vLLM to a status that says so, with the agent asleep."""
        self.scene.set_profile(start_seconds=1)
        self.scene.wait_for(phase="settled", serving=1)
        with self._aim("vllm") as strike:
            time.sleep(pause)
            began = time.monotonic()
            strike()
            self._await(lambda status: status["reason"] == "NotServing")
            seconds = time.monotonic() - began
        self.scene.wait_for(phase="settled", serving=1)
        return seconds

    def play(self, round):
        try:
            if round.with_kept and self.good == OWN:
                self._keep_first()
            unreadable = self.reader.unreadable
            self._strike(round)
            self._check()
            self.scene.systemctl("start", "jetspec")
            status = self.scene.wait_for(
                lambda s: s["observed_at_unix"] > self._struck_at, phase="settled", serving=1
            )
            self._check()
            assert status["health"] < 2, status["message"]
            assert not self.box.exists(f"{STATE}.corrupt"), "the state was damaged"
            assert self.reader.unreadable == unreadable, "status.json was unreadable"
            if self._read_state()["boots_lost"]:
                # An orderly stop clears the count; a second lost boot would end the kept command.
                self.scene.systemctl("restart", "jetspec")
        except (AssertionError, TimeoutError) as error:
            print(f"{round}: {error}\n{self.box.journal('jetspec', lines=30)}", file=sys.stderr)
            self.scene.systemctl("start", "jetspec", check=False)
            self.good = OWN  # The next round keeps a command afresh.
            return Result(round, str(error))
        return Result(round, None)

    def _keep_first(self):
        status = self.scene.settle(speculation=self.scene.make_candidate(3), **SETTINGS)
        assert status["reason"] == "Passed", status["message"]
        self.good = self._find_proven()

    def _strike(self, round):
        scene, phase = self.scene, round.phase
        # Slow enough that a phase outlasts the wait before its blow.
        slow = 0.4 if phase in ("restarting", "reverting") else 0
        fault = "garble" if phase in ("measuring", "restarting") else "invalid_config"
        scene.set_profile(faults=[on_trial(fault)], stop_seconds=slow)
        candidate = scene.make_candidate(3 if phase == "keeping" else 4)
        with ExitStack() as stack:
            kill = stack.enter_context(self._aim("jetspec"))
            if phase == "draining":
                stack.enter_context(scene.hold_request())
            if phase != "settled":
                kept, run = self._read_state()["kept"], self._read_state()["runs"]
                scene.ask(speculation=candidate, service={"drain_timeout": 0.3}, **SETTINGS)
            if phase == "keeping":
                wait_until(lambda: self._read_state()["kept"] != kept, 120, "a pass", 0.003)
            elif phase != "settled":
                self._await(lambda s: s["run"]["id"] > run and name_phase(s) == phase)
            time.sleep(round.delay)
            if round.kind == "kill":
                kill()
                wait_until(lambda: self.box.show("jetspec", "ActiveState") == "failed")
            else:
                with self.reader.power_off():
                    self.box.cut()
                    starts = len(scene.list_starts())
                    self.box.boot()
                wait_until(lambda: scene.list_starts()[starts:], what="vLLM to start")
                booted = read_tuning(scene.list_starts()[starts])
                assert booted in (self.good, self._find_proven()), f"it booted into {booted}"
        self._struck_at = time.time()
        scene.set_profile(faults=[on_trial("invalid_config")])

    def _check(self):
        """What runs, and what would run after a restart, are both proven."""
        proven = (self.good, self._find_proven())

        def find_running():
            return not self.box.show("vllm", "Job") and self.scene.read_process()

        running = wait_until(find_running, what="vLLM to run")
        assert running in proven, f"{running} was left running"
        assert not self.box.exists(TRIAL), "the trial's drop-in was left"
        assert self.box.exists(KEPT) or self.good == OWN, "the kept drop-in was lost"
        flags = ("--json=short", "get-property", "org.freedesktop.systemd1")
        unit = ("/org/freedesktop/systemd1/unit/vllm_2eservice", "org.freedesktop.systemd1.Service")
        lines = json.loads(self.box.run("busctl", *flags, *unit, "ExecStart").stdout)["data"]
        assert read_tuning(lines[0][1]) in proven, f"{lines[0][1]} was left loaded"
        if self.box.show("jetspec", "ActiveState") == "active":
            assert running == proven[1], f"{running} runs, though {proven[1]} passed since"
            self.good = running

    def _find_proven(self):
        """The latest command that passed, by the records of the runs."""
        for path in sorted(self.box.path("/var/lib/jetspec/runs").glob("*.json"), reverse=True):
            attempts = json.loads(path.read_text())["attempts"]
            # If the machine's speed has changed, the command that ran before passes again too.
            if passed := [each for each in attempts if each["reason"] == "Passed"]:
                newest = max(passed, key=lambda a: a["speculative_config"]["prompt_lookup_max"])
                assert all(a["speculative_config"]["num_speculative_tokens"] == 3 for a in passed)
                return newest["speculative_config"], newest["gpu_memory_utilization"]
        return self.good

    def _read_state(self):
        return json.loads(self.box.read(STATE))["data"]

    def _await(self, accept):
        wait_until(lambda: accept(json.loads(self.box.read(STATUS))), 90, "the phase", 0.01)

    @contextmanager
    def _aim(self, unit):
        """A shell that is ready to kill, since starting one takes longer than some phases last."""
        script = f"read go && kill -KILL {int(self.box.show(unit, 'MainPID')) or 'none'}"
        command = self.box.command("sh", "-c", script)
        with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as shell:
            yield lambda: shell.communicate(b"\n")


def name_phase(status):
    if status["reason"] == "Measuring":
        return "baseline" if name_trial(status) == "baseline" else "measuring"
    return "draining" if status["reason"] == "Busy" else status["phase"]


def run_box(rounds, deaths, seed):
    """Returns the results, the seconds that each death took to notice, and the status's reads."""
    with Box() as box:
        install_source(box)
        install_simulator(box)
        device, chance = Device(box.boot()), random.Random(seed)
        try:
            notices = [device.time_death(chance.uniform(1, 2)) for _ in range(deaths)]
            results = []
            for round in rounds:
                results.append(device.play(round))
                print(f"{round.phase} {round.kind}: {results[-1].problem or 'ok'}", file=sys.stderr)
        finally:
            with suppress(RuntimeError):
                device.reader.stop()
    return results, notices, device.reader.reads


def print_table(results):
    played = Counter((each.round.phase, each.round.kind) for each in results)
    clean = Counter((each.round.phase, each.round.kind) for each in results if not each.problem)
    print("| phase | agent killed: clean / rounds | power cut: clean / rounds |")
    print("| --- | --- | --- |")
    for phase in PHASES:
        cells = [f"{clean[phase, kind]} / {played[phase, kind]}" for kind in KINDS]
        print("|", " | ".join([phase, *cells]), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100, help="kills and cuts in all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--boxes", type=int, default=2, help="containers at a time")
    parser.add_argument("--deaths", type=int, default=5, help="deaths of vLLM to time in each")
    args = parser.parse_args()
    rounds = plan_rounds(args.count, args.seed)
    with ThreadPoolExecutor(args.boxes) as pool:
        shares = [(rounds[n :: args.boxes], args.deaths, args.seed + n) for n in range(args.boxes)]
        done = list(pool.map(lambda share: run_box(*share), shares))
    results = [result for each in done for result in each[0]]
    notices = [seconds for each in done for seconds in each[1]]
    print_table(results)
    print(f"\nstatus.json was read {sum(each[2] for each in done)} times.")
    if notices:
        print(
            f"{len(notices)} deaths under Restart=always were noticed in a median of "
            f"{statistics.median(notices):.2f} s, and {max(notices):.2f} s at worst "
            f"(target {NOTICE_TARGET_SECONDS:g} s)."
        )
    late = max(notices, default=0) > NOTICE_TARGET_SECONDS
    return int(late or any(result.problem for result in results))


if __name__ == "__main__":
    sys.exit(main())
