"""`jetspec history`: the latest runs and events, or one run candidate by candidate."""

import argparse
import json

from rich import box
from rich.console import Console
from rich.table import Table

from jetspec.cli.views import Document, describe_changes, describe_tuning, format_gain, make_console
from jetspec.host.history import read_events, read_records
from jetspec.reasons import Reason, Refusal
from jetspec.report.document import RunRecord
from jetspec.tuning import Tuning, count

_BAR_WIDTH = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", nargs="?", type=int, metavar="RUN", help="a run's number")
    parser.add_argument("--json", action="store_true", help="print the records as JSON")


def run(args: argparse.Namespace) -> int:
    records = read_records(args.locations.history_dir)
    events = read_events(args.locations.events)
    for record in records:
        own = [event for event in events if event.run == record["id"]]
        record["outage_seconds"] = round(sum(event.seconds for event in own), 1)
        record["events"] = [event.model_dump(exclude={"command", "invocation"}) for event in own]
    chosen = next((record for record in records if record["id"] == args.run), None)
    if args.run is not None and chosen is None:
        message = f"There is no record of run {args.run}."
        raise Refusal(Reason.INVALID_CONFIG, message, "`jetspec history` lists those kept.")
    if args.json:
        print(json.dumps(chosen or records, indent=2))
    elif chosen:
        # The model fills in the fields that a record may leave out.
        _show_run(make_console(), chosen | RunRecord(**chosen).model_dump(mode="json"))
    elif records:
        _show_runs(make_console(), records)
    else:
        print("No run has been recorded yet.")
    return 0


def _show_runs(console: Console, records: list[Document]) -> None:
    headings = ("run", "UTC", "restarts", "outage", "reason", "")
    table = Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False)
    for column in table.columns[:-1]:
        column.no_wrap = True
    for record in records:
        unfinished = "Under way." if record is records[-1] else "Superseded."
        outcome = record["outcome"] or {"reason": "-", "message": unfinished}
        cause, seconds = describe_changes(record), record["outage_seconds"]
        table.add_row(
            str(record["id"]),
            _format_minute(record["started_at"]),
            str(record["restarts"]),
            f"{seconds:.0f} s" if seconds else "-",
            outcome["reason"],
            f"Cause: {cause}. {outcome['message']}" if cause else outcome["message"],
        )
        for event in record["events"]:
            if event["kind"] != "outage":
                when = _format_minute(event["at"])
                table.add_row("", when, "", "", event["reason"], _describe_event(event))
    console.print(table)


def _format_minute(time: str) -> str:
    return time[:16].replace("T", " ")


def _describe_event(event: Document) -> str:
    repeats = f" ({count(event['count'], 'time')} within an hour)" if event["count"] > 1 else ""
    return f"{event['message']}{repeats}"


def _show_run(console: Console, record: Document) -> None:
    outcome = record["outcome"]
    console.print(
        f"Run {record['id']} of {record['unit']} ({record['model']}), started "
        f"{record['started_at']}; restarts: {record['restarts']}"
    )
    if changes := describe_changes(record):
        console.print(f"Cause: {changes}.")
    if outcome:
        console.print(f"{outcome['reason']}: {outcome['message']}")
    for event in record["events"]:
        console.print(f"{_format_minute(event['at'])} {event['reason']}: {_describe_event(event)}")
    if measurements := record["measurements"]:
        console.print(_tabulate_measurements(measurements))
    if len(record["attempts"]) > 1:
        console.print(_tabulate_attempts(record["attempts"]))
    for number, attempt in enumerate(record["attempts"], 1):
        result = attempt["verification"] or {}
        source = " (remembered from an earlier run)" if attempt["recalled"] else ""
        console.print(f"\n{number}. {describe_tuning(attempt)}{source}", style="bold")
        console.print(f"   {attempt['reason']}: {attempt['message']}")
        if result:
            predicted, measured = attempt["predicted_throughput_gain"], result["throughput_gain"]
            console.print(
                f"   predicted {format_gain(predicted)}, measured {format_gain(measured)}"
            )
        block = "█" if console.encoding.startswith("utf") else "#"
        for position, rate in enumerate(result.get("acceptance_per_position", ()), 1):
            bar = (block * round(rate * _BAR_WIDTH)).ljust(_BAR_WIDTH)
            console.print(f"   token {position:>2} {bar} {rate:.2f}")


def _tabulate_attempts(attempts: list[Document]) -> Table:
    headings = ("tried", "method", "depth", "predicted", "measured", "reason", "")
    table = Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False)
    gains = [(each["verification"] or {}).get("throughput_gain") for each in attempts]
    passed = [g for g, each in zip(gains, attempts, strict=True) if each["reason"] == "Passed"]
    best = max((gain for gain in passed if gain is not None), default=None)
    for number, (attempt, gain) in enumerate(zip(attempts, gains, strict=True), 1):
        tuning = Tuning(attempt["speculative_config"])
        table.add_row(
            str(number),
            str(tuning.method or "-"),
            str(tuning.depth or "-"),
            format_gain(attempt["predicted_throughput_gain"]),
            format_gain(gain),
            attempt["reason"],
            "fastest" if best is not None and gain == best else "",
        )
    return table


def _tabulate_measurements(measurements: list[Document]) -> Table:
    headings = ("measured", "command", "tok/s", "TTFT ms", "tokens a step")
    table = Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False)
    for each in measurements:
        alone, tokens = each["runs"][0], each["tokens_per_step"]
        figures = (f"{alone[key]:.1f}" for key in ("throughput_tok_s", "ttft_ms_p50"))
        table.add_row(
            each["role"], describe_tuning(each), *figures, f"{tokens:.2f}" if tokens else "-"
        )
    return table
