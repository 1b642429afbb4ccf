"""Having the prefix that prompts share in vLLM's cache, and the rest of each prompt not.

A request hits the cache only of requests with the same salt. So a salt serves each prompt once, and
the shared prefix alone is sent with it first.
"""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

from jetspec.bench.sender import draw_salt
from jetspec.config.records import Prompt
from jetspec.server.stream import Messages, flatten
from jetspec.tuning import digest

LEAST_SHARED = 200
"""Characters. A shorter prefix saves too little time to be worth a request."""


class SharedPrefixes:
    def __init__(self, prompts: Sequence[Prompt], send: Callable[[Prompt, str], None]) -> None:
        """`send` sends a prefix with a salt. Prompts are later known by their identity."""
        groups: dict[str, list[Prompt]] = {}
        for prompt in prompts:
            opening = flatten(prompt.messages)[:LEAST_SHARED]
            tools = prompt.request.get("tools")
            groups.setdefault(digest(tools or opening, prompt.request.get("model")), []).append(
                prompt
            )
        self._prefixes = {
            id(prompt): prefix
            for group in groups.values()
            if (prefix := _write_prefix(group))
            for prompt in group
        }
        self._send, self._salt = send, draw_salt()
        self._sent: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self._prefixes)

    def choose_salt(self, prompt: Prompt) -> str:
        """Return a salt under which this prompt's shared prefix, and no more of it, is cached."""
        prefix = self._prefixes.get(id(prompt))
        if prefix is None:
            return draw_salt()
        if id(prompt) in self._sent:
            self._salt, self._sent = draw_salt(), set()
        if id(prefix) not in self._sent:
            self._send(prefix, self._salt)
        self._sent |= {id(prompt), id(prefix)}
        return self._salt


def _write_prefix(group: Sequence[Prompt]) -> Prompt | None:
    """Return a request that is only what these prompts begin with; None if that is little."""
    first, conversations = group[0], [prompt.messages for prompt in group]
    if len(group) == 1:
        # Clients that send a system prompt send it every time.
        shared = list(takewhile(lambda each: each.get("role") == "system", first.messages))
    else:
        shared = _find_common(conversations)
    has_tools = len(group) > 1 and first.request.get("tools")
    if not has_tools and len(flatten(shared)) < LEAST_SHARED:
        return None
    if not shared or shared[-1].get("role") != "user":
        shared.append({"role": "user", "content": "?"})
    return Prompt(tuple(map(dict, shared)), first.kind, first.request)


def _find_common(conversations: Sequence[Messages]) -> list[Any]:
    shared: list[Any] = []
    for turn in zip(*conversations, strict=False):
        if all(each == turn[0] for each in turn):
            shared.append(turn[0])
            continue
        contents: list[Any] = [each.get("content") for each in turn]
        is_alike = isinstance(contents[0], str | list) and len(set(map(type, contents))) == 1
        # Of text, the characters; of a list, the parts.
        columns = zip(*contents, strict=False) if is_alike else ()
        length = sum(1 for _ in takewhile(lambda each: each.count(each[0]) == len(each), columns))
        content = contents[0][:length] if length else None
        return [*shared, {**turn[0], "content": content}] if content else shared
    return shared
