"""One probe of a server: is it up, does it generate, and what does it say of itself."""

import httpx

from jetspec.core.facts import Probe, ProbeState, ServerFacts
from jetspec.core.usage import Usage, find_own_part
from jetspec.server import stream
from jetspec.server.client import (
    Endpoint,
    Foreign,
    Rejected,
    ServedModel,
    ServerError,
    TimedOut,
    call_server,
    fetch,
    fetch_model,
    fetch_version,
    is_paused,
)
from jetspec.server.metrics import Metrics, fetch_metrics

QUESTION = ({"role": "user", "content": "Count from one to twenty in words."},)
TOKENS = 8
# Without ignore_eos a terse model could stop before its first decoding step.
FIELDS = {"ignore_eos": True}
KEY_DETAIL = "it does not take the API key that jetspec has"
FETCH_TIMEOUT = 10.0
"""The most that anything but the generation is waited for."""


def probe_server(
    endpoint: Endpoint, generate: bool, timeout: float, unless_past: float | None = None
) -> Probe:
    """Return the server's state and what it says of itself. It blocks, and never raises.

    `timeout` is for the generation, and for each other request.
    No generation is asked for if the server's count of decoded tokens is past `unless_past`.
    """
    try:
        each_fetch = min(timeout, FETCH_TIMEOUT)
        return call_server(endpoint, each_fetch, _probe, generate, timeout, unless_past)
    except ServerError as error:
        if isinstance(error, Rejected) and error.is_about_key:
            return Probe("refused", detail=f"{error}: {KEY_DETAIL}")
        foreign = isinstance(error, Rejected | Foreign) and not error.is_full
        return Probe("foreign" if foreign else "down", detail=error.describe())


async def _probe(
    client: httpx.AsyncClient, generate: bool, timeout: float, unless_past: float | None
) -> Probe:
    await fetch(client, "/health")
    model, before = await fetch_model(client), await _try_metrics(client)
    if before.asleep or await is_paused(client):
        return Probe("asleep", await _collect_facts(client, model, before))
    if not generate:
        return Probe("healthy", await _collect_facts(client, model, before))
    if before.usage and unless_past is not None and before.usage.decoded > unless_past:
        return Probe("serving", await _collect_facts(client, model, before))
    reply, problem = stream.Reply(), None
    try:
        await _ask(client, model, reply, timeout)
    except ServerError as error:
        if not (error.status or isinstance(error, TimedOut)):
            raise
        problem = error
    after, tokens = await _try_metrics(client), reply.tokens or len(reply.arrivals)
    own = Usage()
    if before.usage and after.usage:
        rise = after.usage.minus(before.usage)
        own = find_own_part(rise, tokens, reply.prompt_tokens or 0) if tokens else own
        own = own._replace(refused=rise.refused)  # A base model refuses the first try.
    moved = (after.tokens, after.cache_usage) != (before.tokens, before.cache_usage)
    state = _classify(problem, tokens, moved)
    detail = problem.describe() if problem else f"it generated {tokens} of {TOKENS} tokens"
    return Probe(state, await _collect_facts(client, model, after), detail, own)


def _classify(problem: ServerError | None, tokens: int, moved: bool) -> ProbeState:
    if problem is None or isinstance(problem, TimedOut):
        return "serving" if tokens > 1 else "busy" if problem and moved else "stuck"
    if problem.is_full:
        return "full"
    if problem.status in (404, 501):
        return "serving"  # It is not a model that generates, such as one for embeddings.
    return "refused" if isinstance(problem, Rejected) else "failed"


async def _try_metrics(client: httpx.AsyncClient) -> Metrics:
    """Return the metrics, or empty ones: a missing page must not fail the probe."""
    try:
        return await fetch_metrics(client)
    except ServerError:
        return Metrics()


async def _ask(
    client: httpx.AsyncClient, model: ServedModel, reply: stream.Reply, timeout: float
) -> None:
    async def send(route: stream.Route) -> None:
        body = stream.build_body(route, model.id, QUESTION, TOKENS, FIELDS)
        await stream.generate(client, route, body, reply, timeout)

    try:
        await send(stream.CHAT)
    except Rejected as error:
        if error.is_about_key or error.is_full:
            raise
        await send(stream.COMPLETIONS)


async def _collect_facts(
    client: httpx.AsyncClient, model: ServedModel, metrics: Metrics
) -> ServerFacts:
    return ServerFacts(
        model=model.root,
        version=await fetch_version(client),
        max_model_len=model.max_model_len,
        share=metrics.share,
        kv_cache_tokens=metrics.kv_cache_tokens,
        speculating=metrics.speculating,
        depth=len(metrics.counters.accepted_per_position) or None,
        in_flight=metrics.in_flight,
        tokens=metrics.tokens,
        usage=metrics.usage,
    )
