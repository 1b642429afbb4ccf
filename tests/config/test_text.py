"""Plain text: one prompt a line, or between separators."""

import json

import pytest

from jetspec.reasons import Reason, Refusal

LONG = [
    "Summarise this ticket:\nThe private robot stopped.\nIt beeped twice.",
    "Translate to French:\n\n  Good morning.\n  Good night.",
    "Fix this:\n```yaml\n---\na: 1\n```",
]
PLAIN = {
    "commands with commas": ["dock,then wait", "undock,then turn", "stop,then beep"],
    "german": [
        "Erkl\u00e4re mir bitte in einfachen Worten wie ein K\u00fchlschrank funktioniert",
        "schreibe ein Gedicht",
        "Beschreibe den Weg vom Lager zur Ladestation und nenne alle Hindernisse",
        "fahre zur Rampe",
    ],
    "a list first": ['["left", "right"] pick one', '["up" or "down"] pick one', "Why?"],
    "json at both ends": ['["a", "b"] or ["c"]', '{"a": 1} plus {"b": 2}'],
    "brackets": ["[INST] Hello [/INST]", "{name} is here", '"Quoted" start', '{"a"} is what?'],
    "log lines": ["INFO 12-25 10:00:00 up", "ERROR 12-25 10:00:01 down"],
    "keys and values": ["role: guide", "content: a map"],
}
IN_DOUBT = {
    "colons": ("Sum up:\nprivate\nb\n\nTranslate:\nc\nd\n\nFix:\ne\nf\n", 2),
    "chinese colons": ("\u603b\u7ed3\uff1a\nprivate\n\u7ffb\u8bd1\uff1a\n\u732b\n", 2),
    "passages below blanks": ("Sum up:\n\nprivate\n\n\nTranslate:\n\nb\n", 3),
    "paragraphs": ("Du bist private\nEine Kiste\nWas nun\n\n" * 4, 2),
    "indents": ("prompts\n  - private\n  - b\n", 2),
    "another divider": ("private\n=====\nb\n", 2),
    "code": ("Fix this\n```python\nprivate()\n```\n", 2),
    "separators only in a fence": ("```\nprivate\n---\nb\n```\n", 1),
}


@pytest.mark.parametrize("name", PLAIN)
def test_a_line_is_a_prompt_whatever_it_resembles(read, name):
    assert read("\n".join(PLAIN[name]), "prompts.txt") == read(json.dumps(PLAIN[name]))


@pytest.mark.parametrize("name", IN_DOUBT)
def test_lines_that_may_belong_together_are_refused_by_line(read, name):
    text, line = IN_DOUBT[name]
    with pytest.raises(Refusal) as caught:
        read(text, "prompts.txt")
    finding = caught.value.finding
    assert finding.reason is Reason.INVALID_CONFIG
    assert f", line {line} " in finding.message and "---" in finding.hint
    assert "priv" not in (finding.message + finding.hint).partition(", line")[2]


@pytest.mark.parametrize(("text", "notes"), [("a\nb", 0), ("a\nb\n\nc", 1), ("a\nb:\nc\nd\ne", 1)])
def test_a_few_such_lines_are_a_note(read, text, notes):
    assert len(read(text).notes) == notes


@pytest.mark.parametrize("between", ["\n---\n", "\n\n--- \n\n", "\n---\n---\n"])
@pytest.mark.parametrize("around", ["", "\n---\n"])
def test_prompts_between_separators_keep_their_lines(read, between, around):
    found = read(around + between.join(LONG) + around)
    assert found == read(json.dumps(LONG))
    assert (found.total, found.format) == (3, "separated")


def test_separated_prompts_may_quote_other_formats(read):
    texts = ['{"a": 1}\nWhat is this?', "Sum:\nid,text\n1,a", "INFO 12-25 10:00:00 up\n# A\n## B"]
    assert read("\n---\n".join(texts)) == read(json.dumps(texts))


def test_an_open_fence_does_not_swallow_the_prompts_below(read):
    with pytest.raises(Refusal, match="line 4 "):
        read("a\n---\nFix:\n```\nb\n---\nc\n")


@pytest.mark.parametrize(
    "text",
    [
        'a\n{"prompt": "b"}\nc',
        '{"prompt": "a"}\nb\n{"prompt": "c"}',
        '{"prompt": "a"}\n{"prompt": "b"}\n---\nc',
    ],
)
def test_records_and_texts_may_share_a_file(read, text):
    assert read(text, "prompts.txt") == read("a\nb\nc")


@pytest.mark.parametrize("indent", [None, 2])
def test_json_below_comments(read, indent):
    text = "# mine\n\n// all\n" + json.dumps([{"prompt": "a"}, "b?"], indent=indent)
    assert read(text, "prompts.txt") == read("a\nb?")
