"""The rules that can be judged before any restart. Those about a draft are in drafts/."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from jetspec.config.model import Config
from jetspec.core.facts import Deployment, Device, ServerFacts
from jetspec.core.rules.runtimes import (
    BLACKWELL_BOARDS,
    BOARD_NAMES,
    SMALL_BOARDS,
    describe_runtime,
    judge_runtime,
    parse_version,
    recommend_share,
)
from jetspec.core.verdict.measurement import Measurement
from jetspec.reasons import Finding, Reason
from jetspec.tuning import is_path, loads_weights

SHORTER_ANSWERS = (
    "Raise service.trial_timeout, or shorten the answers: lower max_tokens in the prompts that "
    "set it, and workload.output_tokens for the rest."
)

_WARN_STREAMS = 3
_REFUSE_STREAMS = 8
_WARN_PREFILL = 0.5
_STARTING_DEPTHS = {"mtp": 3, "dspark": 4, "dflash": 15}
"""From NVIDIA's tutorial for Jetson. The other methods start by board."""
_LAST_TO_REFUSE = (0, 34)


@dataclass(frozen=True)
class Check:
    """The result of one rule."""

    rule: str
    result: Literal["ok", "warn", "refuse"]
    finding: Finding | None
    detail: str
    """One sentence for `plan`, whatever the result."""

    judged: bool = True
    """False: what it needs is not known, so it objects to nothing."""


def starting_depth(device: Device, method: str = "eagle3") -> int:
    return _STARTING_DEPTHS.get(method, 5 if device.board in BLACKWELL_BOARDS else 3)


def lift_refusal(finding: Finding) -> Finding:
    """Turn a refusal into the warning that `force` leaves of it."""
    return Finding(finding.reason, f"{finding.message.rstrip('.')}; force = true overrides this.")


def check_service(
    config: Config,
    device: Device,
    deployment: Deployment,
    server: ServerFacts | None,
    clashing_field: str | None = None,
    last_version: str | None = None,
) -> list[Check]:
    """Judge the rules about the board and the service.

    Those about speculation apply only when it is asked for, so nothing blocks switching it off.
    `last_version` stands in while the server restarts.
    """
    speculation = [
        _check_board(device),
        _check_runtime(config, device, deployment, (server and server.version) or last_version),
        _check_concurrency(config),
        _check_power_mode(device),
        _check_request(config, deployment, server, clashing_field),
        _check_fetching(config, deployment),
    ]
    return [
        *(_limit_to_speculation(config, check) for check in speculation),
        _check_container(deployment),
        _check_metrics(config, server),
    ]


def check_headroom(config: Config, available_gib: float | None) -> Check:
    """Judge the memory that was available while the service ran without speculation."""
    needed = config.memory.min_free_gib
    if available_gib is None:
        return _skip("headroom", "Available memory without speculation is not known.")
    if available_gib >= needed:
        return _ok("headroom", f"{available_gib:.1f} GiB is available; {needed:g} is needed.")
    finding = Finding(
        Reason.LOW_MEMORY,
        f"{int(available_gib * 100) / 100:g} GiB is available without speculation, and "
        f"min_free_gib asks for {needed:g}.",
        "Stop other programs or the desktop, or lower gpu_memory_utilization or --max-model-len; "
        "NVIDIA's jetson-inference-mem-tune shows what to free.",
    )
    return _limit_to_speculation(config, _refuse(config, "headroom", finding))


def check_share(device: Device, deployment: Deployment) -> list[Finding]:
    """Warn of a command with no memory share. The CPU and the GPU of these boards share memory."""
    if device.board == "unknown" or deployment.own.share or deployment.fixed_kv_cache:
        return []
    message = (
        "With no --gpu-memory-utilization, vLLM takes 90% or more of the memory that the "
        "rest of the device needs too."
    )
    hint = (
        f"Add --gpu-memory-utilization {recommend_share(device)}, as NVIDIA's recipe for "
        f"{BOARD_NAMES[device.board]} does."
    )
    return [Finding(Reason.LOW_MEMORY, message, hint)]


