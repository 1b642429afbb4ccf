import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jetspec.config.files import SMALL_BYTES
from jetspec.config.load import list_keys, parse_config, read_api_key, read_config
from jetspec.config.model import Config
from jetspec.reasons import Reason, Refusal

PATH = Path("/etc/jetspec/jetspec.toml")
SAMPLE = '# Caf\u00e9\n[speculation]\nenabled = true\nmethod = "ngram"\n'


def parse(text):
    return parse_config(text.encode() if isinstance(text, str) else text, PATH)


def refusal_of(read, argument):
    with pytest.raises(Refusal) as caught:
        read(argument)
    finding = caught.value.finding
    assert finding.reason is Reason.INVALID_CONFIG
    assert finding.hint
    assert "\n" not in finding.message
    return f"{finding.message} {finding.hint}"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_any_editor_gives_the_same_settings(encoding, newline):
    config = parse(SAMPLE.replace("\n", newline).encode(encoding))
    assert config == Config(speculation={"enabled": True, "method": "ngram"})


@pytest.mark.parametrize(
    ("key", "written", "meant"),
    [
        ("speculation.method", '"EAGLE-3"', "eagle3"),
        ("speculation.method", '"Draft-Model"', "draft_model"),
        ("speculation.method", '" N-gram "', "ngram"),
        ("speculation.method", '"qwen3_next_mtp"', "qwen3_next_mtp"),
        ("speculation.method", '"eagle4"', "eagle4"),
        ("speculation.enabled", '"Yes"', True),
        ("speculation.model", '"org/head/"', ("org/head",)),
        ("speculation.model", '["a/b", "/c d", "a/b"]', ("a/b", "/c d")),
        ("speculation.model", '"https://huggingface.co/org/head"', ("org/head",)),
        ("speculation.model", """'/m/%n $(id);"x'""", ('/m/%n $(id);"x',)),
        ("speculation.num_speculative_tokens", '"5"', 5),
        ("speculation.num_speculative_tokens", '"Auto"', "auto"),
        ("memory.gpu_memory_utilization", '"0.8"', 0.8),
        ("memory.gpu_memory_utilization", '"80%"', 0.8),
        ("memory.gpu_memory_utilization", "1", 1.0),
        ("memory.min_free_gib", '"1.5 GiB"', 1.5),
        ("memory.drop_caches", '"off"', False),
        ("service.unit", '"vllm"', "vllm.service"),
        ("service.unit", '"vllm@qwen2.5"', "vllm@qwen2.5.service"),
        ("service.url", '"http://127.0.0.1:8000/v1/"', "http://127.0.0.1:8000"),
        ("service.url", '"0.0.0.0:9000/llm/v1/chat/completions"', "http://127.0.0.1:9000/llm"),
        ("service.url", '"http://robot:80"', "http://robot:80"),
        ("service.url", '"https://[::1]:8443"', "https://[::1]:8443"),
        ("service.start_timeout", '"1h 30m"', 5400),
        ("service.start_timeout", '"90"', 90),
        ("service.drain_timeout", "0", 0),
        ("service.max_restarts", "2", 2),
        ("service.restart_window", '"2:00 \u2013 5:00"', "02:00-05:00"),
        ("service.restart_window", '"22:00-24:00"', "22:00-00:00"),
        ("service.api_key_file", '"/etc/key"', "/etc/key"),
        ("workload.prompts", '"mine.jsonl"', "/etc/jetspec/mine.jsonl"),
        ("verify.on_marginal", '"Keep"', "keep"),
    ],
)
def test_values_are_normalised_and_survive_json(key, written, meant):
    config = parse(f"{key} = {written}")
    table, name = key.split(".")
    assert getattr(getattr(config, table), name) == meant
    assert Config.model_validate_json(config.model_dump_json()) == config


@pytest.mark.parametrize(
    ("table", "line", "named"),
    [
        ("memory", "gpu_memory_utilization = 80", '"80%"'),
        ("memory", "gpu_memory_utilization = nan", "nan"),
        ("memory", "gpu_memory_utilization = 1.01", "1.01"),
        ("memory", "gpu_memory_utilization = true", "true"),
        ("memory", "gpu_memory_utilization = 0,8", "like 0.8"),
        ("memory", "gpu_memory_utilization = 80%", "quotes"),
        ("memory", "gpu-memory-utilisation = 0.8", "mean gpu_memory_utilization?"),
        ("speculation", "enable = true", "mean enabled?"),
        ("speculation", "enabled = True", "lower case"),
        ("speculation", "enabled\u00a0= true", "column 8"),
        ("speculation", "enabled: true", "key = value"),
        ("speculation", "paused = true", "above the first"),
        ("speculation", "concurrency = 2", "[workload]"),
        ("speculation", "num_speculative_tokens = true", "integer"),
        ("service", 'url = "8000"', "no host"),
        ("speculation", "method = \u201cngram\u201d", "straight quotes"),
        ("speculation", "method = ngram", "quotes"),
        ("speculation", 'method = "egale3"', '"eagle3"'),
        ("speculation", 'method = "none"', "enabled = false"),
        ("speculation", 'model = "a/b\\nExecStart=/bin/true"', "U+000A"),
        ("speculation", "num_speculative_tokens = 0", "equal to 1"),
        ("speculation", "num_speculative_tokens = 2.5", "integer"),
        ("speculation.extra", 'method = "eagle3"', "extra.method"),
        ("speculation.extra", "num-speculative-tokens = 3", "under [speculation]"),
        ("speculation.extra", "x = [inf]", "extra.x"),
        ("speculation.extra", "x = 2026-01-01", "date"),
        ("workload.request", "max_tokens = 5", "output_tokens"),
        ("workload", 'prompts = "~/p.txt"', "~"),
        ("service", "max_restarts = 1", "equal to 2"),
        ("service", 'unit = "../vllm"', "service.unit"),
        ("service", 'unit = "vllm@.service"', "template"),
        ("service", 'url = "ftp://x"', "service.url"),
        ("service", 'url = "http://x:99999"', "service.url"),
        ("service", 'start_timeout = "5 fortnights"', "duration"),
        ("service", "start_timeout = -1", "range"),
        ("service", 'restart_window = "25:00-26:00"', "25:00"),
        ("service", 'restart_window = "02:00-02:00"', "any time"),
        ("service", 'inject = "env"', "environment"),
        ("verify", "min_throughput_gain = 30", "equal to 4"),
        ("verify", "disable_below = 0.5", "min_throughput_gain"),
    ],
)
def test_a_mistake_is_named_with_its_line(table, line, named):
    text = refusal_of(parse, f"# mine\n[{table}]\n{line}\n")
    assert f"{PATH}, line 3:" in text
    assert named in text


