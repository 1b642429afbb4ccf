"""The other end of the loop, in virtual time: systemd, its generator, drop-ins and a vLLM."""

from dataclasses import dataclass, replace

from jetspec.core.facts import Deployment, Failure, Probe, ServerFacts
from jetspec.core.state.effects import (
    Reload,
    RemovePreparation,
    Restamp,
    Restart,
    SetKept,
    SetOverride,
)
from jetspec.core.state.observation import Ending, KeptFile, Stamp, UnitView
from jetspec.core.unit.converger import needs_restart
from jetspec.core.usage import Usage
from jetspec.core.verdict.measurement import Measurement, RunSummary
from jetspec.reasons import Finding, Reason
from jetspec.tuning import Tuning

START_SECONDS = 200
RESTART_SECONDS = 5
DEFAULT_SHARE = 0.9

START_FAILURES = {
    "too_high": Failure(Finding(Reason.OUT_OF_MEMORY, "too high", "Free memory."), "lower"),
    "too_low": Failure(Finding(Reason.OUT_OF_MEMORY, "too low", "Raise it."), "raise"),
    "profiling": Failure(Finding(Reason.OUT_OF_MEMORY, "moved", "Keep still."), "again"),
    "rejected": Failure(Finding(Reason.CONFIG_REJECTED, "rejected", "Upgrade.")),
    "no_quantized_head": Failure(
        Finding(Reason.CONFIG_REJECTED, "rejected", "Upgrade."), line="The lm_head copy needs bf16"
    ),
    "crashes_at_start": Failure(Finding(Reason.CRASHED, "crashed", "Read the log.")),
    "no_draft": Failure(Finding(Reason.DRAFT_UNAVAILABLE, "no draft", "Check it.")),
}
CRASH = Failure(Finding(Reason.CRASHED, "crashed", "Read the log."), line="RuntimeError")
# Speed at concurrency 1, and at 8.
SPEEDS = {
    "plain": (1.0, 1.0),
    "fast": (1.6, 1.1),
    "faster": (4.2, 1.5),
    "marginal": (1.2, 1.0),
    "slow": (0.8, 0.8),
    "overloaded": (1.6, 0.6),
}
# By workload.output_tokens. Speculation loses on the second; the third is nearly all prefill.
WORKLOADS = {128: "usual", 64: "hard to draft", 8: "prefill", 256: "usual"}
MOODS = ("queue full", "no metrics", "asleep", "new key", "foreign")
FATES = (*SPEEDS, *START_FAILURES, "deeper", "crashes", "hangs", "never_ready", "ignored")


def count_accepted(depth):
    accepted = tuple(round(1000 * 0.92**n) for n in range(1, depth + 1))
    return Usage(
        drafts=1000,
        draft_tokens=1000 * depth,
        accepted_tokens=sum(accepted),
        accepted_per_position=accepted,
        generated_tokens=1000 + sum(accepted),
        requests=12,
    )


@dataclass
class Process:
    invocation: str
    tuning: Tuning
    stamp: Stamp | None
    files: int
    fate: str
    started_at: float
    version: str
    died_at: float | None = None
    final: bool = False


