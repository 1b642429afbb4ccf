"""`jetspec plan`: what the file would do to the unit. It changes nothing, and fetches nothing."""

import argparse
import difflib
import errno
import json
import math
import os
import re
import textwrap
from dataclasses import asdict, replace
from pathlib import Path

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from jetspec.cli.init_unit import (
    NewUnit,
    add_unit_arguments,
    check_absent,
    choose_settings,
    find_replaced,
    plan_unit,
    read_existing,
)
from jetspec.cli.views import Document, make_console
from jetspec.command.inspected import Inspected
from jetspec.command.launch import find_model_cache
from jetspec.command.redact import describe_command, redact
from jetspec.command.rewrite import retune_command
from jetspec.config.edit import edit_config
from jetspec.config.load import parse_config, read_bytes, use_installed_files
from jetspec.config.model import Config
from jetspec.core.forecast import Forecast, forecast_run
from jetspec.core.ledger.conditions import JUDGING
from jetspec.core.rules.guards import Check, check_share
from jetspec.core.state.effects import CheckModels
from jetspec.core.state.model import State
from jetspec.core.state.observation import Done, Observation, Probed, UnitView
from jetspec.core.unit.gate import ASSUMED_MEASURE_SECONDS, estimate_start
from jetspec.core.unit.outage import describe_claimed, describe_missing
from jetspec.core.unit.tracking import track_world
from jetspec.daemon.config_reader import load_config, read_key
from jetspec.daemon.observer import Observer
from jetspec.daemon.state_file import open_store
from jetspec.host.engine import EngineError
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
        "words",
        nargs="*",
        metavar="FILE",
        help="the file to plan, else the one in use; or, after --, a `docker run` command",
    )
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    add_unit_arguments(parser)
    parser.set_defaults(unit_dir=None, dry_run=False)
    parser.epilog = (
        "With options of `jetspec init`, it shows what that would lead to. "
        "It exits 1 if the file would be refused or has been rejected."
    )


def run(args: argparse.Namespace) -> int:
    locations: Locations = args.locations
    config, new = _read_arguments(args)
    if new:
        state, (old, warnings) = State(), _find_old(new, locations.user)
        obs, reading = _look_ahead(locations, config, new, old)
    else:
        state, warnings = _load_state(locations)
        obs, reading = _look(locations, config)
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
    plan["new_unit"] = new and _describe_new_unit(new, old)
    if new and old:
        plan["restarts"] = {case: number + 1 for case, number in plan["restarts"].items()}
    if new:
        start = f"Stop {old.name}, and start" if old else "Start"
        plan["steps"].insert(0, f"{start} {new.path.name}.")
        plan["waits_for"] = [w for w in plan["waits_for"] if w["reason"] != Reason.NOT_SERVING]
    plan |= _estimate_times(state, config, plan)
    plan["outage"]["units"] = [] if new else Systemd(locations.user).list_dependents(state.unit)
    if args.json:
        print(json.dumps(plan, indent=2))
    else:
        show_plan(make_console(), plan)
    return int(forecast.outcome is not None and not forecast.outcome.as_asked)


def _read_arguments(args: argparse.Namespace) -> tuple[Config, NewUnit | None]:
    """Return the settings and the new unit that `jetspec init` would leave with these options."""
    path = installed = args.locations.config
    if len(args.words) == 1 and not re.match(r"-|.*\s(container )?run\s", args.words[0], re.S):
        path = Path(args.words.pop())
    data, config = read_existing(path)
    unit = args.unit or config.service.unit
    new = plan_unit(args, unit)
    if data is None and not (new or args.unit or args.enable):
        data = read_bytes(path)  # It says that there is no such file.
    inject = "auto" if new else config.service.inject
    before, settings, _ = choose_settings(data, config, unit, inject, args.enable)
    if new or args.unit or args.enable:
        config = parse_config(edit_config(before, settings), path)
    return use_installed_files(config, path, installed)[0], new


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


def _look(locations: Locations, config: Config) -> tuple[Observation, UnitReading]:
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
    return _observe(locations, config, reading), reading


def _find_old(new: NewUnit, user: bool) -> tuple[Inspected | None, list[Finding]]:
    """Return the container that the unit would replace, and why init would refuse, if it would."""
    try:
        check_absent(new)
        return find_replaced(new.launch, new.source, user), []
    except Refusal as refusal:
        return new.source, [refusal.finding]
    except EngineError as error:
        return new.source, [Finding(Reason.NOT_SERVING, str(error))]


def _look_ahead(
    locations: Locations, config: Config, new: NewUnit, old: Inspected | None
) -> tuple[Observation, UnitReading]:
    """Observe as if the new unit ran. The old container's server stands in for it."""
    view = UnitView(new.path.name, "up" if old else "stopped", "planned")
    reading = UnitReading(view, new.file.command, new.launch, warnings=tuple(new.warnings))
    return _observe(locations, config, reading), reading


