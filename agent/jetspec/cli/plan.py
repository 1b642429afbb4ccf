"""`jetspec plan`: what the file would do to the unit. It changes nothing, and fetches nothing."""

import argparse
import difflib
import json
from contextlib import suppress
from dataclasses import asdict, replace

from rich.console import Console
from rich.table import Table
from rich.text import Text

from jetspec.cli.views import Document, make_console
from jetspec.command.redact import describe_command
from jetspec.command.rewrite import retune_command
from jetspec.core.effects import CheckModels
from jetspec.core.forecast import Forecast, forecast_run
from jetspec.core.gates import check_window
from jetspec.core.observation import Done, Observation, Probed
from jetspec.core.reasons import Reason, Refusal
from jetspec.core.standing import describe_missing
from jetspec.core.state import Candidate, State
from jetspec.core.tracking import track_world
from jetspec.core.tuning import Tuning
from jetspec.daemon.memory import open_store
from jetspec.daemon.observer import Observer
from jetspec.daemon.wishes import read_key, read_wish
from jetspec.desired.file import read_desired
from jetspec.host.files import read_text
from jetspec.host.locations import Locations
from jetspec.host.models import check_model
from jetspec.host.service import Sighting
from jetspec.host.store import Corrupt, TooNew
from jetspec.host.survey import Survey
from jetspec.report.records import build_note
from jetspec.server.probe import probe_server

PROBE_SECONDS = 10.0
_STYLES = {"ok": "green", "warn": "yellow", "refuse": "red", "+": "green", "-": "red"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    parser.epilog = "It exits 1 if the file would be refused or has been rejected."


def run(args: argparse.Namespace) -> int:
    state, obs, sighting = _look(args.locations)
    forecast = forecast_run(state, obs)
    if isinstance(forecast, CheckModels):
        reports = tuple(check_model(model, sighting.launch) for model in forecast.models)
        state = track_world(state, replace(obs, done=Done(forecast, reports=reports)))
        forecast = forecast_run(state, obs)
    assert isinstance(forecast, Forecast)
    plan = _build_plan(state, obs, sighting, forecast)
    if args.json:
        print(json.dumps(plan, indent=2))
    else:
        _show_plan(make_console(), plan)
    return int(forecast.outcome is not None and not forecast.outcome.as_asked)


def _look(locations: Locations) -> tuple[State, Observation, Sighting]:
    desired = read_desired(locations.config)
    state = State()
    with suppress(Corrupt, TooNew, PermissionError):
        state = open_store(locations).load() or state
    sighting = Survey(locations, desired.service.unit, read_only=True).look(desired.service.inject)
    if sighting.view.state == "missing":
        missing = describe_missing(desired.service.unit)
        raise Refusal(missing.reason, missing.message, missing.hint)
    obs, endpoint = Observer(locations).observe(sighting, read_wish(desired), read_key(desired))
    probe = probe_server(endpoint, generate=False, timeout=PROBE_SECONDS)
    # Asking for a generation would disturb a benchmark, so an answer has to do for "serving".
    probe = replace(probe, state="serving") if probe.state == "healthy" else probe
    obs = replace(obs, probed=Probed(obs.unit.invocation, probe))
    return track_world(state, obs), obs, sighting


def _build_plan(state: State, obs: Observation, sighting: Sighting, forecast: Forecast) -> Document:
    def describe(tuning: Tuning) -> list[str]:
        command = sighting.command
        if tuning != obs.deployment.own and not obs.unmanageable:
            command = retune_command(command, obs.desired.service.inject, read_text, tuning)
        return describe_command(command, sighting.launch.secrets)

    return {
        "device": asdict(obs.device),
        "unit": obs.unit.name,
        "rules": [
            {
                "rule": check.rule,
                "result": check.result,
                "reason": check.finding and check.finding.reason.value,
                "message": check.detail,
                "hint": check.finding and check.finding.hint,
            }
            for check in forecast.checks
        ],
        "candidates": [
            {
                "method": option.method,
                "model": option.model,
                "num_speculative_tokens": option.fixed_depth or "auto",
                "download": option.needs_fetch,
                "refusal": option.refusal and build_note(option.refusal).model_dump(),
                "warnings": [build_note(warning).model_dump() for warning in option.warnings],
            }
            for option in forecast.options
        ],
        "command": {"before": describe(forecast.before), "after": describe(forecast.after)},
        "outcome": forecast.outcome and build_note(forecast.outcome.finding).model_dump(),
        "restarts": {
            "if_kept": forecast.restarts_if_kept,
            "if_rejected": forecast.restarts_if_rejected,
            "at_most": forecast.restarts_at_most,
        },
        "waits_for": _list_holds(state, obs, forecast),
    }


def _list_holds(state: State, obs: Observation, forecast: Forecast) -> list[str]:
    closed = check_window(state, obs, Candidate(forecast.after, "speculate"))
    holds = {
        Reason.PAUSED: obs.desired.paused,
        Reason.RELEASED: obs.release is not None,
        Reason.UNIT_EDITED: obs.unit.edited,
        Reason.NOT_SERVING: not state.live.health.answering,
        Reason.OUTSIDE_WINDOW: closed is not None,
    }
    return [reason.value for reason, held in holds.items() if held and not forecast.outcome]


def _show_plan(console: Console, plan: Document) -> None:
    device = plan["device"]
    about = (device["board"], device["l4t"] and f"L4T {device['l4t']}", device["power_mode"])
    console.print(f"Board: {', '.join(filter(None, about))}\nUnit: {plan['unit']}\n\nRules")
    rules = Table.grid(padding=(0, 2), pad_edge=True)
    for rule in plan["rules"]:
        said = f"{rule['message']} {rule['hint'] or ''}".strip()
        rules.add_row(Text(rule["result"], _STYLES[rule["result"]]), rule["rule"], said)
    console.print(rules)
    if plan["candidates"]:
        console.print("\nCandidates, in order")
    for option in plan["candidates"]:
        name = " ".join(filter(None, (option["method"], option["model"])))
        if refusal := option["refusal"]:
            console.print(f"  skip  {name}: {refusal['message']}", style="dim")
            continue
        fetch = "; downloaded first" if option["download"] else ""
        console.print(f"  try   {name}, depth {option['num_speculative_tokens']}{fetch}")
        for warning in option["warnings"]:
            console.print(f"        {warning['message']}", style="yellow")
    console.print("\nCommand")
    for line in difflib.ndiff(plan["command"]["before"], plan["command"]["after"]):
        if not line.startswith("?"):
            console.print(line, style=_STYLES.get(line[0]), soft_wrap=True)
    if outcome := plan["outcome"]:
        console.print(f"\n{outcome['reason']}: {outcome['message']} {outcome['hint'] or ''}")
        console.print("Restarts: none.")
        return
    console.print(
        "\nRestarts: {if_kept} if the first candidate is kept, {if_rejected} if it is put back, "
        "{at_most} at most.".format(**plan["restarts"])
    )
    if plan["waits_for"]:
        console.print(f"The run would wait: {', '.join(plan['waits_for'])}.")
