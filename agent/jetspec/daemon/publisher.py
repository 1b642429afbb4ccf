"""Write status.json, the Prometheus file, the events, and one log line for each change."""

from collections.abc import Sequence
from contextlib import suppress

from jetspec.core.state.effects import Decision
from jetspec.core.state.model import State
from jetspec.core.state.observation import Observation
from jetspec.core.unit.activity import find_kept
from jetspec.daemon.logs import log
from jetspec.host.files import write_file
from jetspec.host.history import read_events, save_events
from jetspec.host.locations import Locations, aim_commands
from jetspec.reasons import Finding
from jetspec.report.document import Conditions, Status
from jetspec.report.events import add_events, list_deaths, warn_of_deaths
from jetspec.report.prometheus import render_metrics
from jetspec.report.reader import StatusUnreadable, read_status
from jetspec.report.status import JobProgress, build_status


class Publisher:
    def __init__(self, locations: Locations) -> None:
        self._locations = locations
        self._conditions: Conditions | None = None
        self._said: set[object] = set()
        self._events = read_events(locations.events)
        with suppress(StatusUnreadable, KeyError, TypeError, ValueError):
            self._conditions = Conditions(**read_status(locations.status)["conditions"])

    def record_events(self, before: State, decision: Decision, obs: Observation) -> None:
        events = add_events(self._events, before, decision, obs)
        if events != self._events:
            self._events = events
            with suppress(OSError):  # No decision rests on them.
                save_events(self._locations.events, events)

    def publish(
        self,
        decision: Decision,
        obs: Observation,
        sha256: str | None,
        step: JobProgress | None,
        notices: Sequence[Finding],
    ) -> Status:
        path = str(self._locations.config.absolute())
        deaths = list_deaths(self._events, find_kept(decision.state, obs), obs.now_unix)
        notices = [*notices, warn_of_deaths(deaths)] if deaths else notices
        status = build_status(decision, obs, sha256, step, notices, self._conditions, path)
        status = _aim_hints(status, self._locations.instance)
        self._conditions = status.conditions
        self._say(status)
        try:
            document = status.model_dump_json(indent=2).encode() + b"\n"
            metrics = render_metrics(status, self._locations.instance, sum(d.count for d in deaths))
            write_file(self._locations.metrics, metrics, 0o644, durable=False)
            write_file(self._locations.status, document, 0o644, durable=False)
        except OSError as error:
            log.error("The status cannot be written.", error=str(error))
        return status

    def _say(self, status: Status) -> None:
        headline = (status.phase, status.reason, status.message)
        if headline not in self._said:
            say = (log.info, log.warning, log.error)[status.health]
            say(
                f"{status.message} {status.hint or ''}".strip(),
                phase=status.phase,
                reason=status.reason,
            )
        for warning in status.warnings:
            if warning.reason not in self._said:
                log.warning(warning.message, reason=warning.reason)
        self._said = {headline, *(warning.reason for warning in status.warnings)}


def _aim_hints(status: Status, instance: str) -> Status:
    def aim(hint: str | None) -> dict[str, object]:
        return {"hint": hint and aim_commands(hint, instance)}

    warnings = [each.model_copy(update=aim(each.hint)) for each in status.warnings]
    return status.model_copy(update=aim(status.hint) | {"warnings": warnings})
