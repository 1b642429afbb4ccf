import pytest

from jetspec.command.launch import guess_endpoint, inspect_command
from jetspec.command.rewrite import retune_command
from jetspec.command.unit import UnitCommand
from jetspec.reasons import Reason, Refusal
from jetspec.tuning import Tuning
from tests.command.shapes import ORIN, UPSTREAM
from tests.command.units import inspect, make_unit

CONDA = ("/c/bin/conda", "run", "--no-capture-output", "-n", "x", "python")


@pytest.mark.parametrize(
    ("options", "flags", "url"),
    [
        ("--network host", "--host 10.0.0.2 --port 81", "http://10.0.0.2:81"),
        ("--net=host -p 1:8000", "--host ::", "http://[::1]:8000"),
        ("-p 9100:8000", "--host 0.0.0.0", "http://127.0.0.1:9100"),
        ("-p 1:2 -p 0.0.0.0:9100:81/tcp", "--port 81", "http://127.0.0.1:9100"),
        ("-itp [::1]:9100:8000", "", "http://[::1]:9100"),
        ("-p 9100-9102:7999-8001", "--ssl-certfile c", "https://127.0.0.1:9101"),
        ("-p 8000", "", None),
        ("-p 9100:8000/udp", "", None),
        ("-p 9100-9200:8000", "", None),
        ("-P", "", None),
    ],
)
def test_the_url_is_as_the_host_sees_it(options, flags, url):
    launch = inspect(f"docker run {options} {UPSTREAM} m {flags}")
    assert (launch.url if launch.url_known else None) == url


@pytest.mark.parametrize(
    "line",
    [
        f"docker --context default container run --gpus all --name vllm {UPSTREAM} m",
        f"docker run --entrypoint vllm {ORIN} serve m",
        f"docker run --entrypoint '' {UPSTREAM} python3 -m vllm.entrypoints.cli.main serve m",
        f"""podman run --entrypoint '["vllm","serve"]' --future=1 {ORIN} m""",
        "docker run registry:5000/llm --model m --max-model-len 1",
        f"sudo -n docker run {UPSTREAM} m",
        "taskset -c 0-3 stdbuf -oL numactl --interleave=all /v/bin/python3.12 /v/bin/vllm serve m",
        "uv --directory /p run -m vllm.entrypoints.openai.api_server --model m",
        "uvx --from vllm vllm serve m",
        "bash -euo pipefail -c 'until test -e /x; do sleep 1; done; vllm serve m # vllm serve n'",
        """bash -c 'exec vllm serve "$@"' sh m""",
        "bash -c 'docker run -u $(id -u):$(id -g) vllm/vllm-openai m'",
    ],
)
def test_more_ways_to_start_vllm(line):
    assert inspect(line).deployment.model == "m"


@pytest.mark.parametrize(
    "line",
    [
        "/opt/run.sh vllm serve m",
        "/usr/bin/python3 /opt/server.py --model m --gpu-memory-utilization 0.8",
        "vllm bench serve",
        "bash /opt/run.sh",
        "docker exec vllm vllm serve m",
        "docker run --name vllm sglang/server --model m",
        f"docker run {ORIN}",
        f"docker run {ORIN} /start.sh --max-model-len 1",
        f"docker run --entrypoint /start.sh {UPSTREAM} m",
        f"docker run --future {UPSTREAM} m",
        f"docker run --env-file /absent {UPSTREAM} m",
        f"docker run -v conf:/conf {UPSTREAM} --config /conf/c.yaml",
        "bash -c 'vllm serve a & vllm serve b'",
        "bash -c '(vllm serve m)'",
        "bash -c 'vllm serve \"m'",
        "bash -c '. /absent; vllm serve m $EXTRA'",
        "bash -lc 'vllm serve m $EXTRA'",
        "bash -c 'test -e /x && A=--seed=1; vllm serve m $A'",
        "bash -c 'vllm serve m --served-model-name {a,b}'",
        "bash -c 'echo vllm serve m'",
        "bash -c 'vllm serve m --api-key $(pass vllm)'",
    ],
)
def test_a_doubtful_command_is_refused_and_can_still_be_watched(line):
    with pytest.raises(Refusal) as refusal:
        inspect(line)
    assert refusal.value.finding.reason is Reason.UNIT_NOT_MANAGEABLE
    assert refusal.value.finding.hint
    assert inspect(line, inject="environment").url == "http://127.0.0.1:8000"


