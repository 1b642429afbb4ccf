"""The gate that every restart passes: budget, window, turn, hook and drain.

                 budget   window   turn   before_restart   live requests
    trial        yes      yes      yes    may refuse       are waited for
    switch                yes             may refuse       are cut after drain_timeout
    return                                is only told     are cut after drain_timeout

A switch takes a sound server to another kept command; once allowed, it goes on as a return. A
return ends a trial, follows a failure, or obeys the operator, so nothing can prevent it. A trial
of what already runs needs no restart, and so no hook or drain.
"""

from typing import Literal

from jetspec.config.model import Service
from jetspec.core.ledger.entries import Candidate
from jetspec.core.state.effects import Decision, Summary, preparing, waiting
from jetspec.core.state.model import Run, State, update_live
from jetspec.core.state.observation import Observation
from jetspec.core.unit import hooks
from jetspec.core.unit.activity import find_running, is_away, is_serving
from jetspec.reasons import Finding, Reason
from jetspec.tuning import Tuning, count

ASSUMED_START_SECONDS = 480.0
ASSUMED_MEASURE_SECONDS = 600.0
DAY_MINUTES = 24 * 60
FRESH_PROBE_SECONDS = 3.0

_BUSY = Finding(
    Reason.BUSY,
    "The server is never idle, so it is not restarted for a trial.",
    "Pause its clients, or set service.restart_window to a quiet time; jetspec then goes on.",
)


def wait_at_gate(
    state: State, obs: Observation, kind: Literal["trial", "switch", "return"], to: Candidate
) -> Decision | None:
    """Return the decision to wait, or None if the restart on this command may begin.

    A trial has passed `check_budget` already, since the procedure skips what it cannot afford.
    """
    tuning = to.tuning
    if kind == "return":
        return _wait_to_return(state, obs)
    if kind == "switch" and not is_serving(state, obs.unit):
        return None
    if closed := check_window(state, obs, to if kind == "trial" else None):
        return Decision(cancel_drain(state), waiting(closed))
    if kind == "switch":
        return _wait_for_hook(state, obs, tuning)
    wait = wait_for_turn(state, obs)
    if wait or tuning == find_running(state, obs.unit):
        return wait
    return _wait_for_hook(state, obs, tuning) or _wait_for_drain(state, obs)


def check_budget(run: Run, service: Service, restarts: int) -> Finding | None:
    """Say why the run may not spend this many more restarts."""
    if not restarts or run.inherited_restarts + run.restarts + restarts <= service.max_restarts:
        return None
    spent = f", of which earlier edits have used {run.inherited_restarts}"
    return Finding(
        Reason.RESTART_LIMIT,
        f"This change needs more than the {service.max_restarts} restarts that one run may cost"
        f"{spent if run.inherited_restarts else ''}.",
        "Run `jetspec retry`, or raise service.max_restarts.",
    )


def check_window(state: State, obs: Observation, trial: Candidate | None) -> Finding | None:
    """Say why a trial, or else a single restart, would not end inside `restart_window`."""
    service = obs.config.service
    if service.window_minutes is None:
        return None
    opens, closes = service.window_minutes
    length = (closes - opens) % DAY_MINUTES or DAY_MINUTES
    needed = (_estimate_trial(state, trial) if trial else estimate_start(state.start_seconds)) / 60
    if (obs.minute_of_day - opens) % DAY_MINUTES + needed <= length:
        return None
    minutes = count(max(round(needed), 1), "minute")
    message = f"The next step needs about {minutes} inside {service.restart_window}"
    if needed > length:
        return Finding(
            Reason.OUTSIDE_WINDOW,
            f"{message}, which is only {count(length, 'minute')} long.",
            "Widen service.restart_window.",
        )
    return Finding(Reason.OUTSIDE_WINDOW, f"{message}, and waits for it to open.")


def estimate_start(start_seconds: float | None) -> float:
    return start_seconds or ASSUMED_START_SECONDS


def _estimate_trial(state: State, candidate: Candidate) -> float:
    """Return the seconds until the service is back, should the candidate be rejected."""
    baselines = [e.measurement for e in state.ledger if e.candidate.purpose == "baseline"]
    measure = next((each.seconds for each in reversed(baselines) if each), ASSUMED_MEASURE_SECONDS)
    measurements = 2 if candidate.purpose == "baseline" else 1
    return 2 * estimate_start(state.start_seconds) + measure * measurements


