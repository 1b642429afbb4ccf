"""Run a program as the service's user, outside the agent's sandbox."""

import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from jetspec.command.container import FETCH_CONTAINER, FETCH_MEMORY
from jetspec.command.launch import Launch
from jetspec.command.unit import escape_literal, format_environment_file, format_optional
from jetspec.host.files import write_file
from jetspec.host.locations import Locations
from jetspec.host.process import start_program, stop_afterwards
from jetspec.host.systemd.manager import Systemd, SystemdError

_VARIABLES = "fetch.env"


def name_transient(locations: Locations, job: str) -> str:
    return "-".join(filter(None, ("jetspec", job, locations.instance))) + ".service"


@contextmanager
def spawn_transient(
    locations: Locations, launch: Launch, argv: Sequence[str], environment: Mapping[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    """Run a download as a unit, and give systemd-run's process, which carries its output."""
    systemd, unit = Systemd(locations.user), name_transient(locations, "fetch")
    stop_transient(systemd, unit)
    # In a file, since anyone can read a command line or a unit's Environment=.
    variables = locations.runtime_dir / _VARIABLES
    text = format_environment_file(environment)
    write_file(variables, text.encode(errors="surrogateescape"), durable=False)
    properties = [f"EnvironmentFile={variables}", "Nice=10", "TimeoutStopSec=10"]
    properties.append(f"MemoryMax={FETCH_MEMORY}")
    properties.append(f"WorkingDirectory=-{launch.working_directory or '/'}")
    properties += [f"User={launch.user}"] if launch.user else []
    properties += launch.rights
    if launch.container:
        # The container is the engine's child in turn. A stop lets it remove its partial files.
        stop = format_optional(*launch.container.client, "stop", "-t", "3", FETCH_CONTAINER)
        remove = format_optional(*launch.container.client, "rm", "-f", FETCH_CONTAINER)
        properties += [f"ExecStartPre={remove}", f"ExecStopPost={stop}", f"ExecStopPost={remove}"]
    command = ["systemd-run", systemd.scope, "--quiet", "--pipe", "--wait", "--collect"]
    command += [f"--unit={unit}", "--description=Download a draft model for jetspec"]
    command += [f"--property={each}" for each in properties]
    command += ["--", "/usr/bin/env", *map(escape_literal, argv)]
    with stop_afterwards(start_program(command)) as process:
        try:
            yield process
        finally:
            # The program is systemd's child, so ending its client would leave it running.
            stop_download(locations)


def stop_download(locations: Locations) -> None:
    """Stop the download's unit, if one was started, and remove its variables."""
    if (variables := locations.runtime_dir / _VARIABLES).exists():
        stop_transient(Systemd(locations.user), name_transient(locations, "fetch"))
        with suppress(OSError):
            variables.unlink()


def stop_transient(systemd: Systemd, unit: str) -> None:
    with suppress(SystemdError):
        systemd.control("stop", unit)
