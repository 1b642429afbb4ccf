"""A completion request: checking it, and deciding what the model will say."""

import json
from dataclasses import dataclass
from typing import Any

from jetspec.demo.simulator import text
from jetspec.demo.simulator.engine import Engine


class Rejected(Exception):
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
    """The function whose arguments the answer is."""


def plan_completion(body: dict[str, Any], chat: bool, engine: Engine) -> Completion:
    flags, profile = engine.launch.flags, engine.profiles.current
    model = body.get("model") or flags.names[0]
    _check(body, chat, model, engine)
    prompt = _read_messages(body["messages"]) if chat else _read_prompt(body["prompt"])
    room = flags.max_model_len - len(prompt)
    limit = body.get("max_completion_tokens", body.get("max_tokens"))
    if limit is None:
        limit = max(room, 1) if chat else 16
    if not isinstance(limit, int) or limit < 1:
        raise Rejected(f"max_tokens must be at least 1, got {limit}.")
    if limit > room:
        raise Rejected(
            f"This model's maximum context length is {flags.max_model_len} tokens. However, you "
            f"requested {limit} output tokens and your prompt contains {len(prompt)} input tokens."
        )

    def suffers(kind: str) -> bool:
        return engine.find_fault(kind, tokens=len(prompt) + limit, joining=1) is not None

    if chat and body.get("tools") and body.get("tool_choice") != "none":
        name, arguments = _call_tool(body["tools"][0]["function"])
        call = text.tokenize(arguments[:-2] if suffers("broken_tools") else arguments) or ["{"]
        finish = "tool_calls" if len(call) <= limit else "length"
        return Completion(chat, model, prompt, call[:limit], finish, tool=name)
    length = min(limit, max(profile.answer_tokens, body.get("min_tokens") or 1))
    answer = text.write_answer(prompt, length, profile.copy)
    if suffers("empty"):
        return Completion(chat, model, prompt, [""], "stop")
    if suffers("loop"):
        answer = text.loop_answer(answer, limit)
    if suffers("garble"):
        answer = text.garble_answer(answer)
    if body.get("ignore_eos"):
        answer += text.loop_answer(answer, limit - len(answer))
    thinking = profile.answer_tokens // 2 if chat and profile.reasoning else 0
    finish = "length" if len(answer) == limit else "stop"
    return Completion(chat, model, prompt, answer, finish, thinking)


def _check(body: dict[str, Any], chat: bool, model: str, engine: Engine) -> None:
    flags = engine.launch.flags
    if model not in (*flags.names, *flags.loras):
        raise Rejected(f"The model `{model}` does not exist.", 404)
    if chat and not (engine.profiles.current.chat_template or flags.chat_template):
        raise Rejected(
            "As of transformers v4.44, default chat template is no longer allowed, so you must "
            "provide a chat template if the tokenizer does not define one."
        )
    if body.get("stream_options") and not body.get("stream"):
        raise Rejected("Stream options can only be defined when `stream=True`.")
    if body.get("tools") and body.get("tool_choice", "auto") == "auto" and not flags.tools:
        raise Rejected(
            '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set'
        )
    if engine.launch.speculation and (body.get("min_p") or body.get("logit_bias")):
        raise Rejected(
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


def _call_tool(function: dict[str, Any]) -> tuple[str, str]:
    samples = {"integer": 4, "number": 4.5, "boolean": True, "array": [], "object": {}}
    properties = (function.get("parameters") or {}).get("properties", {})
    arguments = {
        name: (schema.get("enum") or [samples.get(str(schema.get("type")), "hall four")])[0]
        for name, schema in properties.items()
    }
    return function["name"], json.dumps(arguments)
