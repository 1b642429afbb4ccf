"""When a container's latest start began, and who ended the last one.

systemd sees only the engine's client. Under `run -d` or compose the unit stays active while the
container fails. A restart policy, or `docker restart`, starts it again with no word to systemd,
even at a boot that does not start the unit. So each start of a container is an invocation of its
own, timed by the kernel's clock and not the engine's, and its ends are read from the engine.
The engine is not asked while the container's process lives. If it cannot be asked, systemd's
account stands.

A container is found by its name; under compose, by the labels of its project and service; and with
no name, by its image, model and address among those made since the unit started.
"""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from jetspec.command.container import Container
from jetspec.command.inspected import End, Inspected, read_variables
from jetspec.command.launch import Launch
from jetspec.command.restarts import add_image_variables, check_caches
from jetspec.core.state.observation import Ending
from jetspec.host.engine import Engine, EngineError
from jetspec.host.files import read_text
from jetspec.host.systemd.journal import Exit, Journal
from jetspec.host.systemd.lifecycle import Life, explain_exit, explain_stop
from jetspec.host.systemd.manager import FRESH_SECONDS, Properties, Systemd, SystemdError
from jetspec.reasons import Finding

_RETRY_SECONDS = 5.0
_CLIENT_VARIABLES = ("DOCKER_", "CONTAINER_", "CONTAINERS_", "XDG_", "HOME")
_DOCKER_SOCKET = "/run/docker.sock"
_DOCKER_RUNS = "/run/systemd/units/invocation:docker.service"


@dataclass
class _Followed:
    """What is known of the container during one invocation of the unit."""

    unit: str
    since: float
    """Ends before this Unix time are accounted for."""

    invocation: str
    witnessed: bool
    """The agent saw this invocation begin, so each end in it is news."""

    began: float
    """When the latest start began on the boot clock or, if its process is hidden, was seen."""

    looked: tuple[object, float] = (None, 0.0)
    answered: bool = False
    container: Inspected | None = None
    exists: bool = False
    end: End | None = None
    """Of the latest start."""

    @property
    def is_running(self) -> bool:
        """The process of the latest start still lives."""
        return self.container is not None and _read_start(self.container) == self.began


