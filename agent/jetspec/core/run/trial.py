"""The trial: one candidate, taken to one entry in the ledger.

It restarts nothing and judges nothing. While there is a trial its command is the wanted one, and
the converger does the rest; so ending a trial, for whatever cause, is all that going back takes.
"""

import math
from dataclasses import replace

from jetspec.core.facts import Failure, ServerFacts
from jetspec.core.rules.guards import SHORTER_ANSWERS
from jetspec.core.run.ladder import blame_depth
from jetspec.core.state.effects import Measure, Summary, waiting
from jetspec.core.state.model import State, Trial, update_run
from jetspec.core.state.observation import Observation, UnitView
from jetspec.core.state.recording import gather_evidence, record_entry
from jetspec.core.unit.activity import (
    end_trial,
    find_kept,
    find_running,
    find_wanted,
    is_serving,
    update_trial,
)
from jetspec.core.unit.converger import has_given_up
from jetspec.core.unit.health import MOST_MISSES, find_probe_timeout
from jetspec.core.unit.hooks import allows_restart
from jetspec.core.unit.metering import find_counted, list_recent
from jetspec.reasons import RETRY_HINT, Finding, Reason
from jetspec.tuning import Tuning, count

CRASH_GRACE_SECONDS = 3.0
MEMORY_FLOOR_GIB = 0.5
SEEN_SECONDS = 3600.0
SEEN_SLICES = 32
"""How much of the traffic before a trial may count toward its baseline."""


def resume_trial(state: State, obs: Observation) -> State:
    """Take up a trial that another agent process began."""
    trial = state.trial
    if trial is None or trial.agent == obs.agent:
        return state
    assert state.run is not None
    if trial.candidate.tuning == find_kept(state, obs):
        return end_trial(state)  # Nothing unproven ran, so there is nothing to fear.
    if not trial.agent:
        message = "the device went down during the trial, which may have frozen it"
    elif state.run.redone:
        message = "the agent was stopped twice during the run"
    else:
        return update_run(end_trial(state), redone=True)
    return fail_trial(state, obs, Finding(Reason.INTERRUPTED, message, RETRY_HINT))


def advance_trial(state: State, obs: Observation) -> State:
    trial, unit = state.trial, obs.unit
    if trial is None:
        return state
    if unit.state in ("stopped", "missing"):
        return end_trial(state)
    trial = _bind(trial, state, unit)
    if not (state.activity.intent or trial.invocation or allows_restart(obs)):
        return end_trial(state)  # A hook has been set since it began, and is yet to be asked.
    state = update_trial(state, trial)
    ending = unit.ending
    if ending and not ending.asked and ending.invocation == trial.invocation:
        failure = blame_depth(ending.failure) if trial.ready_at is None else ending.failure
        return fail_trial(state, obs, failure.finding, failure)
    if trial.invocation and unit.invocation not in ("", trial.invocation):
        # Someone else has restarted it. The same command starts over, but the deadline stays.
        restarts = trial.outside_restarts + 1
        trial = replace(trial, invocation=unit.invocation, outside_restarts=restarts, problem=None)
        state = update_trial(state, trial)
    if trial.invocation and unit.state == "up" and state.live.health.ready_at is not None:
        trial = trial if trial.ready_at is not None else replace(trial, ready_at=obs.now)
        return _advance_ready(update_trial(state, trial), obs, trial)
    if short := _check_memory(state, obs, trial):
        return fail_trial(state, obs, short.finding, short)
    late = _check_start(state, obs, trial) or _check_deadline(state, obs, trial)
    return fail_trial(state, obs, late) if late else state


