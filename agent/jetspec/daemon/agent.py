"""One cycle of the daemon: observe, decide, save the intent, act, and say so."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from jetspec.core.loop import decide
from jetspec.core.state.effects import (
    Announce,
    Conclude,
    Decision,
    Effect,
    Fetch,
    Restart,
    SetKept,
    SetOverride,
    Summary,
)
from jetspec.core.state.model import Live
from jetspec.core.state.observation import Observation
from jetspec.core.unit.activity import runs_kept, transition
from jetspec.core.unit.gate import estimate_start
from jetspec.core.unit.health import find_pause
from jetspec.core.unit.tracking import note_clean_stop
from jetspec.daemon.config_reader import ConfigReader
from jetspec.daemon.downloads import Downloads
from jetspec.daemon.logs import log
from jetspec.daemon.neighbours import Neighbours
from jetspec.daemon.observer import DEFAULTS, Observer
from jetspec.daemon.publisher import Publisher
from jetspec.daemon.state_file import StateFile, explain_storage
from jetspec.daemon.worker import WorkContext, Worker
from jetspec.host.locations import Locations
from jetspec.host.migrations import name_conditions
from jetspec.host.network import check_network
from jetspec.host.requests import Requests
from jetspec.host.service import HookSettings, ServiceManager, UnitReading
from jetspec.host.systemd.manager import SystemdError
from jetspec.reasons import FINAL_PHASES, Finding, Reason, Refusal
from jetspec.report.document import Status

AFTER_ERROR_SECONDS = 1.0

_STOPPED = Finding(Reason.AGENT_STOPPED, "The agent is stopped.", "Run `systemctl start jetspec`.")


class Agent:
    def __init__(
        self, locations: Locations, service: ServiceManager, wake: Callable[[], None]
    ) -> None:
        self._locations, self._service = locations, service
        self._state_file, self._config_reader = StateFile(locations), ConfigReader(locations)
        self._observer, self._publisher = Observer(locations), Publisher(locations)
        self._worker, self._requests = Worker(wake), Requests(locations)
        self._neighbours = Neighbours(locations)
        self._state = self._state_file.load()
        self._downloads = Downloads(locations)
        self._reading: UnitReading | None = None
        self._migrated = False
        self._reinstalled = self._requests.is_reinstalled()
        self._last: tuple[Decision, Observation] | None = None
        self._blocker: Finding | None = None
        self._blocked_until = 0.0
        self._is_polling = False

    def run_cycle(self, reread: bool) -> tuple[Status, float]:
        """Run one cycle. Return the status, and how long to sleep if nothing happens."""
        began, reader = time.time(), self._config_reader
        reader.refresh(time.monotonic(), at_once=reread)
        loaded = reader.loaded or DEFAULTS
        # The unit that we have disturbed is put right before another is taken on.
        stay = self._state.unit and (not self._state.is_resting or reader.loaded is None)
        unit = self._state.unit if stay else loaded.config.service.unit
        # A status that may stand for long must not rest on an earlier look.
        reading = self._service.observe(unit, loaded.config.service.inject, self._is_polling)
        self._reading = reading
        obs, endpoint = self._observer.observe(reading, reader.loaded, reader.api_key)
        obs = replace(
            obs,
            now_unix=began,
            settling=reader.settling,
            reinstalled=self._reinstalled,
            config_digest=reader.digest,
            config_error=reader.error,
            blocker=self._find_blocker(obs),
            hook=self._service.observe_hooks(),
            other_trial=self._neighbours.turn.find_other(),
            probed=self._worker.take_probe(),
            work_is_busy=self._worker.progress.busy,
            done=self._worker.take_result(),
        )
        has_command = obs.unit.state != "missing" and not obs.unit.orphaned
        if obs.has_config and has_command and not self._migrated:
            self._state, self._migrated = name_conditions(self._state, obs), True
        decision, obs = self._decide_durably(obs)
        self._publisher.record_events(self._state, decision, obs)
        self._state, self._last = decision.state, (decision, obs)
        self._downloads.note(self._state, obs, reading.launch)
        if self._reinstalled and not obs.blocker:
            self._reinstalled = False
            self._requests.mark_reinstalled(False)
        context = WorkContext(
            loaded.config,
            reader.load_prompts,
            endpoint,
            reading.launch,
            str(self._locations.sysroot),
            self._service.spawn,
        )
        self._service.save_notes(self._describe_hooks(obs, context))
        self._worker.keep_doing(decision.work, context)
        if decision.look:
            self._worker.probe(decision.look, endpoint)
        status = self._publish(decision, obs)
        self._is_polling = status.phase not in (*FINAL_PHASES, "waiting")
        if decision.effect:
            return status, 0.0 if self._apply(decision.effect, obs) else AFTER_ERROR_SECONDS
        return status, find_pause(decision.state, obs, working=decision.work is not None)

    def list_paths(self) -> list[Path]:
        requests = self._requests.list_paths()
        requests.append(self._neighbours.turn.path)
        return [*self._config_reader.list_paths(), *requests, *self._service.list_paths()]

    def stop(self) -> None:
        self._worker.stop()
        with suppress(OSError):
            self._state_file.save(note_clean_stop(self._state))
        try:
            self._service.recover()
        except (OSError, SystemdError) as error:
            log.error("The kept command could not be put back.", error=str(error))
        self._neighbours.drop_leases(disturbed=not self._state.is_resting)
        if self._last:
            decision, obs = self._last
            state = decision.state
            if not state.is_resting and not runs_kept(state, obs):
                # What we last saw is being replaced, so the status must not say that it serves.
                state = replace(state, running=None, live=Live())
            at_rest = Decision(transition(state, "rest"), Summary("stopped", 1, _STOPPED))
            self._publish(at_rest, replace(obs, now_unix=time.time()))

    def _decide_durably(self, obs: Observation) -> tuple[Decision, Observation]:
        """Decide, and save the new state. If that fails, decide again: it can then only go back."""
        before, decision = self._state, decide(self._state, obs)
        if overtaken := self._neighbours.keep_leases(decision, obs):
            return self._decide_durably(overtaken)
        after = decision.state
        if after.trial and not before.trial and (offline := self._check_network(obs)):
            return self._decide_durably(replace(obs, blocker=self._block(offline, obs)))
        began = (after.trial and not before.trial) or isinstance(decision.work, Fetch)
        try:
            if (began or after.kept != before.kept) and not obs.blocker:
                self._check_room()
            self._state_file.save(after)
        except OSError as error:
            if obs.blocker is None:
                obs = replace(obs, blocker=self._block(explain_storage(error), obs))
                return self._decide_durably(obs)
        return decision, obs

    def _describe_hooks(self, obs: Observation, context: WorkContext) -> HookSettings:
        hooks = obs.config.hooks
        return HookSettings(
            hooks.before_restart,
            hooks.after_restart,
            hooks.timeout,
            obs.unit.name,
            context.endpoint.url,
            obs.config.service.start_timeout,
            estimate_start(self._state.start_seconds),
            context.secrets,
        )

    def _check_room(self) -> None:
        self._state_file.check_room()
        self._service.check_room()

    def _check_network(self, obs: Observation) -> Finding | None:
        """Say why going back from a trial would fail for lack of a network."""
        if self._reading is None or obs.config.speculation.force:
            return None
        return check_network(self._reading.downloads, self._reading.launch)

    def _block(self, finding: Finding, obs: Observation) -> Finding:
        self._blocker, self._blocked_until = finding, obs.now + obs.config.verify.watch_interval
        return finding

    def _find_blocker(self, obs: Observation) -> Finding | None:
        if self._blocker and obs.now >= self._blocked_until:
            try:
                self._check_room()
                was_offline = self._blocker.reason is Reason.PULLS_AT_START
                offline = self._check_network(obs) if was_offline else None
                self._blocker = self._block(offline, obs) if offline else None
            except OSError as error:
                self._block(explain_storage(error), obs)
        return self._state_file.too_new or self._blocker

    def _apply(self, effect: Effect, obs: Observation) -> bool:
        (log.info if isinstance(effect, Restart) else log.debug)(_describe(effect, obs.unit.name))
        try:
            self._service.apply(effect, obs.config, obs.device)
        except (OSError, Refusal, SystemdError) as error:
            log.error(f"{type(effect).__name__} failed: {error}")
            if not isinstance(error, SystemdError):
                self._block(
                    error.finding if isinstance(error, Refusal) else explain_storage(error), obs
                )
            return False
        return True

    def _publish(self, decision: Decision, obs: Observation) -> Status:
        sha256, step = self._config_reader.sha256, self._worker.progress.step
        notices = [*self._state_file.notices, *self._downloads.warn_of_unused(decision.state, obs)]
        return self._publisher.publish(decision, obs, sha256, step, notices)


def _describe(effect: Effect, unit: str) -> str:
    """Return an effect's log line. It leaves out the command, which may hold a key."""
    match effect:
        case Restart():
            return f"Restarting {unit}."
        case Announce(why):
            return f"Running hooks.before_restart for a {why}."
        case Conclude(result):
            return f"Running hooks.after_restart: {result}."
        case SetKept(kept) if kept:
            return f"Writing the kept drop-in: {kept.tuning.describe()}."
        case SetOverride(tuning) if tuning:
            return f"Writing the trial drop-in: {tuning.describe()}."
    return f"{effect}."
