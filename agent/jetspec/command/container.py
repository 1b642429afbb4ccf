"""Read a `docker run` or `podman run` line."""

import csv
import json
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from jetspec.command.options import Grammar, Options, find_value, list_values, split_options
from jetspec.command.redact import is_secret
from jetspec.command.unit import ReadFile, Unmanageable
from jetspec.command.words import UNKNOWN, Word, list_texts, make_word

ENGINES = frozenset({"docker", "podman", "nvidia-docker"})
COMPOSE_LABEL = "com.docker.compose."
FETCH_CONTAINER = "jetspec-fetch"
FETCH_MEMORY = "512M"

_GLOBAL = Grammar(
    valued="""--config -c|--context -H|--host -l|--log-level --tlscacert --tlscert --tlskey
        --cgroup-manager --connection --events-backend --module --root --runroot --runtime
        --storage-driver --storage-opt --tmpdir --url""",
    switches="-D|--debug --tls --tlsverify -r|--remote --syslog",
)
_RUN = Grammar(
    valued="""--add-host --annotation -a|--attach --blkio-weight --blkio-weight-device --cap-add
        --cap-drop --cgroup-parent --cgroupns --cidfile --cpu-period --cpu-quota --cpu-rt-period
        --cpu-rt-runtime -c|--cpu-shares --cpus --cpuset-cpus --cpuset-mems --detach-keys --device
        --device-cgroup-rule --device-read-bps --device-read-iops --device-write-bps
        --device-write-iops --dns --dns-opt|--dns-option --dns-search --domainname --entrypoint
        -e|--env --env-file --expose --gpus --group-add --health-cmd --health-interval
        --health-retries --health-start-interval --health-start-period --health-timeout
        -h|--hostname --ip --ip6 --ipc --isolation --kernel-memory -l|--label --label-file --link
        --link-local-ip --log-driver --log-opt --mac-address -m|--memory --memory-reservation
        --memory-swap --memory-swappiness --mount --name --net|--network
        --net-alias|--network-alias --oom-score-adj --pid --pids-limit --platform -p|--publish
        --pull --restart --runtime --security-opt --shm-size --stop-signal --stop-timeout
        --storage-opt --sysctl --tmpfs --ulimit -u|--user --userns --uts -v|--volume
        --volume-driver --volumes-from -w|--workdir

        --arch --authfile --cgroup-conf --cgroups --conmon-pidfile --gidmap --health-on-failure
        --health-startup-cmd --health-startup-interval --health-startup-retries
        --health-startup-success --health-startup-timeout --hostuser --image-volume --init-path
        --os --pidfile --pod --pod-id-file --requires --retry --retry-delay --sdnotify --secret
        --subgidname --subuidname --systemd --timeout --tz --uidmap --umask --unsetenv --variant""",
    switches="""-d|--detach --disable-content-trust --init -i|--interactive --no-healthcheck
        --oom-kill-disable --privileged -P|--publish-all -q|--quiet --read-only --rm --sig-proxy
        -t|--tty --use-api-socket

        --env-host --http-proxy --no-hosts --passwd --read-only-tmpfs --replace --rmi
        --tls-verify""",
)
# What a second container needs in order to see the same files and reach the same network.
_SHARED = frozenset(
    {"--add-host", "--dns", "--dns-search", "--env", "--env-file", "--gidmap", "--group-add"}
    | {"--mount", "--network", "--platform", "--secret", "--security-opt", "--uidmap", "--user"}
    | {"--userns", "--volume", "--volumes-from", "--workdir"}
)
_PUBLISH = re.compile(r"(?:(.*):)?(\d+)(?:-(\d+))?:(\d+)(?:-(\d+))?(?:/tcp)?")


@dataclass(frozen=True)
class Container:
    """The container that a unit's `run` command starts."""

    client: tuple[str, ...]
    """The engine, and its options before `run`."""

    image: str
    options: Options = field(repr=False)
    mounts: tuple[tuple[str, str], ...]
    environment: Mapping[str, str] = field(repr=False)
    client_environment: Mapping[str, str] = field(repr=False)
    client_directory: str

    @property
    def name(self) -> str | None:
        name = find_value(self.options, "--name")
        return None if name is None or UNKNOWN in name else name

    @property
    def shares_network(self) -> bool:
        return "host" in list_values(self.options, "--network")

    @property
    def detached(self) -> bool:
        return self.has_switch("--detach")

    @property
    def restarts(self) -> bool:
        """Whether the engine starts it again by itself, after a crash and perhaps at boot."""
        return find_value(self.options, "--restart") not in (None, "", "no")

    @property
    def compose_labels(self) -> list[str]:
        labels = list_values(self.options, "--label")
        return [label for label in labels if label.startswith(COMPOSE_LABEL)]

    @property
    def is_composed(self) -> bool:
        return bool(self.compose_labels)

    def has_switch(self, name: str) -> bool:
        return find_value(self.options, name) in ("", "1", "true")


@dataclass(frozen=True)
class RunCommand:
    """A `docker run` command that depends on no shell, folder or variable."""

    client: tuple[str, ...]
    options: Options
    image: str
    arguments: tuple[str, ...]

    def spell(self, verb: str = "run") -> list[str]:
        options = [word for option in self.options for word in spell_option(*option)]
        return [*self.client, verb, *options, self.image, *self.arguments]

    def add(self, *options: tuple[str, str]) -> "RunCommand":
        return replace(self, options=[*self.options, *options])


