"""Put a shape, and stand-ins for the programs that it names, into a systemd container."""

import json
import re

from jetspec.command.unit import ExecLine, UnitCommand

_SIMULATOR = "/usr/local/bin/vllm"
_RUNNER = f"""#!/bin/sh
until [ "$1 $2" = "vllm serve" ]; do shift || exit 2; done
shift
exec {_SIMULATOR} "$@"
"""
PROGRAMS = {
    "/opt/venv/bin/vllm": f'#!/bin/sh\nexec {_SIMULATOR} "$@"\n',
    "/opt/venv/bin/activate": "PATH=/opt/venv/bin:$PATH\n",
    "/opt/venv/bin/python": f"""#!/bin/sh
until [ "$1" = vllm.entrypoints.openai.api_server ]; do shift || exit 2; done
shift
exec {_SIMULATOR} serve "$@"
""",
    "/opt/bin/uv": _RUNNER,
    "/opt/bin/conda": _RUNNER,
}


def install_shape(box, shape):
    """Write the files. Reloading and starting are up to the caller."""
    for path, text in PROGRAMS.items():
        box.write(path, text, mode=0o755)
    for path, text in shape.files.items():
        box.write(path, text, mode=0o700 if text.startswith("#!") else 0o600)
    box.write("/etc/systemd/system/" + re.sub(r"@.*\.", "@.", shape.unit), shape.text)
    if shape.dropin:
        box.write(f"/etc/systemd/system/{shape.unit}.d/override.conf", shape.dropin)


def reload_and_run(box, unit):
    box.sh(f"systemctl daemon-reload; systemctl reset-failed; systemctl restart {unit}")


def read_command(box, unit):
    escaped = re.sub("[^A-Za-z0-9]", lambda match: f"_{ord(match[0]):02x}", unit)
    output = box.run(
        *("busctl", "--json=short", "get-property", "org.freedesktop.systemd1"),
        *(f"/org/freedesktop/systemd1/unit/{escaped}", "org.freedesktop.systemd1.Service"),
        *("ExecStartEx", "Environment", "EnvironmentFiles", "WorkingDirectory"),
    ).stdout
    lines, variables, files, folder = (json.loads(row)["data"] for row in output.split("\n")[:-1])
    return UnitCommand(
        tuple(ExecLine(path, tuple(argv), tuple(flags)) for path, argv, flags, *_ in lines),
        dict(variable.split("=", 1) for variable in variables),
        tuple(map(tuple, files)),
        folder,
    )
