"""`jetspec plan`: what the file would do to the unit. It changes nothing, and fetches nothing."""

import argparse
import errno
import json
import math
import os
import re
from dataclasses import asdict, replace
from pathlib import Path

from jetspec.cli.init_unit import (
    NewUnit,
    add_unit_arguments,
    check_absent,
    choose_settings,
    find_replaced,
    plan_unit,
    read_existing,
)
from jetspec.cli.plan_view import show_plan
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
from jetspec.tuning import Tuning

PROBE_SECONDS = 10.0
_THRESHOLDS = {name.removeprefix("verify.") for name in JUDGING} | {"load_concurrency"}

_UNMEASURED = Check("bottleneck", "ok", None, "Judged once the baseline has been measured.", False)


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
