"""Reach a container engine from inside the agent's sandbox."""

import os
import posixpath
from contextlib import suppress

from jetspec.command.launch import Launch
from jetspec.host.engine import Engine, EngineError
from jetspec.host.systemd.manager import Systemd, SystemdError

_CLIENT_VARIABLES = ("DOCKER_", "CONTAINER_", "CONTAINERS_", "XDG_", "HOME")
_DOCKER_SOCKET = "/run/docker.sock"
_DOCKER_RUNS = "/run/systemd/units/invocation:docker.service"


def open_engine(launch: Launch, user: bool) -> Engine:
    spec = launch.container
    assert spec is not None
    variables = {
        name: value
        for name, value in launch.python_environment.items()
        if name.startswith(_CLIENT_VARIABLES)
    }
    is_docker = posixpath.basename(spec.client[0]) != "podman"
    if is_docker:
        _check_docker_runs()
    if (is_docker and launch.user in ("", "root", "0")) or not (user or os.geteuid() == 0):
        return Engine(spec.client, variables)
    # Podman has no daemon to do its work outside the agent's sandbox, and another user's
    # client must not run as root.
    words = ["systemd-run", "--user" if user else "--system", "--quiet", "--pipe", "--wait"]
    words += ["--collect", "--property=LogLevelMax=warning"]
    words += [f"--property={each}" for each in launch.rights]
    words += [f"--property=User={launch.user}"] if launch.user else []
    words += [f"--setenv={name}={value}" for name, value in variables.items()]
    return Engine((*words, "--", *spec.client))


def suggest_adoption(user: bool) -> str | None:
    """Return a hint on making a unit from a container that already runs vLLM, if one does."""
    with suppress(EngineError):
        _check_docker_runs()
        for container, _ in Engine().list_servers():
            init = "jetspec init --user" if user else "sudo jetspec init"
            return (
                f"vLLM runs in the container {container.name}; to make a unit of it, "
                f"run `{init} --from-container {container.name} --now`."
            )
    return None


def _check_docker_runs() -> None:
    """Raise EngineError if Docker is stopped: a request on its socket would start it."""
    if os.path.lexists(_DOCKER_RUNS) or not os.path.lexists(_DOCKER_SOCKET):
        return
    with suppress(SystemdError):
        if Systemd().read_unit("docker.socket")["SubState"] == "listening":
            raise EngineError("Docker is not running.")
