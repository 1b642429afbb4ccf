"""`jetspec bench` for a person to read."""

from rich import box
from rich.console import Console
from rich.table import Table

from jetspec.bench.document import BenchDocument
from jetspec.core.verdict.judge import format_change
from jetspec.core.verdict.measurement import RunSummary
from jetspec.core.verdict.result import Interval, Verification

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


def print_document(console: Console, document: BenchDocument) -> None:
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
