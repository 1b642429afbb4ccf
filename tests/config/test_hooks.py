"""A hook's command, as people write it."""

from pathlib import Path

import pytest

from jetspec.config.load import parse_config
from jetspec.reasons import Refusal


def parse(value):
    text = f"[hooks]\nbefore_restart = {value}\n"
    return parse_config(text.encode(), Path("jetspec.toml")).hooks.before_restart


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ('" /bin/park  --now "', ("/bin/park", "--now")),
        ("""'"/opt/my robot/park" a\\ b'""", ("/opt/my robot/park", "a b")),
        ('''"sh -c 'a && echo $B'"''', ("sh", "-c", "a && echo $B")),
        ('["sh", "-c", "a | b", ""]', ("sh", "-c", "a | b", "")),
        ("[]", ()),
    ],
)
def test_a_command_becomes_words(value, words):
    assert parse(value) == words


@pytest.mark.parametrize(
    "value",
    [
        *('""', "true", '["sleep", 3]', '"./park"', '"~/park"', '"A=1 park"', '["park --now"]'),
        *('"park && b"', '"park >log"', '"park $JETSPEC_WHY"', '"park \'a"', '["a", "\\u0000"]'),
    ],
)
def test_what_would_not_run_as_meant_is_refused_with_its_line(value):
    with pytest.raises(Refusal, match=r"line 2: hooks\.before_restart"):
        parse(value)
