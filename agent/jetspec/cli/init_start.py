"""`jetspec init --now`: start the unit in place of a running container, or put that back."""

import shutil
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from jetspec.cli.init_unit import recreate_run
from jetspec.command.inspected import Inspected, find_server
from jetspec.command.launch import Launch, find_model_cache
from jetspec.command.unit import Inject
from jetspec.config.model import Service
from jetspec.host.engine import Engine, EngineError
from jetspec.host.files import read_text
from jetspec.host.locations import Locations
from jetspec.host.systemd.manager import SystemdError
from jetspec.host.systemd.survey import Survey
from jetspec.reasons import Reason, Refusal
from jetspec.server.client import Endpoint
from jetspec.server.probe import probe_server

POLL_SECONDS = 0.5
PROBE_SECONDS = 60.0


def start_unit(locations: Locations, unit: str, inject: Inject, source: Inspected | None) -> None:
    """Returns once it serves. On any error, or an interrupt, all is put back as it was."""
    survey = Survey(locations, unit)
    systemd = survey.systemd
    systemd.reload()
    reading = survey.look(inject)
    if reading.view.state == "missing":
        message = f"systemd has no usable unit named {unit}."
        raise Refusal(Reason.UNIT_NOT_FOUND, message, f"See `systemctl status {unit}`.")
    launch, idle = reading.launch, reading.view.state in ("stopped", "dead")
    if launch.container and not launch.url_known:
        raise Refusal(
            Reason.NOT_SERVING,
            "vLLM's port is not published at a fixed number, so init could not see it serve.",
            "Add `-p 127.0.0.1:8000:8000`; or leave out --now, and set service.url.",
        )
    engine = Engine(launch.container.client) if launch.container else Engine()
    old = _find_old(engine, launch, source) if idle else []
    if idle and launch.container and not engine.inspect_image(launch.container.image):
        say(f"Pulling {launch.container.image}.")
        engine.ask("pull", launch.container.image, timeout=None)
    for container in old:
        _save_model(engine, container, launch)
    with _outlast_signals(), ExitStack() as undo:
        # Enabled first, so that after a power cut at any point one of the two starts.
        if survey.properties["UnitFileState"] == "disabled":
            systemd.control("enable", "--", unit)
            undo.callback(attempt, partial(systemd.control, "disable", "--", unit))
        for container in old:
            _retire(engine, container, undo)
        if idle:
            _check_vacant(launch)
            undo.callback(attempt, partial(_stop_unit, survey, engine, launch))
            systemd.restart(unit, revive=True)
        say(f"Waiting for {unit} to serve; `journalctl -fu {unit}` shows how far it is.")
        _await_serving(survey, inject, reading.view.invocation if idle else None)
        undo.pop_all()
    say(f"{unit} serves at {launch.url}.")


def _find_old(engine: Engine, launch: Launch, source: Inspected | None) -> list[Inspected]:
    """The container that the unit was made from, and any other vLLM on the unit's port."""
    old = {source.id: source} if source else {}
    own = launch.container.name if launch.container else None
    with suppress(EngineError):
        for container, server in engine.list_servers():
            same_port = server.url_known and urlsplit(server.url).port == urlsplit(launch.url).port
            if same_port and container.name != own:
                old[container.id] = container
    return list(old.values())


