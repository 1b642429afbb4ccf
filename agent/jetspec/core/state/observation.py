"""Everything that one decision may know of the world."""

from dataclasses import dataclass, field
from typing import Literal

from jetspec.config.model import Config
from jetspec.core.drafts.catalogue import Catalogue
from jetspec.core.facts import Deployment, Device, Failure, ModelReport, Probe
from jetspec.core.ledger.conditions import FIELDS, VERSION, Conditions
from jetspec.core.state.effects import Why, Work
from jetspec.core.state.model import Identity, Kept
from jetspec.core.verdict.measurement import Measurement
from jetspec.reasons import Finding
from jetspec.tuning import digest

UnitState = Literal["missing", "stopped", "dead", "stopping", "launching", "up"]
"""stopped: by someone. dead: by itself. launching: its main process is yet to be started."""


@dataclass(frozen=True)
class Stamp:
    """What a drop-in of ours says it runs, and what it leaves behind when it has."""

    kind: Literal["trial", "kept"]
    token: str


@dataclass(frozen=True)
class Ending:
    invocation: str
    asked: bool
    """It was stopped or restarted through systemd."""

    failure: Failure
    clean: bool = False
    """It exited as after a polite signal, such as `docker stop` sends."""

    count: int = 1
    """How many deaths it stands for: an engine can restart a container often between two looks."""


@dataclass(frozen=True)
class KeptFile:
    kept: Kept
    stale: bool = False
    """The operator's unit files changed since it was written, so the generator shadows it."""

    outdated: bool = False
    """Written again today, its directives would differ."""


@dataclass(frozen=True)
class UnitView:
    name: str
    state: UnitState
    invocation: str = ""
    uptime: float = 0.0
    retrying: bool = False
    """systemd will start it again by itself."""

    stamp: Stamp | None = None
    """None: this invocation began with no drop-in of ours."""

    stamp_outdated: bool = False
    """On disk the stamp still says that this process is proven, though it is not."""

    ending: Ending | None = None
    files: str = ""
    """A hash of the operator's unit files."""

    edited: bool = False
    """They hold an edit that the running process has not taken up."""

    kept: KeptFile | None = None
    override: Stamp | None = None
    prepared: bool = False
    reload_needed: bool = False
    kept_locked: bool = False
    """The kept drop-in could not be changed just now."""

    orphaned: bool = False
    """A drop-in of ours is damaged, or no longer says which command it overrides."""

    unusable: str = ""
    """Why systemd will not start a unit that does exist, such as "masked"."""

    lingers: bool = False
    """A process of such a unit still runs."""

    leftovers: tuple[str, ...] = ()
    """Processes that outlived its stop, and keep it from starting."""

    hint: str | None = None
    """For a missing unit: how to make one of what runs on this device."""

    claimed_by: str = ""
    """The unit of another agent, which manages this one. Nothing else is then known of it."""

    @property
    def runs_unproven(self) -> bool:
        return self.stamp is not None and self.stamp.kind == "trial" and self.state != "stopped"


@dataclass(frozen=True)
class HookView:
    """How far the hooks of the latest outage have come."""

    available: bool = False
    """The service manager can run hooks."""

    stage: Literal["idle", "asking", "open", "closing"] = "idle"
    """asking: before_restart runs. open: after_restart is owed. closing: that runs."""

    why: Why = "trial"
    invocation: str = ""
    """Of the unit, when before_restart was started."""

    since: float = 0.0
    refusal: str | None = None
    """How before_restart last failed, until it has another answer."""


@dataclass(frozen=True)
class Probed:
    invocation: str
    probe: Probe


@dataclass(frozen=True)
class Done:
    """The result of a piece of work."""

    work: Work
    problem: Finding | None = None
    measurement: Measurement | None = None
    reports: tuple[ModelReport, ...] = ()


@dataclass(frozen=True)
class Observation:
    now: float
    now_unix: float
    minute_of_day: float
    boot: str
    agent: str
    config: Config
    unit: UnitView
    catalogue: Catalogue
    has_config: bool = True
    """False until a valid file has been read: the defaults would undo a kept change."""

    settling: bool = False
    """The files have just changed, and `desired` waits for the burst of saves to end."""

    config_digest: str = ""
    """Of the file and the prompts as last read, valid or not."""

    config_error: Finding | None = None
    prompts_digest: str = ""
    fields_digest: str = ""
    clashing_field: str | None = None
    """Of the request fields that the prompts have of their own."""

    endpoint_digest: str = ""
    device: Device = field(default_factory=Device)
    deployment: Deployment = field(default_factory=Deployment)
    unmanageable: Finding | None = None
    unit_warnings: tuple[Finding, ...] = ()
    blocker: Finding | None = None
    """Why no trial may run now: the state or a drop-in cannot be written."""

    reinstalled: bool = False
    """Our drop-ins went with the package, since the agent last ran."""

    hook: HookView = field(default_factory=HookView)
    other_trial: str | None = None
    """The unit of another agent on this device, whose turn it is to run trials."""

    retry: str = ""
    abort: str = ""
    release: str | None = None
    """Released when not None; a new non-empty value asks for the restart too."""

    probed: Probed | None = None
    done: Done | None = None
    work_is_busy: bool = False
    """Other people's requests have held the benchmark up for `drain_timeout`."""


def read_conditions(obs: Observation, identity: Identity | None) -> Conditions:
    """An input that is left out here begins no run, and so costs no restart."""
    config = obs.config
    service, speculation, memory = config.service, config.speculation, config.memory
    workload, verify = config.workload, config.verify
    asked: Conditions = {
        "speculation.method": speculation.method,
        "speculation.model": ", ".join(speculation.model) or None,
        "speculation.num_speculative_tokens": speculation.num_speculative_tokens,
        "speculation.extra": digest(speculation.extra),
    }
    return {
        **({"model": identity.model, VERSION: identity.version} if identity else {}),
        "command": obs.deployment.fingerprint,
        "unit_files": obs.unit.files,
        "endpoint": obs.endpoint_digest,
        "manageable": obs.unmanageable is None,
        "retry": obs.retry,
        "service.unit": service.unit,
        "service.start_timeout": service.start_timeout,
        "service.trial_timeout": service.trial_timeout,
        "service.max_restarts": service.max_restarts,
        "speculation.enabled": speculation.enabled,
        "speculation.force": speculation.force,
        **(asked if speculation.enabled else {}),
        "memory.gpu_memory_utilization": memory.gpu_memory_utilization,
        "memory.draft_reserve": memory.stated_reserve,
        "memory.min_free_gib": memory.min_free_gib,
        "workload.concurrency": workload.concurrency,
        "workload.output_tokens": workload.output_tokens,
        "workload.prompts": obs.prompts_digest,
        FIELDS: obs.fields_digest,
        "workload.request": digest(workload.request),
        "verify.load_concurrency": verify.load_concurrency,
        "verify.source": verify.source,
        "verify.min_throughput_gain": verify.min_throughput_gain,
        "verify.min_tpot_drop": verify.min_tpot_drop,
        "verify.disable_below": verify.disable_below,
        "verify.on_marginal": verify.on_marginal,
    }
