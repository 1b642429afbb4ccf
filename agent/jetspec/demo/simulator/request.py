"""A completion request: checking it, and deciding what the model will say."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from jetspec.demo.simulator import text
from jetspec.demo.simulator.engine import Decoder

_TWO_PLACES = re.compile(r"\band (in )?the\b")
"""A question like "in the hall and in the barn" gets two tool calls."""


class RequestError(Exception):
    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Completion:
    chat: bool
    model: str
    prompt: list[str]
    answer: list[str]
    finish_reason: str
    thinking: int = 0
    """How many of the first tokens are reasoning."""

    tool: str | None = None
    calls: tuple[int, ...] = ()
    """Where in the answer the arguments of each call of `tool` begin."""

    cached: int = 0
    reports_cached: bool = False


def plan_completion(body: dict[str, Any], chat: bool, engine: Decoder) -> Completion:
    flags, profile = engine.launch.flags, engine.profiles.current
    model = body.get("model") or flags.names[0]
    _check(body, chat, model, engine)
    prompt = _read_messages(body["messages"]) if chat else _read_prompt(body["prompt"])
    room = flags.max_model_len - len(prompt)
    limit = body.get("max_completion_tokens", body.get("max_tokens"))
    if limit is None:
        limit = max(room, 1) if chat else 16
    if not isinstance(limit, int) or limit < 1:
        raise RequestError(f"max_tokens must be at least 1, got {limit}.")
    if limit > room:
        raise RequestError(
            f"This model's maximum context length is {flags.max_model_len} tokens. However, you "
            f"requested {limit} output tokens and your prompt contains {len(prompt)} input tokens."
        )

    cached = engine.use_cache(prompt, body.get("cache_salt"))
    used = {
        "cache_hit": cached,
        "response_format": body.get("response_format"),
        "adapter": model in flags.loras,
        "image": chat and _has_image(body["messages"]),
    }
    features = [name for name, is_used in used.items() if is_used]

    def suffers(kind: str) -> bool:
        return bool(
            engine.find_fault(kind, tokens=len(prompt) + limit, joining=1, features=features)
        )

    if features:
        engine.crash_if_due("crash", tokens=len(prompt), features=features)
    if suffers("error"):
        raise RequestError("Internal server error", 500)
    planned = Completion(
        chat, model, prompt, [""], "stop", cached=cached, reports_cached=flags.token_details
    )
    thinking = profile.answer_tokens // 2 if chat and profile.reasoning else 0
    after_thought = replace(
        planned, answer=text.write_answer(prompt, thinking, 0), thinking=thinking
    )
    if chat and body.get("tools") and body.get("tool_choice") != "none":
        function = body["tools"][0]["function"]
        return _cut(_add_calls(after_thought, function, suffers, engine), limit)
    if wanted := body.get("response_format"):
        written = _write_object((wanted.get("json_schema") or {}).get("schema") or {})
        return _cut(_add_text(after_thought, "{" * suffers("broken_json") + written), limit)
    if suffers("empty"):
        return planned
    length = min(limit, max(profile.answer_tokens, body.get("min_tokens") or 1))
    answer = text.write_answer(prompt, length, profile.copy)
    if suffers("loop"):
        answer = text.loop_answer(answer, limit)
    if suffers("garble"):
        answer = text.garble_answer(answer)
    if body.get("ignore_eos"):
        answer += text.loop_answer(answer, limit - len(answer))
    finish = "length" if len(answer) == limit else "stop"
    return replace(planned, answer=answer, finish_reason=finish, thinking=thinking)


def _add_calls(
    planned: Completion, function: dict[str, Any], suffers: Callable[[str], bool], engine: Decoder
) -> Completion:
    name, arguments = function["name"], _write_object(function.get("parameters") or {})
    if suffers("leaked_tools") and next(engine.tool_requests) % 2:
        markup = f'<tool_call> {{"name": "{name}", "arguments": {arguments}}} </tool_call>'
        return _add_text(planned, markup)
    arguments = "{}" if suffers("lost_arguments") else arguments
    calls = [(arguments[:-2] or "{") if suffers("broken_tools") else arguments]
    if _TWO_PLACES.search("".join(planned.prompt)):
        calls.insert(0, "{}" if suffers("lost_first_arguments") else calls[0])
    for call in calls:
        planned = _add_text(replace(planned, calls=(*planned.calls, len(planned.answer))), call)
    return replace(planned, tool=name, finish_reason="tool_calls")


def _add_text(planned: Completion, words: str) -> Completion:
    return replace(planned, answer=planned.answer + text.tokenize(words))


def _cut(planned: Completion, limit: int) -> Completion:
    finish = planned.finish_reason if len(planned.answer) <= limit else "length"
    return replace(planned, answer=planned.answer[:limit], finish_reason=finish)


def _has_image(messages: list[dict[str, Any]]) -> bool:
    lists = (each["content"] for each in messages if isinstance(each.get("content"), list))
    return any(part.get("type") == "image_url" for parts in lists for part in parts)


def _check(body: dict[str, Any], chat: bool, model: str, engine: Decoder) -> None:
    flags = engine.launch.flags
    if model not in (*flags.names, *flags.loras):
        raise RequestError(f"The model `{model}` does not exist.", 404)
    if chat and not (engine.profiles.current.chat_template or flags.chat_template):
        raise RequestError(
            "As of transformers v4.44, default chat template is no longer allowed, so you must "
            "provide a chat template if the tokenizer does not define one."
        )
    if body.get("stream_options") and not body.get("stream"):
        raise RequestError("Stream options can only be defined when `stream=True`.")
    if body.get("tools") and body.get("tool_choice", "auto") == "auto" and not flags.tools:
        raise RequestError(
            '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set'
        )
    if chat and _has_image(body["messages"]) and not engine.profiles.current.vision:
        raise RequestError(f"{flags.model} is not a multimodal model")
    sampling = {**flags.sampling, **body}
    clashes = (sampling.get("min_p") and sampling.get("temperature") != 0) or body.get("logit_bias")
    if engine.launch.speculation and clashes and engine.profiles.current.release <= (0, 34):
        raise RequestError(
            "The min_p and logit_bias sampling parameters are not yet supported with "
            "speculative decoding."
        )


def _read_messages(messages: list[dict[str, Any]]) -> list[str]:
    parts = []
    for message in messages:
        content = message.get("content") or ""
        parts += [content] if isinstance(content, str) else [p.get("text", "") for p in content]
    return text.tokenize(" ".join(parts))


def _read_prompt(prompt: str | list[Any]) -> list[str]:
    if isinstance(prompt, str):
        return text.tokenize(prompt)
    return text.tokenize(" ".join(map(str, prompt)))


def _write_object(schema: dict[str, Any]) -> str:
    samples = {"integer": 4, "number": 4.5, "boolean": True, "array": [], "object": {}}
    return json.dumps(
        {
            name: (each.get("enum") or [samples.get(str(each.get("type")), "hall four")])[0]
            for name, each in schema.get("properties", {}).items()
        }
    )
