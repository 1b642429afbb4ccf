"""The desired-state file, as models. The JSON Schema and the reference come from them."""

import difflib
import json
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    WithJsonSchema,
    model_validator,
)

from jetspec.config import values
from jetspec.config.values import BadValue, show
from jetspec.tuning import loads_weights

USUAL_RESERVE = 0.05
KNOWN_METHODS = (
    *("auto", "eagle3", "draft_model", "mtp", "ngram", "ngram_gpu", "suffix"),
    *("eagle", "medusa", "mlp_speculator", "dflash", "dspark"),
)
_DAY = 86400
_MAX_TABLE_BYTES = 8192
_NOT_IN_EXTRA = {
    key: f"Set {key} under [speculation] instead."
    for key in ("method", "model", "num_speculative_tokens")
}
_NOT_IN_REQUEST = {
    **dict.fromkeys(("messages", "prompt"), "Name a prompts file under [workload] instead."),
    **dict.fromkeys(
        ("max_tokens", "max_completion_tokens"), "Set output_tokens under [workload] instead."
    ),
    **dict.fromkeys(
        ("model", "stream", "stream_options", "n", "cache_salt"),
        "Remove it: the benchmark depends on its own value.",
    ),
}


def _number(
    kind: type, low: float, high: float, parse: Callable[[object], object] = lambda value: value
) -> BeforeValidator:
    """Check a number's range, after `parse` has read a spelling such as "80%"."""
    bounded: Any = Annotated[kind, Field(ge=low, le=high)]
    adapter = TypeAdapter(bounded)

    def check(value: object) -> object:
        # pydantic would take true for 1.
        return adapter.validate_python(parse(value), strict=isinstance(value, bool))

    return BeforeValidator(check)


def _or_auto(parse: Callable[..., object]) -> BeforeValidator:
    return BeforeValidator(lambda v: "auto" if str(v).strip().lower() == "auto" else parse(v))


def _number_or_text(kind: str, low: float, high: float) -> WithJsonSchema:
    """Return the schema of a number that may also be written as text, such as "80%" or "30m"."""
    number = {"type": kind, "minimum": low, "maximum": high}
    return WithJsonSchema({"anyOf": [number, {"type": "string", "pattern": r"^\s*[+.0-9]"}]})


def free_table(reserved: Mapping[str, str]) -> BeforeValidator:
    """Check a table that is passed on as JSON. `reserved` has a hint for each key it must lack."""

    def check(value: object) -> object:
        if not isinstance(value, dict):
            raise BadValue("is not a table", "Write it as a [table], with one key = value a line.")
        if values.is_nested_deeper(value, 17):
            raise BadValue("is nested more than 16 deep", "Flatten it.")
        for key, item in value.items():
            if hint := reserved.get(str(key).strip().lower().replace("-", "_")):
                raise BadValue("is set by jetspec itself", hint, key)
            try:
                text = json.dumps(item, allow_nan=False, ensure_ascii=False)
            except (TypeError, ValueError):
                problem = "holds a date, a time, inf or nan, which JSON cannot"
                raise BadValue(problem, "Put it in quotes.", key) from None
            if "\ufffd" in text:
                raise BadValue("is not UTF-8 text", "Save the file as UTF-8.", key)
        if len(json.dumps(value)) > _MAX_TABLE_BYTES:
            raise BadValue(f"is over {_MAX_TABLE_BYTES} bytes as JSON", "Shorten it.")
        return value

    return BeforeValidator(check)


def whole_number(low: int, high: int) -> BeforeValidator:
    return _number(int, low, high)


def _duration(low: float) -> list[Any]:
    parse = BeforeValidator(lambda value: values.parse_duration(value, low, _DAY))
    return [parse, _number_or_text("number", low, _DAY)]


def _fraction(low: float, high: float) -> list[Any]:
    parse = _number(float, low, high, values.parse_percentage)
    return [parse, _number_or_text("number", low, high)]


def _count(low: int, high: int) -> list[Any]:
    return [whole_number(low, high), _number_or_text("integer", low, high)]


def _key(default: object, description: str, rules: list[Any] | None = None) -> Any:
    key: Any = Field(default=default, description=description)
    key.metadata.extend(rules or [])
    return key


