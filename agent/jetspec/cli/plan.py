"""`jetspec plan`: what the file would do to the unit. It changes nothing, and fetches nothing."""

import argparse
import difflib
import errno
import json
import math
import os
from dataclasses import asdict, replace
from pathlib import Path

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from jetspec.cli.views import Document, make_console
from jetspec.command.redact import describe_command, redact
from jetspec.command.rewrite import retune_command
from jetspec.config.load import read_config, use_installed_files
from jetspec.core.forecast import Forecast, forecast_run
from jetspec.core.ledger.conditions import JUDGING
from jetspec.core.rules.guards import Check
from jetspec.core.state.effects import CheckModels
from jetspec.core.state.model import State
from jetspec.core.state.observation import Done, Observation, Probed
from jetspec.core.unit.gate import estimate_start
from jetspec.core.unit.outage import describe_claimed, describe_missing
from jetspec.core.unit.tracking import track_world
from jetspec.daemon.config_reader import load_config, read_key
from jetspec.daemon.observer import Observer
from jetspec.daemon.state_file import open_store
from jetspec.host.files import read_text
from jetspec.host.locations import Locations
from jetspec.host.migrations import name_conditions
from jetspec.host.models.check import check_models
from jetspec.host.service import UnitReading
from jetspec.host.store import Corrupt, TooNew
from jetspec.host.systemd.manager import Systemd
from jetspec.host.systemd.survey import Survey
from jetspec.reasons import Finding, Reason, Refusal
from jetspec.report.records import build_note
from jetspec.server.probe import probe_server
from jetspec.tuning import Tuning, count

PROBE_SECONDS = 10.0
_THRESHOLDS = {name.removeprefix("verify.") for name in JUDGING} | {"load_concurrency"}

_UNMEASURED = Check("bottleneck", "ok", None, "Judged once the baseline has been measured.", False)
_STYLES = {"ok": "green", "try": "green", "warn": "yellow", "refuse": "red", "skip": "dim"}
_DIFF_STYLES = {"+": "green", "-": "red"}
_PASS_RULE = (
    "\nA pass needs throughput {min_throughput_gain:+.0%} and TPOT -{min_tpot_drop:.0%} at "
    "concurrency 1, and no fall at concurrency {load_concurrency}. Under {disable_below:+.0%} "
    'fails, and on_marginal is "{on_marginal}".'
)
Row = tuple[str, str, str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", nargs="?", type=Path, metavar="FILE", help="the file to plan; else the one in use"
    )
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    parser.epilog = "It exits 1 if the file would be refused or has been rejected."


def run(args: argparse.Namespace) -> int:
    state, warnings = _load_state(args.locations)
    obs, reading = _look(args.locations, args.file or args.locations.config)
    state = track_world(name_conditions(state, obs), obs)
    forecast = forecast_run(state, obs)
    # The served model's config and card can show drafts that its name did not.
    while isinstance(forecast, CheckModels):
        known = state.live.reports
        found = check_models(forecast.models, reading.launch)
        reports = tuple(known.get(report.model, report) for report in found)
        state = track_world(state, replace(obs, done=Done(forecast, reports=reports)))
        forecast = forecast_run(state, obs)
    plan = _build_plan(state, obs, reading, forecast, warnings)
    plan["outage"] = _estimate_outage(state, args.locations, plan["restarts"])
    if args.json:
        print(json.dumps(plan, indent=2))
    else:
        show_plan(make_console(), plan)
    return int(forecast.outcome is not None and not forecast.outcome.as_asked)


def _load_state(locations: Locations) -> tuple[State, list[Finding]]:
    try:
        return open_store(locations).load() or State(), []
    except (Corrupt, TooNew, OSError):
        message = (
            f"The state in {locations.state_dir} could not be read, so this plan knows no "
            "earlier verdict or baseline."
        )
        hint = None if locations.user or os.geteuid() == 0 else "Run it as root."
        return State(), [Finding(Reason.STORAGE_FAILED, message, hint)]


def _look(locations: Locations, path: Path) -> tuple[Observation, UnitReading]:
    config, _ = use_installed_files(read_config(path), path, locations.config)
    unit = config.service.unit
    survey = Survey(locations, unit)
    reading = survey.look(config.service.inject)
    _check_rights(survey)
    if reading.view.orphaned:
        message = f"systemd still has a drop-in of jetspec's loaded for {unit} that is gone."
        raise Refusal(Reason.NOT_APPLIED, message, "Run `systemctl daemon-reload`.")
    if reading.view.state == "missing":
        missing = (
            describe_claimed(reading.view)
            if reading.view.claimed_by
            else describe_missing(unit, reading.view.hint)
        )
        raise Refusal(missing.reason, missing.message, missing.hint)
    obs, endpoint = Observer(locations).observe(
        reading, load_config(config, locations), read_key(config)
    )
    probe = probe_server(endpoint, generate=False, timeout=PROBE_SECONDS)
    # Asking for a generation would disturb a benchmark, so an answer has to do for "serving".
    probe = replace(probe, state="serving") if probe.state == "healthy" else probe
    return replace(obs, probed=Probed(obs.unit.invocation, probe)), reading


