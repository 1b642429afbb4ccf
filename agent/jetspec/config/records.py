"""Turn one record of a prompts file into a prompt: its messages, label and request fields."""

import json
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pydantic import FiniteFloat, Json, PositiveInt, TypeAdapter, ValidationError

from jetspec.config.values import is_nested_deeper
from jetspec.tuning import count

QUESTION_KEYS = ("messages", "conversations", "prompt", "instruction", "question", "text", "turns")
_PASSAGE_KEYS = ("input", "context", "passage", "document")
_SYSTEM_KEYS = ("system", "system_prompt", "systemprompt", "system_message")
_TURN_KEYS = ("name", "tool_calls", "tool_call_id")
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot"), "assistant"),
    **{role: role for role in ("system", "developer", "tool", "function_call", "observation")},
}
_NUMBERS = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "min_tokens", "top_logprobs"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "thinking_token_budget"),
)
_SWITCHES = (
    *("ignore_eos", "parallel_tool_calls", "logprobs", "include_reasoning"),
    *("skip_special_tokens", "include_stop_str_in_output"),
)
_TABLES = (
    *("response_format", "structured_outputs", "logit_bias"),
    *("chat_template_kwargs", "mm_processor_kwargs"),
)
_LENGTHS = ("max_tokens", "max_completion_tokens")
_TEXTS = ("model", "reasoning_effort", "guided_regex", "guided_grammar")
# A cell of a table is always text, so each of these also takes its value in quotes.
_LIST: TypeAdapter[Any] = TypeAdapter(list[Any] | Json[list[Any]])
_REQUEST_TYPES: dict[str, TypeAdapter[Any]] = {
    **dict.fromkeys(_NUMBERS, TypeAdapter(int | FiniteFloat)),
    **dict.fromkeys(_SWITCHES, TypeAdapter(bool)),
    **dict.fromkeys(_TABLES, TypeAdapter(dict[str, Any] | Json[dict[str, Any]])),
    **dict.fromkeys(("tools", "stop_token_ids", "bad_words", "guided_choice"), _LIST),
    **dict.fromkeys(_TEXTS, TypeAdapter(str)),
    **dict.fromkeys(("tool_choice", "guided_json"), TypeAdapter(str | dict[str, Any])),
    **dict.fromkeys(_LENGTHS, TypeAdapter(PositiveInt)),
    "stop": TypeAdapter(str | list[Any]),
}
_MAX_DEPTH = 64
_MAX_LABEL = 24
_MAX_NAMES = 40

Fields = dict[str, Any]
"""A record's fields. Each `_take` function removes those that it uses."""


@dataclass(frozen=True)
class Prompt:
    messages: tuple[dict[str, Any], ...]
    kind: str = "own"
    request: dict[str, Any] = field(default_factory=dict)
    """Its own fields of the request, such as tools, temperature and max_tokens."""


class Unsendable(Exception):
    """Why a record is skipped, worded to follow "it". It never quotes the record."""


class Leftovers:
    """What the file holds and the benchmark does not send."""

    def __init__(self) -> None:
        self.fields: set[str] = set()
        self.later_turns = 0
        self.skipped: dict[str, tuple[int, int]] = {}
        """For each cause, the first line and the number of records."""

    @property
    def records(self) -> int:
        return sum(number for _, number in self.skipped.values())

    def list_notes(self) -> list[str]:
        skipped = [
            f"Skipped {count(number, 'record')}, first at line {line}: it {cause}."
            for cause, (line, number) in self.skipped.items()
        ]
        return skipped + [
            f"{name} is left out of the records where its value is not one that vLLM takes."
            for name in sorted(self.fields & _REQUEST_TYPES.keys())
        ]

    def add_record(self, line: int, cause: Unsendable) -> None:
        first, number = self.skipped.get(str(cause), (line, 0))
        self.skipped[str(cause)] = first, number + 1

    def add_fields(self, fields: Fields, prefix: str = "") -> None:
        for name in (prefix + key for key, value in fields.items() if value not in ("", [], {})):
            # A key that is no identifier may be private text.
            is_shown = len(self.fields) < _MAX_NAMES and re.fullmatch(
                r"[a-z_][a-z0-9_.]{0,39}", name
            )
            self.fields.add(name if is_shown or name in self.fields else "(other)")


