"""The trial: one candidate, taken to one outcome in the ledger.

It restarts nothing. While there is a trial its command is the wanted one, and the converger
does the rest; so ending a trial, for whatever cause, is all that going back takes.
"""

from dataclasses import replace

from jetspec.core.baselines import find_baseline
from jetspec.core.converger import has_given_up
from jetspec.core.effects import Measure
from jetspec.core.facts import Failure, ServerFacts
from jetspec.core.inputs import hash_baseline, hash_context, hash_goal, hash_timeouts
from jetspec.core.ledger import enter_attempt, find_winner, is_acceptable, list_attempts
from jetspec.core.measurement import Measurement, Verification
from jetspec.core.observation import Observation
from jetspec.core.position import (
    find_good,
    find_plain,
    find_running,
    keep_plain,
    update_live,
    update_run,
)
from jetspec.core.probing import MOST_MISSES, find_probe_timeout
from jetspec.core.reasons import Finding, Reason
from jetspec.core.runtimes import describe_runtime
from jetspec.core.state import Attempt, Baseline, Candidate, Kept, State, Trial
from jetspec.core.verdict import judge_soundness, judge_speculation

RETRY_HINT = "Run `jetspec retry` to try it again."
CRASH_GRACE_SECONDS = 3.0

_NOT_ITS_FAULT = frozenset(
    {Reason.ABORTED, Reason.INTERRUPTED, Reason.TRIAL_TIMEOUT, Reason.BENCHMARK_FAILED}
)


def begin_trial(state: State, obs: Observation, candidate: Candidate) -> State:
    state = replace(state, trial=Trial(candidate, obs.agent, obs.now), move=None, displaced=True)
    return update_live(state, drain_since=None)


def resume_trial(state: State, obs: Observation) -> State:
    """Take up a trial that another agent process began."""
    trial = state.trial
    if trial is None or trial.agent == obs.agent:
        return state
    assert state.run is not None
    if trial.candidate.tuning == find_good(state, obs):
        return replace(state, trial=None)  # Nothing unproven ran, so there is nothing to fear.
    if not trial.agent:
        message = "the device went down during the trial, which may have frozen it"
    elif state.run.redone:
        message = "the agent was stopped twice during the run"
    else:
        return update_run(replace(state, trial=None), redone=True)
    return fail_trial(state, obs, Finding(Reason.INTERRUPTED, message, RETRY_HINT))


def advance_trial(state: State, obs: Observation) -> State:
    trial, unit = state.trial, obs.unit
    if trial is None:
        return state
    if unit.state in ("stopped", "missing"):
        return replace(state, trial=None)
    trial = _bind(state, obs, trial)
    state = replace(state, trial=trial)
    ending = unit.ending
    if ending and not ending.asked and ending.invocation == trial.invocation:
        return fail_trial(state, obs, ending.failure.finding, ending.failure)
    if trial.invocation and unit.invocation not in ("", trial.invocation):
        # The operator's own restart: the same command starts over.
        return replace(state, trial=replace(trial, invocation=unit.invocation, started_at=obs.now))
    if trial.invocation and unit.state == "up" and state.live.health.ready_at is not None:
        return _advance_ready(state, obs, trial)
    late = _check_start(state, obs, trial)
    return fail_trial(state, obs, late) if late else state


def name_measurement(state: State, obs: Observation) -> Measure | None:
    trial = state.trial
    if trial is None or trial.invocation != obs.unit.invocation or obs.unit.state != "up":
        return None
    if state.live.health.ready_at is None or trial.problem:
        return None
    candidate = trial.candidate
    baseline = None if candidate.purpose == "baseline" else find_baseline(state, obs, candidate)
    return Measure(
        obs.unit.invocation,
        trial.started_at,
        baseline.measurement if baseline else None,
        soundness_only=candidate.purpose == "apply",
        stall_seconds=2 * find_probe_timeout(obs),
    )


def fail_trial(
    state: State, obs: Observation, finding: Finding, failure: Failure | None = None
) -> State:
    assert state.trial is not None
    if finding.reason is Reason.CONFIG_REJECTED and failure:
        hint = f"Check speculation.method and [speculation.extra]. {describe_runtime(obs.device)}"
        finding = replace(finding, hint=hint)
    return _end(state, obs, Attempt(state.trial.candidate, finding, failure=failure))


def _bind(state: State, obs: Observation, trial: Trial) -> Trial:
    """Tie the trial to a process, so that any other one means that it ended."""
    if trial.invocation:
        return trial
    if state.move:
        return replace(trial, invocation=state.move.invocation)
    if find_running(state, obs) == trial.candidate.tuning:
        return replace(trial, invocation=obs.unit.invocation)
    return trial


def _check_start(state: State, obs: Observation, trial: Trial) -> Finding | None:
    if has_given_up(state, obs):
        return Finding(
            Reason.NOT_APPLIED,
            "systemd did not start the unit",
            f"See `systemctl status {state.unit}`, then run `jetspec retry`.",
        )
    health = state.live.health
    if trial.invocation and health.stuck and health.misses >= MOST_MISSES:
        return Finding(Reason.HUNG, "vLLM answered /health but produced no token", RETRY_HINT)
    limit = obs.desired.service.start_timeout
    if obs.now - trial.started_at > limit:
        return Finding(
            Reason.START_TIMEOUT,
            f"vLLM was not ready after {limit:.0f} s",
            f"See `journalctl -u {state.unit}`; raise service.start_timeout if it was only slow.",
        )
    return None


