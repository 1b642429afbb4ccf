"""Whatever answers on the port or is written to a log, each read ends and holds little."""

import itertools
import json
import socket
import sys
import threading
import time
import tracemalloc
from contextlib import contextmanager, suppress

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from jetspec.host.process import LINE_BYTES, MOST_LINES, keep_tail, read_tail
from jetspec.server import stream
from jetspec.server.client import Endpoint, ServerError, call_server
from jetspec.server.failures import read_failure
from jetspec.server.metrics import NAMES, fetch_metrics
from jetspec.server.probe import QUESTION, probe_server

DEADLINE = 0.1
MOST_MEMORY = 24 << 20
HEAD = b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n"

values = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["choices", "delta", "content", "usage", "error", "code"]), inner
        )
    ),
)
pieces = st.one_of(
    st.binary(min_size=1, max_size=40),
    values.map(lambda value: f"data: {json.dumps(value)}\n\n".encode()),
    st.builds(
        'vllm:{}{{position="{}"}} {}\n'.format,
        st.sampled_from(NAMES),
        st.text(max_size=2),
        st.floats(),
    ).map(str.encode),
    st.sampled_from(
        [
            b": keep-alive\n\n",
            b"data: " + b"[" * 5000,
            "it\u2019s ".encode() * 6000 + b"\n",
            b"x",
            b'data: {"choices":[{"delta":{"content":"a"}}]}\n\n',
        ]
    ),
)
inputs = st.tuples(
    st.lists(pieces, min_size=1, max_size=4).map(b"".join),
    st.sampled_from(["once", "endless", "slow"]),
)
heads = st.sampled_from(
    [HEAD, HEAD, HEAD, HEAD.replace(b"200", b"500"), b"HTTP/1.1 200 OK\r\nX: ", b""]
)
examples = settings(max_examples=40, deadline=None, database=None)


@contextmanager
def answer_with(head, data, manner):
    """A server on a free loopback port, which never closes first unless `manner` is "once"."""

    def send(connection):
        with connection, suppress(OSError):
            connection.recv(65536)
            connection.sendall(head)
            block = data * (1 + (1 << 16) // len(data)) if manner == "endless" else data
            for _ in [0] if manner == "once" else itertools.count():
                connection.sendall(block)
                time.sleep(DEADLINE / 4 if manner == "slow" else 0)

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=send, args=(listener.accept()[0],), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield Endpoint(f"http://127.0.0.1:{listener.getsockname()[1]}")
        listener.shutdown(socket.SHUT_RDWR)


@contextmanager
def limit_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < MOST_MEMORY
    finally:
        tracemalloc.stop()


async def read_stream(client):
    body = stream.build_body(stream.CHAT, "m", QUESTION, 8, {})
    await stream.generate(client, stream.CHAT, body, stream.Reply(), DEADLINE)


# The input never ends, so a read that misses its deadline runs into the test's own timeout.
@pytest.mark.timeout(120)
@pytest.mark.parametrize("read", [read_stream, fetch_metrics])
@seed(1)
@examples
@given(heads, inputs)
def test_a_read_from_the_server_ends_with_a_result_or_our_own_error(read, head, sent):
    with (
        answer_with(head, *sent) as endpoint,
        limit_memory(),
        suppress(ServerError),
    ):
        call_server(endpoint, DEADLINE, read)


@pytest.mark.timeout(120)
@seed(1)
@settings(examples, max_examples=15)
@given(inputs)
def test_a_log_is_read_within_its_deadline_and_its_size(tmp_path_factory, sent):
    (data, manner), path = sent, tmp_path_factory.getbasetemp() / "piece"
    path.write_bytes(data * (1 + (1 << 16) // len(data)) if manner == "endless" else data)
    again = {"once": "break", "endless": ":", "slow": "sleep 0.02"}[manner]
    with limit_memory():
        text, _ = read_tail(["sh", "-c", f'while cat "$0"; do {again}; done', path], DEADLINE)
    assert len(text) <= (MOST_LINES + 1) * (LINE_BYTES + 1)
    assert read_failure(text, 1, None).finding.message


def test_the_cause_is_found_after_three_thousand_long_lines():
    line = "INFO it\u2019s ".encode() * 3000 + b"\n"
    with limit_memory():
        text = keep_tail(
            itertools.chain([line] * 3000, [b"torch.OutOfMemoryError: CUDA out of memory"])
        )
    assert read_failure(text, 1, None).finding.reason.value == "OutOfMemory"


def test_a_secret_is_never_cut_in_two():
    assert "sesa" not in keep_tail([b"x " * (LINE_BYTES // 2 - 2) + b"sesame and more"])


def test_a_program_that_succeeds_is_told_from_one_that_fails():
    assert read_tail([sys.executable, "-c", "print('a')"], 60) == ("a\n", True)
    assert read_tail([sys.executable, "-c", "exit('b')"], 60) == ("b\n", False)


@pytest.mark.parametrize(
    "answer",
    [HEAD + b"<html>", HEAD.replace(b"200 OK", b"404 No") + b"x", b"SSH-2.0-OpenSSH\r\n\r\n"],
)
def test_another_program_on_the_port_is_foreign(answer):
    with answer_with(b"", answer, "once") as endpoint:
        assert probe_server(endpoint, True, 30).state == "foreign"
