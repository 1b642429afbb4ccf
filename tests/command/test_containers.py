"""What a command shows of its container, and what the engine says of one."""

import json

import pytest

from jetspec.command.inspected import End, find_server, list_changed, list_ends, parse_inspected
from jetspec.command.recreate import recreate_container
from jetspec.command.restarts import Download, add_image_variables, check_caches, list_downloads
from jetspec.reasons import Refusal
from tests.command.shapes import ORIN, UPSTREAM
from tests.command.units import inspect, make_unit

IMAGE = {"Config": {"Env": ["PATH=/bin"], "Entrypoint": ["vllm", "serve"]}}
NVIDIA = {"HUGGINGFACE_HUB_CACHE": "/data/models/huggingface"}


def make_container(host=(), config=(), **document):
    config = {
        "Image": UPSTREAM,
        "Hostname": "0123456789ab",
        "Cmd": ["a/b"],
        **IMAGE["Config"],
    } | dict(config)
    program, *arguments = [*(config["Entrypoint"] or ()), *config["Cmd"]]
    times = {"StartedAt": "2026-01-01T00:00:01.5Z", "FinishedAt": "0001-01-01T00:00:00Z"}
    return parse_inspected(
        {
            "Id": "0123456789abcdef",
            "Name": "/llm",
            "Created": "2026-01-01T01:00:00.000000001+01:00",
            "State": {"Running": True, "ExitCode": 0, **times},
            "Path": program,
            "Args": arguments,
            "Config": config,
            "HostConfig": {"NetworkMode": "default", "UTSMode": "", **dict(host)},
            "Mounts": [],
            "NetworkSettings": {},
            **document,
        }
    )


def recreate(*arguments, **document):
    run = recreate_container(make_container(*arguments, **document), IMAGE, UPSTREAM)
    return " ".join(run.spell()[2:])


def inspect_compose(line="docker compose up -d", top=(), **service):
    services = {"llm": {"image": UPSTREAM, "command": ["a/b"], **service}}
    files = {"/srv/My.LLM/compose.yaml": json.dumps({"services": services, **dict(top)})}
    return inspect(line, files, "environment", working_directory="/srv/My.LLM")


def test_times_are_read_in_any_zone():
    container = make_container()
    assert (container.started - container.created, container.finished) == (1.5, 0)


@pytest.mark.parametrize(
    ("request_", "option"),
    [
        ({"Count": -1, "Capabilities": [["gpu"]]}, "--gpus all"),
        ({"Count": 1, "Driver": "nvidia", "Capabilities": [["gpu"]]}, "--gpus 1,driver=nvidia"),
        ({"DeviceIDs": ["0", "1"], "Capabilities": [["gpu"]]}, '--gpus "device=0,1"'),
        ({"Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=all"]}, "--device nvidia.com/gpu=all"),
    ],
)
def test_the_gpu_is_carried_over(request_, option):
    assert recreate({"DeviceRequests": [request_]}) == f"{option} {UPSTREAM} a/b"


def test_another_entrypoint_is_written_out():
    config = {"Entrypoint": ["python3", "-m", "vllm"], "Cmd": ["serve", "a/b"]}
    assert recreate({}, config) == f"--entrypoint python3 {UPSTREAM} -m vllm serve a/b"


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("Links", ["/db:/llm/db"]),
        ("VolumesFrom", ["data"]),
        ("NewInSomeRelease", 1),
        ("Mounts", [{"Type": "volume", "Target": "/a", "VolumeOptions": {"Subpath": "b"}}]),
    ],
)
def test_what_cannot_be_carried_over_is_named(key, value):
    with pytest.raises(Refusal, match=key):
        recreate({key: value})


def test_a_server_is_known_by_what_it_runs_and_not_by_its_image():
    def find(entrypoint, *command):
        ports = {"PortBindings": {"8000/tcp": [{"HostIp": "::1", "HostPort": "9100"}]}}
        container = make_container(ports, {"Entrypoint": entrypoint, "Cmd": list(command)})
        server = find_server(container, {}.get)
        return server and (server.deployment.model, server.url)

    assert find(["vllm", "serve"], "a/b") == ("a/b", "http://[::1]:9100")
    assert find(["/opt/nvidia/nvidia_entrypoint.sh"], "vllm", "serve", "a/b")
    assert find(["python3"], "-c", "download()") is find(None, "bash") is None


def test_an_end_that_someone_asked_for_is_no_death():
    actions = ["die", "start", "kill", "die", "stop", "start", "exec_die", "die"]
    events = [
        {"Action": action, "timeNano": n * 10**9, "Actor": {"Attributes": {"exitCode": str(n)}}}
        for n, action in enumerate(actions, 1)
    ]
    assert list_ends(events, 0) == [End(False, 1, 0, 1), End(True, 4, 2, 4), End(False, 8, 6, 8)]


@pytest.mark.parametrize(
    ("key", "actions", "asked"),
    [
        ("Action", "kill die stop start restart die", [True, False]),
        ("Status", "restart died init start died", [True, False]),
        ("Status", "died restart init start died", [False, False]),
        ("Status", "died stop", [True]),
    ],
    ids=["docker restart", "podman restart", "podman's restart policy", "podman stop"],
)
def test_each_engine_has_its_own_order_of_events(key, actions, asked):
    events = [{key: action, "timeNano": n * 10**9} for n, action in enumerate(actions.split(), 1)]
    assert [end.asked for end in list_ends(events, 0)] == asked


