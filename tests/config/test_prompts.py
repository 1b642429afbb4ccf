import json
import os
import tracemalloc

import pytest

from jetspec.config.prompts import MAX_BYTES, read_prompts
from jetspec.reasons import Reason, Refusal

TEXTS = ["R\u00e9sum\u00e9 this, please.", 'Say "hi" [twice]', "\u4f60\u597d \u2028 {x}"]


def chat(text):
    return [{"role": "user", "content": text}]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def sharegpt(text):
    return {"conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "An"}]}


FORMATS = {
    "plain": lambda texts: "\n\n".join(texts),
    "separated": lambda texts: "\n---\n".join(texts),
    "commented": lambda texts: "# mine\n" + lines({"prompt": t} for t in texts),
    "turns": lambda texts: lines({"turns": [t, "Again"]} for t in texts),
    "log": lambda texts: "".join(f"Request 1 JSON body: {lines([{'prompt': t}])}" for t in texts),
    "prompt": lambda texts: lines({"prompt": t} for t in texts),
    "messages": lambda texts: lines({"messages": chat(t)} for t in texts),
    "bare messages": lambda texts: lines(chat(t) for t in texts),
    "batch": lambda texts: lines({"body": {"messages": chat(t)}} for t in texts),
    "strings": lambda texts: json.dumps(texts),
    "array": lambda texts: json.dumps([{"prompt": t} for t in texts], indent=2),
    "array of chats": lambda texts: json.dumps([chat(t) for t in texts]),
    "indented": lambda texts: json.dumps({"prompts": texts}, indent=2),
    "wrapped": lambda texts: json.dumps({"prompts": texts}),
    "sharegpt": lambda texts: json.dumps([*map(sharegpt, texts), {"conversations": []}]),
}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_means_the_same(read, name, encoding):
    found = read(FORMATS[name](TEXTS).replace("\n", "\r\n").encode(encoding))
    assert sorted(p.messages[0]["content"] for p in found.prompts) == sorted(TEXTS)
    assert found == read("\n".join(reversed(TEXTS)))


@pytest.mark.parametrize("name", ["prompt", "array", "sharegpt", "bare messages"])
def test_a_file_of_many_chunks_gives_the_same_sample(read, name):
    texts = [f'{n} \u00e9\\"' + "x" * (n % 301) for n in range(2000)] + ["y" * 200_000]
    found = read(FORMATS[name](texts))
    assert (found.total, len(found.prompts)) == (2001, 64)
    assert found == read("\n".join(reversed(texts)))
    assert max(int(p.messages[0]["content"].split()[0]) for p in found.prompts[:8]) > 64


def test_comments_between_records_are_skipped_however_long(read):
    text = f'// mine\n{{"prompt": "a"}}\n# {"x" * 200_000}\n{{"prompt": "b"}}\n# end'
    assert read(text, "p.jsonl") == read("a\nb")


def test_the_digest_follows_meaning(read):
    assert read("a\nb").digest == read("b\n\n a \nb\n").digest != read("a\nc").digest


def test_a_conversation_keeps_its_history_and_loses_its_answer(read):
    history = [
        {"role": "system", "content": "Be brief."},
        *chat("One"),
        {"role": "assistant", "content": "Two"},
        *chat([{"type": "text", "text": "Three"}]),
    ]
    row = {
        "kind": " Code review. ",
        "messages": [*history, {"role": "assistant", "content": "Four"}],
    }
    (prompt,) = read(lines([row])).prompts
    assert (list(prompt.messages), prompt.kind) == (history, "code-review")


def nest(levels):
    return '{"prompt": "private", "response_format": ' + '{"a":' * levels + "1" + "}" * (levels + 1)


UNSENDABLE = {
    "cut in a text": '{"prompt": "private',
    "cut after a text": '{"prompt": "private"',
    "its start cut": 'ompt": "private"}',
    "python": "{'prompt': 'private'}",
    "no question": '{"private": "private"}',
    "a number": '{"prompt": 7}',
    "a role": '{"messages": [{"role": "private", "content": "private"}]}',
    "no list": '{"messages": "private"}',
    "an embedding": '{"url": "/v1/embeddings", "body": {"input": "private"}}',
    "half an emoji": '{"prompt": "private \\ud83d"}',
    "nan": '{"prompt": "private", "logit_bias": {"1": NaN}}',
    "a passage that is no text": '{"prompt": "a", "context": {"private": 1}}',
    "a prompt and a list": '{"prompt": "private", "data": ["a"]}',
    "400 deep": nest(400),
    "too deep to parse": nest(50_000),
    "huge tools": json.dumps({"prompt": "a", "tools": ["private" * 200_000]}),
}


@pytest.mark.parametrize("name", UNSENDABLE)
def test_a_record_that_cannot_be_sent_is_skipped_and_counted(read, name):
    bad = UNSENDABLE[name]
    found = read(f'{bad}\n{{"prompt": "a"}}\n{bad}\n{{"prompt": "b"}}\n{bad}')
    assert (found, found.left.records) == (read("a\nb"), 3)
    assert "line 1" in found.notes[0] and "private" not in found.notes[0]
    with pytest.raises(Refusal, match="line 1 "):
        read(bad, "p.jsonl")


@pytest.mark.parametrize(
    ("data", "line"),
    [
        ('[\n"private",\n"b"', 1),
        ('[\n{"prompt": "private",}\n]', 2),
        (b"a\nprivate caf\xe9\n", 2),
        pytest.param("a\n" + "private " * 1_100_000, 2, id="long line"),
        pytest.param('["a",\n"' + "private " * 1_200_000 + '"]', 2, id="long record"),
        pytest.param("[" * 50_000, 1, id="nested"),
    ],
)
def test_a_damaged_file_is_named_by_line_and_not_quoted(read, data, line):
    with pytest.raises(Refusal) as caught:
        read(data)
    finding = caught.value.finding
    assert finding.reason is Reason.INVALID_CONFIG
    assert f"line {line} " in finding.message
    assert "private" not in (finding.message + finding.hint).partition(", line")[2]


def test_a_data_set_of_one_placeholder_is_refused(read):
    masked = [{"category": f"c{n % 20}", "turns": ["WITHHELD"]} for n in range(300)]
    with pytest.raises(Refusal, match="300 of its 301"):
        read(lines([*masked, {"prompt": "a"}]))
    # Beside enough real prompts, it is one prompt among them.
    assert len(read(lines([*masked, *({"prompt": f"{n}"} for n in range(12))])).prompts) == 13


def test_request_fields_count_towards_the_samples_size(read):
    found = read(lines({"prompt": f"{n}", "tools": ["x" * 400_000]} for n in range(64)))
    assert found.total == 64
    assert len(found.prompts) == 4


@pytest.mark.parametrize(
    ("data", "name"),
    [
        ("", "p"),
        (" \n", "p"),
        ("[]", "p"),
        ("a: b", "p.yaml"),
        ("INFO up\n", "p.log"),
        (b"\x1f\x8b\0\0\1", "p"),
    ],
)
def test_a_file_with_no_prompts_is_refused(read, data, name):
    with pytest.raises(Refusal):
        read(data, name)


@pytest.mark.parametrize("pad", ["", " "])
def test_a_stray_zero_is_not_taken_for_utf_16(read, pad):
    with pytest.raises(Refusal):
        read(f"Why is the sky blue?{pad}\0\nWrite a haiku.\n")


def test_a_pipe_and_a_file_over_the_limit_are_refused_unread(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with (tmp_path / "big").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    for name, cause in (("pipe", "pipe, socket"), ("big", "64 MiB")):
        with pytest.raises(Refusal, match=cause):
            read_prompts(tmp_path / name)


@pytest.mark.parametrize("name", ["plain", "separated", "log", "prompt", "strings"])
def test_memory_does_not_grow_with_the_file(tmp_path, name):
    path = tmp_path / "prompts"
    path.write_text(FORMATS[name]([f"{n} " + "word " * 400 for n in range(2000)]))
    tracemalloc.start()
    try:
        assert read_prompts(path).total == 2000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 3
    finally:
        tracemalloc.stop()


def test_huge_prompts_shrink_the_sample(read):
    texts = [f"{n}" + "x" * 900_000 for n in range(8)]
    found = read("\n".join(texts))
    assert len(found.prompts) == 4
    assert found.digest == read("\n".join(reversed(texts))).digest


def test_camera_frames_are_read_and_at_least_four_are_sampled(read):
    def ask(number):
        url = f"data:image/jpeg;base64,{number}" + "A" * 2_000_000
        return {"messages": [{"role": "user", "content": [{"image_url": {"url": url}}]}]}

    found = read(lines(map(ask, range(6))))
    assert (found.total, len(found.prompts)) == (6, 4)