def request_measurement(state: State, obs: Observation) -> Measure | None:
    trial = state.trial
    if trial is None or trial.invocation != obs.unit.invocation or obs.unit.state != "up":
        return None
    if state.live.health.ready_at is None or trial.problem:
        return None
    purpose = trial.candidate.purpose
    like = trial.candidate.tuning if purpose == "apply" else Tuning()
    baseline = None if purpose == "baseline" else gather_evidence(state, obs).find_baseline(like)
    # Slices have no counts by position, which the search for a depth needs of speculation.
    is_plain = trial.candidate.tuning.speculative is None and state.activity.intent is None
    seen = list_recent(state.live.traffic, SEEN_SECONDS)[-SEEN_SLICES:] if is_plain else ()
    return Measure(
        obs.unit.invocation,
        trial.started_at,
        baseline.measurement if baseline else None,
        soundness_only=purpose == "apply",
        stall_seconds=2 * find_probe_timeout(obs.config.verify),
        seen=seen,
        clients=state.live.clients,
        counted=find_counted(state.live.traffic, trial.started_at),
    )


def describe_trial(state: State, obs: Observation) -> Summary:
    tuning = find_wanted(state, obs)
    name = tuning.describe(find_kept(state, obs))
    if obs.work_is_busy and request_measurement(state, obs):
        message = f"Measuring {name} is held up by other requests, and waits for gaps."
        return waiting(Finding(Reason.BUSY, message))
    if is_serving(state, obs.unit) and find_running(state, obs.unit) == tuning:
        return Summary("measuring", 0, Finding(Reason.MEASURING, f"Measuring {name}."))
    return Summary("restarting", 0, Finding(Reason.STARTING, f"Starting vLLM on {name}."))


def fail_trial(
    state: State, obs: Observation, finding: Finding, failure: Failure | None = None
) -> State:
    assert state.trial is not None
    candidate = state.trial.candidate
    return record_entry(end_trial(state), obs, candidate, problem=finding, failure=failure)


def _bind(trial: Trial, state: State, unit: UnitView) -> Trial:
    """Tie the trial to a process, so that any other one means that it ended."""
    if trial.invocation:
        return trial
    if state.activity.intent:
        return replace(trial, invocation=state.activity.intent.invocation)
    in_place = find_running(state, unit) == trial.candidate.tuning
    return replace(trial, invocation=unit.invocation) if in_place else trial


def _check_start(state: State, obs: Observation, trial: Trial) -> Finding | None:
    if has_given_up(state.activity.intent, obs):
        return Finding(
            Reason.NOT_APPLIED,
            "systemd did not start the unit",
            f"See `systemctl status {state.unit}`, then run `jetspec retry`.",
        )
    health = state.live.health
    if trial.invocation and health.condition == "hung" and health.misses >= MOST_MISSES:
        return Finding(Reason.HUNG, "vLLM answered /health but produced no token", RETRY_HINT)
    return None


def _check_memory(state: State, obs: Observation, trial: Trial) -> Failure | None:
    """End a start that takes the last of the memory, which freezes a board that shares it."""
    available = obs.device.memory_available_gib
    if available is None or not trial.invocation or trial.candidate.tuning == find_kept(state, obs):
        return None
    # A service that always leaves little free is held to half of that.
    usual = next((e.available_gib for e in reversed(state.ledger) if e.available_gib), None)
    if available >= min(MEMORY_FLOOR_GIB, (usual or math.inf) / 2):
        return None
    finding = Finding(
        Reason.OUT_OF_MEMORY,
        f"its start left only {available:.2f} GiB of memory available, and was ended",
        "Lower memory.gpu_memory_utilization, or raise memory.draft_reserve.",
    )
    return Failure(finding, "lower")


def _check_deadline(state: State, obs: Observation, trial: Trial) -> Finding | None:
    """A trial has `start_timeout` to serve, and from then `trial_timeout` to be measured."""
    service, is_ready = obs.config.service, trial.ready_at is not None
    limit = service.trial_timeout if is_ready else service.start_timeout
    if obs.now - (trial.started_at if trial.ready_at is None else trial.ready_at) <= limit:
        return None
    if trial.outside_restarts:
        cause = f"something else restarted the unit {count(trial.outside_restarts, 'time')}"
        hint = "If a health check did, give it longer than a start takes; then run `jetspec retry`."
    elif not is_ready:
        cause = "it was still starting"
        hint = f"See `journalctl -u {state.unit}`; raise service.start_timeout if it was only slow."
    elif obs.work_is_busy:
        cause = "other requests kept the server busy"
        hint = 'Set verify.source = "auto", set service.restart_window to a quiet time, or raise '
        hint += "service.trial_timeout."
    elif obs.config.verify.source == "traffic":
        cause = "too few live requests came"
        hint = 'Set verify.source = "auto", or raise service.trial_timeout.'
    else:
        cause, hint = "it was too slow", SHORTER_ANSWERS
    if is_ready:
        message = f"there was no verdict after {limit:.0f} s, as {cause}"
        return Finding(Reason.TRIAL_TIMEOUT, message, hint)
    return Finding(Reason.START_TIMEOUT, f"vLLM was not ready after {limit:.0f} s: {cause}", hint)


