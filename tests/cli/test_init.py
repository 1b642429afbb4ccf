import argparse
import json
import re
import shlex
import socket

import pytest

from jetspec.cli import init
from jetspec.cli.main import main
from jetspec.command.launch import find_model_cache, inspect_command
from jetspec.command.restarts import add_image_variables, check_caches, check_start, list_downloads
from jetspec.config.load import read_config
from jetspec.core.rules.runtimes import ORIN_IMAGE, UPSTREAM_IMAGE
from jetspec.host.files import read_text
from jetspec.host.locations import Locations
from jetspec.reasons import Reason, Refusal
from tests.command.shapes import KEY, SHAPES, TOKEN, Shape
from tests.command.units import make_unit, parse_shape
from tests.harness.boards import make_sysroot
from tests.harness.tiers import REPO

ORIN_VARIABLES = {"HUGGINGFACE_HUB_CACHE": "/data/models/huggingface"}
RUN = "sudo docker run -it --rm --pull always --runtime=nvidia --network host"


@pytest.fixture(autouse=True)
def no_engine(monkeypatch, tmp_path):
    """This machine may have a Docker of its own."""
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent")
    monkeypatch.delenv("SUDO_USER", raising=False)
    monkeypatch.setenv("HOME", "/home/me")


def run_init(folder, *options, board="thor", l4t="38.2.0", model="Qwen/Qwen3-8B"):
    """With --unit-dir, so that no systemd is asked."""
    parser = argparse.ArgumentParser()
    init.add_arguments(parser)
    fixed = [f"--unit-dir={folder}/units", "--cache=/srv/100%$HOME"]
    fixed += [f"--model={model}"] if model else []
    args = parser.parse_args([*fixed, *options])
    args.config = None
    make_sysroot(folder / "board", board, l4t=l4t)
    paths = (folder / "etc/jetspec.toml", folder, folder, folder / "board")
    args.locations = Locations(*paths, unit_dir=folder / "etc/systemd/system")
    return init.run(args)


def read_written(folder):
    return parse_shape(Shape("written", (folder / "units/vllm.service").read_text()))


def inspect_written(folder):
    return inspect_command(read_written(folder), "auto", read_text)


def paste(folder, command):
    assert run_init(folder, "--", *shlex.split(command), model=None) == 0
    return inspect_written(folder)


@pytest.mark.parametrize(
    ("board", "l4t", "image", "length", "seqs"),
    [
        ("thor", "38.2.0", UPSTREAM_IMAGE, 8192, 32),
        ("dgx-spark", None, UPSTREAM_IMAGE, 8192, 32),
        ("orin-agx", "36.4.3", ORIN_IMAGE, 8192, 16),
        ("orin-agx", "39.1.0", UPSTREAM_IMAGE, 8192, 16),
        ("orin-nx", "36.4.3", ORIN_IMAGE, 4096, 8),
        ("orin-nano", "39.1.0", UPSTREAM_IMAGE, 4096, 4),
    ],
)
def test_the_unit_suits_the_board_and_can_be_managed(tmp_path, board, l4t, image, length, seqs):
    assert run_init(tmp_path, board=board, l4t=l4t) == 0
    launch = inspect_written(tmp_path)
    found = launch.deployment
    assert (found.image, found.max_model_len, found.model) == (image, length, "Qwen/Qwen3-8B")
    assert (found.container_name, found.can_fetch, launch.url_known) == ("vllm", True, True)
    caches = {".cache/vllm": "vllm", ".cache/flashinfer": "flashinfer", ".triton": "triton"}
    for inside, outside in {**caches, ".nv": "nv"}.items():
        assert launch.host_path(f"/root/{inside}") == f"/srv/100%$HOME/{outside}"
    assert found.max_num_seqs == seqs and not (tmp_path / "etc/default").exists()
    text = (tmp_path / "units/vllm.service").read_text()
    assert (" vllm serve " in text) == (image == ORIN_IMAGE) and "\nRestart=always\n" in text
    assert check_caches(add_image_variables(launch, ORIN_VARIABLES)) == []


