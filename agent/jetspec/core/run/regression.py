"""Taking a kept command away when live traffic shows that it has stopped paying."""

from jetspec.core.ledger.entries import Candidate
from jetspec.core.run.runs import may_work
from jetspec.core.run.window import check_window, estimate_start
from jetspec.core.state.model import State
from jetspec.core.state.observation import Observation
from jetspec.core.state.recording import record_entry
from jetspec.core.unit.activity import runs_kept
from jetspec.core.verdict import payoff
from jetspec.reasons import Finding, Reason


def find_draft_cost(state: State) -> payoff.DraftCost | None:
    """Return what a drafted token costs the kept command; None if its trial does not say."""
    proof = state.kept.proof if state.kept else None
    if proof is None or proof.verification is None or proof.candidate.purpose == "apply":
        return None
    return payoff.find_draft_cost(proof.verification, proof.prefill_fraction)


def find_regression(state: State, obs: Observation) -> Finding | None:
    cost = find_draft_cost(state)
    if cost is None or not state.is_resting or not runs_kept(state, obs):
        return None
    slices, span = state.live.traffic.slices, obs.config.verify.regression_after
    slow = payoff.find_regression(slices, cost, span)
    if slow is None:
        return None
    return Finding(
        Reason.REGRESSED,
        f"the latest {slow.requests:.0f} requests were decoded "
        f"{-payoff.estimate_gain(slow, cost.likely):.0%} slower than with no speculation: a step "
        f"yielded {slow.tokens_per_step:.2f} tokens, and needs "
        f"{payoff.find_break_even(slow, cost.likely):.2f} to break even",
        "Put the clients' present requests in workload.prompts, or run `jetspec retry`.",
    )


def review_payoff(state: State, obs: Observation) -> tuple[State, Finding | None]:
    """Enter a regression in the ledger as a failure, or return what that waits for."""
    kept, run, config = state.kept, state.run, obs.config
    if not (kept and run and run.outcome and may_work(state, obs)):
        return state, None
    # The unit's own speculation is not jetspec's to remove.
    is_ours = kept.fallbacks and kept.tuning.speculative != obs.deployment.own.speculative
    regression = find_regression(state, obs) if is_ours else None
    if regression is None or config.verify.on_regression == "warn":
        return state, None
    seconds = estimate_start(state.start_seconds)
    if closed := check_window(config.service, obs.minute_of_day, seconds):
        return state, closed
    candidate = Candidate(kept.tuning, "speculate")
    return record_entry(state, obs, candidate, problem=regression, while_kept=True), None
