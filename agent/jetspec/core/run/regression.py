"""Taking a kept command away when live traffic shows that it has stopped paying."""

from jetspec.core.ledger.entries import Candidate
from jetspec.core.state.model import State
from jetspec.core.state.observation import Observation
from jetspec.core.state.recording import record_entry
from jetspec.core.unit.activity import find_kept, runs_kept
from jetspec.core.verdict import payoff
from jetspec.reasons import Finding, Reason


def find_draft_cost(state: State) -> payoff.DraftCost | None:
    """Of the kept command."""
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


def find_regression_to_remove(state: State, obs: Observation) -> Finding | None:
    """Return the regression of a command that jetspec chose, unless the file only wants warning."""
    kept, run = state.kept, state.run
    if not (kept and run and run.outcome) or obs.config.verify.on_regression == "warn":
        return None
    is_ours = kept.fallbacks and kept.tuning.speculative != obs.deployment.own.speculative
    return find_regression(state, obs) if is_ours else None


def record_regression(state: State, obs: Observation, regression: Finding) -> State:
    candidate = Candidate(find_kept(state, obs), "speculate")
    return record_entry(state, obs, candidate, problem=regression, while_kept=True)
