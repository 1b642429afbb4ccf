"""The status and its figures, for a person to read."""

import json
import sys
import time
from typing import IO, Any, cast

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from jetspec.tuning import Tuning

Document = dict[str, Any]

PIPED_WIDTH = 4000

_COLOURS = ("green", "yellow", "red")
_CHANGES = {
    "retry": "`jetspec retry` was run",
    "command": "the unit's command, or a variable or file that it reads, changed",
    "unit_files": "the unit's files changed",
    "endpoint": "the server's address or key changed",
    "settings": "a setting or the unit changed while jetspec was being upgraded",
    "workload.prompts": "the prompts changed",
    "workload.prompts.fields": "the prompts' request fields changed",
    "shared_failure": "vLLM failed without the kept change too, so the change was not the cause",
    "drop_in": "vLLM was started while jetspec's drop-in was missing",
    "manageable": "whether the unit can be managed changed",
}
_FIGURES = {"throughput_tok_s": "tok/s", "tpot_ms_p50": "TPOT p50 ms", "ttft_ms_p50": "TTFT p50 ms"}


class _Unpadded:
    """A file that strips the spaces with which rich pads each line."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file

    def write(self, text: str) -> int:
        return self._file.write("\n".join(map(str.rstrip, text.split("\n"))))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


def make_console() -> Console:
    """Return a console with no markup, since messages quote brackets from files and logs."""
    if sys.stdout.isatty():
        return Console(markup=False, highlight=False, emoji=False)
    # A program, or a log, wants each message on one line.
    file = cast(IO[str], _Unpadded(sys.stdout))
    return Console(file=file, width=PIPED_WIDTH, markup=False, highlight=False, emoji=False)


def describe_tuning(part: Document) -> str:
    speculative, share = part["speculative_config"], part["gpu_memory_utilization"]
    tuning = Tuning(speculative)
    words = [tuning.describe(), tuning.model, share and f"memory {share * 100:g}%"]
    if tuning.most_batch:
        words.insert(1, "small batches only")
    return ", ".join(filter(None, words))


def format_gain(gain: float | None) -> str:
    return "-" if gain is None else f"{round(gain * 100):+d}%"


def describe_changes(run: Document) -> str:
    """Say why a run began; empty for a first run."""
    return "; ".join(map(_describe_change, run.get("changes", ())))


def _describe_change(change: Document) -> str:
    name, values = change["name"], (change["before"], change["after"])
    if name in _CHANGES:
        return _CHANGES[name]
    if values == (None, None):
        return f"{name} changed"
    before, after = ("unset" if each is None else json.dumps(each) for each in values)
    return f"{name} changed from {before} to {after}"


def describe_live(live: Document) -> str:
    since = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(live["since_unix"]))
    parts = [f"requests {live['requests']:,} and tokens {live['tokens']:,} since {since}"]
    wordings = {
        "tpot_ms": "TPOT {:.1f} ms",
        "acceptance_rate": "acceptance {:.2f}",
        "tokens_per_step": "{:.2f} tokens a step",
        "gain": "throughput {:+.0%}",
        "seconds_saved": "{:,.0f} s saved",
    }
    parts += [text.format(live[key]) for key, text in wordings.items() if live[key] is not None]
    return ", ".join(parts)


def describe_progress(progress: Document) -> str:
    words = [progress["step"]]
    if progress["total"]:
        words.append(f"{progress['done']:,} of {progress['total']:,}")
    if (left := progress["seconds_left"]) is not None:
        words.append(f"about {round(left / 60)} min left" if left >= 90 else f"about {left} s left")
    return ", ".join(words)


def show_headline(console: Console, status: Document) -> None:
    console.print(
        Text.assemble(
            (status["reason"], f"bold {_COLOURS[status['health']]}"), f": {status['message']}"
        )
    )
    if status["hint"]:
        console.print(status["hint"])


def show_status(console: Console, status: Document) -> None:
    show_headline(console, status)
    service, device = status["service"], status["device"]
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="dim")
    facts.add_column(overflow="fold")
    facts.add_row(
        "phase", f"{status['phase']}, health {status['health']}, at {status['updated_at']}"
    )
    version = service["vllm_version"] and f"vLLM {service['vllm_version']}"
    facts.add_row("service", ", ".join(filter(None, (service["unit"], service["model"], version))))
    facts.add_row("running", describe_tuning(service) if status["serving"] else "not serving")
    memory = device["memory_available_gib"]
    about = (device["board"], device["l4t"], device["power_mode"], memory and f"{memory} GiB free")
    facts.add_row("board", ", ".join(filter(None, about)))
    if progress := status["progress"]:
        facts.add_row("progress", describe_progress(progress))
        if trial := progress["trial"]:
            gain = trial["predicted_throughput_gain"]
            guess = "" if gain is None else f", predicted {format_gain(gain)}"
            facts.add_row("on trial", describe_tuning(trial) + guess)
    if run := status["run"]:
        used = run["restarts"] + run["inherited_restarts"]
        facts.add_row("run", f"{run['id']}: {used} of {run['max_restarts']} restarts")
        if changes := describe_changes(run):
            facts.add_row("cause", changes)
    if live := status["live"]:
        facts.add_row("live", describe_live(live))
    for warning in status["warnings"]:
        text = f"{warning['reason']}: {warning['message']} {warning['hint'] or ''}"
        facts.add_row(Text("warning", "yellow"), text.strip())
    console.print()
    console.print(facts)
    if status["verification"]:
        show_verification(console, status["verification"])
    elif baseline := status["baseline"]:
        _show_baseline(console, baseline)


def _show_baseline(console: Console, baseline: Document) -> None:
    table = Table("no speculation", box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column("measured", justify="right")
    for run in baseline["runs"]:
        for key, name in _FIGURES.items():
            table.add_row(f"{name}, concurrency {run['concurrency']}", f"{run[key]:.1f}")
    console.print(table)


def _find_change(result: Document, run: Document, key: str, old: float | None) -> float | None:
    """Return a row's change: the verdict's own figure if it has one, else the raw ratio."""
    drop = result["tpot_drop"]
    judged = {
        "throughput_tok_s": result["throughput_gain"],
        "tpot_ms_p50": None if drop is None else -drop,
    }
    if run["concurrency"] != 1:
        judged = {"throughput_tok_s": result["gain_per_concurrency"].get(str(run["concurrency"]))}
    figure: float | None = judged.get(key)
    # Raw figures are no change of the command's if the machine, or the requests, changed too.
    unlike = result["machine_change"] is not None or result["source"] == "traffic"
    if figure is not None or not old or unlike:
        return figure
    return float(run[key] / old - 1)


def show_verification(console: Console, result: Document) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column(describe_tuning(result), overflow="fold")
    for heading in ("before", "after", "change"):
        table.add_column(heading, justify="right")
    before = {run["concurrency"]: run for run in result["baseline"]["runs"]}
    for run in result["candidate"]["runs"]:
        for key, name in _FIGURES.items():
            old = before.get(run["concurrency"], {}).get(key)
            is_live = run["concurrency"] == 1 and result["source"] == "traffic"
            label = f"{name}, " + (
                "live traffic" if is_live else f"concurrency {run['concurrency']}"
            )
            change = format_gain(_find_change(result, run, key, old))
            table.add_row(label, f"{old:.1f}" if old else "-", f"{run[key]:.1f}", change)
    old, new = (result[side]["kv_cache_tokens"] for side in ("baseline", "candidate"))
    if old and new:
        table.add_row("KV cache, tokens", f"{old:,}", f"{new:,}", format_gain(new / old - 1))
    if result["acceptance_rate"] is not None:
        table.add_row("acceptance", "", f"{result['acceptance_rate']:.2f}", "")
    console.print(table)
    if incumbent := result["incumbent"]:
        name = Tuning(incumbent["speculative_config"]).describe()
        console.print(
            f"Against {name}, which ran before at {incumbent['throughput_tok_s']:.1f} tok/s: "
            f"{format_gain(incumbent['throughput_gain'])}."
        )
    if len(kinds := result["gain_per_kind"]) > 1:
        console.print("By kind: " + ", ".join(f"{k} {format_gain(v)}" for k, v in kinds.items()))
    if result["close"]:
        console.print("It was close: the intervals allow another verdict.")
