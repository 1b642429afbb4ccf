import json

import pytest

from jetspec.server import probe
from jetspec.server.stream import CHAT, build_body

HELLO = [{"role": "user", "content": "Hello\nthere"}]
PREFIXES = [
    "(APIServer pid=7) INFO 12-25 10:00:00 [request_logger.py:83] ",
    "\x1b[0;36m(APIServer pid=7)\x1b[0m \x1b[32mINFO\x1b[0m 12-25 10:00:00 [request_logger.py:83] ",
    "Dec 25 10:00:00 robot vllm[7]: (APIServer pid=7) DEBUG 12-25 10:00:00 [a.py:83] ",
    "2026-12-25T10:00:00.123456789Z (APIServer pid=7) INFO 12-25 10:00:00 [a.py:83] ",
    "vllm-1  | (APIServer pid=7) INFO 12-25 10:00:00 [a.py:83] ",
]


def log(body, request="8f3a"):
    return f"Request {request} JSON body: {json.dumps(body, separators=(',', ':'))}"


@pytest.mark.parametrize("prefix", PREFIXES)
def test_only_what_clients_asked_is_read(read, prefix):
    messages = [
        *["Avg prompt throughput: 0.0 tokens/s"] * 2500,
        log({"messages": HELLO, "model": "m", "tools": [{}]}),
        "Request 8f3a details: prompt: 'Request 1 JSON body: {', prompt_token_ids: None.",
        log({"prompt": "Once", "temperature": 0.7}),
        log({"prompt": "cut short"})[:-5],
        log({"input": "an embedding"}),
        log({"prompt": [1, 2]}),
        log({"prompt": "tokenized"}, "N/A"),
        log({**build_body(CHAT, "m", HELLO, 128, {}), "cache_salt": "a" * 32}),
        log(build_body(CHAT, "m", probe.QUESTION, probe.TOKENS, {"ignore_eos": True})),
    ]
    found = read("Loading shards: 100%\n" + "".join(f"{prefix}{each}\n" for each in messages))
    first = {"prompt": "Hello\nthere", "model": "m", "tools": [{}]}
    assert found == read(json.dumps([first, {"prompt": "Once", "temperature": 0.7}]))
    assert (found.format, found.left.records) == ("vllm-log", 6)