def check_bottleneck(config: Config, baseline: Measurement) -> Check:
    """Judge whether faster decoding could pass, given the time spent on the first token."""
    fraction, verify = baseline.prefill_fraction, config.verify
    spent = f"Time to first token is {fraction:.0%} of a request"
    hint = "Speculation speeds up decoding only: shorten the prompts, or raise output_tokens if "
    hint += "real answers are longer."
    ceiling = 1 / fraction - 1 if fraction > 0 else float("inf")
    needed = verify.needed_gain
    if ceiling < needed:
        message = f"{spent}, so instant decoding would gain {ceiling:.1%}, not {needed:.0%}."
        check = _refuse(config, "bottleneck", Finding(Reason.PREFILL_BOUND, message, hint))
    elif fraction > _WARN_PREFILL:
        message = f"{spent}, so speculation can gain {ceiling:.0%} at most."
        check = _warn("bottleneck", Finding(Reason.PREFILL_BOUND, message, hint))
    else:
        check = _ok("bottleneck", f"{spent}.")
    return _limit_to_speculation(config, check)


def check_duration(config: Config, baseline: Measurement) -> Check:
    """Judge whether a command that just passes could be measured within `trial_timeout`."""
    limit, took = (
        config.service.trial_timeout,
        f"The baseline took {baseline.seconds:.0f} s to measure",
    )
    if baseline.source == "traffic" or baseline.seconds / (1 + config.verify.needed_gain) <= limit:
        return _ok("duration", f"{took}.")
    message = f"{took}, so a trial would not end within its {limit:.0f} s."
    finding = Finding(Reason.TRIAL_TIMEOUT, message, SHORTER_ANSWERS)
    return _limit_to_speculation(config, _refuse(config, "duration", finding))


def _check_board(device: Device) -> Check:
    if device.board == "unknown":
        message = "This is not a Thor, an Orin or a DGX Spark, so the board's rules are skipped."
        return _warn("board", Finding(Reason.UNSUPPORTED_BOARD, message))
    name = BOARD_NAMES[device.board]
    if device.board in SMALL_BOARDS:
        return _ok("board", f"{name} has room only for mtp and for methods with no weights.")
    return _ok("board", f"{name} supports speculative decoding.")


def _check_runtime(
    config: Config, device: Device, deployment: Deployment, version: str | None
) -> Check:
    result, message = judge_runtime(device, deployment, version)
    if result == "ok":
        return _ok("runtime", message)
    finding = Finding(Reason.WRONG_RUNTIME, message, describe_runtime(device))
    return _warn("runtime", finding) if result == "warn" else _refuse(config, "runtime", finding)


def _check_concurrency(config: Config) -> Check:
    streams = config.workload.concurrency
    if streams < _WARN_STREAMS:
        return _ok("concurrency", f"Concurrency {streams} suits speculation.")
    lead = f"Speculation is meant for at most {_WARN_STREAMS - 1} streams"
    if streams < _REFUSE_STREAMS:
        message = f"{lead}, so concurrency {streams} is measured too and must not get slower."
        return _warn("concurrency", Finding(Reason.HIGH_CONCURRENCY, message))
    finding = Finding(
        Reason.HIGH_CONCURRENCY,
        f"{lead}, and this device serves {streams}.",
        "Leave speculation off, or set force = true to measure it anyway.",
    )
    return _refuse(config, "concurrency", finding)


def _check_power_mode(device: Device) -> Check:
    mode = device.power_mode
    if mode is None:
        return _skip("power mode", "The power mode is not known.")
    if mode.upper() == "MAXN" or mode.upper().startswith("MAXN_"):
        return _ok("power mode", f"The power mode is {mode}.")
    finding = Finding(
        Reason.POWER_MODE,
        f"The power mode is {mode}, not MAXN, and a verdict holds only for the mode it was "
        "reached in.",
        "If the power supply allows, choose MAXN with nvpmodel; /etc/nvpmodel.conf has its number.",
    )
    return _warn("power mode", finding)