def test_a_misspelt_table_gets_a_suggestion():
    assert "[speculation]?" in refusal_of(parse, "[speculative]\nenabled = true")


def test_force_passes_a_method_that_looks_misspelt():
    assert parse('[speculation]\nmethod = "egale3"\nforce = true').speculation.method == "egale3"


def test_an_unset_floor_follows_a_lower_target():
    assert parse("verify.min_throughput_gain = 0.05").verify.disable_below == 0.05
    assert parse("verify.min_throughput_gain = 0.5").verify.disable_below == 0.10


def test_the_reserve_must_leave_a_share_only_where_it_is_taken():
    text = "speculation.enabled = true\nmemory.gpu_memory_utilization = 0.05\n"
    text += "memory.draft_reserve = 0.05\n"
    assert "line 2" in refusal_of(parse, text)
    assert parse(text + 'speculation.method = "ngram"').memory.gpu_memory_utilization == 0.05


def test_window_in_minutes():
    assert parse('service.restart_window = "23:30-01:15"').service.window_minutes == (1410, 75)
    assert Config().service.window_minutes is None


def test_a_table_may_be_opened_again_but_a_key_is_set_once():
    text = "speculation.force = true\n[speculation]\nenabled = true\n[memory]\n[speculation]\n"
    asked = parse(text + 'method = "mtp"').speculation
    assert (asked.force, asked.enabled, asked.method) == (True, True, "mtp")
    assert "line 6" in refusal_of(parse, text + "enabled = false")
    assert "line 6" in refusal_of(parse, text + "method = mtp")


@pytest.mark.parametrize(
    "line",
    [
        'api_key = "sk-secret1234"',
        "api_key = sk-secret1234",
        'api_key_file = "sk-secret1234"',
        'url = "http://me:sk-secret1234@host"',
        'url = "http://host/?key=sk-secret1234"',
    ],
)
def test_a_secret_is_not_quoted(line):
    assert "secret1234" not in refusal_of(parse, f"[service]\n{line}")


@pytest.mark.parametrize(
    "data",
    [b"", b"\xef\xbb\xbf", b"\0" * 4096, b'workload.prompts = "caf\xe9"', b"x = " + b"[" * 9000],
    ids=["empty", "mark", "zeros", "latin-1", "nested"],
)
def test_damaged_files_are_refused(data):
    assert str(PATH) in refusal_of(parse, data)


def test_the_size_limit(tmp_path):
    path = tmp_path / "big.toml"
    path.write_bytes(b"#" * SMALL_BYTES)
    assert read_config(path) == Config()
    path.write_bytes(b"#" * (SMALL_BYTES + 1))
    assert "1 MiB" in refusal_of(read_config, path)


@pytest.mark.parametrize("read", [read_config, read_api_key])
@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda p: p.symlink_to(p), lambda p: None])
def test_what_is_not_a_file_is_refused_at_once(tmp_path, read, make):
    make(tmp_path / "x")
    assert str(tmp_path / "x") in refusal_of(read, tmp_path / "x")


def test_the_environment_sets_nothing(monkeypatch):
    for name in ("PAUSED", "JETSPEC_PAUSED", "JETSPEC_SPECULATION__ENABLED"):
        monkeypatch.setenv(name, "true")
    config = parse("# nothing")
    assert (config.paused, config.speculation.enabled) == (False, None)


@pytest.mark.parametrize(
    "data", [b"abc=\n", "abc=\r\n".encode("utf-16"), b'# mine\nVLLM_API_KEY="abc="\n']
)
def test_api_key_files(tmp_path, data):
    (tmp_path / "key").write_bytes(data)
    assert read_api_key(tmp_path / "key") == "abc="


@pytest.mark.parametrize("text", ["", "hunter2\nhunter2", "hunter2 x", "hunter2\u00e9"])
def test_a_bad_api_key_is_refused_unquoted(tmp_path, text):
    (tmp_path / "key").write_text(text)
    assert "hunter2" not in refusal_of(read_api_key, tmp_path / "key")


KEYS = [f"{table}.{key}".lstrip(".") for table, keys in list_keys(Config).items() for key in keys]
PIECES = [*"\"'[]{}=,.%:-@/\\ 019ex\u0663\u201c\n", "true", "nan", "1e999", "auto", "m", "http://"]
VALUES = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.sampled_from(KEYS), VALUES | VALUES.map("'{}'".format))
def test_any_line_is_refused_or_survives_json(key, value):
    try:
        config = parse(f"{key} = {value}")
    except Refusal as refusal:
        assert refusal.finding.hint
    else:
        assert Config.model_validate_json(config.model_dump_json()) == config
