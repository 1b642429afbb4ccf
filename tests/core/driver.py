"""The shell's part in virtual time. It runs the real core, and shows each step to the oracle."""

from dataclasses import replace

from jetspec.config.model import Config
from jetspec.core.facts import Device, ModelReport
from jetspec.core.loop import decide
from jetspec.core.state.effects import CheckModels, Fetch
from jetspec.core.state.model import Live, State
from jetspec.core.state.observation import Done, Observation, Probed
from jetspec.host.models.catalogue import read_catalogue
from jetspec.reasons import Finding, Reason
from tests.core.hooks import TURN_SECONDS, Runner
from tests.core.oracle import Oracle
from tests.core.world import WORKLOADS, World

CATALOGUE = read_catalogue()
THOR = Device("thor", "38.2.0", "MAXN", 128.0, 20.0)
FULL = Finding(Reason.STORAGE_FAILED, "The disk is full.", "Free some.")
LOST = Finding(Reason.CRASHED, "the connection was lost", "Read the log.")
MEASURE_SECONDS = 120
STARTS = {Reason.STARTING, Reason.NOT_SERVING}


class Killed(Exception):
    pass


class Driver:
    def __init__(self, world=None, **tables):
        self.world = world or World()
        self.device, self.minute = THOR, 0.0
        self.epoch = 1e9
        self.saved = State()
        self.agents = self.saves = self.effects = 0
        self.retry, self.abort, self.release = "", "", None
        self.disk_full = self.reinstalled = False
        self.kill_at = None
        """(the number of the effect, "unsaved" or "before" or "after")"""
        self.reports, self.configs, self.measured = {}, {}, []
        self.benchmark_problem = self.fetch_problem = None
        self.seen = {}
        """Fields of the observation that the world does not model."""
        self.free_gib = lambda tuning: 20.0
        self.oracle, self.runner = Oracle(self.world), Runner(self.world)
        self.summary = self.decision = None
        self.edit(**tables)
        self.start_agent()

    # The operator, and fate.

    def edit(self, **tables):
        self.config = Config.model_validate(tables)
        self.world.workload = WORKLOADS[self.config.workload.output_tokens]
        self.saves += 1
        self.oracle.note_edit(self.config)

    def ask_retry(self):
        self.retry, self.release = f"retry-{self.world.now}", None
        self.oracle.note_input()

    def start_agent(self):
        self.agents += 1
        self.state = replace(self.saved, live=Live())
        self.probed = self.work = None

    def kill_agent(self, recover=True):
        if recover:
            self.world.recover()
            self.oracle.check_in_force()
        self.start_agent()

    def reinstall(self):
        """Removing the package ends a trial, and takes the drop-ins and the stamp away."""
        world = self.world
        self.kill_agent()
        world.kept = world.override = None
        world.reload()
        if world.is_ready():
            world.process.stamp = None
        self.reinstalled = True

    def cut_power(self):
        self.world.reboot()
        self.runner.reboot()
        self.oracle.note_disturbance()
        self.oracle.check_in_force()
        self.start_agent()

    # The loop.

    def turn(self, most_seconds=61):
        obs = self.last_observation = replace(self.observe(), **self.seen)
        decision = decide(self.state, obs)
        self._die("unsaved", decision)
        self.oracle.check_decision(self.state, decision, obs)
        self.state, self.decision = decision.state, decision
        if not self.disk_full:
            self.saved = decision.state
        self._die("before", decision)
        if decision.effect:
            self.oracle.note_effect(decision, obs)
            self.world.apply(decision.effect)
            self.runner.apply(decision.effect, obs)
            self.oracle.check_durable()
        self._die("after", decision)
        self.effects += decision.effect is not None
        if not self.work or self.work[0] != decision.work:
            self.work = decision.work and (decision.work, self.world.now)
        if look := decision.look:
            self.probed = Probed(look.invocation, self.world.probe(look.generate))
        self.summary = decision.summary
        self.oracle.check_summary(self.summary, decision, obs)
        self.runner.check(decision, self.summary, obs)
        most_seconds = min(most_seconds, TURN_SECONDS) if self.hook_runs() else most_seconds
        hurried = decision.effect or (self.probed and self.probed.probe.state != "down")
        drains = decision.state.live.drain_since is not None
        self.world.advance(0.5 if hurried or (drains and not self.world.busy) else most_seconds)

    def hook_runs(self):
        return self.runner.view.stage in ("asking", "closing")

    def settle(self, turns=400):
        """Until it has been at rest for a few turns; returns the standing."""
        calm = 0
        for _ in range(turns):
            self.turn()
            resting = self.summary.phase in ("settled", "paused", "waiting")
            reason = self.summary.finding.reason
            passing = {*STARTS, Reason.DEFERRED} if self.runner.manner == "allows" else STARTS
            starting = self.summary.phase == "waiting" and reason in passing
            # In any phase, Busy must pass once the traffic has: it is looked at every few seconds.
            freed = reason is Reason.BUSY and not self.world.busy
            calm = calm + 1 if resting and not (starting or freed) else 0
            if calm == 3:
                return self.summary
        raise AssertionError(f"never at rest: {self.summary}")

    def run_until(self, accept, turns=400):
        for _ in range(turns):
            self.turn()
            if accept():
                return
        raise AssertionError(f"it never happened: {self.summary}")

    def _die(self, moment, decision):
        if decision.effect and self.kill_at == (self.effects, moment):
            self.kill_at = None
            raise Killed

    def observe(self):
        world, probed, self.probed = self.world, self.probed, None
        done, reinstalled, self.reinstalled = self._finish_work(), self.reinstalled, False
        return Observation(
            now=world.now,
            now_unix=self.epoch + world.now,
            minute_of_day=(self.minute + world.now / 60) % 1440,
            boot=str(world.boot),
            agent=str(self.agents),
            config=self.config,
            unit=world.view(),
            catalogue=CATALOGUE,
            config_digest=str(self.saves),
            device=replace(self.device, memory_available_gib=self.free_gib(world.process.tuning)),
            deployment=world.describe(),
            blocker=FULL if self.disk_full or world.read_only else None,
            reinstalled=reinstalled,
            hook=self.runner.observe(),
            retry=self.retry,
            abort=self.abort,
            release=self.release,
            probed=probed,
            done=done,
            work_is_busy=world.busy and world.crowds,
        )

    def _finish_work(self):
        if not self.work:
            return None
        (work, since), world = self.work, self.world
        if isinstance(work, CheckModels):
            found = tuple(
                ModelReport(m, self.reports.get(m, "local"), self.configs.get(m))
                for m in work.models
            )
            done = Done(work, reports=found)
        elif isinstance(work, Fetch):
            done = Done(work, self.fetch_problem)
        elif not world.is_up() or world.process.invocation != work.invocation:
            done = Done(work, LOST)
        elif world.now - since < MEASURE_SECONDS or (
            world.busy and world.crowds and world.process.fate != "hangs"
        ):
            return None
        else:
            done = self._measure(work)
        self.work = None
        return done

    def _measure(self, work):
        process = self.world.process
        if self.benchmark_problem:
            return Done(work, self.benchmark_problem)
        if self.world.mood == "asleep":
            return Done(work, Finding(Reason.ASLEEP, "vLLM was put to sleep", "Wake it."))
        if self.world.mood in ("new key", "foreign"):
            return Done(work, Finding(Reason.BENCHMARK_FAILED, "HTTP 4xx", "Check the address."))
        if process.fate == "hangs":
            return Done(work, Finding(Reason.HUNG, "no token", "Read the log."))
        measurement = self.world.measure(work)
        if measurement is None:
            return Done(work, LOST)
        self.measured.append(process.tuning)
        self.oracle.note_measurement(work)
        return Done(work, measurement=measurement)
