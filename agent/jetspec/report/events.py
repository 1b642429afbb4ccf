"""What happened between and within runs: deaths, outages, waits and regressions."""

from collections.abc import Iterator, Sequence
from typing import Literal

from pydantic import BaseModel

from jetspec.core.run.regression import find_regression
from jetspec.core.state.effects import Decision
from jetspec.core.state.model import State
from jetspec.core.state.observation import Observation
from jetspec.core.unit.activity import find_wanted
from jetspec.reasons import Finding, Reason
from jetspec.report.records import build_note, format_time
from jetspec.tuning import Tuning, count

MOST_EVENTS = 300
DEATH_DAYS = 7
_REPEAT_SECONDS = 3600
_DEFERRALS = (Reason.DEFERRED, Reason.OUTSIDE_WINDOW, Reason.BUSY)

Kind = Literal["death", "outage", "deferral", "regression"]


class Event(BaseModel, frozen=True):
    at: str
    at_unix: int
    run: int
    kind: Kind
    reason: str
    message: str
    count: int = 1
    seconds: float = 0.0
    """Of an outage that a restart by jetspec caused."""

    command: str = ""
    invocation: str = ""
    """These two identify the command and the process that died."""


def add_events(
    events: Sequence[Event], before: State, decision: Decision, obs: Observation
) -> list[Event]:
    """Return the events with those of this turn, which began in the state `before`."""
    events = list(events)
    for event in _list_events(before, decision, obs):
        alike = [each for each in events if (each.kind, each.run) == (event.kind, event.run)]
        if event.kind == "death":
            events = _add_death(events, event)
        elif event.kind == "outage" or event.reason not in {each.reason for each in alike}:
            events.append(event)
    return events[-MOST_EVENTS:]


def list_deaths(events: Sequence[Event], command: Tuning, now_unix: float) -> list[Event]:
    """List a command's deaths in the last `DEATH_DAYS`."""
    since = now_unix - DEATH_DAYS * 86400
    return [each for each in events if each.command == command.token and each.at_unix > since]


def warn_of_deaths(deaths: Sequence[Event]) -> Finding:
    times, last = count(sum(each.count for each in deaths), "time"), deaths[-1]
    message = f"The kept command has died {times} in {DEATH_DAYS} days. Last, {last.message}"
    return Finding(Reason.CRASHED, message, "`jetspec history` lists each death.")


def _add_death(events: list[Event], death: Event) -> list[Event]:
    """Add a death once. A crash loop is one event an hour, so that it pushes no others out."""
    if any(each.invocation == death.invocation for each in events):
        return events
    last = events[-1] if events else None
    same = last and (last.run, last.command, last.reason) == (
        death.run,
        death.command,
        death.reason,
    )
    if not (last and same and 0 <= death.at_unix - last.at_unix < _REPEAT_SECONDS):
        return [*events, death]
    repeated = {"count": last.count + death.count, "invocation": death.invocation}
    return [*events[:-1], last.model_copy(update=repeated)]


def _list_events(before: State, decision: Decision, obs: Observation) -> Iterator[Event]:
    state, finding, ending = decision.state, decision.summary.finding, obs.unit.ending

    def build(kind: Kind, cause: Finding, **more: object) -> Event:
        note = build_note(cause).model_dump(exclude={"hint"})
        when = {"at": format_time(obs.now_unix), "at_unix": int(obs.now_unix), "run": state.runs}
        return Event.model_validate({**when, "kind": kind, **note, **more})

    if ending and state.live.last_dead_invocation != before.live.last_dead_invocation:
        running, cause = before.running, ending.failure.finding
        ran = running.tuning if running and running.invocation == ending.invocation else None
        ran = ran or find_wanted(before, obs)
        died = Finding(cause.reason, f"{ran.describe()} died: {cause.message.rstrip('.')}.")
        yield build(
            "death", died, count=ending.count, command=ran.token, invocation=ending.invocation
        )
    if (seconds := state.outage_seconds_total - before.outage_seconds_total) > 0:
        restart = Finding(Reason.STARTING, f"A restart took vLLM away for {seconds:.0f} s.")
        yield build("outage", restart, seconds=round(seconds, 1))
    if finding.reason in _DEFERRALS:
        yield build("deferral", finding)
    # It is a warning until the gate lets it be removed, and then the outcome.
    if slow := finding if finding.reason is Reason.REGRESSED else find_regression(state, obs):
        yield build("regression", slow)
