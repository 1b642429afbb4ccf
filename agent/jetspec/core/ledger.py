"""Reading and writing the attempts of a run, and those remembered from earlier runs."""

from collections.abc import Iterable
from dataclasses import replace

from jetspec.core.inputs import hash_context, hash_timeouts
from jetspec.core.observation import Observation
from jetspec.core.position import update_run
from jetspec.core.reasons import Finding, Reason
from jetspec.core.state import Attempt, Candidate, Outcome, State

MOST_REMEMBERED = 48

ENDS_THE_RUN = frozenset(
    {
        Reason.ABORTED,
        Reason.INTERRUPTED,
        Reason.TRIAL_TIMEOUT,
        Reason.NOT_APPLIED,
        Reason.BENCHMARK_FAILED,
    }
)
"""No other candidate would fare better."""

_TIMEOUTS = frozenset({Reason.START_TIMEOUT, Reason.TRIAL_TIMEOUT})


def list_attempts(state: State, obs: Observation) -> list[Attempt]:
    """This run's attempts, less those made on a vLLM that has since been replaced."""
    context = hash_context(state, obs)
    return [a for a in state.run.attempts if a.context == context] if state.run else []


def is_acceptable(attempt: Attempt, obs: Observation) -> bool:
    if attempt.finding.reason is Reason.MARGINAL:
        return obs.desired.verify.on_marginal == "keep"
    return attempt.finding.reason in (Reason.PASSED, Reason.APPLIED)


def read_gain(attempt: Attempt) -> float:
    return (attempt.verification and attempt.verification.throughput_gain) or 0.0


def list_latest(attempts: Iterable[Attempt]) -> list[Attempt]:
    """The last word on each speculating command: a real trial overrules a remembered one."""
    latest = {a.candidate.tuning.token: a for a in attempts if a.candidate.purpose == "speculate"}
    return list(latest.values())


def find_winner(attempts: Iterable[Attempt], obs: Observation) -> Attempt | None:
    passing = [a for a in list_latest(attempts) if is_acceptable(a, obs)]
    return max(
        passing, key=lambda a: (a.finding.reason is Reason.PASSED, read_gain(a)), default=None
    )


def recall_attempt(state: State, obs: Observation, candidate: Candidate) -> Attempt | None:
    context = hash_context(state, obs)
    for attempt in state.remembered:
        if attempt.context != context or not _is_same(attempt.candidate, candidate):
            continue
        if attempt.finding.reason in _TIMEOUTS and attempt.timeouts != hash_timeouts(obs):
            continue
        return replace(attempt, recalled=True)
    return None


def remember_attempt(state: State, attempt: Attempt) -> State:
    others = [
        a
        for a in state.remembered
        if a.context != attempt.context or not _is_same(a.candidate, attempt.candidate)
    ]
    return replace(state, remembered=(*others, attempt)[-MOST_REMEMBERED:])


def enter_attempt(state: State, attempt: Attempt) -> State:
    assert state.run is not None
    state = update_run(state, attempts=(*state.run.attempts, attempt))
    # A benchmark that could not be run says nothing about the candidate.
    if attempt.recalled or attempt.finding.reason is Reason.BENCHMARK_FAILED:
        return state
    return remember_attempt(state, attempt)


def close_run(state: State, obs: Observation, outcome: Outcome) -> State:
    return update_run(state, outcome=outcome, ended_unix=obs.now_unix, identity=state.identity)


def explain_kept(attempt: Attempt, warnings: tuple[Finding, ...] = ()) -> Outcome:
    verb = "is kept" if attempt.candidate.purpose == "speculate" else "is applied"
    return Outcome(_introduce(attempt, verb), True, attempt, warnings=warnings)


def explain_rejected(attempt: Attempt) -> Outcome:
    baseline = attempt.candidate.purpose == "baseline"
    verb = "could not be measured as the baseline" if baseline else "is not kept"
    return Outcome(_introduce(attempt, verb), False, attempt)


def _introduce(attempt: Attempt, verb: str) -> Finding:
    finding = attempt.finding
    message = f"{attempt.candidate.tuning.describe()} {verb}: {finding.message.rstrip('.')}."
    return replace(finding, message=message)


def _is_same(one: Candidate, other: Candidate) -> bool:
    return (one.tuning, one.purpose) == (other.tuning, other.purpose)