def read_container(
    words: Sequence[Word], environment: Mapping[str, str], directory: str, read: ReadFile
) -> tuple[Container, Sequence[Word]] | None:
    """Return the container and the words after its image; None if this is not `run`."""
    parts = split_run(words)
    if parts is None:
        return None
    client, options, rest = parts
    container = Container(
        client=client,
        image=rest[0].text,
        options=options,
        mounts=_list_mounts(options, directory),
        environment=_read_environment(options, environment, directory, read),
        client_environment=environment,
        client_directory=directory,
    )
    return container, rest[1:]


def split_run(words: Sequence[Word]) -> tuple[tuple[str, ...], Options, Sequence[Word]] | None:
    """Split a `run` command into the client, its options, and the words from the image on."""
    program = posixpath.basename(words[0].text)
    _, rest = split_options(program, words[1:], _GLOBAL)
    client = tuple(list_texts(words[: len(words) - len(rest)]))
    if list_texts(rest[:1]) == ["container"]:
        rest = rest[1:]
    if list_texts(rest[:1]) != ["run"]:
        return None
    options, rest = split_options(f"{program} run", rest[1:], _RUN)
    if not rest or UNKNOWN in rest[0].text:
        raise Unmanageable(f"jetspec cannot tell which image `{program} run` starts.")
    return client, options, rest


def spell_option(name: str, value: str) -> list[str]:
    """Write an option of `run` as words. A switch or an unknown option needs `=` for a value."""
    if name in _RUN.valued.replace("|", " ").split():
        return [name, value]
    return [f"{name}={value}" if value else name]


def read_entrypoint(container: Container) -> list[Word] | None:
    """Return the words of --entrypoint; None if the image's own is used."""
    value = find_value(container.options, "--entrypoint")
    if value is None:
        return None
    try:
        parts = json.loads(value) if value.startswith("[") else [value]
    except ValueError:
        parts = [value]
    return [make_word(str(part)) for part in parts if part]


def find_published(mappings: Sequence[str], port: int) -> tuple[str, int] | None:
    """Return the host address and port at which a container's port is published."""
    for mapping in mappings:
        if match := _PUBLISH.fullmatch(mapping):
            outer, inner = int(match[2]), int(match[4])
            outer_last, inner_last = int(match[3] or outer), int(match[5] or inner)
            # With a wider range outside, the engine picks any free port in it.
            if outer and inner <= port <= inner_last and outer_last - outer == inner_last - inner:
                return match[1] or "", outer + port - inner
    return None


def build_python(container: Container) -> tuple[tuple[str, ...], dict[str, str]] | None:
    """Build a command that runs the image's Python with the same mounts, and its environment."""
    argv = [*container.client, "run", "--rm", "--name", FETCH_CONTAINER, "--pull", "never"]
    argv += ["--memory", FETCH_MEMORY]
    environment = dict(container.client_environment)
    for name, value in container.options:
        variable, _, text = value.partition("=")
        if name == "--env" and is_secret(variable, text):
            # By name only, since anyone can read a process's arguments.
            environment[variable], value = text, variable
        if name in _SHARED:
            argv += [name, value]
    argv += ["--entrypoint", "python3", container.image]
    return None if any(UNKNOWN in word for word in argv) else (tuple(argv), environment)


def _list_mounts(options: Options, directory: str) -> tuple[tuple[str, str], ...]:
    mounts = []
    for name, value in options:
        source = target = ""
        if name == "--volume" and ":" in value:
            source, target = value.split(":")[:2]
        elif name == "--mount":
            pairs = next(csv.reader([value.replace(UNKNOWN, "").replace("\n", " ")]), [])
            fields = dict(pair.partition("=")[::2] for pair in pairs if UNKNOWN not in value)
            source = fields.get("source") or fields.get("src", "")
            target = fields.get("target") or fields.get("destination") or fields.get("dst", "")
        if source.startswith((".", "/")):
            source = posixpath.normpath(posixpath.join(directory, source))
        if source and target and UNKNOWN not in source + target:
            mounts.append((source, posixpath.normpath(target)))
    return tuple(mounts)


def _read_environment(
    options: Options, outside: Mapping[str, str], directory: str, read: ReadFile
) -> dict[str, str]:
    entries = []
    for path in list_values(options, "--env-file"):
        text = None if UNKNOWN in path else read(posixpath.join(directory, path))
        if text is None:
            raise Unmanageable(
                f"The container's --env-file {path} cannot be read.",
                "Restore the file, or remove the option.",
            )
        # Unlike systemd, the engines keep quotes as part of a value.
        lines = (line.lstrip().removesuffix("\r") for line in text.lstrip("\ufeff").split("\n"))
        entries += [line for line in lines if line and not line.startswith("#")]
    inherits = find_value(options, "--env-host") in ("", "true")
    environment = dict(outside) if inherits else {}
    for entry in (*entries, *list_values(options, "--env")):
        name, equals, value = entry.partition("=")
        if equals or name in outside:
            environment[name] = value if equals else outside[name]
    return environment
