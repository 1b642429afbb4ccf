import json

import pytest

from jetspec.bench.rejections import advise, quote_rejection
from jetspec.server.client import Rejected

TEXT = "Is this not a model vault?\nmarzipan 4711, Zo\u00eb \u79d8\u5bc6 ox"
KEY = "hunter2-swordfish"
PRIVATE = ("vault", "marz", "zipan", "4711", "Zo", "\u79d8", "79d8", "ox", "hunter", "sword")


def quote(said, text=TEXT):
    error = Rejected("400", said, 400)
    return quote_rejection(error, [{"role": "user", "content": text}], KEY)


@pytest.mark.parametrize(
    "said",
    [
        "org/tiny is not a multimodal model",
        "This model's maximum context length is 256 tokens",
        "Conversation roles must alternate user/assistant",
    ],
)
def test_the_servers_words_are_kept(said):
    assert quote(said) == f"400: {said}"


@pytest.mark.parametrize("padding", range(150, 200, 3))
@pytest.mark.parametrize("echo", [str, repr, ascii, json.dumps, str.upper, lambda t: t[30:]])
def test_an_echo_is_masked_however_it_is_written_or_cut(echo, padding):
    for said in (f"Bad: {echo(TEXT)} {KEY}", f"Bad {'-' * padding} {echo(TEXT)}"):
        quoted = quote(said)
        assert "Bad" in quoted
        assert not [word for word in PRIVATE if word.lower() in quoted.lower()]


def test_a_validation_error_ends_before_its_input():
    error = {"type": "missing", "msg": "Field required", "input": "an unforeseen form"}
    quoted = quote(f"1 validation error:\n  {error}")
    assert "Field required" in quoted and "unforeseen" not in quoted


def test_a_prompt_of_common_words_is_masked_too():
    assert "image" not in quote("Bad: is this the image", "Is this the image?")


def test_only_a_length_error_is_met_with_the_answers_length():
    assert "128" in advise(Rejected("400", "This model's maximum context length is 9"), 128)
    assert "128" not in advise(Rejected("400", "m is not a multimodal model"), 128)