@pytest.mark.parametrize(("options", "enabled"), [((), None), (("--enable",), True)])
def test_the_file_changes_nothing_unless_asked(tmp_path, options, enabled):
    run_init(tmp_path, "--unit=llm", *options)
    config = read_config(tmp_path / "etc/jetspec.toml")
    assert (config.service.unit, config.speculation.enabled) == ("llm.service", enabled)


@pytest.mark.parametrize("first", [(), ("--enable",)])
@pytest.mark.parametrize("shipped", [True, False])
def test_a_file_with_no_settings_of_its_owners_is_filled_in(tmp_path, shipped, first):
    config, text = tmp_path / "etc/jetspec.toml", (REPO / "etc/jetspec.toml").read_text()
    config.parent.mkdir()
    if shipped:
        config.write_text(text + "# A remark.\n")
    for options in (first, ("--enable",)):
        run_init(tmp_path, "--unit=llm", *options)
        (tmp_path / "units/llm.service").unlink()
    read = read_config(config)
    assert (read.service.unit, read.speculation.enabled) == ("llm.service", True)
    if shipped:
        assert len(set(text.splitlines()) - set(config.read_text().splitlines())) == 2
        assert config.read_text().endswith("# A remark.\n")


def test_further_flags_replace_the_recipes(tmp_path):
    run_init(tmp_path, "--", "--max_model_len=2048", "--port", "81", "--enable-auto-tool-choice")
    launch = inspect_written(tmp_path)
    found = launch.deployment
    assert (found.max_model_len, found.tools, found.own.share) == (2048, True, 0.8)
    assert launch.url.endswith(":81") and "8192" not in read_text(tmp_path / "units/vllm.service")


@pytest.mark.parametrize(
    ("rest", "models"),
    [
        (f"{ORIN_IMAGE} vllm serve a/b", "/srv/100%$HOME/huggingface/hub"),
        (f"-v /hf:/root/.cache/huggingface {ORIN_IMAGE} vllm serve a/b", "/hf/hub"),
        (f"-v ~/hf:/data/models/huggingface {ORIN_IMAGE} vllm serve a/b", "/home/me/hf"),
        (f"-v /hf:/root/.cache/huggingface {UPSTREAM_IMAGE} a/b", "/hf/hub"),
        (f"-d --restart always {UPSTREAM_IMAGE} vllm serve a/b", "/srv/100%$HOME/huggingface/hub"),
        (
            f'--entrypoint bash {UPSTREAM_IMAGE} -c "cd /srv && vllm serve a/b"',
            "/srv/100%$HOME/huggingface/hub",
        ),
    ],
)
def test_a_pasted_command_becomes_one_that_a_service_can_run(tmp_path, capsys, rest, models):
    launch = paste(tmp_path, f"{RUN} {rest}")
    launch = add_image_variables(launch, ORIN_VARIABLES if ORIN_IMAGE in rest else {})
    container = launch.container
    assert (launch.deployment.model, container.name, container.shares_network) == ("a/b", "vllm", 1)
    assert not (container.detached or container.restarts or container.has_switch("--tty"))
    assert ("--runtime", "nvidia") in container.options
    assert check_caches(launch) + check_start(launch, []) == []
    assert list_downloads(read_written(tmp_path), read_text) == []
    assert launch.host_path(find_model_cache(launch)) == models
    assert launch.host_path("/root/.cache/vllm") == "/srv/100%$HOME/vllm"
    assert "--pull always" in capsys.readouterr().out
    doubled = f"{UPSTREAM_IMAGE} vllm serve"
    assert doubled not in read_text(tmp_path / "units/vllm.service")