class Containers:
    def __init__(self, user: bool) -> None:
        self._user, self._journal = user, Journal(user)
        self._followed: _Followed | None = None
        self._ending: Ending | None = None
        self._unit_ending: Ending | None = None
        self._image: tuple[object, Mapping[str, str] | None] = (None, None)
        self._image_asked_at = -_RETRY_SECONDS
        self._name: str | None = None

    @property
    def current(self) -> Inspected | None:
        return self._followed.container if self._followed else None

    def follow(
        self,
        properties: Properties,
        life: Life,
        ending: Ending | None,
        launch: Launch,
        frequent: bool,
    ) -> tuple[Life, Ending | None]:
        """Return systemd's `life` and latest `ending`, corrected by what the engine knows."""
        spec, began = launch.container, properties["InactiveExitTimestamp"] / 1e6
        followed = last = self._followed
        if followed is None or followed.unit != life.invocation:
            witnessed = followed is not None and bool(life.invocation)
            followed = _Followed(
                life.invocation, began, life.invocation, witnessed, _read_boot_clock()
            )
            self._followed = followed
        by_engine = spec is not None and _is_up_to_engine(spec, properties, life)
        is_attached = spec is not None and life.state == "up" and not _is_detached(spec)
        unnamed = spec is not None and not (spec.name or spec.is_composed or followed.container)
        moment, now = properties["StateChangeTimestampMonotonic"], time.monotonic()
        fresh = (
            frequent and followed.looked[0] == moment and now - followed.looked[1] < FRESH_SECONDS
        )
        is_wanted = by_engine or is_attached or (unnamed and life.state == "up")
        if is_wanted and not (fresh or (followed.answered and followed.is_running)):
            followed.looked, followed.answered = (moment, now), False
            with suppress(EngineError):
                self._look(followed, open_engine(launch, self._user), launch, began, by_engine)
                followed.answered = True
        seen = followed.end is not None or (followed.answered and followed.container is not None)
        if ending != self._unit_ending:
            self._unit_ending = ending
            # The end of a client says less than that of its container, which may still run.
            if ending and not (by_engine and seen and ending.invocation == life.invocation):
                self._ending = self._check_ending(ending, last or followed, life, launch)
        life = replace(life, invocation=followed.invocation)
        return _combine(life, followed, properties) if seen and (
            by_engine or is_attached
        ) else life, self._ending

    def complete(self, launch: Launch, life: Life) -> tuple[Launch, list[Finding]]:
        """Add what only the engine knows to a launch, and return the warnings that follow."""
        spec = launch.container
        if spec is None:
            return launch, []
        if spec.name is None:
            self._name = self.current.name if self.current else self._name
            deployment = replace(launch.deployment, container_name=self._name)
            launch = replace(launch, deployment=deployment)
        variables = self._read_image(launch, spec.image, life)
        if variables is None:
            return launch, []
        launch = add_image_variables(launch, variables)
        return launch, check_caches(launch)

    def _check_ending(
        self, ending: Ending, followed: _Followed, life: Life, launch: Launch
    ) -> Ending:
        """Return the end of an attached client, which is no death if its container was stopped."""
        if followed.unit != ending.invocation:
            return ending
        comes_back = life.retrying or life.invocation != ending.invocation
        if ending.clean and comes_back and followed.container and launch.container:
            with suppress(EngineError):
                engine = open_engine(launch, self._user)
                ends = engine.read_ends(followed.container.id, followed.container.started)
                ending = explain_stop("") if ends and ends[0].asked else ending
        return replace(ending, invocation=followed.invocation)

    def _read_image(self, launch: Launch, image: str, life: Life) -> Mapping[str, str] | None:
        """Return the image's variables. They are read at each start, as a pull can change them."""
        asked, now = (image, life.invocation), time.monotonic()
        due = self._image[0] != asked and now - self._image_asked_at >= _RETRY_SECONDS
        if due and (life.state == "up" or self._image[0] is None):
            self._image_asked_at = now
            with suppress(EngineError):
                if document := open_engine(launch, self._user).inspect_image(image):
                    self._image = (asked, read_variables(document["Config"]))
        return self._image[1]

    def _look(
        self, followed: _Followed, engine: Engine, launch: Launch, began: float, by_engine: bool
    ) -> None:
        assert launch.container is not None
        before, found = followed.container, _find_container(engine, launch, began)
        if found and not found.running and (found.finished <= began or not followed.unit):
            # It has not been started yet, or is left from before this start of the unit.
            found = found if before and before.id == found.id else None
        changed = found != before if found else followed.exists or not (before or followed.end)
        name = before.id if before else found.id if found else launch.container.name
        is_new = found and found.running and not (before and before.started == found.started)
        is_restarted = is_new and before and found and before.id == found.id
        if (by_engine or is_restarted) and changed and name:
            self._note_ends(followed, engine, name, found, launch)
        if found and is_new:
            followed.began = _read_start(found) or _read_boot_clock()
        followed.container, followed.exists = found or before, found is not None

    def _note_ends(
        self,
        followed: _Followed,
        engine: Engine,
        name: str,
        found: Inspected | None,
        launch: Launch,
    ) -> None:
        before, running = followed.container, found is not None and found.running
        ends = [end for end in engine.read_ends(name, followed.since) if end.at > followed.since]
        if found and running:
            ends = [end for end in ends if end.at <= found.started]
        if before is None and not followed.witnessed:
            ends = [] if running else ends[-1:]
            followed.since = max(followed.since, found.started) if found and running else 0.0
        elif before is None and found is None:
            # By name, the events are also of the container that this start has replaced.
            ends = [end for end in ends if not end.asked]
        if not (ends or running or followed.end) and (found or before):
            ends = [_infer_end(found)]
        if ends and found and found.was_stopped_by_user:
            ends[-1] = replace(ends[-1], asked=True)
        if ends:
            followed.end, followed.since = ends[-1], max(followed.since, ends[-1].at)
            self._ending = self._explain(followed, engine, name, ends, found, launch)
        again = found and (followed.end or (before and before.started != found.started))
        if found and running and (again or not followed.invocation):
            followed.invocation, followed.end = f"{followed.unit}@{found.started:.3f}", None

    def _explain(
        self,
        followed: _Followed,
        engine: Engine,
        name: str,
        ends: list[End],
        found: Inspected | None,
        launch: Launch,
    ) -> Ending:
        deaths = [end for end in ends if not end.asked]
        if not deaths:
            return explain_stop(followed.invocation)
        end = deaths[-1]
        log = engine.read_log(name, end) or self._journal.read_output(followed.unit)
        out_of_memory = found is not None and found.out_of_memory
        exit = Exit(False, end.status, None, out_of_memory)
        ending = explain_exit(followed.invocation, exit, log, launch.secrets)
        # Podman logs no stop of a container that it removes meanwhile.
        if ending.clean and found is None and _is_podman(launch):
            followed.end = replace(end, asked=True)
            return explain_stop(followed.invocation)
        return replace(ending, count=len(deaths))


