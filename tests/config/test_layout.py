import json

import pytest

from jetspec.reasons import Reason, Refusal

LONG = [
    "Summarise this ticket:\nThe private robot stopped.\nIt beeped twice.",
    "Translate to French:\n\n  Good morning.\n  Good night.",
    "Fix this:\n```yaml\n---\na: 1\n```",
]
REFUSED = {
    "paragraphs": ("Sum up:\nprivate\nb\n\nTranslate:\nc\nd\n\nFix:\ne\nf\n", 2),
    "paragraphs with no colon": ("You are private.\nA box.\nWhat now?\n\n" * 3, 2),
    "two paragraphs": ("Sum up:\nA private cat.\nIt sat.\n\nWhy?\nWho?\n", 2),
    "one among one-liners": ("Why?\n\nWho?\n\nSum up:\nA private cat.\n\nHow?\n", 6),
    "passages below blanks": ("Sum up:\n\nprivate\n\n\nTranslate:\n\nb\n", 3),
    "wrapped": (f"Tell me {'very ' * 12}much about\nprivate cats.\n\nWhy?\n", 2),
    "a divider": ("Why?\nWho?\nHow?\nWhen?\n---\nName one.\nList two.\nSay it.\nGo.\n", 5),
    "one block": ("private\nb\nc\n---\n", 4),
    "a late separator": ("private\n" * 2500 + "---\nb\n", 2501),
    "an open fence": ("a\n---\nFix:\n```\nprivate\n---\nb\n", 4),
    "another rule": ("private\n=====\nb\n", 2),
    "csv": ('id,prompt\n1,"private, too"\n2,"b\nc"\n', 1),
    "csv with spaces": ("id, prompt\n1, private\n", 1),
    "csv below a title": ("Export\n\nNo;User prompt\n1;private\n", 3),
    "csv with no header": ("1,private thing\n2,b\n3,c d\n", 1),
    "csv with no rows": ("id,prompt\n", 1),
    "one column": ("prompt\nprivate\nb\n", 1),
    "tsv": ("private thing\tchat\nb c\tcode\nd e\tchat\n", 1),
    "yaml": ("# mine\nprompts:\n  - private\n  - b\n", 2),
    "yaml records": ("---\n- prompt: private\n  kind: a\n- prompt: b\n  kind: a\n", 2),
    "yaml documents": ("prompt: private\n---\nprompt: b\n", 1),
    "yaml strings": ('- "private"\n- "b"\n', 1),
    "yaml blocks": ("- |\n  private\n- |\n  b\n", 1),
    "markdown": ("# Prompts\n\nprivate\nb\n", 1),
    "markdown sections": ("## One\nprivate\n## Two\nb\n", 1),
    "markdown list": ("# Prompts\n- private\n- b\n", 1),
    "markdown table": ("| a | b |\n| --- | --- |\n| 1 | private |\n", 2),
    "markdown with front matter": ("---\ntitle: a\n---\n# Prompts\n\n- private\n\n## B\n- b", 4),
    "code": ("Fix this\n```python\nprivate()\n```\n", 2),
    "json below a title": ('Mine\n{"prompt": "private"}\n', 2),
    "a log": ('INFO 12-25 10:00:00 [a.py:1] private\nINFO:     1.2.3.4:5 - "GET /" 200\n', 1),
    "a journal": ("Dec 25 10:00:00 robot app[12]: private\n" * 2, 1),
    "an application's log": ("2026-01-05 10:00:00,123 - app - INFO - private\n" * 2, 1),
    "a cut body": ('Request 1 JSON body: {"prompt":"a"}\nRequest 2 JSON body: {"prompt":"priv', 2),
    "a passage that is no text": ('{"prompt": "a", "context": {"private": 1}}', 1),
    "a prompt and a list": ('{"prompt": "private", "data": ["a"]}', 1),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_would_be_misread_is_refused_by_line(read, name):
    text, line = REFUSED[name]
    with pytest.raises(Refusal) as caught:
        read(text, "prompts.txt")
    finding = caught.value.finding
    assert finding.reason is Reason.INVALID_CONFIG
    assert f", line {line} " in finding.message
    assert "priv" not in (finding.message + finding.hint).partition(", line")[2]


@pytest.mark.parametrize("between", ["\n---\n", "\n\n--- \n\n", "\n---\n---\n"])
@pytest.mark.parametrize("around", ["", "\n---\n"])
def test_prompts_between_separators_keep_their_lines(read, between, around):
    found = read(around + between.join(LONG) + around)
    assert found == read(json.dumps(LONG))
    assert (found.total, found.layout.format) == (3, "separated")


def test_separated_prompts_may_quote_other_formats(read):
    texts = ["Sum:\nid,text\n1,a\n2,b", "Explain:\n" + "INFO 12-25 10:00:00 up\n" * 9 + "# A\n## B"]
    assert read("\n---\n".join(texts)) == read(json.dumps(texts))


@pytest.mark.parametrize("indent", [None, 2])
def test_json_below_comments(read, indent):
    text = "# mine\n\n// all\n" + json.dumps([{"prompt": "a"}, "b?"], indent=indent)
    assert read(text, "prompts.txt") == read("a\nb?")


@pytest.mark.parametrize(
    ("text", "notes"),
    [("a\nb", 0), ("a\n\nb", 0), ("a\nb\n\nc", 1), ("# mine\na\nb", 1), ("- a\n- b", 1)],
)
def test_a_weak_doubt_is_a_note(read, text, notes):
    assert len(read(text).layout.notes) == notes
