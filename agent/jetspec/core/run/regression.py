"""Taking a kept command away when live traffic shows that it has stopped paying."""

from dataclasses import replace

from jetspec.core.ledger.entries import Candidate
from jetspec.core.state.model import State
from jetspec.core.state.observation import Observation
from jetspec.core.state.recording import record_entry
from jetspec.core.unit.activity import find_kept, runs_kept
from jetspec.core.unit.metering import list_recent
from jetspec.core.usage import add_usage
from jetspec.core.verdict import payoff
from jetspec.core.verdict.cost import Costs, fit_costs
from jetspec.core.verdict.soundness import find_refusals
from jetspec.reasons import Finding, Reason

LEAST_REFUSED_SHARE = 0.5
"""A smaller share may be one client's own mistake."""


def find_costs(state: State) -> Costs | None:
    """Return the model of the kept command's trial."""
    proof = state.kept.proof if state.kept else None
    if proof is None or proof.verification is None or proof.candidate.purpose == "apply":
        return None
    return fit_costs(proof.verification, proof.prefill_fraction)


def find_regression(state: State, obs: Observation) -> Finding | None:
    costs = find_costs(state)
    if costs is None or not state.is_resting or not runs_kept(state, obs):
        return None
    traffic, span = state.live.traffic, obs.config.verify.regression_after
    latest = add_usage([*list_recent(traffic, span), traffic.partial])
    if latest.refused >= payoff.LEAST_REQUESTS and (
        refusals := find_refusals(costs.clients, latest, LEAST_REFUSED_SHARE)
    ):
        return replace(refusals, reason=Reason.REGRESSED)
    slow = payoff.find_regression(traffic.slices, costs, span)
    if slow is None:
        return None
    return Finding(
        Reason.REGRESSED,
        f"the latest {slow.requests:.0f} requests were served "
        f"{1 - costs.estimate_speedup(slow):.0%} slower than with no speculation: at "
        f"{slow.context:,.0f} tokens of context and {slow.batch:.0f} at once, a step yielded "
        f"{slow.tokens_per_step:.2f} tokens and took as long as {costs.find_step_cost(slow):.2f}",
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