def _check_request(
    config: Config, deployment: Deployment, server: ServerFacts | None, clashing_field: str | None
) -> Check:
    request, refuses = config.workload.request, refuses_fields(server.version if server else None)
    finding = find_clash(request, clashing_field, deployment) if refuses is not False else None
    if finding and refuses:
        return _refuse(config, "request parameters", finding)
    looping = [key for key in ("ignore_eos", "min_tokens") if request.get(key)]
    if looping and not finding:
        finding = Finding(
            Reason.REQUEST_PARAMETERS,
            f"{looping[0]} can drive a model into loops, which make speculation look faster.",
            "Take it out of [workload.request] unless your clients send it.",
        )
    if finding is None:
        return _ok("request parameters", "No request parameter clashes with speculation.")
    return _warn("request parameters", finding)


def _check_fetching(config: Config, deployment: Deployment) -> Check:
    method, models = config.speculation.method, config.speculation.model
    own_weights = all(map(is_path, models)) if models else method == "mtp"
    if own_weights or not loads_weights(method):
        return _ok("download", "Nothing has to be downloaded.")
    if deployment.can_fetch:
        return _ok("download", "A draft can be downloaded while vLLM serves.")
    finding = Finding(
        Reason.DRAFT_NOT_FETCHED,
        "jetspec cannot download into this service's cache, so vLLM would fetch a missing draft "
        "during the outage.",
        "Download the draft into that cache first; a container needs the cache mounted.",
    )
    return _warn("download", finding)


def _check_container(deployment: Deployment) -> Check:
    if deployment.runtime != "container":
        return _ok("container", "The unit starts no container itself.")
    if deployment.container_name:
        return _ok("container", f"The container is named {deployment.container_name}.")
    finding = Finding(
        Reason.UNNAMED_CONTAINER,
        "The container has no name, so jetspec cannot remove it if it hangs and keeps its memory.",
        "Add --name vllm to the unit's run command.",
    )
    return _warn("container", finding)


def _check_metrics(config: Config, server: ServerFacts | None) -> Check:
    if server is None:
        return _skip("metrics", "The server has not answered yet.")
    needed = config.verify.source == "traffic" and bool(config.speculation.enabled)
    if server.in_flight is not None and not (needed and server.usage is None):
        return _ok("metrics", "The server publishes its metrics.")
    finding = Finding(
        Reason.NO_METRICS,
        "The server publishes no metrics, so live traffic and acceptance cannot be seen.",
        "Remove --disable-log-stats from the unit, and let /metrics through any proxy.",
    )
    return Check("metrics", "refuse" if needed else "warn", finding, finding.message)


def _limit_to_speculation(config: Config, check: Check) -> Check:
    if config.speculation.enabled or check.result == "ok":
        return check
    return _ok(check.rule, f"Matters only with enabled = true: {check.detail}")


def _ok(rule: str, detail: str) -> Check:
    return Check(rule, "ok", None, detail)


def _skip(rule: str, detail: str) -> Check:
    return Check(rule, "ok", None, detail, judged=False)


def _warn(rule: str, finding: Finding) -> Check:
    return Check(rule, "warn", finding, finding.message)


def _refuse(config: Config, rule: str, finding: Finding) -> Check:
    if config.speculation.force:
        return _warn(rule, lift_refusal(finding))
    return Check(rule, "refuse", finding, finding.message)


def find_clashing_field(request: Mapping[str, Any]) -> str | None:
    if request.get("logit_bias"):
        return "logit_bias"
    # vLLM sets min_p aside at temperature 0.
    return "min_p" if request.get("min_p") and request.get("temperature") != 0 else None


def refuses_fields(version: str | None) -> bool | None:
    parsed = parse_version(version)
    return None if parsed is None else parsed <= _LAST_TO_REFUSE


def find_clash(
    request: Mapping[str, Any], of_prompts: str | None, deployment: Deployment
) -> Finding | None:
    if deployment.default_min_p:
        field, where = "min_p", "the unit's --override-generation-config"
    elif found := find_clashing_field(request):
        field, where = found, "your clients and [workload.request]"
    elif of_prompts:
        field, where = of_prompts, "your clients and workload.prompts"
    else:
        return None
    return Finding(
        Reason.REQUEST_PARAMETERS,
        f"With speculation on, vLLM before 0.35 answers a request that has {field} with HTTP 400.",
        f"Take {field} out of {where}, upgrade vLLM, or leave speculation off.",
    )