Text = Annotated[str, BeforeValidator(values.parse_text)]
Reserve = Annotated[
    float, _number(float, 0, 0.5, values.parse_percentage), _number_or_text("number", 0, 0.5)
]
Share = Annotated[
    float, _number(float, 0.01, 1, values.parse_percentage), _number_or_text("number", 0.01, 1)
]
Models = Annotated[
    tuple[str, ...],
    BeforeValidator(values.parse_models),
    WithJsonSchema(
        {
            "anyOf": [
                {"type": "string"},
                {"type": "array", "items": {"type": "string"}, "maxItems": 8},
            ]
        }
    ),
]
Command = Annotated[
    tuple[str, ...],
    BeforeValidator(values.parse_command),
    WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]}),
]
Depth = Annotated[
    int | Literal["auto"],
    _or_auto(whole_number(1, 64).func),
    WithJsonSchema(
        {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 64}, {"const": "auto"}]}
    ),
]


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Service(_Table):
    """The vLLM service, and how it may be restarted."""

    unit: Annotated[str, BeforeValidator(values.parse_unit)] = _key(
        "vllm.service", "The systemd unit that runs vLLM."
    )
    inject: Annotated[
        Literal["auto", "command", "environment"], BeforeValidator(values.parse_word)
    ] = _key(
        "auto",
        'How settings reach vLLM: "command" rewrites ExecStart in a drop-in; "environment" sets '
        'variables for a wrapper script or compose file; "auto" is the same as "command".',
    )
    start_timeout: float = _key(
        2700.0, "How long vLLM may take from a restart to its first answer.", _duration(0.1)
    )
    trial_timeout: float = _key(
        1800.0, "How long a trial may take from vLLM's first answer to a verdict.", _duration(0.1)
    )
    drain_timeout: float = _key(
        120.0,
        "How long to wait for live requests to end before a restart, or to leave a gap for the "
        "benchmark.",
        _duration(0),
    )
    max_restarts: int = _key(
        6, "The most restarts of vLLM in one run, including one to undo a trial.", _count(2, 50)
    )
    url: Annotated[str, BeforeValidator(values.parse_url)] | None = _key(
        None, "Where vLLM answers. Unset: read from the unit."
    )
    api_key_file: Text | None = _key(
        None, "A file that holds vLLM's API key. Unset: the key is read from the unit."
    )
    restart_window: Annotated[str, BeforeValidator(values.parse_window)] | None = _key(
        None,
        'A span of local time, "HH:MM-HH:MM", which may cross midnight. A trial begins only if '
        "it should end inside it. Unset: any time.",
    )

    @property
    def window_minutes(self) -> tuple[int, int] | None:
        """Start and end in minutes after midnight; the end is lower when it crosses midnight."""
        if self.restart_window is None:
            return None
        start, end = (int(t[:2]) * 60 + int(t[3:]) for t in self.restart_window.split("-"))
        return start, end


class Speculation(_Table):
    """Whether to speculate, and with what."""

    enabled: bool | None = _key(
        None,
        "true: try speculative decoding, and keep it if it is proven faster. false: remove it, "
        "even the unit's own. Unset: leave it as the unit has it.",
    )
    method: Annotated[str, BeforeValidator(values.parse_method)] = _key(
        "auto", '"auto", "eagle3", "draft_model", "mtp", "ngram", or any other that vLLM knows.'
    )
    model: Models = _key(
        (),
        "The draft, as a repo id or a path as the service sees it. A list is tried in order when "
        "one does not fit or start. Unset: a published draft for the served model.",
    )
    num_speculative_tokens: Depth = _key(
        "auto", 'Tokens drafted in a step. "auto" searches for the best; a number is used as given.'
    )
    force: bool = _key(
        False,
        "Turn most refusals, such as LowMemory or HighConcurrency, into warnings. It never "
        "overrides a measured verdict.",
    )
    extra: Annotated[dict[str, Any], free_table(_NOT_IN_EXTRA)] = _key(
        {}, "More keys for --speculative-config, merged as given, such as prompt_lookup_max."
    )

    @property
    def is_open(self) -> bool:
        """Whether both the method and the draft are left to jetspec."""
        return self.method == "auto" and not self.model

    @model_validator(mode="after")
    def _refuse_misspelt_method(self) -> "Speculation":
        """Refuse a near miss of a known method, since trying a typo costs two restarts."""
        stem = re.sub(r"\d+$", "", self.method)
        if self.force or self.method in KNOWN_METHODS or stem in KNOWN_METHODS:
            return self
        if close := difflib.get_close_matches(self.method, KNOWN_METHODS, 1, 0.75):
            hint = f'Did you mean "{close[0]}"? To pass it to vLLM as it is, set force = true.'
            raise BadValue(f"is {show(self.method)}, which looks misspelt", hint, "method")
        return self


class Memory(_Table):
    """vLLM's share of the memory that CPU and GPU have in common."""

    gpu_memory_utilization: Share | None = _key(
        None, "vLLM's --gpu-memory-utilization without speculation. Unset: the unit's own."
    )
    draft_reserve: Reserve | None = _key(
        None,
        "Subtracted from gpu_memory_utilization when the method loads weights. Unset: 0.05, but "
        "at most a tenth of it.",
    )
    min_free_gib: float = _key(
        2.0,
        "GiB that must be available while the service runs without speculation.",
        [_number(float, 0, 1024, values.parse_gib), _number_or_text("number", 0, 1024)],
    )
    drop_caches: Annotated[bool | Literal["auto"], _or_auto(TypeAdapter(bool).validate_python)] = (
        _key("auto", 'Drop the kernel\'s caches between stop and start. "auto": on a Jetson.')
    )

    @property
    def stated_reserve(self) -> float:
        return USUAL_RESERVE if self.draft_reserve is None else self.draft_reserve

    def find_reserve(self, share: float) -> float:
        return min(USUAL_RESERVE, share / 10) if self.draft_reserve is None else self.draft_reserve


