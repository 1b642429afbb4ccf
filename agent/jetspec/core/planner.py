"""The planner: from the ledger of attempts so far to the next step, or the end of the run.

It keeps no place of its own. Each call reads the whole ledger again, so a retry, a resumed
agent and a search are all the same thing to it. A step is one of:

    Candidate    put this on trial
    Attempt      enter this remembered outcome in the ledger, at no cost
    CheckModels  find out about these drafts first
    Fetch        download this draft first, while the old server still serves
    Outcome      the run is over
"""

from collections.abc import Iterable

from jetspec.core import guards
from jetspec.core.baselines import find_baseline, plan_baseline
from jetspec.core.candidates import (
    continue_option,
    derive_share,
    is_option,
    mend_start,
    open_option,
)
from jetspec.core.drafts import Option, list_options, models_to_check
from jetspec.core.effects import CheckModels, Fetch
from jetspec.core.inputs import hash_goal
from jetspec.core.ledger import (
    ENDS_THE_RUN,
    explain_kept,
    explain_rejected,
    find_winner,
    is_acceptable,
    list_attempts,
    list_latest,
    read_gain,
    recall_attempt,
)
from jetspec.core.observation import Observation
from jetspec.core.position import find_good, find_running, is_home
from jetspec.core.reasons import Finding, Reason
from jetspec.core.state import Attempt, Candidate, Outcome, State
from jetspec.core.tuning import Tuning

Step = Candidate | Attempt | CheckModels | Fetch | Outcome


def plan_step(state: State, obs: Observation) -> Step:
    attempts = list_attempts(state, obs)
    if is_cut_short(attempts):
        return end_early(state, obs, explain_rejected(attempts[-1]))
    if obs.unmanageable:
        return Outcome(obs.unmanageable, False) if is_change_asked(obs) else _observe()
    if not obs.desired.speculation.enabled:
        return _plan_plain(state, obs, attempts)
    step = _plan_speculation(state, obs, attempts)
    if isinstance(step, Outcome) and not step.as_asked and step.attempt:
        return _plan_share_after_rejection(state, obs, attempts) or step
    return step


def is_change_asked(obs: Observation) -> bool:
    desired = obs.desired
    return desired.speculation.enabled is not None or bool(desired.memory.gpu_memory_utilization)


def is_cut_short(attempts: list[Attempt]) -> bool:
    if not attempts:
        return False
    last = attempts[-1]
    return last.finding.reason in ENDS_THE_RUN or last.candidate.purpose == "baseline"


def end_early(state: State, obs: Observation, otherwise: Outcome) -> Outcome:
    """A search that is cut short ends on the best that it has proven, if anything."""
    good = find_good(state, obs)
    proven = find_winner((a for a in list_attempts(state, obs) if a.candidate.tuning == good), obs)
    return explain_kept(proven, (otherwise.finding,)) if proven else otherwise


def find_plain_target(state: State, obs: Observation) -> Tuning:
    """What is asked for when speculation is off, or left as the unit has it."""
    own, asked = obs.deployment.own, obs.desired.memory.gpu_memory_utilization
    if obs.desired.speculation.enabled is False or own.speculative is None:
        return Tuning(None, asked or own.share)
    return Tuning(own.speculative, derive_share(state, obs, own.method))


def find_options(state: State, obs: Observation) -> list[Option] | CheckModels:
    identity, deployment = state.identity, obs.deployment
    target = identity.model if identity else deployment.model or ""
    models = models_to_check(obs.desired, target, obs.catalogue)
    if any(model not in state.live.reports for model in models):
        return CheckModels(models)
    return list_options(
        obs.desired,
        obs.device,
        target,
        identity.max_model_len if identity else deployment.max_model_len,
        identity.version if identity else None,
        obs.catalogue,
        state.live.reports,
    )


def check_service(state: State, obs: Observation) -> list[guards.Check]:
    return guards.check_service(obs.desired, obs.device, obs.deployment, state.live.health.facts)


