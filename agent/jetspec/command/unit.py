"""A unit's command, as systemd reports it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from jetspec.reasons import Reason, Refusal

ReadFile = Callable[[str], str | None]
"""The text of the file at a host path; None if it cannot be read."""

Inject = Literal["auto", "command", "environment"]

SPECULATIVE_VARIABLE = "JETSPEC_SPECULATIVE_CONFIG"
SHARE_VARIABLE = "JETSPEC_GPU_MEMORY_UTILIZATION"
ARGUMENTS_VARIABLE = "JETSPEC_VLLM_ARGS"
VARIABLES = (SPECULATIVE_VARIABLE, SHARE_VARIABLE, ARGUMENTS_VARIABLE)

WRAPPER_HINT = (
    f"Add an unquoted ${ARGUMENTS_VARIABLE} to the end of the `vllm serve` line in a wrapper "
    f"script (${{{ARGUMENTS_VARIABLE}:-}} if it has `set -u`), "
    'and set inject = "environment" under [service].'
)


@dataclass(frozen=True)
class ExecLine:
    """One ExecStart= line: specifiers are expanded, variables are not."""

    path: str
    argv: tuple[str, ...]
    flags: tuple[str, ...] = ()

    @property
    def expands(self) -> bool:
        return "no-env-expand" not in self.flags


@dataclass(frozen=True)
class UnitCommand:
    """The ExecStart= lines of a unit, and the settings that they run under."""

    lines: tuple[ExecLine, ...]
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)
    environment_files: tuple[tuple[str, bool], ...] = ()
    """Each path, and whether it is optional."""

    working_directory: str = ""
    user: str = ""
    home: str = "/root"


class Unmanageable(Refusal):
    """The command cannot be understood, or cannot be changed safely."""

    def __init__(self, message: str, hint: str = WRAPPER_HINT) -> None:
        super().__init__(Reason.UNIT_NOT_MANAGEABLE, message, hint)
