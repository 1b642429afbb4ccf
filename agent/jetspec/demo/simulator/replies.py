"""The JSON that vLLM sends back."""

import os
import time
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

from jetspec.demo.simulator.flags import Flags
from jetspec.demo.simulator.request import Completion

Json = dict[str, Any]


def list_models(flags: Flags) -> Json:
    def card(name: str, root: str, parent: str | None) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "vllm",
            "root": root,
            "parent": parent,
            "max_model_len": None if parent else flags.max_model_len,
            "permission": [],
        }

    cards = [card(name, flags.model, None) for name in flags.names]
    cards += [card(name, path, flags.names[0]) for name, path in flags.loras.items()]
    return {"object": "list", "data": cards}


def describe_error(message: str, status: int) -> Json:
    kind = {404: "NotFoundError", 500: "InternalServerError"}.get(status, "BadRequestError")
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


def build_reply(completion: Completion) -> Json:
    total = len(completion.answer)
    said = _say(completion, 0, total)
    choice = {"message": {"role": "assistant", "content": None, **said}}
    return {
        **_head(completion, "chat.completion"),
        "choices": [_choice(choice if completion.chat else said, completion.finish_reason)],
        "usage": _usage(completion, total),
    }


def stream_reply(completion: Completion, steps: Iterable[int], options: Json) -> Iterator[Json]:
    head = _head(completion, "chat.completion.chunk")
    total = len(completion.answer)

    def chunk(said: Json, done: int) -> Json:
        finish = completion.finish_reason if done == total else None
        body = {**head, "choices": [_choice({"delta": said} if completion.chat else said, finish)]}
        if options.get("include_usage") and options.get("continuous_usage_stats"):
            body["usage"] = _usage(completion, done)
        return body

    sent = 0
    for done in steps:
        if completion.chat and not sent:
            yield chunk({"role": "assistant", "content": ""}, 0)
        yield chunk(_say(completion, sent, done), done)
        sent = done
    if options.get("include_usage"):
        yield {**head, "choices": [], "usage": _usage(completion, total)}


def _head(completion: Completion, chat_object: str) -> Json:
    return {
        "id": f"{'chatcmpl' if completion.chat else 'cmpl'}-{os.urandom(8).hex()}",
        "object": chat_object if completion.chat else "text_completion",
        "created": int(time.time()),
        "model": completion.model,
    }


def _choice(content: Json, finish: str | None) -> Json:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish}


def _usage(completion: Completion, done: int) -> Json:
    prompt = len(completion.prompt)
    usage = {"prompt_tokens": prompt, "total_tokens": prompt + done, "completion_tokens": done}
    details = {"prompt_tokens_details": {"cached_tokens": completion.cached}}
    return {**usage, **details} if completion.reports_cached else usage


def _say(completion: Completion, start: int, end: int) -> Json:
    """Return the fields of a message or a chunk that carry these tokens of the answer."""

    def read(first: int, last: int) -> str:
        return "".join(completion.answer[max(start, first) : min(end, last)])

    if not completion.chat:
        return {"text": read(0, end)}
    calls = []
    for index, (first, last) in enumerate(pairwise((*completion.calls, end))):
        if arguments := read(first, last):
            call: Json = {"index": index, "function": {"arguments": arguments}}
            if first >= start:
                call |= {"id": f"call-{index}", "type": "function"}
                call["function"]["name"] = completion.tool
            calls.append(call)
    said = {
        "reasoning": read(0, completion.thinking),
        "content": "" if completion.calls else read(completion.thinking, end),
        "tool_calls": calls,
    }
    return {key: value for key, value in said.items() if value} or {"content": ""}
