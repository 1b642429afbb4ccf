"""Stream the request bodies that vLLM logs under --enable-log-requests."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from jetspec.config.records import SEPARATOR, BadRecord, number_lines

_COLOUR = re.compile(r"(?:\x1b|#033)\[[\d;]*m")
_BODY = re.compile(r"Request\s(\S{1,200})\sJSON\sbody:\s")
_LEVEL = r"(?:DEBUG|INFO|WARN|WARNING|ERROR|CRITICAL)\b"
_TIME = r"\[?(?:\d{4}[-/]\d\d[-/]\d\d[T ]|[A-Z][a-z]{2} +\d+ )\d\d:\d\d:\d\d"
_LOG_LINE = re.compile(
    rf"""(?:[\w.-]+\ +\|\ )?  # Compose names the container.
    (?: \(\w+\ pid=\d+\)
      | \[?{_LEVEL}(?:\]?\ +\[?\d[\d.-]{{4}}|:\ {{2}}|:[\w.]+:)
      | (?-x:{_TIME}).{{0,60}}?(?:\b{_LEVEL}|\[\d+\]:|\ pid=\d)
      | [\d.]+\ -\ \S+\ \[\d\d/
      | Request\ \S+\ JSON\ body:\ \{{
    )""",
    re.VERBOSE,
)
_OWN_SALT = re.compile(r"[0-9a-f]{32}")
_PROBE_TOKENS = 8


def is_log(lines: Sequence[str]) -> bool:
    logged = [text for text in lines if _LOG_LINE.match(_COLOUR.sub("", text[:400]))]
    if any(map(_BODY.search, logged)):
        return True
    # Prompts quote logs too: between separators, or with a question after the line.
    stated = sum(not text.endswith("?") for text in logged)
    return SEPARATOR not in lines and 2 * stated > len(lines)


def stream_requests(file: TextIO) -> Iterator[tuple[int, Any]]:
    """A request that is no client's call for text gives "", a record with nothing to ask."""
    found = False
    for number, text in number_lines(file):
        # A line that quotes a prompt may hold the same words further on.
        if (match := _BODY.search(text)) and "prompt: " not in text[: match.start()]:
            found = True
            try:
                body = json.JSONDecoder().raw_decode(text, match.end())[0]
            except (ValueError, RecursionError):
                hint = (
                    "Remove the line. To log long requests whole, run vLLM without --max-log-len "
                    "and send its output to a file: the journal splits lines at 48 KiB."
                )
                raise BadRecord("has a request body that is cut short", hint, number) from None
            # /tokenize takes prompts too, and has no request id.
            yield number, body if match[1] != "N/A" and _is_replayable(body) else ""
    if not found:
        hint = (
            "Run vLLM with --enable-log-requests and VLLM_REQUEST_BODY_LOG_LEVEL=INFO, and collect "
            'the log again. If these lines are the prompts, write each as {"prompt": "..."}.'
        )
        raise BadRecord("starts a server log that has no request bodies", hint, 1)


def _is_replayable(body: Any) -> bool:
    if not isinstance(body, dict) or not ("messages" in body or type(body.get("prompt")) is str):
        return False
    # jetspec's own requests are logged too: the benchmark's, and the check for life.
    is_salted = _OWN_SALT.fullmatch(str(body.get("cache_salt")))
    is_probe = body.get("ignore_eos") and body.get("max_tokens") == _PROBE_TOKENS
    return not ((is_salted or is_probe) and body.get("stream_options") == {"include_usage": True})