def _advance_ready(state: State, obs: Observation, trial: Trial) -> State:
    candidate, health = trial.candidate, state.live.health
    running, asked = find_running(state, obs.unit), obs.config.speculation.enabled is not None
    if mismatch := _find_mismatch(candidate.tuning, running, health.facts, asked):
        hint = "Check that the unit passes jetspec's settings on to vLLM, then `jetspec retry`."
        return fail_trial(state, obs, Finding(Reason.NOT_APPLIED, mismatch, hint))
    if reduced := _check_context(state, obs, trial):
        return fail_trial(state, obs, reduced)
    if trial.problem:
        # The client sees a crash before systemd does, and the log says more than it can.
        if obs.now - trial.problem_at < CRASH_GRACE_SECONDS:
            return state
        return fail_trial(state, obs, trial.problem)
    if obs.done and obs.done.work == request_measurement(state, obs):
        if obs.done.measurement is None:
            return update_trial(state, replace(trial, problem=obs.done.problem, problem_at=obs.now))
        return record_entry(
            end_trial(state),
            obs,
            candidate,
            measurement=obs.done.measurement,
            kv_cache_tokens=health.facts.kv_cache_tokens if health.facts else None,
            available_gib=obs.device.memory_available_gib,
        )
    # A slow measurement of the kept command harms nobody, and ends by itself.
    may_last = not obs.work_is_busy and obs.config.verify.source != "traffic"
    if may_last and candidate.tuning == find_kept(state, obs) and not trial.outside_restarts:
        return state
    late = _check_deadline(state, obs, trial)
    return fail_trial(state, obs, late) if late else state


def _check_context(state: State, obs: Observation, trial: Trial) -> Finding | None:
    """vLLM may shorten the context to fit a draft or a share, and says so only in its log."""
    facts = state.live.health.facts
    if trial.candidate.purpose != "speculate" or facts is None or facts.max_model_len is None:
        return None
    entries = gather_evidence(state, obs).list_entries()
    before = [e.measurement for e in entries if e.candidate.purpose == "baseline"]
    lengths = [each.max_model_len for each in before if each and each.max_model_len]
    served = min(lengths, default=obs.deployment.max_model_len or 0)
    if facts.max_model_len >= served:
        return None
    return Finding(
        Reason.CONTEXT_REDUCED,
        f"the context length fell from {served:,} to {facts.max_model_len:,} tokens",
        f"Choose a draft with a longer window, or set --max-model-len {facts.max_model_len} in "
        "the unit if that is enough for your clients.",
    )


def _find_mismatch(
    tuning: Tuning, running: Tuning | None, facts: ServerFacts | None, asked: bool
) -> str | None:
    """How the server differs from what it was told, by its own account.

    `asked`: the file says whether to speculate. If not, a model may be its own speculator.
    """
    if running != tuning:
        return "the unit started without jetspec's drop-in"
    if facts is None:
        return None
    if tuning.speculative is not None and facts.speculating is False:
        return "the server's metrics show no speculation"
    if tuning.speculative is None and facts.speculating and asked:
        return "the server speculates though its command does not ask for that"
    if tuning.depth and facts.depth and facts.depth != tuning.depth:
        return f"the server drafts {count(facts.depth, 'token')}"
    if tuning.share and facts.share and abs(facts.share - tuning.share) > 1e-3:
        return f"the server's --gpu-memory-utilization is {facts.share:g}, not {tuning.share:g}"
    return None
