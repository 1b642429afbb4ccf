"""What the clients' requests add to vLLM's counters from one probe to the next.

The latest of it is kept as slices, which can serve as a baseline or show a regression. All of it
since the kept command was turned on is kept as a tally.
"""

from dataclasses import replace

from jetspec.core.state.model import State, Tally, Traffic, update_live
from jetspec.core.state.observation import Observation
from jetspec.core.unit.activity import find_running, runs_kept
from jetspec.core.usage import Usage, add_usage
from jetspec.tuning import digest

TALLY_SECONDS = 3600.0
MOST_SLICES = 96
SLICES_A_SPAN = 48
"""The most in `regression_after`, so that those kept cover it twice."""

CLIENT_MEMORY = 200
"""Requests. The sum of the clients' requests is scaled down to this many as new ones come."""

PROBE_CONTEXT = 100
"""jetspec's own probes are shorter."""


def track_traffic(state: State, obs: Observation) -> State:
    state = _renew_tally(state, obs)
    traffic, running = state.live.traffic, find_running(state, obs.unit)
    if running is None:
        return state
    version = state.identity and state.identity.version
    setting = digest(running.token, obs.deployment.fingerprint, version, obs.device.power_mode)
    traffic = traffic if traffic.setting == setting else Traffic(setting)
    if state.trial:
        last_look = traffic.counters and (state.trial.started_at, traffic.counters)
        traffic = replace(traffic, counters=None, before_trial=last_look or traffic.before_trial)
        return update_live(state, traffic=traffic)
    probed = obs.probed if obs.probed and obs.probed.invocation == obs.unit.invocation else None
    facts = probed.probe.facts if probed else None
    if probed is None or facts is None or facts.usage is None:
        return update_live(state, traffic=traffic)
    last, traffic = traffic.counters, replace(traffic, counters=facts.usage)
    # Counters that have fallen are a new process's, behind a wrapper.
    if last is None or facts.usage.generated_tokens < last.generated_tokens:
        earlier = facts.usage.minus(probed.probe.own)
        if _is_from_clients(earlier, state, obs):
            state = _remember_clients(state, earlier._replace(seconds=obs.unit.uptime))
        return update_live(state, traffic=traffic)
    rise = facts.usage.minus(last).minus(probed.probe.own)
    state = _remember_clients(state, rise)
    state = update_live(state, traffic=_add_rise(traffic, rise, obs))
    if state.tally and runs_kept(state, obs):
        state = update_live(state, untallied=add_usage([state.live.untallied, rise]))
    return state


def add_up_tally(state: State) -> Tally | None:
    tally, rest = state.tally, state.live.untallied
    return (
        replace(tally, usage=add_usage([tally.usage, rest])) if tally and rest.is_timed else tally
    )


def save_tally(state: State) -> State:
    if not state.live.untallied.is_timed:
        return state
    return update_live(replace(state, tally=add_up_tally(state)), untallied=Usage())


def find_counted(traffic: Traffic, trial_started_at: float) -> Usage | None:
    """Return the counters up to which the clients' requests were added, if only theirs follow."""
    began, counters = traffic.before_trial or (None, None)
    return traffic.counters or (counters if began == trial_started_at else None)


def list_recent(traffic: Traffic, seconds: float) -> tuple[Usage, ...]:
    """Return the slices that began within the last `seconds`."""
    age, recent = traffic.partial.seconds, []
    for each in reversed(traffic.slices):
        if (age := age + each.seconds) > seconds:
            break
        recent.append(each)
    return tuple(reversed(recent))


def _is_from_clients(earlier: Usage, state: State, obs: Observation) -> bool:
    """Return whether what a server had served before the first look was not jetspec's own."""
    started = obs.now_unix - obs.unit.uptime
    was_used = state.kept or any(e.at_unix >= started for e in state.ledger)
    return not (was_used or state.live.clients.requests) and earlier.context > PROBE_CONTEXT


def _remember_clients(state: State, rise: Usage) -> State:
    if not (rise.requests or rise.generated_tokens or rise.refused):
        return state
    total = add_usage([state.live.clients, rise])
    return update_live(
        state, clients=total.times(CLIENT_MEMORY / max(total.requests, CLIENT_MEMORY))
    )


def _add_rise(traffic: Traffic, rise: Usage, obs: Observation) -> Traffic:
    partial = add_usage([traffic.partial, rise])
    if rise.requests >= 1:
        traffic = replace(traffic, requested_at=obs.now)
    if not partial.is_slice(obs.config.verify.regression_after / SLICES_A_SPAN):
        return replace(traffic, partial=partial)
    return replace(traffic, partial=Usage(), slices=(*traffic.slices, partial)[-MOST_SLICES:])


def _renew_tally(state: State, obs: Observation) -> State:
    kept, tally, saved_at = state.kept, state.tally, state.live.tallied_at
    token = kept.tuning.token if kept else None
    if token != (tally and tally.token):
        state = replace(state, tally=Tally(token, obs.now_unix) if token else None)
        return update_live(state, untallied=Usage(), tallied_at=obs.now)
    if saved_at is None:
        return update_live(state, tallied_at=obs.now)
    if obs.now - saved_at < TALLY_SECONDS:
        return state
    return update_live(save_tally(state), tallied_at=obs.now)
