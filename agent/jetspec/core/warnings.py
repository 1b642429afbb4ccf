"""What the status says beside its headline: the verdict that explains it, and warnings."""

from dataclasses import replace

from jetspec.core.drafts.options import QUANTIZED_HEAD, Option, get_head_format, is_option
from jetspec.core.ledger.conditions import VERSION, holds
from jetspec.core.ledger.entries import Verdict
from jetspec.core.run.kept import has_asked_share
from jetspec.core.run.prospects import WORTH_A_RESTART, Entrant, expect_gain
from jetspec.core.run.regression import find_regression
from jetspec.core.run.runs import may_work
from jetspec.core.run.search import continue_option
from jetspec.core.run.situation import (
    Situation,
    check_baseline,
    check_service,
    describe_situation,
    find_options,
    rule_out_ngram,
)
from jetspec.core.state.model import State
from jetspec.core.state.observation import Observation, read_conditions
from jetspec.core.unit.activity import runs_kept
from jetspec.reasons import RETRY_HINT, Finding, Reason
from jetspec.tuning import is_path, loads_weights

_MOST_NAMED = 3
_FEWEST_RESTARTS = 3
"""For a retry to measure a baseline, try one method and go back."""


def find_explanation(state: State, obs: Observation) -> Verdict | None:
    """Return the verdict that explains what runs or, after a rejection, the rejected one."""
    outcome = state.run.outcome if state.run else None
    if outcome and outcome.verdict and obs.release is None:
        return outcome.verdict
    return state.kept.proof if state.kept else None


def find_proof(state: State, obs: Observation) -> Verdict | None:
    """Return the verdict on what runs, while it is about this vLLM, model and workload."""
    proof = state.kept.proof if state.kept and runs_kept(state, obs) else None
    if proof is None or proof.verification is None:
        return None
    return proof if holds(proof.conditions, read_conditions(obs, state.identity)) else None


def list_warnings(state: State, obs: Observation) -> list[Finding]:
    warnings = list(state.run.outcome.warnings) if state.run and state.run.outcome else []
    verdict = find_explanation(state, obs)
    if verdict and verdict.verification:
        warnings += verdict.verification.warnings
        if verdict.power_mode != obs.device.power_mode:
            message = (
                f"The verdict was reached in power mode {verdict.power_mode}, "
                f"and the board is now in {obs.device.power_mode}."
            )
            warnings.append(Finding(Reason.STALE_VERDICT, message, "Run `jetspec retry`."))
    manageable = not obs.unmanageable and obs.unit.state != "missing"
    # The rules need vLLM's version, which is not known until it has answered.
    if obs.config.speculation.enabled and manageable and state.run and state.identity:
        warnings += _warn_of_speculation(describe_situation(state, obs), verdict is not None)
    if manageable and state.run and state.run.outcome and may_work(state, obs):
        warnings += _warn_of_share(describe_situation(state, obs))
    if slow := find_regression(state, obs):
        warnings.append(replace(slow, message=f"Speculation has stopped paying: {slow.message}."))
    warnings += obs.unit_warnings
    if obs.unmanageable and obs.unit.state == "dead":
        warnings.append(obs.unmanageable)  # It may be why the unit does not start.
    if obs.blocker:
        warnings.append(obs.blocker)
    return list(dict.fromkeys(warnings))


def _warn_of_share(situation: Situation) -> list[Finding]:
    asked = situation.shares.asked
    if asked is None or has_asked_share(situation):
        return []
    share = situation.kept_tuning.share or situation.shares.default
    message = f"memory.gpu_memory_utilization asks for {asked:g}, but vLLM stays at {share}."
    return [Finding(Reason.NOT_APPLIED, message, RETRY_HINT)]


def _warn_of_speculation(situation: Situation, measured: bool) -> list[Finding]:
    checks = check_service(situation) + (check_baseline(situation) if measured else [])
    warnings = [check.finding for check in checks if check.result == "warn" and check.finding]
    options = find_options(situation)
    if isinstance(options, list):
        usable = [option for option in options if option.refusal is None]
        warnings += _find_in_focus(situation, usable).warnings if usable else ()
        warnings += filter(None, [_warn_of_untried(situation, options)])
        if not any(option.model and not is_path(option.model) for option in usable):
            # With no draft to download, it is no matter that one could not be.
            warnings = [w for w in warnings if w.reason is not Reason.DRAFT_NOT_FETCHED]
    warnings += situation.catalogue.problems
    return warnings + [problem for problem in situation.fetched.values() if problem]


def _find_in_focus(situation: Situation, options: list[Option]) -> Option:
    """Return the option that runs or is kept, else the first."""
    tunings = [each for each in (situation.running, situation.kept_tuning) if each]
    return next((o for each in tunings for o in options if is_option(each, o)), options[0])


def _warn_of_untried(situation: Situation, options: list[Option]) -> Finding | None:
    evidence, kept, outcome = situation.evidence, situation.kept, situation.run.outcome
    if not (outcome and outcome.verdict and situation.config.speculation.is_open):
        return None
    entries = [e for e in evidence.ledger if holds(e.conditions, evidence.present, [VERSION])]
    if not any(entry.measurement for entry in entries):
        return None
    tunings = list({entry.tuning.token: entry.tuning for entry in entries}.values())
    entrants, untried = [], []
    for option in options:
        own = [tuning for tuning in tunings if is_option(tuning, option)]
        if own:
            tried = [*filter(None, map(evidence.judge, own))]
            candidate = continue_option(situation, option, tried) if tried else None
            entrants.append(Entrant(option, tried, candidate))
        elif not (option.refusal or (kept and is_option(kept.tuning, option))):
            untried.append(option)
    names = [
        option.describe()
        for option in untried
        if loads_weights(option.method) or not rule_out_ngram(situation)
        if not situation.fetched.get(option.model or "")
        if expect_gain(situation, option, entrants) >= WORTH_A_RESTART
    ]
    names += [
        f"{each.option.describe()} with {QUANTIZED_HEAD}"
        for each in entrants
        if each.option.head_format and kept and is_option(kept.tuning, each.option)
        if not any(get_head_format(tuning) for tuning in tunings)
    ]
    if not names:
        return None
    hint = "Run `jetspec retry`."
    if situation.config.service.max_restarts < _FEWEST_RESTARTS:
        hint = f"Raise service.max_restarts to {_FEWEST_RESTARTS} or more; run `jetspec retry`."
    message = f"Not tried, and possibly faster: {', '.join(names[:_MOST_NAMED])}."
    return Finding(Reason.UNTRIED, message, hint)