def _advance_ready(state: State, obs: Observation, trial: Trial) -> State:
    candidate, health = trial.candidate, state.live.health
    assert health.ready_at is not None
    if mismatch := _confirm(state, obs, candidate, health.facts):
        hint = "Check that the unit passes jetspec's settings on to vLLM, then `jetspec retry`."
        return fail_trial(state, obs, Finding(Reason.NOT_APPLIED, mismatch, hint))
    if candidate.purpose == "speculate" and find_baseline(state, obs, candidate) is None:
        return replace(state, trial=None)  # The start brought a new vLLM: plan again.
    if trial.problem:
        # The client sees a crash before systemd does, and the log says more than it can.
        if obs.now - trial.problem_at < CRASH_GRACE_SECONDS:
            return state
        return fail_trial(state, obs, trial.problem)
    if obs.done and obs.done.work == name_measurement(state, obs):
        if obs.done.measurement:
            return _judge(state, obs, candidate, obs.done.measurement)
        return replace(state, trial=replace(trial, problem=obs.done.problem, problem_at=obs.now))
    limit = obs.desired.service.trial_timeout
    waited = obs.now - max(health.ready_at, trial.started_at)
    if waited > limit and candidate.tuning != find_good(state, obs):
        cause = "other requests kept the server busy" if obs.work_is_busy else "it was too slow"
        finding = Finding(
            Reason.TRIAL_TIMEOUT,
            f"there was no verdict after {limit:.0f} s, as {cause}",
            "Set service.restart_window to a quiet time, or raise service.trial_timeout.",
        )
        return fail_trial(state, obs, finding)
    return state


def _confirm(
    state: State, obs: Observation, candidate: Candidate, facts: ServerFacts | None
) -> str | None:
    """How the server differs from what it was told, by its own account."""
    tuning = candidate.tuning
    if find_running(state, obs) != tuning:
        return "the unit started without jetspec's drop-in"
    if facts is None:
        return None
    if tuning.speculative is not None and facts.speculating is False:
        return "the server's metrics show no speculation"
    # A model that is its own speculator is left to it unless speculation was asked about.
    asked = obs.desired.speculation.enabled is not None
    if tuning.speculative is None and facts.speculating and asked:
        return "the server speculates though its command does not ask for that"
    if tuning.depth and facts.depth and facts.depth != tuning.depth:
        return f"the server drafts {facts.depth} tokens"
    if tuning.share and facts.share and abs(facts.share - tuning.share) > 1e-3:
        return f"the server's memory share is {facts.share:g}, not {tuning.share:g}"
    return None


def _judge(state: State, obs: Observation, candidate: Candidate, measured: Measurement) -> State:
    assert state.run is not None
    facts = state.live.health.facts
    kv_cache_tokens = facts.kv_cache_tokens if facts else None
    if candidate.purpose == "baseline":
        stored = Baseline(
            hash_baseline(state, obs, candidate.tuning.speculative),
            measured,
            state.run.id,
            obs.now_unix,
            obs.device.memory_available_gib,
            kv_cache_tokens,
        )
        return replace(state, trial=None, baseline=stored)
    baseline = find_baseline(state, obs, candidate)
    verification: Verification
    if baseline and candidate.purpose == "speculate":
        verification = judge_speculation(baseline.measurement, measured, obs.desired.verify)
    else:
        verification = judge_soundness(baseline.measurement if baseline else None, measured)
    attempt = Attempt(
        candidate,
        verification.finding,
        verification=verification,
        prefill_fraction=measured.prefill_fraction,
        kv_cache_tokens_before=baseline.kv_cache_tokens if baseline else None,
        kv_cache_tokens_after=kv_cache_tokens,
    )
    return _end(state, obs, attempt)


def _end(state: State, obs: Observation, attempt: Attempt) -> State:
    attempt = replace(
        attempt,
        context=hash_context(state, obs),
        timeouts=hash_timeouts(obs),
        power_mode=obs.device.power_mode,
        at_unix=obs.now_unix,
    )
    state = enter_attempt(replace(state, trial=None), attempt)
    kept = _choose_kept(state, obs, attempt)
    if kept is state.kept:
        return state
    return update_live(replace(state, kept=kept, steady=True, boots_lost=0), deaths=())


def _choose_kept(state: State, obs: Observation, attempt: Attempt) -> Kept | None:
    """The best so far is kept at once, so that a search can be cut short at any point."""
    tuning, kept = attempt.candidate.tuning, state.kept
    if not is_acceptable(attempt, obs):
        if kept and kept.tuning == tuning and attempt.finding.reason not in _NOT_ITS_FAULT:
            return keep_plain(kept.fallback, obs) if kept.fallback else kept
        return kept
    if attempt.candidate.purpose == "apply":
        plain = keep_plain(tuning, obs)
        return plain and replace(plain, proof=attempt)
    good = find_good(state, obs)
    standing = [
        a for a in list_attempts(state, obs) if not a.recalled or a.candidate.tuning == good
    ]
    if find_winner(standing, obs) != attempt:
        return kept
    return Kept(tuning, find_plain(state, obs), hash_goal(state, obs), attempt)
