"""One look at a server: is it up, does it generate, and what does it say of itself."""

import httpx

from jetspec.core.facts import Probe, ServerFacts
from jetspec.core.usage import Usage, find_own_part
from jetspec.server import stream
from jetspec.server.client import (
    Endpoint,
    Rejected,
    ServedModel,
    ServerError,
    TimedOut,
    fetch,
    fetch_model,
    fetch_version,
    open_client,
)
from jetspec.server.metrics import Metrics, fetch_metrics

QUESTION = ({"role": "user", "content": "Count from one to twenty in words."},)
TOKENS = 8
# Without ignore_eos a terse model could stop before its first decoding step.
FIELDS = {"temperature": 0, "ignore_eos": True}
LOOK_TIMEOUT = 10.0
"""The most that anything but the generation is waited for."""


def probe_server(
    endpoint: Endpoint, generate: bool, timeout: float, unless_past: float | None = None
) -> Probe:
    """Blocks, and never raises. `timeout` is for the generation, and for each other request.

    No generation is asked for if the server's count of decoded tokens is past `unless_past`.
    """
    try:
        with open_client(endpoint, min(timeout, LOOK_TIMEOUT)) as client:
            return _look(client, generate, timeout, unless_past)
    except ServerError as error:
        refused = isinstance(error, Rejected) and error.is_about_key
        return Probe("refused" if refused else "down", detail=error.describe())


def _look(client: httpx.Client, generate: bool, timeout: float, unless_past: float | None) -> Probe:
    fetch(client, "/health")
    try:
        model = fetch_model(client)
    except Rejected as error:
        return Probe("refused", detail=error.describe())
    before, reply = fetch_metrics(client), stream.Reply()
    if not generate:
        return Probe("healthy", _gather(client, model, before))
    if before.usage and unless_past is not None and before.usage.decoded > unless_past:
        return Probe("serving", _gather(client, model, before))
    problem: ServerError | None = None
    try:
        _ask(client, model, reply, timeout)
    except (Rejected, TimedOut) as error:
        problem = error
    after, tokens = fetch_metrics(client), reply.tokens or len(reply.arrivals)
    facts, own = _gather(client, model, after), Usage()
    if before.usage and after.usage and tokens:
        own = find_own_part(after.usage.minus(before.usage), tokens, reply.prompt_tokens or 0)
    if isinstance(problem, Rejected):
        return Probe("refused", facts, problem.describe())
    if tokens > 1:
        return Probe("serving", facts, own=own)
    if problem is None:
        return Probe("stuck", facts, f"it generated {tokens} of {TOKENS} tokens", own)
    moved = after.tokens != before.tokens
    return Probe("busy" if moved else "stuck", facts, f"no answer came in {timeout:g} s", own)


def _ask(client: httpx.Client, model: ServedModel, reply: stream.Reply, timeout: float) -> None:
    def send(route: stream.Route) -> None:
        body = stream.build_body(route, model.id, QUESTION, TOKENS, FIELDS)
        stream.generate(client, route, body, reply, timeout)

    try:
        send(stream.CHAT)
    except Rejected as error:
        if error.is_about_key:
            raise
        send(stream.COMPLETIONS)


def _gather(client: httpx.Client, model: ServedModel, metrics: Metrics) -> ServerFacts:
    positions = metrics.drafting.accepted_per_position if metrics.drafting else ()
    return ServerFacts(
        model=model.root,
        version=fetch_version(client),
        max_model_len=model.max_model_len,
        share=metrics.share,
        kv_cache_tokens=metrics.kv_cache_tokens,
        speculating=metrics.speculating,
        depth=len(positions) or None,
        in_flight=metrics.in_flight,
        tokens=metrics.tokens,
        usage=metrics.usage,
    )
