"""The `docker run` command that would make an existing container again."""

import csv
import io
import shlex
from collections.abc import Callable, Iterator
from typing import Any

from jetspec.command.container import COMPOSE_LABEL, RunCommand
from jetspec.command.inspected import Document, Inspected, list_published
from jetspec.command.options import Options
from jetspec.reasons import Reason, Refusal

# Settings whose value, or each of whose values, is that of an option.
_PLAIN = {
    "Binds": "--volume",
    "CapAdd": "--cap-add",
    "CapDrop": "--cap-drop",
    "CgroupParent": "--cgroup-parent",
    "CgroupnsMode": "--cgroupns",
    "CpuPeriod": "--cpu-period",
    "CpuQuota": "--cpu-quota",
    "CpuShares": "--cpu-shares",
    "CpusetCpus": "--cpuset-cpus",
    "CpusetMems": "--cpuset-mems",
    "DeviceCgroupRules": "--device-cgroup-rule",
    "Dns": "--dns",
    "DnsOptions": "--dns-option",
    "DnsSearch": "--dns-search",
    "Domainname": "--domainname",
    "ExtraHosts": "--add-host",
    "GroupAdd": "--group-add",
    "Init": "--init",
    "IpcMode": "--ipc",
    "Memory": "--memory",
    "MemoryReservation": "--memory-reservation",
    "MemorySwap": "--memory-swap",
    "NetworkMode": "--network",
    "OomKillDisable": "--oom-kill-disable",
    "OomScoreAdj": "--oom-score-adj",
    "PidMode": "--pid",
    "PidsLimit": "--pids-limit",
    "Privileged": "--privileged",
    "PublishAllPorts": "--publish-all",
    "ReadonlyRootfs": "--read-only",
    "Runtime": "--runtime",
    "SecurityOpt": "--security-opt",
    "ShmSize": "--shm-size",
    "StopSignal": "--stop-signal",
    "StopTimeout": "--stop-timeout",
    "UTSMode": "--uts",
    "User": "--user",
    "UsernsMode": "--userns",
    "WorkingDir": "--workdir",
}
_DEFAULTS = {
    "CgroupnsMode": ("private",),
    "IpcMode": ("private",),
    "NetworkMode": ("default", "bridge"),
    "ShmSize": (64 << 20,),
}
# How the client was attached, what the unit takes over, and what is read some other way.
_IGNORED = frozenset(
    {"AttachStderr", "AttachStdin", "AttachStdout", "ConsoleSize", "OpenStdin", "StdinOnce", "Tty"}
    | {"AutoRemove", "ContainerIDFile", "RestartPolicy"}
    | {"ArgsEscaped", "Cmd", "Entrypoint", "ExposedPorts", "Hostname", "Image", "Volumes"}
    | {"MaskedPaths", "ReadonlyPaths"}
)


class _NoOption(Exception):
    """A value that no option of `docker run` is known to give."""


def recreate_container(container: Inspected, image: Document, image_name: str) -> RunCommand:
    """Build the command that makes this container from its `image`.

    A setting that no option is known to give is refused by name.
    """
    document, inherited = container.document, image["Config"]
    config = document["Config"]
    settings = {**config, **document["HostConfig"]}
    options: Options = []
    unknown = []
    for key, value in settings.items():
        usual = (inherited.get(key), *_DEFAULTS.get(key, ()))
        if not value or value in usual or key in _IGNORED:
            continue
        try:
            options += _translate(key, value, inherited.get(key))
        except _NoOption:
            unknown.append(key)
    if unknown:
        raise Refusal(
            Reason.UNIT_NOT_MANAGEABLE,
            f"{container.name} has settings that init cannot carry over: {', '.join(unknown)}.",
            "Give the command that made it instead: `jetspec init -- docker run ...`.",
        )
    options += _list_addresses(container)
    options += _list_anonymous_volumes(document)
    entrypoint, arguments = config.get("Entrypoint") or [], config.get("Cmd") or []
    # Any other is written out, since the unit would not show that it starts vLLM.
    evident = "vllm-openai" in image_name or not entrypoint or entrypoint[-1].endswith(".sh")
    if not evident or entrypoint != (inherited.get("Entrypoint") or []):
        options.append(("--entrypoint", "".join(entrypoint[:1])))
        arguments = [*entrypoint[1:], *arguments]
    return RunCommand(("docker",), options, image_name, tuple(arguments))


def _translate(key: str, value: Any, inherited: Any) -> Options:
    if key in _PLAIN:
        values = value if isinstance(value, list) else [value]
        return [(_PLAIN[key], "" if each is True else str(each)) for each in values]
    if key not in _STRUCTURED:
        raise _NoOption
    return list(_STRUCTURED[key](value, inherited))


def _list_variables(entries: list[str], inherited: list[str] | None) -> Options:
    return [("--env", entry) for entry in entries if entry not in (inherited or ())]


def _list_labels(labels: Document, inherited: Document | None) -> Options:
    # With compose's own labels, `compose down` would remove the unit's container.
    return [
        ("--label", f"{name}={value}")
        for name, value in labels.items()
        if (inherited or {}).get(name) != value and not name.startswith(COMPOSE_LABEL)
    ]