def normalise_key(key: str) -> str:
    """Spell "System Prompt" or "system-prompt" as system_prompt."""
    return "_".join(key.lower().replace("-", " ").split())


def list_prompts(
    record: Any, left: Leftovers, shared: Fields | None = None
) -> Iterator[Prompt | Unsendable]:
    """Yield the record's prompt or why it has none; for a list in a wrapper, each item's."""
    if isinstance(record, str | list):
        record = {"prompt" if isinstance(record, str) else "messages": record}
    if not isinstance(record, dict):
        yield record if isinstance(record, Unsendable) else Unsendable("is not text or an object")
        return
    if is_nested_deeper(record, _MAX_DEPTH):
        yield Unsendable(f"is nested more than {_MAX_DEPTH} deep")
        return
    fields = {normalise_key(key): value for key, value in record.items() if value is not None}
    if shared and fields.keys().isdisjoint(_SYSTEM_KEYS):
        fields.update(shared)
    wrapper = "prompts" if "prompts" in fields else "data"
    if isinstance(fields.get("body"), dict):  # A request in OpenAI's batch format.
        yield from list_prompts(fields.pop("body"), left)
    elif not isinstance(fields.get(wrapper), list):
        try:
            yield Prompt(_take_messages(fields, left), _take_kind(fields), _take_request(fields))
        except Unsendable as cause:
            yield cause
            return
    elif fields.keys() & {"messages", "prompt", "instruction", "question"}:
        yield Unsendable(f'has both a prompt and a "{wrapper}" list')
        return
    else:
        # Under a name that gives way to an item's own system message.
        key = next((key for key in _SYSTEM_KEYS if key in fields), None)
        system = {"system_prompt": fields.pop(key)} if key else shared
        for item in fields.pop(wrapper):
            yield from list_prompts(item, left, system)
    left.add_fields(fields)


def _take_kind(fields: Fields) -> str:
    """Return the label. It shows in the status, so one long enough to be private is not used."""
    for key in ("kind", "category"):
        words = re.findall(r"\w+", unicodedata.normalize("NFKC", str(fields.get(key, ""))).lower())
        if 0 < len(label := "-".join(words)) <= _MAX_LABEL:
            del fields[key]
            return label
    return "own"


def _take_messages(fields: Fields, left: Leftovers) -> tuple[dict[str, Any], ...]:
    key = next((key for key in QUESTION_KEYS if key in fields), "")
    turns = fields.pop(key, None)
    if key in ("messages", "conversations", "turns") and isinstance(turns, str):
        with suppress(ValidationError):
            turns = _LIST.validate_python(turns)
    if key == "turns" and isinstance(turns, list) and turns and isinstance(turns[0], str):
        # These sets have only the user's side, and later turns refer to answers that they lack.
        left.later_turns += len(turns) - 1
        turns = turns[0]
    if isinstance(turns, str) and key != "messages":
        turns = [{"role": "user", "content": _take_passages(key, turns, fields)}]
    if not isinstance(turns, list):
        raise Unsendable('has no "messages" list and no "prompt" text')
    messages = [_read_turn(turn, number, left) for number, turn in enumerate(turns)]
    for name in _SYSTEM_KEYS:
        has_own = name != "system" and messages and messages[0]["role"] in ("system", "developer")
        if isinstance(system := fields.get(name), str) and system.strip() and not has_own:
            messages.insert(0, {"role": "system", "content": _tidy(fields.pop(name))})
    # The recorded answer is what the server is to write, so the prompt ends before it.
    while messages and not (messages[-1]["role"] in ("user", "tool") and messages[-1]["content"]):
        messages.pop()
    while messages and messages[0]["role"] == "assistant":
        messages.pop(0)
    if not messages:
        raise Unsendable("asks nothing")
    return tuple(messages)


def _take_passages(key: str, ask: str, fields: Fields) -> str:
    """Return the question, followed by the passages that it is about."""
    names = list(_PASSAGE_KEYS)
    if key in ("instruction", "question"):
        # Alpaca's "text" is the whole exchange, with the answer.
        names += [n for n in ("text", "question") if ask.strip() not in str(fields.get(n, ""))]
    is_alpaca = key == "instruction" or "instruction" in fields
    for name in names:
        if passage := _read_passage(name, fields.get(name, "")):
            del fields[name]
            # Data sets often keep the parts beside the prompt that was made of them.
            if (is_alpaca and name == "input") or passage.strip() not in ask:
                ask = f"{ask}\n\n{passage}"
    return ask