@pytest.mark.parametrize(
    ("options", "flags", "lost"),
    [
        ("", "a/b", ["/data/models/huggingface", "/root/.cache/vllm"]),
        ("-v /c:/root/.cache -e HF_HOME=/root/.cache/hf", "a/b", ["/data/models/huggingface"]),
        ("-v /c:/root/.cache -e HF_HUB_CACHE=/root/.cache/hub", "a/b", []),
        ("-v models:/data", "a/b", ["/root/.cache/vllm"]),
        ("-v /m:/m", "/m --enforce-eager", []),
        ("-e HF_HUB_OFFLINE=1 -e VLLM_CACHE_ROOT=/c", "a/b", ["/c"]),
        ("-v /d:/data --user 1000", "a/b", []),
    ],
)
def test_a_cache_is_looked_for_where_the_image_puts_it(options, flags, lost):
    launch = inspect(f"docker run {options} {ORIN} vllm serve {flags}")
    hints = "".join(each.hint for each in check_caches(add_image_variables(launch, NVIDIA)))
    assert [word.strip("`.").partition(":")[2] for word in hints.split() if ":" in word] == lost


def test_the_images_variables_decide_whether_a_draft_would_last():
    def can_fetch(target):
        launch = inspect(f"docker run -v /hf:{target} {ORIN} vllm serve a/b")
        return add_image_variables(launch, NVIDIA).deployment.can_fetch

    assert can_fetch("/data/models/huggingface") and not can_fetch("/root/.cache/huggingface")


@pytest.mark.parametrize(
    ("script", "command", "origin"),
    [
        (f"docker run --pull=always {ORIN} vllm serve m", "--pull always", "https://ghcr.io"),
        ("docker compose -f c.yml up --pull always", "--pull always", None),
        ("docker compose -f c.yml pull", "docker pull", None),
        ("wget -q https://me:k3y@files.example:81/a.py", "wget", "https://files.example:81"),
        ("curl -O http://files.example/a.py", "curl", "http://files.example"),
        (
            "python3 -m pip install -i https://i.example/simple x",
            "pip install",
            "https://i.example",
        ),
        ("uv pip install soundfile", "pip install", None),
        ("apt-get -y install ffmpeg", "apt-get install", None),
        ("/srv/prepare.sh", "git pull", None),
        (f"docker run --pull missing {UPSTREAM} m --served-model-name pull", None, None),
        ("curl http://localhost:6333/ready", None, None),
        ("pip install /wheels/a.whl", None, None),
        ("docker pull a || true", None, None),
        ("[ -f a ] || wget http://files.example/a", None, None),
        ("if [ ! -f a ]; then wget http://files.example/a; fi", None, None),
    ],
)
def test_a_download_that_each_start_needs_is_seen(script, command, origin):
    compose = json.dumps({"services": {"llm": {"image": UPSTREAM, "command": ["a/b"]}}})
    files = {"/c.yml": compose, "/srv/prepare.sh": "cd /srv\ngit pull\n"}
    downloads = list_downloads(make_unit("bash", "-c", script), files.get)
    assert downloads == ([Download(command, origin)] if command else [])


def test_files_changed_on_purpose_are_told_from_what_a_start_leaves():
    library = "/usr/lib/python3/site-packages"
    left = ["/root", "/root/.cache", "/root/.cache/vllm", "/tmp", "/tmp/a", "/etc/ld.so.cache"]
    left += ["/usr/lib/aarch64-linux-gnu/nvidia/libcuda.so", f"{library}/__pycache__/a.pyc", "/m"]
    diff = "".join(f"A {path}\n" for path in (*left, library, f"{library}/soundfile.py"))
    container = make_container(Mounts=[{"Destination": "/m"}])
    assert list_changed(diff, container) == [f"{library}/soundfile.py"]


@pytest.mark.parametrize(
    ("line", "top", "project"),
    [
        ("docker compose up", {}, "myllm"),
        ("docker-compose up", {"name": "lab"}, "lab"),
        ("docker compose --project-name=x up", {"name": "lab"}, "x"),
        ("env COMPOSE_PROJECT_NAME=y docker compose up", {"name": "lab"}, "y"),
    ],
)
def test_a_compose_service_is_known_by_its_labels(line, top, project):
    container = inspect_compose(line, top, restart="on-failure").container
    assert [label.partition("=")[2] for label in container.compose_labels] == [project, "llm"]
    assert (container.client, container.restarts, container.detached) == (("docker",), True, False)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        (f"docker run -v $HOME/.cache:/root/.cache {UPSTREAM} a/b", "$HOME/.cache"),
        ("vllm serve $MODELS/qwen", "$MODELS/qwen"),
        (f"docker run --restart=always {UPSTREAM} a/b", "no name"),
    ],
)
@pytest.mark.parametrize("inject", ["auto", "environment"])
def test_a_unit_that_does_not_do_what_it_seems_to_is_refused(line, named, inject):
    with pytest.raises(Refusal) as refusal:
        inspect(line, inject=inject)
    assert named in refusal.value.finding.message
