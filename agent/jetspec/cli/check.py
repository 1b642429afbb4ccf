"""`jetspec check`: status.json as a Nagios plugin reports it. It needs no root."""

import argparse
import json
import time
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from jetspec.host.locations import Locations, aim_commands, list_instances
from jetspec.report.reader import StatusUnreadable, is_stale, read_status

STATES = ("OK", "WARNING", "CRITICAL", "UNKNOWN")
UNKNOWN = 3
_SEVERITY = (0, 1, UNKNOWN, 2)
RATIOS = ("throughput_gain", "tpot_drop", "load_throughput_gain", "acceptance_rate")
# What follows a value: its unit, then ;warning;critical;minimum;maximum.
SUFFIXES = {"health": ";0;1;0;2", "serving": ";;;0;1", "speculating": ";;;0;1", "age": "s;;;0"}
SUFFIXES |= dict.fromkeys((*RATIOS, "live_gain", "live_acceptance_rate"), "%")
SUFFIXES |= {"live_requests": "c", "live_tokens": "c", "live_tokens_per_step": ""}
SUFFIXES |= {"live_tpot_ms": "ms", "live_seconds_saved": "s"}
LOOK_AT_AGENT = "See `systemctl status jetspec`."


@dataclass(frozen=True)
class Result:
    code: int
    summary: str
    hint: str | None = None
    performance: dict[str, float] = field(default_factory=dict)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    results = {each.instance: _check_instance(each) for each in list_instances(args.locations)}
    result = results.get(args.locations.instance, Result(0, ""))
    others = {name: each for name, each in results.items() if name != args.locations.instance}
    if others:
        name, worst = max(results.items(), key=lambda item: _SEVERITY.index(item[1].code))
        summary = f"{name}: {worst.summary}" if name else worst.summary
        result = replace(worst, summary=summary, performance=result.performance)
    if args.json:
        instances = {"instances": {name: _dump(each) for name, each in others.items()}}
        print(json.dumps(_dump(result) | (instances if others else {})))
    else:
        print(render_result(result, others))
    return result.code


def _check_instance(locations: Locations) -> Result:
    path = locations.status
    try:
        result = judge_status(read_status(path), time.time())
    except StatusUnreadable as problem:
        result = Result(UNKNOWN, str(problem), LOOK_AT_AGENT)
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        # A traceback would exit 1, which Nagios takes for a mere warning.
        result = Result(UNKNOWN, f"{path} is not a status that this jetspec knows.", LOOK_AT_AGENT)
    if result.hint == LOOK_AT_AGENT:
        return replace(result, hint=aim_commands(LOOK_AT_AGENT, locations.instance))
    return result


def _dump(result: Result) -> dict[str, Any]:
    return {"state": STATES[result.code], **asdict(result)}


def judge_status(status: dict[str, Any], now: float) -> Result:
    age = max(0, round(now - status["updated_at_unix"]))
    if status["phase"] == "stopped":
        return Result(UNKNOWN, "The agent is stopped.", LOOK_AT_AGENT, {"age": age})
    if is_stale(status, now):
        summary = f"The status is stale: it was written at {status['updated_at']}."
        return Result(UNKNOWN, summary, LOOK_AT_AGENT, {"age": age})
    code = (0, 1, 2).index(status["health"])
    performance: dict[str, float] = {
        "health": code,
        "serving": int(status["serving"]),
        "speculating": int(bool((status.get("service") or {}).get("speculative_config"))),
        "age": age,
    }
    figures = {name: (status.get("verification") or {}).get(name) for name in RATIOS}
    figures |= {f"live_{name}": value for name, value in (status.get("live") or {}).items()}
    for name, value in figures.items():
        if name in SUFFIXES and value is not None:
            performance[name] = round(100 * float(value), 1) if SUFFIXES[name] == "%" else value
    summary = f"{status['reason']}: {status['message']}"
    code = 0 if code == 1 and _waits_as_asked(status) else code
    return Result(code, summary, status.get("hint"), performance)


def _waits_as_asked(status: dict[str, Any]) -> bool:
    """Return whether it waits for a hook or the window. One too short to use has a hint."""
    is_window = status["reason"] == "OutsideWindow" and not status.get("hint")
    return status["phase"] == "waiting" and (is_window or status["reason"] == "Deferred")


def render_result(result: Result, others: dict[str, Result]) -> str:
    """Write the plugin's output. The figures of other instances have their names in front."""
    text = f"JETSPEC {STATES[result.code]} - {_flatten(result.summary)}"
    parts = {"": result} | {f"{name}_": each for name, each in others.items()}
    values = [
        f"{prefix}{name}={value}{SUFFIXES[name]}"
        for prefix, part in parts.items()
        for name, value in part.performance.items()
    ]
    if values:
        text += " | " + " ".join(values)
    return f"{text}\n{_flatten(result.hint)}" if result.hint else text


def _flatten(text: str) -> str:
    """Put text on one line with no bar, since Nagios reads what follows one as data."""
    return " ".join(str(text).replace("|", "/").split())
