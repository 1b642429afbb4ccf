import threading
import time
from contextlib import suppress

import pytest

from jetspec.server import stream
from jetspec.server.client import Endpoint, ServerError, call_server
from jetspec.server.probe import QUESTION, probe_server
from tests.harness.simulator import MODEL, find_free_port, run_simulator

NGRAM = {"method": "ngram", "num_speculative_tokens": 4}


def probe(server, generate=True, timeout=30, key=None):
    return probe_server(Endpoint(server.url, key), generate, timeout)


def test_facts_are_read_after_the_generation():
    flags = ("--served-model-name", "local", "--gpu-memory-utilization", "0.5")
    with run_simulator(*flags, speculative=NGRAM) as server:
        look, generation = probe(server, generate=False), probe(server)
    assert (look.state, look.facts.tokens, generation.state) == ("healthy", 0, "serving")
    facts = generation.facts
    assert (facts.model, facts.version) == (MODEL, "0.32.0")
    assert (facts.speculating, facts.depth, facts.share) == (True, 4, 0.5)
    assert facts.tokens > 0


def test_a_base_model_with_no_statistics():
    profile = {"chat_template": False}
    with run_simulator("--disable-log-stats", profile=profile, speculative=NGRAM) as server:
        result = probe(server)
    assert (result.state, result.facts.speculating, result.facts.depth) == ("serving", None, None)


def test_a_wrong_key_is_refused_and_never_shown():
    with run_simulator("--api-key", "right") as server:
        results = [probe(server, key=key) for key in ("right", None, "sesame", "sesame\nx")]
    assert [each.state for each in results] == ["serving", "refused", "refused", "refused"]
    assert "sesame" not in repr(results) + repr(Endpoint("", "sesame"))


@pytest.mark.parametrize("url", ["http://127.0.0.1:{}", "http://[::1", "127.0.0.1:{}", ""])
def test_nothing_there_is_down(url):
    assert probe_server(Endpoint(url.format(find_free_port())), True, 5).state == "down"


@pytest.mark.parametrize(("fault", "state"), [("hang", "stuck"), ("crash_on_decode", "down")])
def test_health_alone_is_not_serving(fault, state):
    with run_simulator(profile={"faults": [{"kind": fault}]}) as server:
        assert probe(server, generate=False).state == "healthy"
        assert probe(server, timeout=2).state == state


@pytest.mark.parametrize(
    ("flag", "state"), [("--max-num-seqs", "busy"), ("--max-num-queued-reqs", "full")]
)
def test_a_full_server_is_not_stuck(flag, state):
    profile = {"step_ms": 20, "answer_tokens": 4000}
    with run_simulator(flag, "1", profile=profile) as server:
        body = stream.build_body(stream.CHAT, MODEL, QUESTION, 4000, {})
        reply = stream.Reply()

        def occupy():
            with suppress(ServerError):
                call_server(Endpoint(server.url), 30, stream.generate, stream.CHAT, body, reply)

        threading.Thread(target=occupy, daemon=True).start()
        while not reply.arrivals:
            time.sleep(0.01)
        assert probe(server, timeout=1).state == state


def test_proxy_settings_are_ignored(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"http://127.0.0.1:{find_free_port()}")
    monkeypatch.setenv("NO_PROXY", "")
    with run_simulator() as server:
        assert probe(server).state == "serving"


def test_a_probes_own_request_can_be_told_from_the_clients():
    with run_simulator() as server:
        first = probe_server(Endpoint(server.url), True, 30)
        others = first.facts.usage.minus(first.own)
        assert (first.own.generated_tokens, any(others[1:])) == (8, False)
        # To the next look that request is a client's, which shows that the server generates.
        second = probe_server(Endpoint(server.url), True, 30, unless_past=0)
        assert (second.state, second.own.generated_tokens, second.facts.usage.generated_tokens) == (
            "serving",
            0,
            8,
        )
        assert probe_server(Endpoint(server.url), True, 30, unless_past=7).own.generated_tokens == 8


@pytest.mark.parametrize(
    ("fault", "state", "sent"),
    [
        ("asleep", "asleep", 0),
        ("paused", "asleep", 0),
        ("metrics_error", "serving", 1),
        ("error", "failed", 1),
    ],
)
def test_what_else_a_healthy_server_may_do(fault, state, sent, tmp_path):
    log = tmp_path / "requests"
    log.touch()
    with run_simulator(profile={"faults": [{"kind": fault}], "requests_file": str(log)}) as server:
        assert (probe(server).state, len(log.read_text().splitlines())) == (state, sent)


def test_keep_alive_comments_do_not_hide_a_hang():
    flags, profile = ("--sse-keep-alive-interval", "0.05"), {"faults": [{"kind": "hang"}]}
    with run_simulator(*flags, profile=profile) as server:
        assert probe(server, timeout=1).state == "stuck"


def test_a_default_that_only_plain_clients_meet_is_seen():
    flags = ("--override-generation-config", '{"min_p": 0.05}')
    with run_simulator(*flags, speculative=NGRAM) as server:
        assert probe(server).state == "refused"