def wait_for_turn(state: State, obs: Observation) -> Decision | None:
    if obs.other_trial is None:
        return None
    message = f"The next trial waits for {obs.other_trial}, as a device runs one at a time."
    return Decision(cancel_drain(state), waiting(Finding(Reason.DEFERRED, message)))


def _wait_for_hook(state: State, obs: Observation, tuning: Tuning) -> Decision | None:
    if hooks.allows_restart(obs):
        return None
    away, refusal = is_away(state, obs), hooks.explain_refusal(obs)
    state = cancel_drain(state) if refusal else state
    if refusal:
        summary = waiting(refusal)
    elif state.is_resting and is_busy(state, obs):  # Its last "yes" came to nothing.
        summary = _describe_busy(state, obs)
        if not _may_restart(state, obs):
            return Decision(state, summary)
    elif obs.hook.stage == "asking" and obs.config.hooks.before_restart:
        summary = preparing("Running hooks.before_restart.")
    else:
        summary = preparing()
    state = hooks.begin_delay(state, obs.now) if away else state
    ask = hooks.ask_for_restart(state, obs, tuning)
    hold = away and (ask is not None or hooks.may_yet_allow(state, obs))
    return Decision(state, summary, ask, hold=hold)


def _wait_for_drain(state: State, obs: Observation) -> Decision | None:
    state = _begin_drain(state, obs.now)
    if _may_restart(state, obs):
        return None
    if not is_busy(state, obs):
        return Decision(state, preparing(), hold=is_away(state, obs))
    # A hook may stop the clients, so each "yes" is given a whole drain.
    draining = hooks.has_hooks(obs) and obs.now - obs.hook.since < obs.config.service.drain_timeout
    return Decision(state, _describe_busy(state, obs), draining=draining)


def _wait_to_return(state: State, obs: Observation) -> Decision | None:
    state = hooks.begin_delay(state, obs.now)
    if hooks.delays_going_back(state, obs):
        return Decision(state, preparing(), hooks.announce_going_back(state, obs))
    state = _begin_drain(state, obs.now)
    is_over = _has_drained_for(state, obs, obs.config.service.drain_timeout)
    return None if is_over or _is_idle(state, obs) else Decision(state, preparing())


def _begin_drain(state: State, now: float) -> State:
    return state if state.live.drain_since is not None else update_live(state, drain_since=now)


def cancel_drain(state: State) -> State:
    """Cancel a trial's drain; keep a return's."""
    return update_live(state, drain_since=None) if state.is_resting else state


def is_busy(state: State, obs: Observation) -> bool:
    """The server has had `drain_timeout` to fall idle, and has been probed in that time."""
    since = state.live.drain_since
    is_probed = since is not None and state.live.health.probed_at >= since
    return is_probed and _has_drained_for(state, obs, obs.config.service.drain_timeout)


def _has_drained_for(state: State, obs: Observation, seconds: float) -> bool:
    since = state.live.drain_since
    return since is not None and obs.now - since >= seconds


def _is_idle(state: State, obs: Observation) -> bool:
    """No request would be lost by a restart now."""
    if not is_serving(state, obs.unit):
        return True
    health, since = state.live.health, state.live.drain_since
    fresh = since is not None and health.probed_at >= max(since, obs.now - FRESH_PROBE_SECONDS)
    return fresh and not (health.facts and health.facts.in_flight)


def _may_restart(state: State, obs: Observation) -> bool:
    """The server is idle, or its clients never pause, so that any trial must cut requests."""
    source, since = obs.config.verify.source, state.live.drain_since
    if _is_idle(state, obs):
        return True
    if source == "benchmark" or since is None or not is_busy(state, obs):
        return False
    if state.live.traffic.requested_at <= since:
        return False  # No new request has come, so the ones under way will end.
    measured = (e.measurement for e in state.ledger if e.run == state.runs and e.measurement)
    by_traffic = source == "traffic" or any(each.source == "traffic" for each in measured)
    return by_traffic or _has_drained_for(state, obs, obs.config.service.trial_timeout)


def _describe_busy(state: State, obs: Observation) -> Summary:
    """After `trial_timeout` it counts as settled, like a refusal, until the server falls idle."""
    is_long = _has_drained_for(state, obs, obs.config.service.trial_timeout)
    return Summary("settled" if is_long else "waiting", 1, _BUSY)