def _read_passage(name: str, value: Any) -> str:
    if isinstance(value, bool) or value == {}:
        return ""
    if isinstance(value, str | int | float):
        return str(value)
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return "\n\n".join(value)
    if isinstance(value, list) and all(isinstance(each, int) for each in value):
        return ""  # Token ids, such as Ollama's "context".
    raise Unsendable(f'has a field "{name}" that is not text')


def _read_turn(turn: Any, number: int, left: Leftovers) -> dict[str, Any]:
    """Return one of OpenAI's or ShareGPT's messages in OpenAI's form."""
    if not isinstance(turn, dict):
        raise Unsendable("has a message that is not an object")
    role = _ROLES.get(str(turn.get("role", turn.get("from"))).strip().lower())
    if role is None:
        raise Unsendable("has a message whose role is not system, user, assistant or tool")
    content = turn.get("content", turn.get("value"))
    if not isinstance(content, str | list) and not turn.get("tool_calls"):
        raise Unsendable("has a message with no content")
    used = ("role", "from", "content", "value", *_TURN_KEYS)
    left.add_fields({key: turn[key] for key in turn if key not in used and turn[key]}, "messages.")
    if role == "function_call":
        call = {"id": f"call{number:05}", "type": "function", "function": _read_call(content)}
        return {"role": "assistant", "content": "", "tool_calls": [call]}
    if role == "observation":
        return {"role": "tool", "content": content, "tool_call_id": f"call{number - 1:05}"}
    rest = {key: turn[key] for key in _TURN_KEYS if turn.get(key)}
    return {
        "role": role,
        "content": _tidy(content) if isinstance(content, str) else content,
        **rest,
    }


def _read_call(text: Any) -> dict[str, Any]:
    try:
        call = json.loads(text)
        return {"name": call["name"], "arguments": json.dumps(call.get("arguments", {}))}
    except (ValueError, TypeError, KeyError, RecursionError):
        raise Unsendable("has a function_call that is not one call in JSON") from None


def _tidy(text: str) -> str:
    """Trim a text and compose its accents, so that the editor that saved it does not matter."""
    return unicodedata.normalize("NFC", text.strip())


def _take_request(fields: Fields) -> dict[str, Any]:
    """Return the request's fields. One of another type is a data set's own, and is left."""
    # Where gateways log the sampling, and where OpenAI's client is given vLLM's own fields.
    for name in ("model_parameters", "extra_body"):
        if isinstance(fields.get(name), dict):
            nested = {key: value for key, value in fields.pop(name).items() if value is not None}
            fields.update({**nested, **fields})
    request = {}
    for name in [name for name in fields if name in _REQUEST_TYPES]:
        value = fields[name]
        if isinstance(value, str) and name in (*_NUMBERS, *_LENGTHS):
            value = _respell_number(value, is_length=name in _LENGTHS)
        with suppress(ValidationError):
            if (value := _REQUEST_TYPES[name].validate_python(value)) not in ("", [], {}):
                request[name] = value
            del fields[name]
    if "max_completion_tokens" in request:
        request["max_tokens"] = request.pop("max_completion_tokens")
    if "tools" in request:
        request["tools"] = [*map(_wrap_tool, request["tools"])]
    else:
        # vLLM logs "none" for a request without tools, and turns down any other value.
        request.pop("tool_choice", None)
    return request


def _respell_number(text: str, is_length: bool) -> str:
    """Undo a spreadsheet's formatting: "1.200" tokens are 1200, and a temperature "0,7" is 0.7."""
    text = unicodedata.normalize("NFKC", text)
    if is_length:
        return re.sub(r"[., ](?=\d{3}\b)", "", text)
    return re.sub(r"^(-?\d),(\d+)$", r"\1.\2", text)


def _wrap_tool(tool: Any) -> Any:
    """Put one of ShareGPT's bare functions into OpenAI's form."""
    is_bare = isinstance(tool, dict) and "name" in tool and "type" not in tool
    return {"type": "function", "function": tool} if is_bare else tool
