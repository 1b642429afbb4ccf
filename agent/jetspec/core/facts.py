"""What the adapters report about the board, the deployment, the server and models."""

from dataclasses import dataclass, field
from typing import Literal

from jetspec.core.usage import Usage
from jetspec.reasons import Finding
from jetspec.tuning import Tuning

Board = Literal["thor", "dgx-spark", "orin-agx", "orin-nx", "orin-nano", "unknown"]


@dataclass(frozen=True)
class Device:
    board: Board = "unknown"
    l4t: str | None = None
    power_mode: str | None = None
    memory_total_gib: float | None = None
    memory_available_gib: float | None = None


@dataclass(frozen=True)
class Deployment:
    """The operator's command, as far as decisions need it. It holds no secret."""

    fingerprint: str = ""
    """Changes with whatever in the command, its environment or its files can change its speed."""

    own: Tuning = field(default_factory=Tuning)
    model: str | None = None
    source_digest: str = ""
    """Changes with any of those, credentials and log settings included."""

    max_model_len: int | None = None
    runtime: Literal["native", "container", "hidden"] = "native"
    image: str | None = None
    container_name: str | None = None
    tools: bool = False
    default_min_p: bool = False
    """--override-generation-config gives min_p to each request that does not set it."""

    fixed_kv_cache: bool = False
    """--kv-cache-memory-bytes is set, so the share does not size the cache."""

    async_scheduling: bool = False
    """--async-scheduling is given, so vLLM will not turn it off for a method that lacks it."""

    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    """None: vLLM's default. Up to vLLM 0.27 these two limit the depth of a parallel draft."""

    can_fetch: bool = True
    """A draft can be downloaded into the service's cache while it serves."""


@dataclass(frozen=True)
class ServerFacts:
    """What a running vLLM says of itself. None: it does not say."""

    model: str
    version: str | None = None
    max_model_len: int | None = None
    share: float | None = None
    kv_cache_tokens: int | None = None
    speculating: bool | None = None
    depth: int | None = None
    in_flight: int | None = None
    """Requests running or waiting."""

    tokens: float | None = None
    """Prompt and generated tokens since it started; it rises while the server works."""

    usage: Usage | None = None


ProbeState = Literal[
    "down", "foreign", "asleep", "healthy", "serving", "busy", "stuck", "full", "failed", "refused"
]


@dataclass(frozen=True)
class Probe:
    """The result of one probe of the server. `unit/condition.py` says what that means.

    down      No healthy answer.
    foreign   An answer that vLLM does not give.
    asleep    It says so, and was asked for no generation.
    healthy   It answers, and no generation was wanted.
    serving   A multi-token generation came back, for us or for a client.
    busy      None came back in time, but its counters moved meanwhile.
    stuck     None came back, and they did not.
    full      Its queue had no room.
    failed    It answered with a server error.
    refused   It turned the request down.
    """

    state: ProbeState
    facts: ServerFacts | None = None
    detail: str = ""
    own: Usage = field(default_factory=Usage)
    """What its own request added to the counters."""


Remedy = Literal["lower", "raise", "shallower", "again", "back"]
"""What may mend a failure: a lower or a higher share, a lower depth, the same again, or nothing."""


@dataclass(frozen=True)
class Failure:
    """Why a process ended, read from its log."""

    finding: Finding
    remedy: Remedy = "back"
    line: str | None = None
    """The decisive line of the log."""

    fitting_share: float | None = None
    """The share that the line's own numbers point to."""

    missing_gib: float | None = None
    """How much the KV cache lacked, where the line gives no total to work a share out from."""


@dataclass(frozen=True)
class Shape:
    """A model's architecture and sizes, which quantizing and fine-tuning do not change."""

    model_type: str
    hidden_size: int
    layers: int
    vocab_size: int


@dataclass(frozen=True)
class ModelCard:
    base_model: str
    is_quantized: bool
    """It has the weights of `base_model` in another number format, and no further training."""


@dataclass(frozen=True)
class ModelConfig:
    """The parts of a config.json that tell whether a draft fits a target."""

    method: str | None = None
    """The method that this model is a draft for, as its config shows."""

    vocab_size: int | None = None
    hidden_size: int | None = None
    target_hidden_size: int | None = None
    window: int | None = None
    block: int | None = None
    """The most tokens that a draft yields, if it yields them all in one pass."""

    mtp_layers: int = 0
    shape: Shape | None = None
    min_vllm_version: str | None = None
    """The first release that runs a draft of this kind."""

    shares_plain_head: bool = True
    """Target and draft can use one unquantized 16-bit output head, as far as this config shows."""


@dataclass(frozen=True)
class ModelReport:
    """Where a model is, as the service would see it.

    local: on disk, whole. remote: on the hub, and may be downloaded. absent, gated: known
    not to load. unknown: could not be checked.
    """

    model: str
    state: Literal["local", "remote", "absent", "gated", "unknown"]
    config: ModelConfig | None = None
    size_bytes: int | None = None
    detail: str = ""
    card: ModelCard | None = None