def _is_detached(spec: Container) -> bool:
    return spec.detached or spec.is_composed


def _is_podman(launch: Launch) -> bool:
    return launch.container is not None and launch.container.client[0].endswith("podman")


def _read_boot_clock() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _read_start(container: Inspected) -> float | None:
    """Return when a container's process began on the boot clock, or None if none is seen."""
    stat = read_text(f"/proc/{container.document['State'].get('Pid')}/stat") or ""
    fields = stat.rpartition(")")[2].split()
    return int(fields[19]) / os.sysconf("SC_CLK_TCK") if fields and fields[0] != "Z" else None


def _is_up_to_engine(spec: Container, properties: Properties, life: Life) -> bool:
    if life.state == "stopped":
        # With no invocation, nobody has stopped it: this boot has not started it.
        return not life.invocation and spec.restarts
    is_settled = properties["ActiveState"] != "activating" and not life.retrying
    outlives = _is_detached(spec) or (spec.restarts and life.state == "dead")
    return life.state in ("up", "dead") and is_settled and outlives


def _find_container(engine: Engine, launch: Launch, began: float) -> Inspected | None:
    spec = launch.container
    assert spec is not None
    if spec.name:
        # The engine also takes a name for the start of an id.
        found = [each for each in engine.inspect(spec.name) if each.name == spec.name]
    elif spec.is_composed:
        found = engine.list_containers(*(f"label={label}" for label in spec.compose_labels))
    else:
        # Made since the unit started, and serving its model at its address: it is no other's.
        found = [
            container
            for container, server in engine.list_servers(f"ancestor={spec.image}")
            if container.created >= began
            and (server.url, server.deployment.model) == (launch.url, launch.deployment.model)
        ]
    return max(found, key=lambda container: container.created, default=None)


def _infer_end(container: Inspected | None) -> End:
    """Work out an end that the engine's events no longer hold."""
    if container is None:
        return End(False, None, 0.0, time.time())
    # These policies would have started it again after any end that nobody asked for.
    asked = container.policy in ("always", "unless-stopped") and not container.restarting
    return End(asked, container.exit_code, container.started, container.finished)


def _combine(life: Life, followed: _Followed, properties: Properties) -> Life:
    container, end = followed.container, followed.end
    if end is None:
        return Life("up", life.invocation, _read_boot_clock() - followed.began)
    retrying = followed.exists and container is not None and container.restarting
    if properties["MainPID"] and not retrying:
        return life  # The client is still there, and it ends too, or starts another.
    return Life("stopped" if end.asked else "dead", life.invocation, retrying=retrying)


def open_engine(launch: Launch, user: bool) -> Engine:
    spec = launch.container
    assert spec is not None
    variables = {
        name: value
        for name, value in launch.python_environment.items()
        if name.startswith(_CLIENT_VARIABLES)
    }
    is_docker = not _is_podman(launch)
    check_engine_awake(spec.client)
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


def check_engine_awake(client: Sequence[str] = ("docker",)) -> None:
    """Raise EngineError if Docker is stopped: a request on its socket would start it."""
    is_podman = client[0].endswith("podman")
    if is_podman or os.path.lexists(_DOCKER_RUNS) or not os.path.lexists(_DOCKER_SOCKET):
        return
    with suppress(SystemdError):
        if Systemd().read_unit("docker.socket")["SubState"] == "listening":
            raise EngineError("Docker is not running.")
