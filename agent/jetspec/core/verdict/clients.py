"""Failing a change that gains on the benchmark, but not on the requests that clients send."""

from dataclasses import replace

from jetspec.core.verdict.cost import COVERED, SHORT_CONTEXT, fit_costs
from jetspec.core.verdict.machine import Side
from jetspec.core.verdict.result import QUIET_HINT, Verification, format_change
from jetspec.reasons import Finding, Reason

LEAST_REQUESTS = 3
LEAST_GAIN = 0.05
"""What the model must expect the clients to gain. Less is within its error of a loss."""


def judge_for_clients(result: Verification, candidate: Side) -> Verification:
    costs = fit_costs(result, candidate.latest.prefill_fraction)
    if not (costs and costs.clients.requests >= LEAST_REQUESTS and costs.clients.is_slice(0)):
        return result
    clients = costs.clients
    theirs = (
        f"the clients' requests ({clients.cached + clients.uncached:,.0f} tokens in, of which "
        f"{clients.cached:,.0f} cached, {clients.generated_tokens / clients.requests:,.0f} out, "
        f"{clients.batch:.0f} at once)"
    )
    longest = COVERED * (costs.contexts[0] + SHORT_CONTEXT) - SHORT_CONTEXT
    if len(costs.contexts) == 1 and clients.context > longest:
        finding = Finding(Reason.INCONCLUSIVE, f"nothing as long as {theirs} was timed", QUIET_HINT)
        return replace(result, verdict="fail", close=True, finding=finding)
    is_drafting = candidate.most_batch is None or round(clients.batch) <= candidate.most_batch
    gain = round(costs.predict_speedup(clients, is_drafting) - 1, 4)
    # Beyond the measured loads it is good enough to reject a change, but not to publish.
    result = replace(result, client_throughput_gain=gain if costs.covers(clients) else None)
    if gain >= LEAST_GAIN:
        return result
    message = f"throughput {format_change(gain)} for {theirs}, though on the benchmark "
    hint = "Try another method or draft, or set workload.prompts to the clients' real requests."
    if min(costs.lost_tokens, clients.cached) > clients.uncached / 2:
        hint = "This method gives up hits in the prefix cache; try another, or vLLM 0.35 or later."
    finding = Finding(Reason.NO_GAIN, message + result.finding.message, hint)
    return replace(result, verdict="fail", finding=finding)