def _check_rights(survey: Survey) -> None:
    """Raise PermissionError for an unreadable file of the unit: the plan would be wrong."""
    paths = [survey.properties.get("FragmentPath"), *survey.properties.get("DropInPaths", ())]
    for path in filter(None, (*paths, *(survey.source.texts if survey.source else ()))):
        try:
            os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
        except (OSError, ValueError) as error:
            if getattr(error, "errno", None) == errno.EACCES:
                raise


def _build_plan(
    state: State,
    obs: Observation,
    reading: UnitReading,
    forecast: Forecast,
    warnings: list[Finding],
) -> Document:
    secrets = reading.launch.secrets

    def describe(tuning: Tuning) -> list[str]:
        command = reading.command
        if tuning != obs.deployment.own and not obs.unmanageable:
            command = retune_command(command, obs.config.service.inject, read_text, tuning)
        return describe_command(command, secrets)

    def note(finding: Finding) -> Document:
        hint = finding.hint and redact(finding.hint, secrets)
        return build_note(
            Finding(finding.reason, redact(finding.message, secrets), hint)
        ).model_dump()

    idle = {"container": obs.deployment.runtime != "container", "download": obs.unmanageable}
    checks = [*_check_unit(obs, reading), *(c for c in forecast.checks if not idle.get(c.rule))]
    if forecast.options and all(check.rule != _UNMEASURED.rule for check in checks):
        checks.append(_UNMEASURED)
    return {
        "device": asdict(obs.device),
        "unit": obs.unit.name,
        "enabled": obs.config.speculation.enabled,
        "rules": [
            {"rule": check.rule, "result": check.result, "judged": check.judged}
            | (note(check.finding) if check.finding else {"reason": None, "hint": None})
            | {"message": redact(check.detail, secrets)}
            for check in checks
        ],
        "candidates": [
            {
                "method": option.method,
                "model": option.model,
                "num_speculative_tokens": option.fixed_depth or "auto",
                "starts_at": depth or option.fixed_depth,
                "source": option.source,
                "download": option.needs_fetch and obs.deployment.can_fetch,
                "refusal": option.refusal and note(option.refusal),
                "warnings": [*map(note, option.warnings)],
            }
            for option, depth in forecast.options
        ],
        "thresholds": obs.config.verify.model_dump(include=_THRESHOLDS),
        "command": {"before": describe(forecast.before), "after": describe(forecast.after)},
        "steps": [redact(step, secrets) for step in forecast.steps],
        "outcome": forecast.outcome and note(forecast.outcome.finding),
        "restarts": {
            "if_kept": forecast.restarts_if_kept,
            "if_rejected": forecast.restarts_if_rejected,
            "at_most": forecast.restarts_at_most,
        },
        "waits_for": [*map(note, _list_holds(state, obs, forecast))],
        "warnings": [*map(note, (*warnings, *obs.catalogue.problems))],
    }


def _estimate_outage(state: State, locations: Locations, restarts: dict[str, int]) -> Document:
    minutes = estimate_start(state.start_seconds) / 60
    return {
        "minutes": {case: round(count * minutes, 1) for case, count in restarts.items()},
        "timed": state.start_seconds is not None,
        "units": Systemd(locations.user).list_dependents(state.unit),
    }


def _check_unit(obs: Observation, reading: UnitReading) -> list[Check]:
    """Check that the command can be changed, and that its address is known."""
    launch, service = reading.launch, obs.config.service
    if obs.unmanageable:
        checks = [Check("command", "refuse", obs.unmanageable, obs.unmanageable.message)]
    elif service.inject == "environment" and not launch.takes_variables:
        finding = Finding(
            Reason.NOT_APPLIED,
            "No JETSPEC_ variable was found in what the unit runs, so a trial may change nothing.",
            "End vLLM's command line with an unquoted ${JETSPEC_VLLM_ARGS:-}.",
        )
        checks = [Check("command", "warn", finding, finding.message)]
    else:
        checks = [Check("command", "ok", None, "jetspec can change this unit's settings.")]
    if not (launch.url_known or service.url):
        message = f"The unit does not show where vLLM listens; {launch.url} is a guess."
        finding = Finding(Reason.NOT_SERVING, message, "Set service.url.")
        checks.append(Check("address", "warn", finding, message))
    return checks