def check_baseline(state: State, obs: Observation, candidate: Candidate) -> list[guards.Check]:
    """The rules that look at the service as it runs without speculation."""
    baseline, running = find_baseline(state, obs, candidate), find_running(state, obs)
    checks = []
    if running and running.speculative is None:
        checks.append(guards.check_headroom(obs.desired, obs.device.memory_available_gib))
    elif baseline:
        checks.append(guards.check_headroom(obs.desired, baseline.available_gib))
    if baseline:
        checks.append(guards.check_bottleneck(obs.desired, baseline.measurement))
    return checks


def _plan_plain(state: State, obs: Observation, attempts: list[Attempt]) -> Step:
    assert state.run is not None
    if attempts:
        last = attempts[-1]
        if is_acceptable(last, obs):
            return explain_kept(last)
        again = mend_start(state, obs, attempts)
        return again if again and _can_afford(state, obs, again) else explain_rejected(last)
    target = find_plain_target(state, obs)
    if target == find_good(state, obs) and is_home(state, obs) and not state.run.restarts:
        if not is_change_asked(obs):
            return _observe()
        message = f"vLLM runs as asked: {target.describe()}."
        proof = state.kept.proof if state.kept else None
        return Outcome(Finding(Reason.APPLIED, message), True, proof)
    return _plan_apply(state, obs, target) or _refuse_restarts(obs)


def _plan_apply(state: State, obs: Observation, target: Tuning) -> Candidate | Attempt | None:
    candidate = Candidate(target, "apply")
    recalled = recall_attempt(state, obs, candidate)
    if recalled and not is_acceptable(recalled, obs):
        return recalled
    if not _can_afford(state, obs, candidate):
        return None
    return plan_baseline(state, obs, candidate) or candidate


def _plan_share_after_rejection(
    state: State, obs: Observation, attempts: list[Attempt]
) -> Step | None:
    asked, good = obs.desired.memory.gpu_memory_utilization, find_good(state, obs)
    if asked is None or good.speculative is not None or good.share == asked:
        return None
    if any(a.candidate.purpose == "apply" for a in attempts):
        return None
    if any(a.failure and a.failure.fitting_share and a.failure.remedy == "lower" for a in attempts):
        return None  # A share no higher than this one did not fit.
    return _plan_apply(state, obs, Tuning(None, asked))


def _plan_speculation(state: State, obs: Observation, attempts: list[Attempt]) -> Step:
    kept = state.kept
    if not attempts and kept and kept.goal == hash_goal(state, obs) and _is_in_force(state, obs):
        proof = kept.proof or Attempt(
            Candidate(kept.tuning, "speculate"), Finding(Reason.PASSED, "it was proven earlier")
        )
        return explain_kept(proof)
    if refusal := _find_refusal(check_service(state, obs)):
        return Outcome(refusal, False, provisional=True)
    options = find_options(state, obs)
    if isinstance(options, CheckModels):
        return options
    speculation = obs.desired.speculation
    open_choice = speculation.method == "auto" and not speculation.model
    attempts = [a for a in attempts if a.candidate.purpose == "speculate"]
    refusals: list[Finding] = []
    for option in options:
        tried = [a for a in attempts if is_option(a.candidate.tuning, option)]
        step = _plan_option(state, obs, option, tried, open_choice)
        if isinstance(step, Finding):
            refusals.append(step)
        elif step is not None:
            return step
        if find_winner(tried, obs) or (not open_choice and any(a.verification for a in tried)):
            break
    return _conclude(state, obs, attempts, refusals[-1:] if open_choice else refusals)