class Workload(_Table):
    """What the device serves, which the benchmark imitates."""

    concurrency: int = _key(1, "Streams that the device normally serves at once.", _count(1, 256))
    output_tokens: int = _key(
        128,
        "The most tokens in a measured answer, unless its prompt sets max_tokens.",
        _count(8, 8192),
    )
    prompts: Text | None = _key(None, "A file of your own prompts. Unset: the built-in set.")
    request: Annotated[dict[str, Any], free_table(_NOT_IN_REQUEST)] = _key(
        {}, "Fields for each request, such as temperature. Unset: the server's defaults."
    )


class Verify(_Table):
    """What counts as faster."""

    min_throughput_gain: float = _key(
        0.30, "The rise in throughput at concurrency 1 that a pass needs.", _fraction(0, 4)
    )
    min_tpot_drop: float = _key(
        0.20, "The fall in median time per output token that a pass needs.", _fraction(0, 0.99)
    )
    disable_below: float = _key(
        0.10,
        "A rise in throughput below this fails. Unless set, it is at most min_throughput_gain.",
        _fraction(0, 4),
    )
    load_concurrency: int = _key(
        8, "The concurrency at which throughput must not fall.", _count(2, 256)
    )
    on_marginal: Annotated[Literal["revert", "keep"], BeforeValidator(values.parse_word)] = _key(
        "revert", 'What to do with a change that neither passes nor fails: "revert" or "keep".'
    )
    source: Annotated[
        Literal["auto", "benchmark", "traffic"], BeforeValidator(values.parse_word)
    ] = _key(
        "auto",
        'What is timed: jetspec\'s own requests ("benchmark"), or your clients\' ("traffic"). '
        '"auto" turns to traffic when the benchmark finds no idle gap for drain_timeout.',
    )
    regression_after: float = _key(
        1800.0,
        "How long live traffic must show that a kept change is slower than no speculation.",
        _duration(1),
    )
    on_regression: Annotated[Literal["revert", "warn"], BeforeValidator(values.parse_word)] = _key(
        "revert", 'What to do then: "revert", or only "warn".'
    )
    watch_interval: float = _key(
        60.0, "How often jetspec checks that vLLM answers.", _duration(0.1)
    )

    @property
    def needed_gain(self) -> float:
        """The least rise in throughput that is kept."""
        return self.disable_below if self.on_marginal == "keep" else self.min_throughput_gain

    @model_validator(mode="after")
    def _order_thresholds(self) -> "Verify":
        if self.disable_below <= self.min_throughput_gain:
            return self
        if "disable_below" not in self.model_fields_set:
            object.__setattr__(self, "disable_below", self.min_throughput_gain)
            return self
        problem = (
            f"is {self.disable_below:g}, above min_throughput_gain "
            f"({self.min_throughput_gain:g}), so one result could both pass and fail"
        )
        raise BadValue(problem, "Lower it, or raise min_throughput_gain.", "disable_below")


class Hooks(_Table):
    """Your own commands, run before a run's first restart and after its last."""

    before_restart: Command = _key(
        (),
        "A command, or a list of words; no shell. If it fails, a trial waits and it is asked "
        "again each watch_interval. It cannot prevent going back.",
    )
    after_restart: Command = _key((), "Run once no further restart can follow.")
    timeout: float = _key(
        120.0, "How long a hook may take, and the most that it delays going back.", _duration(1)
    )

    @property
    def is_set(self) -> bool:
        return bool(self.before_restart or self.after_restart)


class Config(_Table):
    """How the vLLM service should run. Every key is optional."""

    paused: bool = _key(False, "true: only observe, and end a trial in progress.")
    service: Service = _key(Service(), "The vLLM service, and how it may be restarted.")
    speculation: Speculation = _key(Speculation(), "Whether to speculate, and with what.")
    memory: Memory = _key(Memory(), "vLLM's share of the memory.")
    workload: Workload = _key(Workload(), "What the device serves, which the benchmark imitates.")
    verify: Verify = _key(Verify(), "What counts as faster.")
    hooks: Hooks = _key(Hooks(), "Your own commands, run before and after a run's restarts.")

    @property
    def is_switched_off(self) -> bool:
        """Whether jetspec is paused, or is to remove speculation. Neither needs another file."""
        return self.paused or self.speculation.enabled is False

    @property
    def asks_for_change(self) -> bool:
        return self.speculation.enabled is not None or bool(self.memory.gpu_memory_utilization)

    @model_validator(mode="after")
    def _refuse_reserve_above_share(self) -> "Config":
        share, reserve = self.memory.gpu_memory_utilization, self.memory.draft_reserve
        drafting = self.speculation.enabled and loads_weights(self.speculation.method)
        if drafting and share is not None and reserve is not None and reserve >= share:
            problem = f"is {share:g}, which draft_reserve ({reserve:g}) leaves nothing of"
            hint = "Raise it, or lower draft_reserve."
            raise BadValue(problem, hint, "memory", "gpu_memory_utilization")
        return self