def _observe(locations: Locations, config: Config, reading: UnitReading) -> Observation:
    obs, endpoint = Observer(locations).observe(
        reading, load_config(config, locations), read_key(config)
    )
    probe = probe_server(endpoint, generate=False, timeout=PROBE_SECONDS)
    # Asking for a generation would disturb a benchmark, so an answer has to do for "serving".
    probe = replace(probe, state="serving") if probe.state == "healthy" else probe
    return replace(obs, probed=Probed(obs.unit.invocation, probe))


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
    launch, reports = reading.launch, state.live.reports
    secrets, cache = launch.secrets, find_model_cache(launch)
    folder = launch.host_path(cache) or cache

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
                "size_bytes": (report := reports.get(option.model or "")) and report.size_bytes,
                "folder": folder if option.needs_fetch else None,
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
            "likely": _count_likely_restarts(obs.config, forecast),
            "at_most": forecast.restarts_at_most,
        },
        "waits_for": [*map(note, _list_holds(state, obs, forecast))],
        "warnings": [*map(note, (*warnings, *obs.catalogue.problems))],
    }


def _describe_new_unit(new: NewUnit, old: Inspected | None) -> Document:
    text = redact(new.file.text, new.launch.secrets)
    return {
        "path": str(new.path),
        "text": text,
        "changes": new.changes,
        "replaces": old and old.name,
    }


def _count_likely_restarts(config: Config, forecast: Forecast) -> int:
    """Add one restart for a search of the depth, and one for a choice of method."""
    searches = config.speculation.num_speculative_tokens == "auto"
    chooses = config.speculation.is_open and sum(not o.refusal for o, _ in forecast.options) > 1
    more = searches + chooses if config.speculation.enabled else 0
    return min(forecast.restarts_if_kept + more, forecast.restarts_at_most)


def _estimate_times(state: State, config: Config, plan: Document) -> Document:
    start, restarts = estimate_start(state.start_seconds) / 60, plan["restarts"]
    outage = {case: round(number * start, 1) for case, number in restarts.items()}
    # A start may take all the time that it is allowed, and then hang until its trial ends.
    limit = (config.service.start_timeout + config.service.trial_timeout) / 60
    outage["at_most"] = math.ceil(restarts["at_most"] * limit)
    # The server is measured before the first trial, and in each.
    taking_over = bool(plan["new_unit"] and plan["new_unit"]["replaces"])
    measurements = 0 if plan["outcome"] else restarts["likely"] - taking_over + 1
    whole = outage["likely"] + measurements * ASSUMED_MEASURE_SECONDS / 60
    return {
        "outage": {"minutes": outage, "timed": state.start_seconds is not None},
        "run": {"minutes": {"likely": round(whole, 1)}},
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
    if launch.deployment.runtime != "hidden" and not obs.config.memory.gpu_memory_utilization:
        shares = check_share(obs.device, launch.deployment)
        checks += [Check("share", "warn", finding, finding.message) for finding in shares]
    return checks


def _list_holds(state: State, obs: Observation, forecast: Forecast) -> list[Finding]:
    """List what would keep a run from starting now."""
    unit, holds = obs.unit.name, []
    if obs.config.paused:
        holds.append(Finding(Reason.PAUSED, "Nothing is changed for now.", "Set paused = false."))
    if obs.release is not None:
        holds.append(Finding(Reason.RELEASED, f"{unit} is released.", "Run `jetspec retry`."))
    if obs.unit.edited:
        message = f"{unit} was edited since vLLM started, and the edit may change this plan."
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
    if new := plan["new_unit"]:
        console.print(f"\ninit would write {new['path']}", style="bold")
        console.print(textwrap.indent(new["text"], "  "), *new["changes"], sep="\n", soft_wrap=True)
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
        console.print(_describe_times(plan["outage"], plan["run"]), soft_wrap=True)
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
    depth, size = option["num_speculative_tokens"], option["size_bytes"]
    words = [
        option["model"] and ascii(option["model"])[1:-1],
        "a search from " * (depth == "auto") + count(option["starts_at"] or depth, "token"),
        size and f"{size / 1e9:.1f} GB",
        option["download"] and f"downloaded first to {option['folder']}",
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
    text = "Restarts: {likely} likely, {at_most} at most; "
    text += "{if_kept} if {name} is kept at once, {if_rejected} if it fails and nothing follows."
    return text.format(name=name, **plan["restarts"])


def _describe_times(outage: Document, run: Document) -> str:
    down, whole = (count(math.ceil(each["minutes"]["likely"]), "minute") for each in (outage, run))
    basis = (
        "going by the last restart" if outage["timed"] else "a guess until a restart has been timed"
    )
    return (
        f"Outage: about {down}, {basis}. The time limits allow {outage['minutes']['at_most']} "
        f"minutes at most.\nWhole run: about {whole}, plus downloads and waiting.\n"
        f"Restarts with vLLM: {', '.join(outage['units']) or 'no other unit'}."
    )


def _show_note(console: Console, note: Document, style: str) -> None:
    console.print(Text.assemble((note["reason"], style), f": {_join(note)}"), soft_wrap=True)


def _join(note: Document) -> str:
    return "\n".join(filter(None, (note["message"], note["hint"])))