def _list_mounts(mounts: list[Document], _: object) -> Iterator[tuple[str, str]]:
    for mount in mounts:
        bind, tmpfs = dict(mount.get("BindOptions") or {}), mount.get("TmpfsOptions") or {}
        bind.pop("CreateMountpoint", None)
        fields = {
            "type": mount["Type"],
            "source": mount.get("Source"),
            "target": mount["Target"],
            "readonly": mount.get("ReadOnly") and "true",
            "bind-propagation": bind.pop("Propagation", None),
            "tmpfs-size": tmpfs.get("SizeBytes"),
            "tmpfs-mode": tmpfs.get("Mode") and f"{tmpfs['Mode']:o}",
        }
        if any(bind.values()) or any((mount.get("VolumeOptions") or {}).values()):
            raise _NoOption
        # One with no source is an anonymous volume, which is mounted by its name.
        if mount["Type"] != "volume" or mount.get("Source"):
            yield "--mount", _join_csv([f"{k}={v}" for k, v in fields.items() if v])


def _list_gpus(requests: list[Document], _: object) -> Iterator[tuple[str, str]]:
    for request in requests:
        ids, count = request.get("DeviceIDs") or [], request.get("Count")
        if request.get("Driver") == "cdi":
            yield from (("--device", name) for name in ids)
            continue
        if request.get("Options") or len(request.get("Capabilities") or ()) > 1:
            raise _NoOption
        extra = [name for group in request.get("Capabilities") or () for name in group]
        extra = [name for name in extra if name != "gpu"]
        fields = [
            f"device={','.join(ids)}" if ids else str(count) if count and count > 0 else "all"
        ]
        fields += [f"driver={request['Driver']}"] if request.get("Driver") else []
        fields += [f"capabilities={','.join(extra)}"] if extra else []
        yield "--gpus", _join_csv(fields)


def _list_health(check: Document, _: object) -> Iterator[tuple[str, str]]:
    kind, *command = check.get("Test") or [""]
    if kind == "NONE":
        yield "--no-healthcheck", ""
        return
    if kind:
        yield "--health-cmd", command[0] if kind == "CMD-SHELL" else shlex.join(command)
    times = {"Interval": "interval", "Timeout": "timeout", "StartPeriod": "start-period"}
    for key, name in (times | {"StartInterval": "start-interval"}).items():
        if check.get(key):
            yield f"--health-{name}", f"{check[key] / 1e9:g}s"
    if check.get("Retries"):
        yield "--health-retries", str(check["Retries"])


def _list_logging(config: Document, _: object) -> Options:
    driver = [("--log-driver", config["Type"])] if config["Type"] != "json-file" else []
    return driver + _list_pairs("--log-opt", config.get("Config") or {}, "=")


def _list_pairs(option: str, pairs: Document, separator: str) -> Options:
    return [(option, f"{k}{separator}{v}" if v else k) for k, v in pairs.items()]


_DEVICE = "{PathOnHost}:{PathInContainer}:{CgroupPermissions}"
_STRUCTURED: dict[str, Callable[[Any, Any], Iterator[tuple[str, str]] | Options]] = {
    "DeviceRequests": _list_gpus,
    "Devices": lambda devices, _: [("--device", _DEVICE.format_map(each)) for each in devices],
    "Env": _list_variables,
    "Healthcheck": _list_health,
    "Labels": _list_labels,
    "LogConfig": _list_logging,
    "Mounts": _list_mounts,
    "NanoCpus": lambda nanos, _: [("--cpus", f"{nanos / 1e9:g}")],
    "PortBindings": lambda bindings, _: [("--publish", each) for each in list_published(bindings)],
    "Sysctls": lambda values, _: _list_pairs("--sysctl", values, "="),
    "Tmpfs": lambda folders, _: _list_pairs("--tmpfs", folders, ":"),
    "Ulimits": lambda limits, _: [
        ("--ulimit", "{Name}={Soft}:{Hard}".format_map(x)) for x in limits
    ],
}


def _list_addresses(container: Inspected) -> Options:
    """List the options for the names and addresses by which other containers reach it."""
    document, short_id = container.document, container.id[:12]
    mode, hostname = document["HostConfig"]["NetworkMode"], document["Config"]["Hostname"]
    networks = document["NetworkSettings"].get("Networks") or {}
    if len(networks) > 1:
        raise Refusal(
            Reason.UNIT_NOT_MANAGEABLE,
            f"{container.name} is on several networks ({', '.join(networks)}), and init "
            "carries over only one.",
            "Disconnect it from the others, or write the unit yourself.",
        )
    # On a network that it shares, the host name is not its own.
    shared = mode == "host" or mode.startswith("container:") or document["HostConfig"]["UTSMode"]
    options = [("--hostname", hostname)] if hostname != short_id and not shared else []
    for name, network in networks.items():
        if name not in ("bridge", "host", "none"):
            aliases = dict.fromkeys([container.name, *(network.get("Aliases") or ())])
            options += [("--network-alias", alias) for alias in aliases if alias != short_id]
        fixed = network.get("IPAMConfig") or {}
        addresses = {"--ip": fixed.get("IPv4Address"), "--ip6": fixed.get("IPv6Address")}
        options += [(option, address) for option, address in addresses.items() if address]
    return options


def _list_anonymous_volumes(document: Document) -> Options:
    """Mount anonymous volumes by their names, so that their contents stay in use."""
    host = document["HostConfig"]
    named = {bind.split(":")[0] for bind in host.get("Binds") or ()}
    named |= {mount.get("Source") for mount in host.get("Mounts") or ()}
    return [
        ("--volume", f"{mount['Name']}:{mount['Destination']}")
        for mount in document["Mounts"]
        if mount["Type"] == "volume" and mount["Name"] not in named
    ]


def _join_csv(fields: list[str]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(fields)
    return text.getvalue()