def _list_holds(state: State, obs: Observation, forecast: Forecast) -> list[Finding]:
    """List what would keep a run from starting now."""
    unit, holds = obs.unit.name, []
    if obs.config.paused:
        holds.append(Finding(Reason.PAUSED, "Nothing is changed for now.", "Set paused = false."))
    if obs.release is not None:
        holds.append(Finding(Reason.RELEASED, f"{unit} is released.", "Run `jetspec retry`."))
    if obs.unit.edited:
        message = f"{unit} has an edit that vLLM has not taken up, and that may change this plan."
        hint = f"Run `systemctl daemon-reload` and `systemctl restart {unit}`, then plan again."
        holds.append(Finding(Reason.UNIT_EDITED, message, hint))
    if obs.config.hooks.before_restart and forecast.outcome is None and forecast.restarts_if_kept:
        message = "hooks.before_restart is asked first, and can make a trial wait."
        holds.append(Finding(Reason.DEFERRED, message))
    if state.trial:
        message = f"{state.trial.candidate.tuning.describe()} is on trial now."
        holds.append(Finding(Reason.MEASURING, message, "See `jetspec status`."))
    elif not state.live.health.answering:
        message = "vLLM does not answer, and no trial begins until it does."
        hint = f"See `systemctl status {unit}`, and check service.url."
        holds.append(Finding(Reason.NOT_SERVING, message, hint))
    return [*holds, forecast.closed_window] if forecast.closed_window else holds


def show_plan(console: Console, plan: Document) -> None:
    """Print the document of `plan --json` for a person to read."""
    device = plan["device"]
    about = (device["board"], device["l4t"] and f"L4T {device['l4t']}", device["power_mode"])
    console.print(f"Board  {', '.join(filter(None, about))}\nUnit   {plan['unit']}")
    supposing = ", if speculation.enabled were true" if plan["enabled"] is None else ""
    rules = [(r["result"] if r["judged"] else "skip", r["rule"], _join(r)) for r in plan["rules"]]
    _show_rows(console, f"Rules{supposing}", rules)
    _show_rows(
        console, f"Candidates in order{supposing}", [*map(_describe_candidate, plan["candidates"])]
    )
    if plan["candidates"]:
        console.print(_PASS_RULE.format(**plan["thresholds"]))
    _show_command(console, **plan["command"])
    if plan["steps"]:
        console.print("\nSteps", style="bold")
    for number, step in enumerate(plan["steps"], 1):
        console.print(f"  {number}. {step}", soft_wrap=True)
    console.print()
    if outcome := plan["outcome"]:
        _show_note(console, outcome, "bold")
        console.print(f"Restarts: {plan['restarts']['at_most'] or 'none'}.", style="bold")
    else:
        console.print(_describe_restarts(plan), style="bold")
    if plan["restarts"]["at_most"]:
        console.print(_describe_outage(plan["outage"]), soft_wrap=True)
    for note in (*plan["waits_for"], *plan["warnings"]):
        console.print()
        _show_note(console, note, "yellow")


def _show_rows(console: Console, title: str, rows: list[Row]) -> None:
    if not rows:
        return
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for result, name, said in rows:
        table.add_row(Text(result, _STYLES[result]), name, said)
    console.print(f"\n{title}", style="bold")
    console.print(Padding(table, (0, 0, 0, 2), expand=False))


def _describe_candidate(option: Document) -> Row:
    if refusal := option["refusal"]:
        return "skip", option["method"], refusal["message"]
    depth = option["num_speculative_tokens"]
    words = [
        option["model"] and ascii(option["model"])[1:-1],
        "a search from " * (depth == "auto") + count(option["starts_at"] or depth, "token"),
        option["download"] and "downloaded first",
    ]
    lines = [", ".join(filter(None, words)), *map(_join, option["warnings"])]
    return "try", option["method"], "\n".join(lines)


def _show_command(console: Console, before: list[str], after: list[str]) -> None:
    console.print("\nCommand, unchanged" if before == after else "\nCommand", style="bold")
    for line in difflib.ndiff(before, after):
        if not line.startswith("?"):
            console.print(line, style=_DIFF_STYLES.get(line[0]), soft_wrap=True)


def _describe_restarts(plan: Document) -> str:
    several = sum(option["refusal"] is None for option in plan["candidates"]) > 1
    search = any(option["num_speculative_tokens"] == "auto" for option in plan["candidates"])
    name = "the first candidate" if plan["enabled"] and (several or search) else "the change"
    text = "Restarts: {if_kept} if {name} is kept, {if_rejected} if not, {at_most} at most."
    return text.format(name=name, **plan["restarts"])


def _describe_outage(outage: Document) -> str:
    kept, most = (math.ceil(outage["minutes"][case]) for case in ("if_kept", "at_most"))
    basis = "Going by the last restart." if outage["timed"] else "No restart has been timed yet."
    more = f" if it is kept, {most} at most" if most > kept else ""
    units = ", ".join(outage["units"]) or "no other unit"
    return f"Outage: about {count(kept, 'minute')}{more}. {basis}\nRestarts with vLLM: {units}."


def _show_note(console: Console, note: Document, style: str) -> None:
    console.print(Text.assemble((note["reason"], style), f": {_join(note)}"), soft_wrap=True)


def _join(note: Document) -> str:
    return "\n".join(filter(None, (note["message"], note["hint"])))