def _save_model(engine: Engine, container: Inspected, launch: Launch) -> None:
    """A model that was downloaded into the container itself would be downloaded again."""
    server = find_server(container, read_text)
    if server is None or server.deployment.model != launch.deployment.model:
        return
    name = f"models--{(server.deployment.model or '').replace('/', '--')}"
    inside = f"{find_model_cache(server)}/{name}"
    outside = launch.host_path(f"{find_model_cache(launch)}/{name}")
    if server.is_mounted(inside) or outside is None or Path(outside).exists():
        return
    unfinished = Path(f"{outside}.tmp")
    try:
        unfinished.parent.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(unfinished, ignore_errors=True)
        say(f"Looking for the model in {container.name}, to copy it to {unfinished.parent}.")
        engine.ask("cp", f"{container.id}:{inside}", str(unfinished), timeout=None)
        unfinished.rename(outside)
    except OSError as error:
        say(f"It was not copied, so vLLM will download it. {error}")
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def _retire(engine: Engine, container: Inspected, undo: ExitStack) -> None:
    name, running = container.name, container.running or container.restarting
    if container.is_removed_at_stop:
        name = _copy_container(engine, container)
        say(f"Saved {container.name} as {name}, since its --rm removes it when it stops.")
    if running:
        undo.callback(attempt, partial(_restart_container, engine, name))
    if container.policy != "no":
        undo.callback(attempt, partial(engine.ask, "update", f"--restart={container.policy}", name))
        engine.ask("update", "--restart=no", name)
        say(f"Took the restart policy {container.policy} from {name}.")
    if running:
        say(f"Stopping {container.name}; `{engine.client[0]} start {name}` brings it back.")
        engine.ask("stop", container.id, timeout=None)


def _copy_container(engine: Engine, container: Inspected) -> str:
    """A stopped one with the same settings and files. An engine cannot take --rm back."""
    name = f"{container.name}-saved-{container.id[:6]}"
    run = recreate_run(engine, container).add(("--name", name))
    image = engine.ask("commit", container.id, timeout=None).split()[-1]
    # Through the image, which holds them already, its secrets stay off the command line.
    options = [option for option in run.options if option[0] != "--env"]
    engine.ask(*replace(run, client=(), options=options, image=image).spell("create"), timeout=None)
    return name


def _restart_container(engine: Engine, name: str) -> None:
    engine.ask("start", name, timeout=None)
    say(f"Started {name} again.")


def _stop_unit(survey: Survey, engine: Engine, launch: Launch) -> None:
    survey.systemd.control("stop", "--no-block", "--", survey.unit)
    while survey.systemd.read_unit(survey.unit)["ActiveState"] not in ("inactive", "failed"):
        time.sleep(POLL_SECONDS)
    if launch.container and launch.container.name:
        with suppress(EngineError):  # It is gone already, unless its client was killed.
            engine.ask("stop", launch.container.name, timeout=None)


def _check_vacant(launch: Launch) -> None:
    """Its answers would be taken for the unit's."""
    if probe_server(Endpoint(launch.url, launch.api_key), False, PROBE_SECONDS).state != "down":
        message = f"Another server already answers at {launch.url}."
        raise Refusal(Reason.BUSY, message, "Stop it, or give the unit another port.")


def _await_serving(survey: Survey, inject: Inject, earlier: str | None) -> None:
    limit = Service().start_timeout
    deadline, hint = time.monotonic() + limit, f"See `journalctl -u {survey.unit}`."
    while time.monotonic() < deadline:
        reading = survey.look(inject)
        view, launch = reading.view, reading.launch
        if view.ending and view.ending.invocation != earlier and not view.ending.asked:
            cause = view.ending.failure.finding
            raise Refusal(cause.reason, f"{survey.unit} did not start: {cause.message}", hint)
        if view.state == "stopped":
            raise Refusal(Reason.UNIT_STOPPED, f"{survey.unit} was stopped.", hint)
        probe = probe_server(Endpoint(launch.url, launch.api_key), True, PROBE_SECONDS)
        if view.state == "up" and probe.state in ("serving", "busy", "refused"):
            return
        time.sleep(POLL_SECONDS)
    message = f"{survey.unit} did not serve at {launch.url} within {limit:.0f} s."
    raise Refusal(Reason.START_TIMEOUT, message, hint)


@contextmanager
def _outlast_signals() -> Iterator[None]:
    """A lost SSH session must not leave the switch half made, and a kill undoes it like ^C."""
    hangup = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, hangup)
        signal.signal(signal.SIGTERM, terminate)


def attempt(step: Callable[[], object]) -> None:
    """One step back that fails must not hide the cause, or hold up the others."""
    try:
        step()
    except (OSError, SystemdError) as error:
        say(f"Not put back: {error}")


def say(text: str) -> None:
    """The terminal may be gone by now."""
    with suppress(OSError):
        print(text, flush=True)
