"""`jetspec check`: status.json as a Nagios plugin reports it. It needs no root."""

import argparse
import json
import time
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from jetspec.host.locations import aim_commands
from jetspec.report.reader import StatusUnreadable, is_stale, read_status

STATES = ("OK", "WARNING", "CRITICAL", "UNKNOWN")
UNKNOWN = 3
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
    path = args.locations.status
    try:
        result = judge_status(read_status(path), time.time())
    except StatusUnreadable as problem:
        result = Result(UNKNOWN, str(problem), LOOK_AT_AGENT)
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        # A traceback would exit 1, which Nagios takes for a mere warning.
        result = Result(UNKNOWN, f"{path} is not a status that this jetspec knows.", LOOK_AT_AGENT)
    if result.hint == LOOK_AT_AGENT:
        result = replace(result, hint=aim_commands(LOOK_AT_AGENT, args.locations.instance))
    if args.json:
        print(json.dumps({"state": STATES[result.code], **asdict(result)}))
    else:
        print(render_result(result))
    return result.code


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
    return Result(code, summary, status.get("hint"), performance)


def render_result(result: Result) -> str:
    text = f"JETSPEC {STATES[result.code]} - {_flatten(result.summary)}"
    if result.performance:
        values = (f"{name}={value}{SUFFIXES[name]}" for name, value in result.performance.items())
        text += " | " + " ".join(values)
    return f"{text}\n{_flatten(result.hint)}" if result.hint else text


def _flatten(text: str) -> str:
    """Put text on one line with no bar, since Nagios reads what follows one as data."""
    return " ".join(str(text).replace("|", "/").split())
