"""`jetspec bench`: measure a running server, and compare it with an earlier measurement."""

import argparse
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as ProgressBar
from rich.table import Table

from jetspec.bench.document import BenchDocument, format_document, read_document
from jetspec.bench.job import MeasureJob, MeasureResult, Progress
from jetspec.bench.measure import measure
from jetspec.cli.views import make_console
from jetspec.command.launch import Launch
from jetspec.config.load import read_api_key, read_config
from jetspec.config.model import Config
from jetspec.config.prompts import read_prompts
from jetspec.core.facts import ServerFacts
from jetspec.core.verdict.judge import judge_as_measured, judge_speculation
from jetspec.core.verdict.machine import Side
from jetspec.core.verdict.measurement import Measurement, RunSummary
from jetspec.core.verdict.result import Interval, Verification, format_change
from jetspec.host.locations import Locations
from jetspec.host.systemd.manager import SystemdError
from jetspec.host.systemd.survey import Survey
from jetspec.reasons import Finding, Reason, Refusal
from jetspec.server.client import Endpoint
from jetspec.server.probe import probe_server

ROWS = {
    "throughput_tok_s": "throughput, tok/s",
    "tpot_ms_p50": "TPOT p50, ms",
    "ttft_ms_p50": "TTFT p50, ms",
    "ttft_ms_p99": "TTFT p99, ms",
    "itl_ms_p50": "ITL p50, ms",
    "itl_ms_p99": "ITL p99, ms",
    "e2e_latency_ms_p50": "latency p50, ms",
}
STYLES = {"pass": "bold green", "marginal": "bold yellow", "fail": "bold red"}

Settings = TypeVar("Settings", bound=BaseModel)

KEY_HINT = "Give its key with --api-key-file or VLLM_API_KEY."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", help="the server (default: service.url, else the unit's, else port 8000 here)")
    add("--api-key-file", metavar="FILE", help="its key (default: the service's, or VLLM_API_KEY)")
    add("--prompts", metavar="FILE", help="your own prompts (default: the config's, or built in)")
    add("--output-tokens", metavar="N", type=int, help="the most tokens in an answer")
    add("--concurrency", metavar="N", type=int, help="also measure N streams, 3 or more")
    add("--tools", action="store_true", help="check tool calls too")
    add("--compare", metavar="OLD.json", type=Path, help="judge against a saved --json")
    add("--full", action="store_true", help="with --compare, do not stop early")
    add("--json", action="store_true", help="print JSON, with NVIDIA's field names")


def run(args: argparse.Namespace) -> int:
    config = args.locations.config
    is_named = getattr(args, "config", None) is not None
    config = read_config(config) if is_named or config.exists() else Config()
    old = read_document(args.compare) if args.compare else None
    job = _write_job(args, config, old.baseline if old else None)
    facts = _fetch_facts(job.endpoint)
    result = _measure_with_progress(job)
    if result.measurement is None:
        problem = result.problem or Finding(Reason.BENCHMARK_FAILED, "nothing was measured")
        raise Refusal(problem.reason, f"The benchmark failed: {problem.message}.", problem.hint)
    document = _write_document(facts, result.measurement, old, job)
    if args.json:
        print(format_document(document))
    else:
        _print_document(make_console(), document)
    kept = ("pass", "marginal") if job.verify.on_marginal == "keep" else ("pass",)
    return int(document.verification is not None and document.verification.verdict not in kept)


def _write_job(args: argparse.Namespace, config: Config, old: Measurement | None) -> MeasureJob:
    """Build the job. With a baseline it does the same work, whatever the file says today."""
    workload, verify = config.workload, config.verify
    if old is not None:
        levels = [run.concurrency for run in old.runs]
        load = verify.load_concurrency if verify.load_concurrency in levels else levels[-1]
        verify = _override(verify, load_concurrency=load if load > 1 else None)
        other = next((level for level in levels[1:] if level != load), 1)
        workload = _override(workload, concurrency=other, output_tokens=old.output_tokens or None)
    workload = _override(workload, concurrency=args.concurrency, output_tokens=args.output_tokens)
    path = args.prompts or workload.prompts
    prompts = read_prompts(path).prompts if path else None
    if old and not any(each.sampled for each in old.answers):
        workload = _override(workload, request={"temperature": 0, **workload.request})
    if old and prompts and not old.has_fields:
        prompts = tuple(replace(prompt, request={}) for prompt in prompts)
    launch = Launch() if args.url else _read_launch(args.locations, config)
    had_tools = any(each.probe == "tool" for each in (old.answers if old else ()))
    return MeasureJob(
        endpoint=_find_endpoint(args, config, launch),
        workload=workload,
        verify=verify,
        prompts=prompts,
        sysroot=str(args.locations.sysroot),
        tools=args.tools or had_tools or launch.deployment.tools,
        baseline=old if old and old.levels else None,
        full=args.full,
    )


def _override(table: Settings, **changes: Any) -> Settings:
    given = {key: value for key, value in changes.items() if value is not None}
    try:
        return table.model_validate({**table.model_dump(exclude_none=True), **given})
    except ValidationError as error:
        first = error.errors()[0]
        key = str(first["loc"][0])
        cause = first["msg"].removeprefix("Value error, ")
        message = f"--{key.replace('_', '-')} cannot be {given.get(key)!r}."
        hint = getattr(first.get("ctx", {}).get("error"), "hint", None) or cause
        raise Refusal(Reason.INVALID_CONFIG, message, hint) from error


def _read_launch(locations: Locations, config: Config) -> Launch:
    """Return what the unit says of its server, where there is a systemd and such a unit."""
    try:
        survey = Survey(locations, config.service.unit)
        return survey.look(config.service.inject).launch
    except (SystemdError, OSError):
        return Launch()


def _find_endpoint(args: argparse.Namespace, config: Config, launch: Launch) -> Endpoint:
    configured = config.service.url or launch.url
    url = _override(config.service, url=args.url).url or configured
    # The configured key is for the configured server alone.
    key_file = args.api_key_file or (config.service.api_key_file if url == configured else None)
    key = read_api_key(key_file) if key_file else launch.api_key or os.environ.get("VLLM_API_KEY")
    return Endpoint(url, key)


def _fetch_facts(endpoint: Endpoint) -> ServerFacts:
    probe = probe_server(endpoint, generate=False, timeout=10)
    if probe.state == "asleep":
        raise Refusal(Reason.ASLEEP, f"The vLLM at {endpoint.url} is asleep.", "Wake it first.")
    if probe.facts is not None:
        return probe.facts
    if probe.state == "refused":
        raise Refusal(Reason.BENCHMARK_FAILED, f"At {endpoint.url}, {probe.detail}.", KEY_HINT)
    message = f"No vLLM is serving at {endpoint.url}: {probe.detail}."
    raise Refusal(Reason.NOT_SERVING, message, "Start it, or name another with --url.")


def _measure_with_progress(job: MeasureJob) -> MeasureResult:
    console = Console(stderr=True, highlight=False, markup=False)
    columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn())
    bar = ProgressBar(
        *columns,
        TimeElapsedColumn(),
        console=console,
        transient=True,
        # Drawing takes time from the timing, so only between requests.
        auto_refresh=False,
        disable=not console.is_terminal,
    )
    task, shown = bar.add_task("starting"), ""

    def tell(progress: Progress) -> None:
        nonlocal shown
        step = progress.step
        bar.update(
            task, description=step, completed=progress.done, total=progress.total, refresh=True
        )
        if step != shown and not console.is_terminal:
            console.print(step)
        shown = step

    with bar:
        return measure(job, tell)


