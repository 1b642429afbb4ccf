"""The fields of a record that belong to its request, and are sent with its prompt."""

import json
import re
from typing import Any

from jetspec.config.records import BadRecord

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
_LISTS = ("tools", "stop_token_ids", "bad_words", "guided_choice")
_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(_NUMBERS, (int, float)),
    **dict.fromkeys(_SWITCHES, (bool,)),
    **dict.fromkeys(_TABLES, (dict,)),
    **dict.fromkeys(_LISTS, (list,)),
    **dict.fromkeys(("model", "reasoning_effort", "guided_regex", "guided_grammar"), (str,)),
    **dict.fromkeys(("tool_choice", "guided_json"), (str, dict)),
    "stop": (str, list),
    "max_tokens": (int,),
    "max_completion_tokens": (int,),
}
_NUMERAL = re.compile(r"-?(0|[1-9][0-9]{0,18})(\.[0-9]+)?")


def take_request(fields: dict[str, Any]) -> dict[str, Any]:
    """Takes them out of `fields`. One of another type is a data set's own, and is left there."""
    if isinstance(fields.get("extra_body"), dict):  # As OpenAI's client is given vLLM's own.
        fields.update(fields.pop("extra_body"))
    for name, value in fields.items():
        # vLLM takes a number in quotes too, and a converted spreadsheet has no other kind.
        if int in _TYPES.get(name, ()) and isinstance(value, str) and _NUMERAL.fullmatch(value):
            fields[name] = json.loads(value)
    names = [name for name, value in fields.items() if type(value) in _TYPES.get(name, ())]
    request = {name: value for name in names if (value := fields.pop(name)) not in ("", [], {})}
    if "max_completion_tokens" in request:
        request["max_tokens"] = request.pop("max_completion_tokens")
    if request.get("max_tokens", 1) < 1:
        raise BadRecord("has a max_tokens below 1", "Raise it, or leave it out.")
    if "tools" not in request:
        # vLLM logs "none" for a request without tools, and turns down any other value.
        request.pop("tool_choice", None)
    return request