def test_a_command_in_quotes_is_read_as_a_shell_would(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LEVEL", "debug")
    text = f"A=1 {RUN} \\\r\n -e A -e LEVEL -v $HOME/m:/m -v ./c:/c {UPSTREAM_IMAGE} /m\n"
    launch = paste(tmp_path, shlex.quote(text))
    assert (launch.host_path("/m"), launch.host_path("/c")) == ("/home/me/m", f"{tmp_path}/c")
    assert launch.environment == {"A": "1", "LEVEL": "debug"}


@pytest.mark.parametrize(
    "server",
    [
        f"{UPSTREAM_IMAGE} a/b --api-key {KEY}",
        f"{UPSTREAM_IMAGE} a/b --api_key={KEY}",
        f"-e VLLM_API_KEY={KEY} {UPSTREAM_IMAGE} a/b",
        f"{ORIN_IMAGE} bash -c 'cd $HOME; vllm serve a/b --api-key \"{KEY}\" --seed 1'",
    ],
)
def test_secrets_go_to_a_private_file(tmp_path, capsys, server):
    token = f'{TOKEN}$a"\\'
    launch = paste(tmp_path, f"{RUN} -e HF_TOKEN={shlex.quote(token)} {server}")
    assert (launch.api_key, launch.environment["HF_TOKEN"]) == (KEY, token)
    assert (tmp_path / "etc/default/vllm.env").stat().st_mode & 0o777 == 0o600
    shown = read_text(tmp_path / "units/vllm.service") + "".join(capsys.readouterr())
    assert KEY not in shown and TOKEN not in shown


@pytest.mark.parametrize(
    "command",
    [
        "vllm serve a/b",
        "docker start vllm",
        "sudo",
        f"{RUN} -v :/models {ORIN_IMAGE} vllm serve /models",
        f"{RUN} ' ' {ORIN_IMAGE} vllm serve a/b",
        f"{RUN} {ORIN_IMAGE} bash",
        f"{RUN} --name 'a b' {UPSTREAM_IMAGE} a/b",
        f"'{RUN} -v $UNSET_HERE:/m {UPSTREAM_IMAGE} /m'",
        f"'mkdir x; {RUN} {UPSTREAM_IMAGE} a/b'",
    ],
)
def test_a_command_that_makes_no_service_writes_nothing(tmp_path, command):
    with pytest.raises(Refusal):
        paste(tmp_path, command)
    assert [path.name for path in tmp_path.iterdir()] == ["board"]


@pytest.mark.parametrize(
    ("command", "named"),
    [
        (f"{RUN} ghcr.io/nvidia-ai-iot/llama_cpp llama-server -hf a/b", "llama.cpp"),
        (f"{RUN} ghcr.io/ggml-org/llama.cpp:server -m /m.gguf", "llama.cpp"),
        (f"{RUN} nvcr.io/nvidia/pytorch python3 -m sglang.launch_server --model a/b", "SGLang"),
        (f"{RUN} {UPSTREAM_IMAGE} nvidia/diffusiongemma-26B", "diffusion"),
        (f"{RUN} {UPSTREAM_IMAGE} /m --diffusion-config.canvas_length 256", "diffusion"),
        (f"{RUN} vllm/vllm-omni vllm serve a/b --omni", "--omni"),
        (f"{RUN} --entrypoint sh {ORIN_IMAGE} /bin/logwrap vllm serve a/b", "/bin/logwrap"),
        ("jetson-containers run dustynv/vllm vllm serve a/b", "jetson-containers"),
        ("'jetson-containers run $(autotag vllm) vllm serve a/b'", "jetson-containers"),
    ],
)
def test_what_jetspec_cannot_tune_is_named(tmp_path, command, named):
    with pytest.raises(Refusal) as refusal:
        paste(tmp_path, command)
    finding = refusal.value.finding
    assert (finding.reason, named in finding.message) == (Reason.UNIT_NOT_MANAGEABLE, True)
    assert finding.hint and "JETSPEC_" not in finding.hint


def test_no_value_is_public_whatever_its_name_and_the_client_keeps_its_own(tmp_path, capsys):
    variables = {"REDIS_PASS": "v1'$x", "GITHUB_PAT": "v2", "EMPTY": "", "a.b": "v3"}
    variables |= {"LD_PRELOAD": "/v4.so", "DOCKER_HOST": "unix:///v5"}
    options = [f"--env={name}={value}" for name, value in variables.items()]
    options += ["--label=auth=v6", "--health-cmd=check -u me:v7", "--log-opt=splunk-token=v8"]
    options += ["--mount=type=volume,src=a,dst=/a,volume-opt=o=password=v9"]
    script = "export DB_PASS='v10 x'; vllm serve a/b --port 81"
    command = f"{RUN} {shlex.join(options)} {ORIN_IMAGE} bash -c {shlex.quote(script)}"
    launch = paste(tmp_path, command)
    public = read_text(tmp_path / "units/vllm.service") + "".join(capsys.readouterr())
    assert not re.search(r"v\d", public.replace(str(tmp_path), ""))
    assert launch.environment == {**variables, "DB_PASS": "v10 x"}
    assert ("--health-cmd", "check -u me:v7") in launch.container.options
    assert not {"LD_PRELOAD", "DOCKER_HOST"} & launch.container.client_environment.keys()


def test_what_a_boot_may_lack_is_dropped_or_named(tmp_path, capsys):
    added = "--device /dev/video0 --device /dev/snd -v /tmp/argus_socket:/tmp/argus_socket "
    added += "-v /tmp/nv_jetson_model:/tmp/nv_jetson_model -e DISPLAY=:0"
    script = "wget https://files.example/parser.py && vllm serve /tmp/chat-8b"
    theirs = "--device /dev/ttyACM0 -v /tmp/chat-8b:/tmp/chat-8b --entrypoint bash"
    launch = paste(tmp_path, f"{RUN} {added} {theirs} {UPSTREAM_IMAGE} -c '{script}'")
    unit = read_text(tmp_path / "units/vllm.service")
    assert not re.search("video0|snd|argus|nv_jetson|DISPLAY", unit)
    fetches, lacks = check_start(launch, list_downloads(read_written(tmp_path), read_text))
    assert (fetches.reason, lacks.reason) == (Reason.PULLS_AT_START, Reason.MISSING_AT_BOOT)
    assert "/dev/ttyACM0, /tmp/chat-8b" in lacks.message
    out = capsys.readouterr().out
    assert fetches.message in out and lacks.message in out
    assert "--gpu-memory-utilization 0.8" in out


def test_a_port_that_was_not_published_is_published_on_loopback(tmp_path):
    launch = paste(tmp_path, f"docker run {UPSTREAM_IMAGE} a/b --port 81")
    assert (launch.url, launch.url_known) == ("http://127.0.0.1:81", True)


@pytest.mark.parametrize(
    "text",
    [
        "# Mine.\n[service]\nunit = 'old'  # Why.\n\n[speculation]  # Off.\nenabled = false\n",
        "# Mine.\r\npaused = true\r\n[service]\r\nmax_restarts = 4",
        "\ufeff# Mine.\nservice.max_restarts = 4\npaused = true\nservice.drain_timeout = '9s'\n",
        "speculation = { method = 'ngram' }  # Mine.\n",
        "# Mine.\n[speculation.extra]\nprompt_lookup_max = 8\n",
        "# Mine.\n[service]\nmax_restarts = 4\n[verify]\n[service]\nunit = 'old'\n",
        (REPO / "etc/jetspec.toml").read_text() + "[speculation]\nmethod = 'ngram' # Mine.\n",
    ],
    ids=["tables", "CRLF", "dotted", "inline", "subtable", "repeated", "shipped"],
)
def test_the_file_is_edited_in_place(tmp_path, text):
    path = tmp_path / "etc/jetspec.toml"
    path.parent.mkdir()
    path.write_bytes(text.encode())
    expected = read_config(path).model_dump()
    expected["service"]["unit"], expected["speculation"]["enabled"] = "llm.service", True
    assert run_init(tmp_path, "--unit=llm", "--enable") == 0
    assert read_config(path).model_dump() == expected
    edited = path.read_bytes().decode()
    assert all(comment in edited for comment in re.findall(r"# (?:Mine|Why|Off).\r?", text))


def test_a_file_that_cannot_be_edited_is_refused_before_any_change(tmp_path):
    path = tmp_path / "etc/jetspec.toml"
    path.parent.mkdir()
    path.write_text(text := '[hooks]\nbefore_restart = ["/bin/sh", "-c", """\n[ -e x ]\n"""]\n')
    read_config(path)
    with pytest.raises(Refusal):
        run_init(tmp_path, "--enable")
    assert path.read_text() == text and not (tmp_path / "units").exists()


def test_a_pasted_command_is_planned_with_no_unit_engine_or_file(tmp_path, monkeypatch, capsys):
    draft = tmp_path / "draft"
    draft.mkdir()
    (draft / "config.json").write_text('{"model_type": "llama"}')
    (draft / "model.safetensors").write_bytes(bytes(1000))
    config = tmp_path / "jetspec.toml"
    config.write_text(text := f"[speculation]\nmethod = 'draft_model'\nmodel = '{draft}'\n")
    for name, path in {"SYSROOT": make_sysroot(tmp_path / "board"), "STATE_DIR": tmp_path}.items():
        monkeypatch.setenv(f"JETSPEC_{name}", str(path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        command = f"{RUN} -e HF_HUB_OFFLINE=1 -e A={KEY} -v {draft}:{draft} {UPSTREAM_IMAGE} a/b"
        command += f" --port {unused.getsockname()[1]}"
        assert main(["plan", "--user", f"--config={config}", "--enable", "--json", command]) == 0
    plan = json.loads(out := capsys.readouterr().out)
    assert UPSTREAM_IMAGE in plan["new_unit"]["text"] and KEY not in out
    assert [each["size_bytes"] for each in plan["candidates"]] == [1000]
    assert (plan["restarts"]["likely"], plan["restarts"]["at_most"]) == (2, 6)
    minutes = plan["outage"]["minutes"]
    assert (minutes["likely"], minutes["at_most"], plan["run"]["minutes"]) == (
        16,
        450,
        {"likely": 46},
    )
    assert config.read_text() == text and not (tmp_path / "systemd").exists()


def test_a_local_model_is_mounted(tmp_path):
    run_init(tmp_path, f"--model={tmp_path}")
    launch = inspect_written(tmp_path)
    assert launch.host_path(launch.deployment.model) == str(tmp_path)


def test_nothing_is_overwritten(tmp_path):
    config, unit = tmp_path / "etc/jetspec.toml", tmp_path / "units/vllm.service"
    config.parent.mkdir()
    config.write_text("paused = true\n")
    assert run_init(tmp_path) == 0
    written, settings = unit.read_text(), config.read_text()
    assert read_config(config).paused
    with pytest.raises(Refusal):
        run_init(tmp_path, "--model=other/model")
    assert (config.read_text(), unit.read_text()) == (settings, written)


def test_a_failed_write_leaves_no_half(tmp_path):
    (tmp_path / "etc").touch()
    with pytest.raises(Refusal) as refusal:
        run_init(tmp_path)
    assert refusal.value.finding.reason is Reason.STORAGE_FAILED
    assert not list((tmp_path / "units").iterdir())


def test_a_dry_run_only_prints(tmp_path, capsys):
    assert run_init(tmp_path, "--dry-run") == 0
    assert UPSTREAM_IMAGE in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["board"]


@pytest.mark.parametrize(
    "option",
    [
        "--model=a\nExecStartPre=/bin/false",
        "--model=--privileged",
        "--model=",
        "--model=/absent",
        "--image=-v",
        "--unit=../x",
        "--port=0",
        "--host=a b",
        "--cache=/a:b",
        "docker",
    ],
)
def test_bad_input_writes_nothing(tmp_path, option):
    with pytest.raises(Refusal):
        run_init(tmp_path, option)
    assert [path.name for path in tmp_path.iterdir()] == ["board"]


def test_the_unit_is_found_by_what_it_runs():
    shapes = {shape.name: shape for shape in SHAPES}

    def choose(*names, asked=None):
        units = {f"{name}.service": parse_shape(shapes[name]) for name in names}
        units |= {"ssh.service": make_unit("/usr/sbin/sshd"), "vllm-ui.service": make_unit("/ui")}
        files = {path: text for name in names for path, text in shapes[name].files.items()}
        choice = init.choose_unit(units, asked, files.get)
        return choice.unit, choice.inject

    assert choose("docker") == ("docker.service", "auto")
    assert choose("wrapper") == ("wrapper.service", "environment")
    assert choose("hidden-wrapper") == ("hidden-wrapper.service", "auto")
    assert choose() == ("vllm-ui.service", "auto")
    assert choose("uv", "bash", asked="uv.service") == ("uv.service", "auto")
    for asked in (None, "absent.service"):
        with pytest.raises(Refusal) as refusal:
            choose("uv", "bash", asked=asked)
        assert refusal.value.finding.reason is Reason.UNIT_NOT_FOUND
