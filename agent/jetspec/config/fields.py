"""Turn a record's fields into a prompt, and note the fields that play no part in it."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from jetspec.config.records import BadRecord
from jetspec.config.request_fields import take_request

FORMATS = 'Write one JSON object a line, with "messages" or "prompt", or plain text, one a line.'
_CONVERSATION_KEYS = ("messages", "conversations")
_TEXT_KEYS = ("prompt", "instruction", "question", "text")
_PASSAGE_KEYS = ("input", "context", "passage", "document")
_SYSTEM_KEYS = ("system", "system_prompt", "systemprompt", "system_message")
_TURN_KEYS = ("name", "tool_calls", "tool_call_id")
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot"), "assistant"),
    **{role: role for role in ("system", "developer", "tool")},
}
_NAME = re.compile(r"[a-z_][\w.-]{0,39}", re.ASCII)
_MOST_NAMES = 40

Fields = dict[str, Any]
"""Each reader below takes out the fields that it uses."""


@dataclass(frozen=True)
class Prompt:
    messages: tuple[dict[str, Any], ...]
    kind: str = "own"
    request: dict[str, Any] = field(default_factory=dict)
    """Its own fields of the request, such as tools, temperature and max_tokens."""


class Leftovers:
    """What the file holds and the benchmark does not send."""

    def __init__(self) -> None:
        self.fields: set[str] = set()
        self.later_turns = 0
        self.records = 0

    def add_fields(self, names: Iterable[str]) -> None:
        for name in names:
            # A key that is no identifier may be private text.
            is_shown = len(self.fields) < _MOST_NAMES and _NAME.fullmatch(name)
            self.fields.add(name if is_shown or name in self.fields else "(other)")


def list_prompts(record: Any, left: Leftovers, shared: Fields | None = None) -> Iterator[Prompt]:
    if isinstance(record, str) and record.strip() and not shared:
        yield Prompt(({"role": "user", "content": record.strip()},))
        return
    if isinstance(record, str | list):
        record = {"prompt" if isinstance(record, str) else "messages": record}
    if not isinstance(record, dict):
        raise BadRecord("is neither text nor an object", FORMATS)
    fields = {key.strip().lower(): value for key, value in record.items() if value is not None}
    if shared and fields.keys().isdisjoint(_SYSTEM_KEYS):
        fields.update(shared)
    wrapper = "prompts" if "prompts" in fields else "data"
    if isinstance(fields.get("body"), dict):  # A request in OpenAI's batch format.
        yield from list_prompts(fields.pop("body"), left)
    elif isinstance(fields.get(wrapper), list):
        if fields.keys() & {"messages", "prompt", "instruction", "question"}:
            problem = f'has both a prompt and a "{wrapper}" list'
            raise BadRecord(problem, 'Put the whole of each prompt in one "prompt".')
        # Under a name that gives way to an item's own system message.
        key = next((key for key in _SYSTEM_KEYS if key in fields), None)
        system = {"system_prompt": fields.pop(key)} if key else shared
        for item in fields.pop(wrapper):
            yield from list_prompts(item, left, system)
    elif messages := _take_messages(fields, left):
        yield Prompt(tuple(messages), _read_kind(fields.pop("kind", "")), take_request(fields))
    else:
        left.records += 1
        return
    left.add_fields(key for key, value in fields.items() if value not in ("", [], {}))


def _read_kind(value: Any) -> str:
    """A label shows in status, so anything long enough to be private text is turned down."""
    label = "-".join(re.findall(r"\w+", unicodedata.normalize("NFKC", str(value)).lower()))
    if len(label) > 24:
        raise BadRecord('has a "kind" of over 24 characters', 'Use a short label, such as "code".')
    return label or "own"


def _take_messages(fields: Fields, left: Leftovers) -> list[dict[str, Any]]:
    """Empty for a record with nothing to ask, of which public data sets have a few."""
    key = next((k for k in (*_CONVERSATION_KEYS, *_TEXT_KEYS, "turns") if k in fields), "")
    turns = fields.pop(key, None)
    if key == "turns" and isinstance(turns, list) and turns and isinstance(turns[0], str):
        # Spec-Bench has only the user's side, and later turns refer to answers that it lacks.
        left.later_turns += len(turns) - 1
        turns = turns[0]
    if isinstance(turns, str) and key != "messages":
        turns = [{"role": "user", "content": _join_passages(key, turns, fields)}]
    if not isinstance(turns, list):
        raise BadRecord('has no "messages" list and no "prompt" text', FORMATS)
    messages = [_read_turn(turn, left) for turn in turns]
    for name in _SYSTEM_KEYS:
        has_own = name != "system" and messages and messages[0]["role"] in ("system", "developer")
        if isinstance(system := fields.get(name), str) and system.strip() and not has_own:
            messages.insert(0, {"role": "system", "content": fields.pop(name).strip()})
    # The recorded answer is what the server is to write, so the prompt ends before it.
    while messages and not (messages[-1]["role"] in ("user", "tool") and messages[-1]["content"]):
        messages.pop()
    while messages and messages[0]["role"] == "assistant":
        messages.pop(0)
    return messages


def _join_passages(key: str, ask: str, fields: Fields) -> str:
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
    hint = 'Write it into "prompt" as your application does, or rename it to leave it out.'
    raise BadRecord(f'has a field "{name}" that is not text', hint)


def _read_turn(turn: Any, left: Leftovers) -> dict[str, Any]:
    hint = 'Write each as {"role": "user", "content": "..."}.'
    if not isinstance(turn, dict):
        raise BadRecord("has a message that is not an object", hint)
    role = _ROLES.get(str(turn.get("role", turn.get("from"))).strip().lower())
    if role is None:
        raise BadRecord("has a message whose role is not system, user, assistant or tool", hint)
    content = turn.get("content", turn.get("value"))
    if not isinstance(content, str | list) and not turn.get("tool_calls"):
        raise BadRecord("has a message with no content", hint)
    unused = turn.keys() - {"role", "from", "content", "value", *_TURN_KEYS}
    left.add_fields(f"messages.{key}" for key in sorted(unused) if turn[key])
    rest = {key: turn[key] for key in _TURN_KEYS if turn.get(key)}
    content = content.strip() if isinstance(content, str) else content
    return {"role": role, "content": content, **rest}