@pytest.mark.parametrize(
    ("line", "files", "python"),
    [
        ("/v/bin/vllm serve m", {"/v/bin/vllm": "#!/v/bin/python3\n"}, ("/v/bin/python3",)),
        ("/v/bin/vllm serve m", {"/v/pyvenv.cfg": ""}, ("/v/bin/python",)),
        ("/v/bin/vllm serve m", {}, None),
        ("env PATH=/a:/b vllm serve m", {"/b/vllm": "#!/v/bin/python\n"}, ("/v/bin/python",)),
        ("/v/bin/python -m vllm.entrypoints.openai.api_server", {}, ("/v/bin/python",)),
        ("/b/uv run --no-sync vllm serve m", {}, ("/b/uv", "run", "--no-sync", "python")),
        ("uv run --directory p vllm serve m", {}, ("uv", "run", "--directory", "/p", "python")),
        ("/c/bin/conda run --no-capture-output -n x vllm serve m", {}, CONDA),
        ("bash -c '. /c/etc/profile.d/conda.sh; conda activate x; vllm serve m'", {}, CONDA),
        (
            "bash -c 'eval \"$(/c/bin/conda shell.bash hook)\"; conda activate x; vllm serve m'",
            {},
            CONDA,
        ),
        ("bash -ic 'conda activate x; vllm serve m'", {}, None),
        ("bash -c 'cd /p && . v/bin/activate && vllm serve m'", {}, ("/p/v/bin/python",)),
    ],
)
def test_the_services_own_python(line, files, python):
    launch = inspect(line, files)
    assert (launch.python, launch.deployment.can_fetch) == (python, python is not None)


def test_a_containers_python_shares_its_files_but_not_its_name_ports_or_gpu():
    launch = inspect(
        "/usr/bin/docker run -d --name vllm --gpus all --runtime nvidia -p 1:8000 -u 1000 "
        f"--network n -e HF_TOKEN=t0ken -e HF_HOME=/hf -v /srv/hf:/hf {UPSTREAM} m"
    )
    assert " ".join(launch.python) == (
        "/usr/bin/docker run --rm --name jetspec-fetch --pull never --memory 512M "
        "--user 1000 --network n "
        f"--env HF_TOKEN --env HF_HOME=/hf --volume /srv/hf:/hf --entrypoint python3 {UPSTREAM}"
    )
    assert launch.python_environment["HF_TOKEN"] == "t0ken"
    assert (launch.engine, launch.deployment.can_fetch) == ("/usr/bin/docker", True)


def test_nothing_is_fetched_into_a_cache_that_dies_with_its_container():
    assert not inspect(f"docker run -v /srv:/models {UPSTREAM} m").deployment.can_fetch


def test_a_quoted_key_may_stay_unknown():
    launch = inspect("""bash -c 'vllm serve m --api-key "$(pass vllm)" --port 81'""")
    assert (launch.url, launch.api_key, launch.secrets) == ("http://127.0.0.1:81", None, ())


def test_a_container_sees_only_the_variables_passed_to_it():
    launch = inspect(
        f"docker run -e A=flag -e B -e UNSET --env-file e {UPSTREAM} m",
        {"/w/e": '\ufeff# note\r\nA=file\r\n  C="quoted"\r\nD\r\n'},
        environment={"B": "b", "D": "d", "VLLM_API_KEY": "not-passed"},
        working_directory="/w",
    )
    assert launch.environment == {"A": "flag", "B": "b", "C": '"quoted"', "D": "d"}
    assert launch.api_key is None


