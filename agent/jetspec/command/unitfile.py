"""The text of a unit that runs a container, and of the private file for its secrets."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from jetspec.command.container import Run, spell_option
from jetspec.command.directives import escape_literal, format_optional, quote_word
from jetspec.command.options import find_value
from jetspec.command.redact import SECRET_FLAGS, is_secret, replace_secrets

_HEADING = "# Written by `jetspec init`. It is yours to edit; jetspec only adds drop-ins."


@dataclass(frozen=True)
class UnitFile:
    text: str
    secrets: Mapping[str, str] = field(repr=False)
    """The variables that its environment file must hold."""


def format_unit(run: Run, environment_file: str, user_unit: bool) -> UnitFile:
    """`run` has a name, and its client an absolute path."""
    name, secrets = find_value(run.options, "--name") or "", dict[str, str]()
    options = []
    for option, value in run.options:
        variable, equals, text = value.partition("=")
        if option == "--env" and equals and is_secret(variable, text or "unset"):
            # By name, so that it shows neither in the unit nor among the client's arguments.
            secrets |= {variable: text} if text else {}
            value = variable
        options.append((option, value))
    if not any(option == "--env" and v.partition("=")[0] == "HF_TOKEN" for option, v in options):
        # With a file of its own, the name alone would unset what that file gives.
        options += [] if find_value(options, "--env-file") else [("--env", "HF_TOKEN")]
    rows = [[*run.client, "run"], *(spell_option(*option) for option in options), [run.image]]
    for word in run.arguments:
        rows += [[]] if word.startswith("-") else []
        rows[-1].append(word)
    start = " \\\n    ".join(" ".join(map(quote_word, _hide(row, secrets))) for row in rows)
    daemon = "" if run.client[0].endswith("podman") else " docker.service"
    ordering = [f"{key}=network-online.target{daemon}" for key in ("Wants", "After")]
    patience = find_value(run.options, "--stop-timeout") or "30"
    lines = [
        _HEADING,
        "[Unit]",
        "Description=vLLM server",
        *(() if user_unit else ordering),
        "",
        "[Service]",
        "# For a gated model, put HF_TOKEN=... in this file, with mode 600.",
        f"EnvironmentFile={'' if secrets else '-'}{environment_file.replace('%', '%%')}",
        "# A container outlives a killed client, and would keep its name, port and memory.",
        f"ExecStartPre={format_optional(*run.client, 'rm', '-f', name)}",
        f"ExecStart={start}",
        f"ExecStop={format_optional(*run.client, 'stop', '-t', patience, name)}",
        "# Not on-failure: vLLM can exit 0 when its engine dies.",
        "Restart=always",
        "RestartSec=10",
        "",
        "[Install]",
        f"WantedBy={'default' if user_unit else 'multi-user'}.target",
    ]
    return UnitFile("\n".join(lines) + "\n", secrets)


def _hide(row: list[str], secrets: dict[str, str]) -> list[str]:
    """An option or a flag with its values, as systemd's words. Secrets become variables."""

    def refer(secret: str) -> str:
        name = f"VLLM_SECRET_{sum(name.startswith('VLLM_SECRET_') for name in secrets) + 1}"
        secrets[name] = secret
        return f"${{{name}}}"

    flag, equals, value = row[0].partition("=")
    if flag.replace("_", "-") in SECRET_FLAGS:
        return [f"{flag}={refer(value)}" if equals else flag, *map(refer, row[1:])]
    return [replace_secrets(word, refer, escape_literal) for word in row]