class World:
    def __init__(self, fates=None, own=None, restarts_itself=False):
        """`fates` maps a draft or a method to what becomes of it, or is a function of a tuning."""
        self.fates, self.own = fates or {}, own or Tuning(None, 0.8)
        self.restarts_itself = restarts_itself
        self.now, self.boot, self.version = 0.0, 0, "0.32.0"
        self.model, self.runtime, self.fixed_kv_cache = "example/model", "native", False
        self.ngram_ceiling, self.batch_limit_helps = None, True
        self.shown = {}
        """What the server says of itself, where that is not what it was told."""
        self.speed, self.workload = 1.0, "usual"
        """The machine's speed, and one of WORKLOADS."""
        self.files = self.loaded_files = 0
        self.environment = ""
        self.kept = self.override = None
        self.loaded = self.kept_own = None
        self.damaged = False
        """The kept drop-in has lost its record, and systemd still has it loaded."""
        self.prepared = self.dirty = self.stopped = self.busy = self.read_only = False
        self.mood = None
        """One of MOODS, until the next start."""
        self.gpu_back_at, self.masked, self.tokens = 0.0, False, 0.0
        self.crowds = True
        """Being busy holds a measurement up."""
        self.process = self.ending = None
        self.starts = []
        self.start()
        self.advance(START_SECONDS)

    def __repr__(self):
        return f"World({self.fates}, {self.own}, {self.restarts_itself}) of {self.model}"

    # The service.

    def find_fate(self, tuning):
        if callable(self.fates):
            return self.fates(tuning)
        key = (tuning.model or tuning.method) if tuning.speculative else tuning.share
        return self.fates.get(key, "fast" if tuning.speculative else "plain")

    def start(self):
        if self.is_up():
            self.ending = Ending(self.process.invocation, True, CRASH)
        tuning, stamp = self.loaded or (self.own, None)
        self.starts.append(tuning)
        name, fate = f"run-{len(self.starts)}", self.find_fate(tuning)
        fate, self.mood = "no_gpu" if self.now < self.gpu_back_at else fate, None
        self.process = Process(name, tuning, stamp, self.loaded_files, fate, self.now, self.version)
        self.stopped = False

    def stop(self):
        if self.is_up():
            self.ending = Ending(self.process.invocation, True, CRASH)
        self.stopped = True

    def crash(self, failure=CRASH):
        if self.is_up():
            self.process.died_at = self.now
            self.process.final = bool(self.loaded) and self.loaded[1].kind == "trial"
            self.ending = Ending(self.process.invocation, False, failure)

    def is_up(self):
        return not self.stopped and self.process is not None and self.process.died_at is None

    def is_ready(self):
        silent = self.process.fate in (*START_FAILURES, "never_ready", "no_gpu")
        return self.is_up() and not silent and self.now - self.process.started_at >= START_SECONDS

    def is_making_tokens(self):
        return self.is_ready() and self.process.fate != "hangs" and self.mood != "asleep"

    def would_answer(self):
        """A plain client with the key that jetspec has, given a place in the queue."""
        return self.is_making_tokens() and self.mood not in ("new key", "foreign")

    def pays(self):
        """On live traffic, which this world has none of."""
        return True

    def is_retrying(self):
        """The trial's drop-in turns Restart= off; a death that it covered stays final."""
        return self.restarts_itself and not self.process.final

    def advance(self, seconds):
        self.now += seconds
        process = self.process
        if self.is_up():
            self.tokens += seconds if self.is_making_tokens() else 0
            if process.fate in (*START_FAILURES, "no_gpu") and self.now - process.started_at >= 30:
                self.crash(START_FAILURES.get(process.fate, CRASH))
        elif self.is_retrying() and not (self.stopped or self.masked):
            self.start() if self.now - process.died_at >= RESTART_SECONDS else None

    def reload(self):
        """The generator's part too: a drop-in made from other files is shadowed."""
        self.loaded_files, self.dirty, self.loaded = self.files, False, None
        self.damaged = self.damaged and self.kept is not None
        if self.kept and self.kept[1] == self.files:
            tuning = self.kept[0].tuning
            self.loaded = (tuning, Stamp("kept", tuning.token))
        if self.override and self.override[2] == self.files:
            self.loaded = self.override[:2]

    def restart_as_served(self):
        """jetspec's restarts leave a saved edit out, and the unit then loads it again."""
        saved, self.files = self.files, self.process.files
        self.reload()
        self.start()
        self.files = saved
        self.reload()

    def edit_unit(self, restart):
        self.files += 1
        if restart:
            self.reload()
            self.start()

    def edit_environment(self, share):
        self.own = replace(self.own, share=share)
        self.start()

    def upgrade(self, version):
        """The operator's restart pulls a new vLLM. Returns the count of starts with that one."""
        self.version = version
        self.start()
        return len(self.starts)

    def reboot(self):
        self.boot += 1
        self.override, self.prepared, self.process, self.ending = None, False, None, None
        self.reload()
        self.start()

    # What the adapters would report.

    def find_state(self):
        return "stopped" if self.stopped else "up" if self.is_up() else "dead"

    def is_edited(self):
        return (self.loaded_files if self.stopped else self.process.files) != self.files

    def view(self):
        process, stamp = self.process, self.process.stamp
        # An environment file has changed the unit's own command, which no generator can see.
        masked = bool(self.kept) and self.kept_own != self.own and not self.is_edited()
        outdated = masked and stamp == Stamp("kept", self.kept[0].tuning.token)
        stale = bool(self.kept) and (self.kept[1] != self.files or masked or self.damaged)
        view = UnitView(
            "vllm.service",
            self.find_state(),
            process.invocation,
            self.now - process.started_at,
            self.is_retrying(),
            replace(stamp, kind="trial") if outdated else stamp,
            outdated,
            self.ending,
            str(self.files),
            self.is_edited(),
            KeptFile(self.kept[0], stale) if self.kept else None,
            self.override[1] if self.override else None,
            self.prepared,
            self.dirty,
            self.read_only,
            self.damaged,
        )
        unusable = {"state": "missing", "unusable": "masked", "lingers": self.is_up()}
        return replace(view, **unusable) if self.masked else view

    def describe(self):
        return Deployment(
            f"command-{self.files}-{self.own.share}{self.environment}",
            self.own,
            self.model,
            f"command-{self.files}-{self.own.share}{self.environment}",
            runtime=self.runtime,
            fixed_kv_cache=self.fixed_kv_cache,
        )

    def probe(self, generate):
        process = self.process
        if not self.is_ready():
            return Probe("down")
        if self.mood in ("new key", "foreign"):
            return Probe("refused" if self.mood == "new key" else "foreign", detail="HTTP 4xx")
        tuning = process.tuning
        facts = ServerFacts(
            self.model,
            process.version,
            share=tuning.share or DEFAULT_SHARE,
            speculating=tuning.speculative is not None and process.fate != "ignored",
            # A client is waiting for a server that hangs.
            in_flight=int(self.busy or self.mood == "queue full" or process.fate == "hangs"),
            tokens=self.tokens,
        )
        if self.mood == "no metrics":
            facts = ServerFacts(self.model, process.version)
        facts = replace(facts, **self.shown)
        if self.mood == "asleep" or not generate:
            return Probe(self.mood if self.mood == "asleep" else "healthy", facts)
        if self.mood == "queue full":
            return Probe("full", facts)
        return Probe("stuck" if process.fate == "hangs" else "serving", facts)

    def find_speeds(self, tuning, fate=None):
        """The true speed-up of a command on this workload, at concurrency 1 and at 8."""
        fate = fate or self.find_fate(tuning)
        if tuning.speculative and self.workload != "usual":
            return (1.02, 1.0) if self.workload == "prefill" else SPEEDS["slow"]
        alone, loaded = SPEEDS.get(fate, SPEEDS["plain"])
        if fate == "overloaded" and "num_speculative_tokens_per_batch_size" in tuning.speculative:
            loaded = 1.0 if self.batch_limit_helps else loaded
        if fate == "deeper":
            alone = count_accepted(tuning.depth).generated_tokens / 1000 / (1 + 0.08 * tuning.depth)
        return alone, loaded

    def measure(self, work):
        """A measurement, or None if the server dies of it."""
        tuning, fate = self.process.tuning, self.process.fate
        if fate == "crashes":
            self.crash()
            return None
        alone, loaded = (self.speed * each for each in self.find_speeds(tuning, fate))
        searched = fate == "deeper" and self.workload == "usual"
        ttft = 90 / self.speed
        runs = tuple(
            RunSummary(level, 20 * level * speed, 50 / speed, ttft, ttft, 50, 60, 6500 / speed)
            for level, speed in ((1, alone), (8, loaded))
        )
        fraction = 0.9 if self.workload == "prefill" else 0.002
        return Measurement(
            runs,
            120,
            count_accepted(tuning.depth) if searched else None,
            fraction,
            self.ngram_ceiling,
        )

    # What the adapters would do.

    def apply(self, effect):
        match effect:
            case SetKept(kept):
                self.kept, self.kept_own = (kept, self.files) if kept else None, self.own
            case SetOverride(tuning, kind):
                self.override = (tuning, Stamp(kind, tuning.token), self.files) if tuning else None
            case Restamp(kind):
                self.process.stamp = replace(self.process.stamp, kind=kind)
            case RemovePreparation():
                self.prepared = False
            case Reload():
                self.reload()
            case Restart():
                self.prepared = True
                self.restart_as_served()
        self.dirty |= isinstance(effect, SetKept | SetOverride | RemovePreparation)

    def recover(self):
        trials = [self.override and self.override[1], self.loaded and self.loaded[1]]
        had_trial = any(stamp and stamp.kind == "trial" for stamp in trials)
        if had_trial:
            self.override = self.override if self.override and trials[0].kind == "kept" else None
        if had_trial or (self.loaded and not self.kept):
            self.reload()
        kept = self.kept[0].tuning.token if self.kept else None
        if needs_restart(self.find_state(), self.process.stamp, kept, had_trial):
            self.restart_as_served()
        elif self.process.stamp and self.is_up():
            self.apply(Restamp("kept"))
