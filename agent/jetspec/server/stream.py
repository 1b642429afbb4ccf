"""One streamed generation, timed as `vllm bench serve` times it."""

import json
import time
from collections.abc import AsyncIterable, AsyncIterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, Literal

import anyio
import httpx

from jetspec.server.client import (
    Broken,
    Rejected,
    check_status,
    read_blocks,
    read_error,
    translate_errors,
)

Route = Literal["/v1/chat/completions", "/v1/completions"]
CHAT: Route = "/v1/chat/completions"
COMPLETIONS: Route = "/v1/completions"
Messages = Sequence[Mapping[str, Any]]

MOST_LINE_BYTES = 1 << 20
SEND_BYTES = 64 << 10
BYTES_A_TOKEN = 8 << 10
"""Ample for a chunk with log probabilities."""


@dataclass
class Reply:
    """One answer and its timing. It is filled in as the stream arrives, so a stall can be seen."""

    started: float = 0.0
    ended: float = 0.0
    arrivals: list[float] = field(default_factory=list)
    """When each chunk with tokens came."""

    pieces: list[str] = field(default_factory=list)
    thought: int = 0
    """How many characters of the text are reasoning, which comes first."""

    calls: dict[int, tuple[str, str]] = field(default_factory=dict)
    """The name and arguments of each tool call."""

    tokens: int | None = None
    prompt_tokens: int | None = None
    finish: str | None = None

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def content(self) -> str:
        return self.text[self.thought :]


def build_body(
    route: Route, model: str, messages: Messages, max_tokens: int, extra: Mapping[str, Any]
) -> dict[str, Any]:
    # These would change what is counted.
    dropped = ("n", "max_completion_tokens", "messages", "prompt", "echo", "cache_salt")
    return {
        **{key: value for key, value in extra.items() if key not in dropped},
        **({"messages": list(messages)} if route == CHAT else {"prompt": flatten(messages)}),
        "model": model,
        "max_tokens": max_tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def flatten(messages: Messages) -> str:
    """Return a conversation as one text, for a base model."""
    texts = []
    for message in messages:
        content = message.get("content")
        if isinstance(content, list):
            texts += [str(part.get("text", "")) for part in content if isinstance(part, dict)]
        elif content:
            texts.append(str(content))
    return "\n\n".join(texts) + "\n\n"


def encode_body(body: Mapping[str, Any]) -> bytes:
    return json.dumps(body, default=str).encode()


async def generate(
    client: httpx.AsyncClient,
    route: Route,
    body: Mapping[str, Any],
    reply: Reply,
    timeout: float | None = None,
    encoded: bytes | None = None,
    salt: str | None = None,
) -> None:
    """Send one request, and fill in `reply`. `timeout` is for the whole answer.

    Requests with one body can share its `encoded` form, each with a cache `salt` of its own.
    """
    data = encoded or encode_body(body)
    opening = encode_body({"cache_salt": salt})[:-1] + b"," if salt else b"{"
    length = len(opening) + len(data) - 1
    headers = {"Content-Type": "application/json", "Content-Length": str(length)}
    most = MOST_LINE_BYTES + BYTES_A_TOKEN * body["max_tokens"]

    async def write_content() -> AsyncIterator[bytes]:
        # In pieces, so that a wave of requests with images holds no copy for each.
        yield opening + data[1:SEND_BYTES]
        for start in range(SEND_BYTES, len(data), SEND_BYTES):
            yield data[start : start + SEND_BYTES]

    async def start_clock(event: str, _: object) -> None:
        # Not sooner: a wave's connections are set up in turn, which is no delay of the server's.
        if event == "http11.send_request_headers.started":
            reply.started = time.perf_counter()

    with translate_errors(), anyio.fail_after(timeout):
        request = client.stream(
            "POST",
            route,
            content=write_content(),
            headers=headers,
            timeout=None,
            extensions={"trace": start_clock},
        )
        async with request as response, aclosing(read_blocks(response, most)) as blocks:
            await check_status(response)
            await read_stream(blocks, reply)


async def read_stream(blocks: AsyncIterable[bytes], reply: Reply) -> None:
    await _read_events(blocks, reply)
    if reply.finish is None:
        raise Broken("the server's stream ended in the middle of an answer")
    if reply.finish in ("error", "abort"):
        raise Broken(f"the server ended an answer with {reply.finish!r}", status=500)


async def _read_events(blocks: AsyncIterable[bytes], reply: Reply) -> None:
    # Split as bytes: text would also split at U+2028 and the like, which JSON leaves bare.
    rest = b""
    async for block in blocks:
        now = time.perf_counter()
        *lines, rest = (rest + block).split(b"\n")
        if len(rest) > MOST_LINE_BYTES:
            raise ValueError("a line is too long")
        for data in (line[5:].strip() for line in lines if line.startswith(b"data:")):
            if data == b"[DONE]":
                return
            _read_chunk(json.loads(data), reply, now)


def _read_chunk(chunk: dict[str, Any], reply: Reply, now: float) -> None:
    if chunk.get("error") or chunk.get("object") == "error":
        error = chunk.get("error") or chunk
        code = error.get("code") if isinstance(error, dict) else None
        if code == 400 and not reply.arrivals:
            raise Rejected("the server answered with error 400", read_error(chunk), 400)
        status = code if code in (429, 503) and not reply.arrivals else 500
        raise Broken("the server sent an error in its answer", read_error(chunk), status)
    reply.ended = now
    if usage := chunk.get("usage"):
        counts = (usage.get("completion_tokens"), usage.get("prompt_tokens"))
        reply.tokens, reply.prompt_tokens = (
            n if type(n) is int and 0 <= n < 1e9 else None for n in counts
        )
    for choice in chunk.get("choices") or ():
        reply.finish = choice.get("finish_reason") or reply.finish
        delta = choice.get("delta") or {}
        thought = delta.get("reasoning") or delta.get("reasoning_content") or ""
        piece = thought + (delta.get("content") or choice.get("text") or "")
        reply.thought += len(thought)
        calls = delta.get("tool_calls") or ()
        for call in calls:
            function, index = call.get("function") or {}, call.get("index", 0)
            name, arguments = reply.calls.get(index, ("", ""))
            arguments += function.get("arguments") or ""
            reply.calls[index] = (name or function.get("name") or "", arguments)
        if piece:
            reply.pieces.append(piece)
        if piece or calls:
            reply.arrivals.append(now)
