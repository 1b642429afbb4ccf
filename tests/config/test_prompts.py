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
    "wrapped": lambda texts: json.dumps({"prompts": texts}),
    "sharegpt": lambda texts: json.dumps([*map(sharegpt, texts), {"conversations": []}]),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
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


@pytest.mark.parametrize("text", ["[INST] Hello [/INST]", "{name} is here", '"Quoted" start'])
def test_plain_text_may_start_like_json(read, text):
    assert read(text).prompts[0].messages == tuple(chat(text))


@pytest.mark.parametrize(
    ("data", "line"),
    [
        ('{"prompt": "a"}\n{"prompt": "private\n{"prompt": "c"}', 2),
        ('{"prompt": "a"}\n{"prompt": "private"\n{"prompt": "c"}', 2),
        ('{"prompt": "a"}\n\n{"private": "private"}', 3),
        ('{"prompt": "a"}\n{"prompt": 7}', 2),
        ('```json\n{"prompt": "private"}\n```', 1),
        ('{"prompt": "private",}', 1),
        ('{"prompt": "a", "kind": "private text that is no label"}', 1),
        ("{'prompt': 'private'}", 1),
        ('{"messages": [{"role": "private", "content": "private"}]}', 1),
        ('{"messages": "private"}', 1),
        ('[\n"private",\n"b"', 1),
        ('["private",\n4]', 2),
        ('{"prompt": "private \\ud800"}', 1),
        (b"a\nprivate caf\xe9\n", 2),
        pytest.param("a\n" + "private " * 1_100_000, 2, id="long line"),
        pytest.param('["a",\n"' + "private " * 1_200_000 + '"]', 2, id="long record"),
        pytest.param("[" * 50_000, 1, id="nested"),
    ],
)
def test_a_bad_record_is_named_by_line_and_not_quoted(read, data, line):
    with pytest.raises(Refusal) as caught:
        read(data)
    finding = caught.value.finding
    assert finding.reason is Reason.INVALID_CONFIG
    assert f"line {line} " in finding.message
    assert "private" not in (finding.message + finding.hint).partition(", line")[2]


@pytest.mark.parametrize(
    ("data", "name"),
    [("", "p"), (" \n", "p"), ("[]", "p"), ("id,prompt\n1,a", "p.csv"), (b"\x1f\x8b\0\0\1", "p")],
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
    path.write_text(FORMATS[name]([f"{n} " + "word " * 400 for n in range(3000)]))
    tracemalloc.start()
    try:
        assert read_prompts(path).total == 3000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 5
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
