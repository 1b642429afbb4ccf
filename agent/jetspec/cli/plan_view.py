"""The document of `jetspec plan --json`, printed for a person to read."""

import difflib
import math
import textwrap

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from jetspec.cli.views import Document
from jetspec.tuning import count

_STYLES = {"ok": "green", "try": "green", "warn": "yellow", "refuse": "red", "skip": "dim"}
_DIFF_STYLES = {"+": "green", "-": "red"}
_PASS_RULE = (
    "\nA pass needs throughput {min_throughput_gain:+.0%} and TPOT -{min_tpot_drop:.0%} at "
    "concurrency 1, and no fall at concurrency {load_concurrency}. Under {disable_below:+.0%} "
    'fails, and on_marginal is "{on_marginal}".'
)
Row = tuple[str, str, str]


def show_plan(console: Console, plan: Document) -> None:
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
