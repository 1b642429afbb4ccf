import shlex

import pytest

from jetspec.command.expand import expand_line
from jetspec.command.launch import inspect_command
from jetspec.command.rewrite import retune_command
from jetspec.reasons import Reason, Refusal
from jetspec.tuning import Tuning
from tests.command.units import inspect, make_unit

MTP = {"method": "mtp", "num_speculative_tokens": 3}
JSON = '{"method":"mtp","num_speculative_tokens":3}'
NGRAM = Tuning({"method": "ngram"}, 0.5)
ADDED = ["--speculative-config", '{"method":"ngram"}', "--gpu-memory-utilization", "0.5"]


def retune(*words, tuning, files=None, **fields):
    unit = make_unit("vllm", "serve", *words, **fields)
    return list(retune_command(unit, "auto", (files or {}).get, tuning).lines[0].argv[2:])


@pytest.mark.parametrize(
    ("flags", "own"),
    [
        (f"--speculative-config {JSON}", Tuning(MTP)),
        (f"--speculative_config={JSON}", Tuning(MTP)),
        (f"--speculative-conf {JSON}", Tuning(MTP)),
        (f"-sc {JSON}", Tuning(MTP)),
        (f'-sc={{"method":"old"}} --speculative-config {JSON}', Tuning(MTP)),
        (f"-sc {JSON} -sc None", Tuning()),
        (
            "--speculative-config.method mtp --speculative-config.num_speculative_tokens=3",
            Tuning(MTP),
        ),
        (f"-sc.method ngram -sc {JSON}", Tuning({"method": "ngram"})),
        ("-sc.a.b 1 -sc.c+ x,y", Tuning({"a": {"b": 1}, "c": ["x", "y"]})),
        ("--spec-method mtp --spec_tokens=3", Tuning(MTP)),
        ('-sc {"method":"mtp"} --spec-model 7', Tuning({"method": "mtp", "model": "7"})),
        (
            "--speculative-model o/d --num-speculative-tokens 5",
            Tuning({"model": "o/d", "num_speculative_tokens": 5}),
        ),
        (
            "--speculative-model [ngram] --ngram-prompt-lookup-max 4",
            Tuning({"method": "ngram", "prompt_lookup_max": 4}),
        ),
        ("--gpu-memory-utilization 0.8", Tuning(None, 0.8)),
        ("--gpu_memory_utilization=.8", Tuning(None, 0.8)),
        ("--gpu-memory-util 0.8", Tuning(None, 0.8)),
        ("--gpu-memory-utilization 0.1 --device-memory-utilization 0.8", Tuning(None, 0.8)),
    ],
)
def test_every_spelling_is_read_and_replaced(flags, own):
    words = ["m", "--seed", "-1", *flags.split(), "--specialize-active-lora"]
    assert inspect(["vllm", "serve", *words]).deployment.own == own
    changed = retune(*words, tuning=Tuning({"method": "suffix"}, 0.5))
    assert changed[:4] == ["m", "--seed", "-1", "--specialize-active-lora"]
    assert changed[4:] == [ADDED[0], '{"method":"suffix"}', *ADDED[2:]]


def test_a_tuning_that_the_unit_already_has_changes_nothing():
    words = ["m", "--spec-method", "mtp", "--spec-tokens", "3", "--gpu_memory_utilization=.8"]
    assert retune(*words, tuning=Tuning(MTP, 0.8)) == words
    assert retune(*words, tuning=Tuning(MTP)) == words


def test_a_model_after_our_flag_does_not_join_the_list_before_it():
    words = ["--api-key", "a", "--gpu-memory-utilization", "0.8", "m"]
    assert retune(*words, tuning=NGRAM) == [*words, *ADDED]


def test_a_variable_with_flags_stays_and_is_outvoted():
    environment = {"EXTRA": f"-sc '{JSON}' --api-key k3y"}
    changed = retune("m", "$EXTRA", tuning=Tuning(), environment=environment)
    assert changed == ["m", "$EXTRA", "--speculative-config", "null"]


def test_flags_that_cannot_be_outvoted_are_taken_out_of_their_variable():
    environment = {"EXTRA": "--spec-method mtp --chat-template '$a b'"}
    unit = make_unit("vllm", "serve", "m", "$EXTRA", environment=environment)
    (line,) = retune_command(unit, "auto", {}.get, NGRAM).lines
    assert expand_line(line, {})[3:] == ["--chat-template", "$a b", *ADDED]


@pytest.mark.parametrize(
    ("words", "environment", "files"),
    [
        (["$EXTRA"], {"EXTRA": "--spec-method mtp --api-key k3y"}, {}),
        (["--config", "/c.yaml"], {}, {"/c.yaml": "speculative-config.method: mtp"}),
        (["--config", "/c.yaml"], {}, {"/c.yaml": "spec-method: mtp"}),
        (["--config", "/c.yaml"], {}, {"/c.yaml": "a: ["}),
        (["--config", "/c.yaml"], {}, {"/c.yaml": "- a"}),
        (["--config", "/c.yaml"], {}, {}),
        (["-sc", "{method:mtp}"], {}, {}),
        (["-sc"], {}, {}),
        (["--gpu-memory-utilization", "nan"], {}, {}),
        (["--gpu-memory-utilization", "80"], {}, {}),
        (["--port", "${UNSET}"], {}, {}),
        (["--", "x"], {}, {}),
    ],
)
def test_what_could_not_be_changed_is_refused_when_inspected(words, environment, files):
    unit = make_unit("vllm", "serve", "m", *words, environment=environment)
    with pytest.raises(Refusal) as refusal:
        inspect_command(unit, "auto", files.get)
    assert refusal.value.finding.reason is Reason.UNIT_NOT_MANAGEABLE


def test_the_command_line_beats_the_config_file():
    files = {"/c.yaml": "model: a\nport: 1\nmax-model-len: 2048\nenable-auto-tool-choice: true"}
    launch = inspect("vllm serve b --port 2 --config /c.yaml", files)
    deployment = launch.deployment
    assert (deployment.model, deployment.max_model_len, deployment.tools) == ("b", 2048, True)
    assert launch.url == "http://127.0.0.1:2"


@pytest.mark.parametrize(
    ("text", "length"), [("8192", 8192), ("8k", 8000), ("8K", 8192), ("auto", None), ("-1", None)]
)
def test_context_lengths(text, length):
    assert inspect(f"vllm serve m --max-model-len {text}").deployment.max_model_len == length


def test_a_fixed_cache_and_a_download_folder_are_noticed():
    launch = inspect("vllm serve m --kv-cache-memory-bytes 2G --download_dir /d")
    assert (launch.deployment.fixed_kv_cache, launch.download_dir) == (True, "/d")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["--override-generation-config", '{"temperature":0.7,"min_p":0.05}'], True),
        (["--override_generation_config.min_p=0.05"], True),
        (["--override-generation-config", '{"temperature":0,"min_p":0.05}'], False),
        (["--override-generation-config", "not JSON"], False),
    ],
)
def test_a_default_min_p_is_noticed(words, expected):
    assert inspect(shlex.join(["vllm", "serve", "m", *words])).deployment.default_min_p == expected


@pytest.mark.parametrize("flag", ["--async-scheduling", "--no-async-scheduling", ""])
def test_asynchronous_scheduling_is_noticed_only_where_it_is_asked_for(flag):
    assert inspect(f"vllm serve m {flag}").deployment.async_scheduling == (
        flag == "--async-scheduling"
    )
