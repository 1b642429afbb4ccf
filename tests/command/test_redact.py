import pytest

from jetspec.command.launch import guess_secrets
from jetspec.command.redact import describe_command, redact
from jetspec.reasons import Refusal
from tests.command.units import inspect, make_unit

SECRET = "abcdefghijklmnop0123"


@pytest.mark.parametrize(
    "text",
    [
        "vllm serve m --api-key {} --port 1",
        "--api_key={}",
        "--api-key first {} --port 1",
        "--api-key 'a {}'",
        "--hf-token {}",
        "non-default args: {{'api_key': ['a', '{}'], 'port': 1}}",
        "-e HUGGING_FACE_HUB_TOKEN={}",
        "401 for hf_{}",
        "https://me:{}@hub.example/x",
        "https://hub.example/x?token={}&a=b",
        "Authorization: Bearer {}",
    ],
)
def test_a_secret_is_known_by_its_form(text):
    redacted = redact(text.format(SECRET), ())
    assert SECRET not in redacted
    assert redact(redacted, ["redacted"]) == redacted


@pytest.mark.parametrize(
    "text",
    [
        "--api-key ${KEY} --max-num-batched-tokens 8192 -e HF_TOKEN -e MAX_TOKENS=5",
        "hf_overrides at http://127.0.0.1:8000/v1 for image@sha256:00",
        "Set api_key_file, or give the unit's --api-key to jetspec.",
    ],
)
def test_other_text_is_left_alone(text):
    assert redact(text, ["", " "]) == text


def test_a_known_secret_is_masked_however_it_is_quoted():
    assert redact('x"y\\z-long x\\"y\\\\z-long', ['x"y\\z-long']) == "[redacted] [redacted]"


def test_a_short_key_does_not_shred_the_text():
    assert redact("a draft, key=a", ["a"]) == "[redacted] draft, key=[redacted]"


def test_only_secrets_are_taken_for_secrets():
    environment = {
        "HF_TOKEN": "one",
        "AWS_SECRET_ACCESS_KEY": "two",
        "HTTPS_PROXY": "http://me:three@proxy:3128",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        "HF_TOKEN_PATH": "/etc/token",
        "TOKENIZERS_PARALLELISM": "off",
    }
    launch = inspect("vllm serve m --api-key four five", environment=environment)
    assert set(launch.secrets) == {"one", "two", "me:three", "four", "five"}
    assert launch.api_key == "four"


def test_a_refusal_quotes_no_secret():
    line = "vllm serve m --port ${MY_KEY}"
    with pytest.raises(Refusal) as refusal:
        inspect(line, environment={"MY_KEY": SECRET})
    assert SECRET not in repr(refusal.value.finding)
    unit = make_unit(*line.split(), environment={"MY_KEY": SECRET})
    assert guess_secrets(unit, {}.get) == (SECRET,)


def test_a_command_is_described_a_flag_a_line():
    words = ("--api-key", "k1", "k2", "--port=1", "$EXTRA", "-sc", '{"a":1}', "--x", "$$y\n")
    assert describe_command(make_unit("/bin/vllm", "serve", "m", *words), ()) == [
        "/bin/vllm serve m",
        "  --api-key [redacted] [redacted]",
        "  --port=1",
        "  $EXTRA",
        """  -sc '{"a":1}'""",
        "  --x '$y\\n'",
    ]
