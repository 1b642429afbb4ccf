"""The tier's report, as Markdown. It names no path, host or user, so it can be sent as it is."""

from jetspec import __version__
from tests.gpu.checks import name_start

_FIGURES = ("tok_s", "first_token_ms", "step_ms", "tokens_per_step")


def write_report(machine, records, checks, seconds):
    failed = [name for name in checks if not all(each.holds for each in checks[name])]
    outcome = f"FAILED: {', '.join(failed)}" if failed else f"All {len(checks)} cases passed"
    lines = [f"# jetspec {__version__}: the GPU tier", ""]
    lines += [f"{outcome}, in {seconds:.0f} s. The weights are synthetic.", ""]
    lines += [f"- {name}: {value}" for name, value in machine.items() if value is not None]
    lines += ["", *write_row("Case", "", "Check", heading=True)]
    for name in checks:
        for check in checks[name]:
            lines += write_row(name, "ok" if check.holds else "FAILED", check.text)
    heads = ("Start, s", "Compiling, s", "Traffic", "tok/s", "First token, ms", "Step, ms")
    lines += ["", "The plain client's timings:", ""]
    lines += write_row("Case", "Server", *heads, "Tokens a step", heading=True)
    for name, record in records.items():
        for start in record.get("starts", ()):
            server = name_start(start) + ("" if start["up"] else ", failed")
            cells = (name, server, start["seconds"], start["compile_seconds"])
            for traffic, timing in (start["timings"] or {"": {}}).items():
                lines += write_row(*cells, traffic, *(timing.get(each, "") for each in _FIGURES))
    return "\n".join(lines) + "\n"


def write_row(*cells, heading=False):
    rows = [cells, ["---"] * len(cells)] if heading else [cells]
    return [f"| {' | '.join(map(str, row))} |" for row in rows]
