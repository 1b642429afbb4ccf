import io
import json
from contextlib import redirect_stderr, redirect_stdout
from types import SimpleNamespace

import pytest

from jetspec.cli.main import main
from tests.harness.simulator import find_free_port, run_simulator

NVIDIAS_FIELDS = {
    "concurrency",
    "throughput_tok_s",
    "tpot_ms_p50",
    "ttft_ms_p50",
    "ttft_ms_p99",
    "itl_ms_p50",
    "itl_ms_p99",
    "e2e_latency_ms_p50",
}
QUICK = {"step_ms": 0.1, "prefill_ms": 0.1, "prefill_ms_per_token": 0}


def run_bench(folder, *arguments):
    out, err = io.StringIO(), io.StringIO()
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(out), redirect_stderr(err):
        patch.delenv("VLLM_API_KEY", raising=False)
        patch.setenv("JETSPEC_CONFIG", str(folder / "jetspec.toml"))
        for name in ("SYSROOT", "STATE_DIR", "RUNTIME_DIR"):
            patch.setenv(f"JETSPEC_{name}", str(folder))
        code = main(["bench", *map(str, arguments)])
    return SimpleNamespace(returncode=code, stdout=out.getvalue(), stderr=err.getvalue())


@pytest.fixture(scope="module")
def server():
    with run_simulator(profile=QUICK) as simulator:
        yield simulator


@pytest.fixture(scope="module")
def saved(server):
    done = run_bench(server.folder, "--url", f"{server.url}/v1", "--output-tokens", 8, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_json_has_nvidias_field_names(saved):
    assert [set(run) for run in saved["runs"]] == [NVIDIAS_FIELDS] * 2
    assert [run["concurrency"] for run in saved["runs"]] == [1, 8]


def restate(document, factor):
    """As if every request had taken `factor` times as long: no machine's noise is that large."""
    document = json.loads(json.dumps(document))
    for level in document["measurement"]["levels"]:
        sample = {"tokens": 8, "ttft": 0.001 * factor, "latency": 0.002 * factor}
        level["rounds"] = [[sample] * len(each) for each in level["rounds"]]
    return document


@pytest.mark.parametrize(
    ("factor", "verdict", "code", "encoding"),
    [(10_000, "pass", 0, "utf-8"), (0.001, "fail", 1, "utf-16")],
)
def test_compare_gives_the_verdict(tmp_path, server, saved, factor, verdict, code, encoding):
    old = tmp_path / "old.json"
    old.write_text(json.dumps(restate(saved, factor)), encoding=encoding)
    done = run_bench(tmp_path, "--url", server.url, "--compare", old, "--json")
    document = json.loads(done.stdout)
    assert (document["verification"]["verdict"], done.returncode) == (verdict, code)
    assert document["measurement"]["output_tokens"] == 8


def test_a_table_from_the_config_and_summaries_alone(tmp_path, server, saved):
    config = f'[service]\nurl = "{server.url}"\n[workload]\noutput_tokens = 8\n'
    (tmp_path / "jetspec.toml").write_text(config)
    runs = [run | {"throughput_tok_s": 0.1, "tpot_ms_p50": 9876.5} for run in saved["runs"]]
    (tmp_path / "old.json").write_text(json.dumps({"runs": runs}))
    done = run_bench(tmp_path, "--compare", tmp_path / "old.json")
    assert done.returncode == 0, done.stderr
    assert "9876.5" in done.stdout
    assert "Passed" in done.stdout


@pytest.mark.parametrize(
    "damage",
    [
        lambda document: "throughput: 12",
        lambda document: json.dumps({"runs": []}),
        lambda document: json.dumps(document | {"schema_version": 2}),
        lambda document: json.dumps(document).replace('"prompts": [', '"prompts": ["more", '),
    ],
)
def test_a_damaged_baseline_is_refused(tmp_path, server, saved, damage):
    (tmp_path / "old.json").write_text(damage(saved))
    done = run_bench(tmp_path, "--url", server.url, "--compare", tmp_path / "old.json")
    assert (done.returncode, done.stdout) == (1, "")
    assert "old.json" in done.stderr


def test_no_server(tmp_path):
    url = f"http://127.0.0.1:{find_free_port()}"
    done = run_bench(tmp_path, "--url", url)
    assert (done.returncode, done.stdout) == (1, "")
    assert url in done.stderr


def test_the_configured_key_goes_to_no_other_server(tmp_path):
    (tmp_path / "key").write_text("sesame\n")
    config = f'[service]\napi_key_file = "{tmp_path}/key"\n[workload]\noutput_tokens = 8\n'
    (tmp_path / "jetspec.toml").write_text(config)
    with run_simulator("--api-key", "sesame", profile=QUICK) as other:
        arguments = ("--url", other.url)
        assert run_bench(tmp_path, *arguments).returncode == 1
        assert run_bench(tmp_path, *arguments, "--api-key-file", tmp_path / "key").returncode == 0