def test_paths_are_followed_through_mounts():
    mounts = "-v /srv/a:/m -v /srv/b/:/m/b/:ro -v cache:/c -v /:/host -w /m"
    launch = inspect(f"docker run {mounts} {UPSTREAM} m")
    paths = {"/m": "/srv/a", "x": "/srv/a/x", "/m/b/x": "/srv/b/x", "/host/x": "/x"}
    paths |= {"/mx": None, "/c/x": None, "/m/../etc": None}
    assert {path: launch.host_path(path) for path in paths} == paths
    assert inspect("vllm serve m", working_directory="/w").host_path("x") == "/w/x"


@pytest.mark.parametrize(
    ("unit", "files"),
    [
        (UnitCommand(()), {}),
        (make_unit("vllm", "serve", "m", environment_files=(("/absent", False),)), {}),
        (make_unit("vllm", "serve", "m", environment_files=(("/etc/*.env", True),)), {}),
    ],
)
def test_a_unit_with_missing_parts_is_refused(unit, files):
    with pytest.raises(Refusal):
        inspect_command(unit, "auto", files.get)
    assert guess_endpoint(unit, files.get) == ("http://127.0.0.1:8000", None)


def test_a_script_that_cannot_be_followed_still_gives_away_its_port():
    script = (
        "#!/bin/bash\nP=9100\n# --port 1\nrun() {\n vllm serve m --port $P --api-key k3y\n}\nrun"
    )
    launch = inspect("/run.sh", {"/run.sh": script}, inject="environment")
    assert (launch.url, launch.url_known, launch.api_key) == ("http://127.0.0.1:9100", False, "k3y")
    assert "k3y" in launch.secrets
    assert not launch.deployment.can_fetch


@pytest.mark.parametrize(
    ("unit", "files"),
    [
        (make_unit("/run.sh", environment_files=(("/e", False),)), {"/e": "JETSPEC_VLLM_ARGS="}),
        (make_unit("vllm", "serve", "m", "$JETSPEC_VLLM_ARGS"), {}),
        (make_unit("bash", "-c", "vllm serve m ${JETSPEC_VLLM_ARGS}"), {}),
        (make_unit("/run.sh"), {"/run.sh": "vllm serve m --spec-method mtp $JETSPEC_VLLM_ARGS"}),
    ],
)
def test_variables_that_could_not_take_effect_are_refused(unit, files):
    with pytest.raises(Refusal) as refusal:
        inspect_command(unit, "environment", files.get)
    assert refusal.value.finding.reason is Reason.UNIT_NOT_MANAGEABLE


def test_a_wrappers_own_speculation_is_cancelled_and_the_units_other_flags_stay():
    files = {"/run.sh": """vllm serve m -sc '{"method":"mtp"}' $JETSPEC_VLLM_ARGS"""}
    unit = make_unit("/run.sh", environment={"JETSPEC_VLLM_ARGS": "--seed 1"})
    assert retune_command(unit, "environment", files.get, Tuning()).environment == {
        "JETSPEC_SPECULATIVE_CONFIG": "",
        "JETSPEC_GPU_MEMORY_UTILIZATION": "",
        "JETSPEC_VLLM_ARGS": "--seed 1 --speculative-config null",
    }


@pytest.mark.parametrize(
    ("option", "is_same"),
    [
        ("-e HF_TOKEN=hf_new", True),
        ("--env VLLM_LOGGING_LEVEL=DEBUG", True),
        ("--env=https_proxy=http://proxy:3128", True),
        ("-e VLLM_ATTENTION_BACKEND=FLASHINFER", False),
        ("-e VLLM_MAX_TOKENS_PER_EXPERT=8", False),
    ],
)
def test_only_what_can_change_the_speed_is_in_the_fingerprint(option, is_same):
    before, after = (inspect(f"docker run {each} {UPSTREAM} m").deployment for each in ("", option))
    assert (before.fingerprint == after.fingerprint) == is_same
    assert before.source_digest != after.source_digest