def _plan_option(
    state: State, obs: Observation, option: Option, tried: list[Attempt], open_choice: bool
) -> Step | Finding | None:
    """The next step with this option; why it is passed over; or None when it is spent."""
    assert state.run is not None
    if not tried and option.refusal:
        return option.refusal
    left = obs.desired.service.max_restarts - state.run.restarts - 1
    candidate = (
        continue_option(state, obs, option, tried, left)
        if tried
        else open_option(state, obs, option)
    )
    if candidate is None:
        return None
    repeated = any(a.candidate.tuning == candidate.tuning for a in tried)
    if not repeated and (recalled := recall_attempt(state, obs, candidate)):
        return recalled
    if not tried and (refusal := _find_refusal(check_baseline(state, obs, candidate))):
        return refusal
    if not tried and open_choice and (hopeless := _rule_out_ngram(state, obs, candidate)):
        return hopeless
    if option.needs_fetch and option.model and obs.deployment.can_fetch:
        if option.model not in state.live.fetched:
            return Fetch(state.live.reports[option.model])
        problem = state.live.fetched[option.model]
        if problem and problem.reason is Reason.DRAFT_UNAVAILABLE:
            return problem
    return _prepare(state, obs, candidate) or _refuse_restarts(obs).finding


def _prepare(state: State, obs: Observation, candidate: Candidate) -> Candidate | Attempt | None:
    """The candidate, or its baseline first; None if the restarts for both are not left."""
    baseline = plan_baseline(state, obs, candidate)
    if baseline is None:
        return candidate if _can_afford(state, obs, candidate) else None
    if not _can_afford(state, obs, baseline, then=1):
        return None
    costly = baseline.tuning != find_running(state, obs)
    return (costly and recall_attempt(state, obs, baseline)) or baseline


def _conclude(
    state: State, obs: Observation, attempts: list[Attempt], refusals: list[Finding]
) -> Step:
    winner = find_winner(attempts, obs)
    if winner and winner.candidate.tuning == find_good(state, obs) and _is_in_force(state, obs):
        return explain_kept(winner)
    if winner:
        # Only a verdict from this run puts a command in force.
        step = _prepare(state, obs, winner.candidate) if winner.recalled else None
        return step or end_early(state, obs, _refuse_restarts(obs))
    if attempts:
        measured = [a for a in list_latest(attempts) if a.verification]
        return explain_rejected(max(measured, key=read_gain) if measured else attempts[-1])
    return Outcome(refusals[0], False, provisional=True)


def _rule_out_ngram(state: State, obs: Observation, candidate: Candidate) -> Finding | None:
    baseline = find_baseline(state, obs, candidate)
    if candidate.tuning.method != "ngram" or baseline is None:
        return None
    verify, ceiling = obs.desired.verify, baseline.measurement.ngram_ceiling
    needed = verify.disable_below if verify.on_marginal == "keep" else verify.min_throughput_gain
    if ceiling is None or ceiling >= needed:
        return None
    return Finding(
        Reason.NO_DRAFT,
        f"No draft is usable for this model, and ngram could gain at most {ceiling:.0%} on "
        f"these answers, short of {needed:.0%}.",
        "Name a draft in speculation.model, or your real prompts in workload.prompts; "
        "`jetspec plan` shows why each draft was passed over.",
    )


def _is_in_force(state: State, obs: Observation) -> bool:
    """The last good command runs, or will as soon as no trial is wanted."""
    return is_home(state, obs) or state.displaced


def _can_afford(state: State, obs: Observation, candidate: Candidate, then: int = 0) -> bool:
    """One restart is always held back for going back."""
    assert state.run is not None
    cost = int(candidate.tuning != find_running(state, obs))
    return state.run.restarts + cost + then + 1 <= obs.desired.service.max_restarts


def _find_refusal(checks: Iterable[guards.Check]) -> Finding | None:
    return next((check.finding for check in checks if check.result == "refuse"), None)


def _refuse_restarts(obs: Observation) -> Outcome:
    most = obs.desired.service.max_restarts
    finding = Finding(
        Reason.RESTART_LIMIT,
        f"This change needs more than the {most} restarts that one run may cost.",
        "Raise service.max_restarts, or run `jetspec retry`.",
    )
    return Outcome(finding, False)


def _observe() -> Outcome:
    message = "No change is asked for; vLLM runs as its unit has it."
    return Outcome(Finding(Reason.OBSERVING, message), True)
