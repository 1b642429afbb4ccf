"""The document that `jetspec plan --json` prints, for a person to read."""

import difflib
import math

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from jetspec.cli.views import Document
from jetspec.tuning import count

_STYLES = {"ok": "green", "try": "green", "warn": "yellow", "refuse": "red", "skip": "dim"}
_DIFF_STYLES = {"+": "green", "-": "red"}
_THRESHOLDS = (
    "\nA pass needs throughput {min_throughput_gain:+.0%} and TPOT -{min_tpot_drop:.0%} at "
    "concurrency 1, and no fall at concurrency {load_concurrency}. Under {disable_below:+.0%} "
    'fails, and on_marginal is "{on_marginal}".'
)

Row = tuple[str, str, str]


def show_plan(console: Console, plan: Document) -> None:
    device = plan["device"]
    about = (device["board"], device["l4t"] and f"L4T {device['l4t']}", device["power_mode"])
    console.print(f"Board  {', '.join(filter(None, about))}\nUnit   {plan['unit']}")
    supposing = ", if speculation.enabled were true" if plan["enabled"] is None else ""
    rules = [(r["result"] if r["judged"] else "skip", r["rule"], _join(r)) for r in plan["rules"]]
    _show_rows(console, f"Rules{supposing}", rules)
    _show_rows(console, f"Candidates in order{supposing}", [*map(_describe, plan["candidates"])])
    if plan["candidates"]:
        console.print(_THRESHOLDS.format(**plan["thresholds"]))
    _show_command(console, **plan["command"])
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


def _describe(option: Document) -> Row:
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