def _write_document(
    facts: ServerFacts, measurement: Measurement, old: BenchDocument | None, job: MeasureJob
) -> BenchDocument:
    acceptance = measurement.acceptance
    document = BenchDocument(
        runs=measurement.runs,
        model=facts.model,
        vllm_version=facts.version,
        speculating=facts.speculating,
        acceptance_rate=round(acceptance.acceptance_rate, 4) if acceptance else None,
        warnings=measurement.warnings,
        measurement=measurement,
    )
    if old is None:
        return document
    if job.baseline and old.speculating is False and facts.speculating:
        sides = Side((job.baseline,)), Side((measurement,), "any method")
        verification = judge_speculation(*sides, job.verify)
    else:
        verification = judge_as_measured(old.baseline, measurement, job.verify)
    warnings = list(verification.warnings)
    if old.model not in (None, facts.model):
        message = f"The baseline is of another model, {old.model}."
        warnings.append(Finding(Reason.STALE_VERDICT, message))
    if job.baseline is None:
        message = "The baseline has summaries only, so noise and answers could not be judged."
        warnings.append(Finding(Reason.UNSTEADY, message, "Save it with `jetspec bench --json`."))
    return replace(document, verification=verification, warnings=tuple(warnings))


def _print_document(console: Console, document: BenchDocument) -> None:
    state = {True: ", speculating", False: ", not speculating", None: ""}[document.speculating]
    version = f" on vLLM {document.vllm_version}" if document.vllm_version else ""
    console.print(f"{document.model}{version}{state}", style="bold")
    verification = document.verification
    console.print(_tabulate(verification.baseline.runs if verification else (), document.runs))
    if document.acceptance_rate is not None:
        console.print(f"Acceptance: {document.acceptance_rate:.2f}")
    if verification:
        _print_verdict(console, verification)
    for warning in document.warnings:
        console.print(f"Warning: {warning.message} {warning.hint or ''}".strip(), style="yellow")


def _tabulate(before: tuple[RunSummary, ...], after: tuple[RunSummary, ...]) -> Table:
    table = Table("", box=box.SIMPLE_HEAD)
    earlier = {run.concurrency: run for run in before}
    for run in after:
        table.add_column(f"concurrency {run.concurrency}", justify="right")

    def write_cell(run: RunSummary, field: str) -> str:
        sides = (earlier.get(run.concurrency), run)
        return " -> ".join(f"{getattr(side, field):.1f}" for side in sides if side)

    for field, label in ROWS.items():
        table.add_row(label, *(write_cell(run, field) for run in after))
    return table


def _print_verdict(console: Console, result: Verification) -> None:
    figures = [
        ("Throughput gain", result.throughput_gain, result.throughput_gain_interval),
        ("TPOT drop", result.tpot_drop, result.tpot_drop_interval),
    ]
    intervals = {result.load_throughput_gain: result.load_throughput_gain_interval}
    for level, gain in result.gain_per_concurrency.items():
        figures.append((f"At concurrency {level}", gain, intervals.get(gain)))
    for label, value, interval in figures:
        console.print(f"{label}: {format_change(value or 0.0)}{_format_interval(interval)}")
    if len(result.gain_per_kind) > 1:
        gains = (f"{kind} {format_change(gain)}" for kind, gain in result.gain_per_kind.items())
        console.print(f"By kind: {', '.join(gains)}")
    if result.agreement is not None:
        console.print(f"Identical answers: {result.agreement:.0%}")
    finding = result.finding
    line = f"\nVerdict: {result.verdict} ({finding.reason.value}): {finding.message}."
    console.print(line, style=STYLES[result.verdict])
    if finding.hint:
        console.print(finding.hint)


def _format_interval(interval: Interval | None) -> str:
    if interval is None:
        return ""
    return f" (95% interval {format_change(interval.low)} to {format_change(interval.high)})"
