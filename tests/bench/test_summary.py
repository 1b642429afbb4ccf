import pytest

from jetspec.bench.summary import (
    TimedRequest,
    find_ngram_ceiling,
    read_answer,
    summarize,
    time_reply,
)
from jetspec.config.records import Prompt
from jetspec.demo.simulator.text import look_up, tokenize, write_answer
from jetspec.server.metrics import Metrics
from jetspec.server.stream import Reply

TEXT = " ".join(f"word{n}" for n in range(120))
PROMPT = Prompt(({"role": "user", "content": TEXT},))

TOOLS = {"tools": [{"function": {"name": "read"}}]}


def stream(pieces, tokens=None):
    arrivals = [float(n + 1) for n in range(len(pieces))]
    return Reply(0.0, arrivals[-1], arrivals, list(pieces), tokens=tokens or len(pieces))


def find_ceiling(reply, metrics=None):
    return find_ngram_ceiling([TimedRequest(PROMPT, reply, Metrics(), metrics or Metrics())])


def test_tpot_is_per_token_and_itl_per_chunk():
    replies = [stream("abc", tokens=9), stream("abcde", tokens=17)]
    rounds = [tuple(map(time_reply, replies))]
    alone, together = summarize(1, rounds, replies), summarize(2, rounds, replies)
    assert (alone.tpot_ms_p50, alone.itl_ms_p50, alone.ttft_ms_p50) == (250, 1000, 1000)
    assert (alone.throughput_tok_s, together.throughput_tok_s) == (26 / 8, 26 / 5)


@pytest.mark.parametrize("copy", [0, 0.3, 0.85, 1])
@pytest.mark.parametrize(("depth", "shortest"), [(3, 2), (16, 1)])
def test_no_real_lookup_beats_the_ngram_ceiling(copy, depth, shortest):
    prompt = tokenize(TEXT)
    answer = write_answer(prompt, 100, copy)
    done = steps = 1
    while done < len(answer):
        for token in look_up(prompt + answer[:done], depth, shortest, 4):
            if answer[done : done + 1] != [token]:
                break
            done += 1
        done, steps = done + 1, steps + 1
    ceiling = find_ceiling(stream(answer))
    assert ceiling >= len(answer) / steps - 1
    assert copy or ceiling < 0.1


def test_tokens_that_were_not_seen_alone_raise_the_ceiling():
    pieces = [f" new{n}" for n in range(50)]
    assert find_ceiling(stream(pieces, tokens=75)) > 1


def test_a_speculating_server_gives_no_ceiling():
    assert find_ceiling(stream("abc"), Metrics(has_drafts=True)) is None


@pytest.mark.parametrize(
    ("calls", "finish", "flaws"),
    [
        ({0: ("read", '{"room": "hall"}')}, "tool_calls", ()),
        ({0: ("read", '{"room": ')}, "tool_calls", ("tool",)),
        ({0: ("read", '{"room": ')}, "length", ()),
        ({}, "stop", ("no_call",)),
        ({}, "length", ()),
    ],
)
def test_a_call_that_the_token_limit_cut_is_not_broken(calls, finish, flaws):
    reply = Reply(pieces=["Let me see."], calls=calls, finish=finish)
    assert read_answer(PROMPT, reply, 1, TOOLS, "tool").flaws == flaws


@pytest.mark.parametrize(
    ("thought", "content", "flaw"),
    [
        ("", "<function=read> hall", "leak"),
        ("", 'I call {"name": "read"}', "leak"),
        ("I could write <tool_call>. ", "It is warm.", "no_call"),
    ],
)
def test_a_calls_markup_is_a_leak_except_in_reasoning(thought, content, flaw):
    reply = Reply(pieces=[thought, content], thought=len(thought), finish="stop")
    assert read_answer(PROMPT, reply, 1, TOOLS, "tool").flaws == (flaw,)


@pytest.mark.parametrize(
    ("text", "finish", "flaws"),
    [("[1, 2]", "stop", ()), ('{"a": ', "stop", ("format",)), ('{"a": ', "length", ())],
)
def test_any_finished_answer_that_was_asked_for_as_json_must_be_json(text, finish, flaws):
    fields = {"response_format": {"type": "json_schema"}}
    assert read_answer(PROMPT, Reply(pieces=[text], finish=finish), 1, fields).flaws == flaws
