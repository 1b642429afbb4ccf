"""What must come of each case. Pure functions of the cases' records, so that CI can replay them."""

from collections import defaultdict
from statistics import mean
from typing import NamedTuple

from jetspec.config.model import Verify
from jetspec.tuning import Tuning

TOLERANCE = 0.10
"""Between a gain that jetspec reports and the plain client's."""

SEARCH_TOLERANCE = 0.05


class Check(NamedTuple):
    holds: bool
    text: str
    is_timed: bool = False
    """It compares two timings, so other load on the machine can break it."""


def check_case(name, records):
    """Return a case's checks, given every record by its case's name."""
    record = records[name]
    if not record.get("finished"):
        return [Check(False, record.get("error", "It did not finish."))]
    checks = [Check(True, "Every server started and answered.")]
    if name == "search":
        checks = check_search(record, [records[e] for e in records if e.startswith("sweep")])
    elif name in _CHECKS:
        checks = _CHECKS[name](record)
    return list(checks)


def check_head(record):
    status = record["statuses"]["verdict"]
    yield from expect_end(record, "Passed", "eagle3")
    yield expect("Restarts", status["run"]["restarts"], 1)
    warnings = [each["reason"] for each in status["warnings"]]
    yield Check("Unsteady" not in warnings, f"No Unsteady among the warnings {warnings}", True)
    yield from compare_gains(record)
    live = record["statuses"]["live"]["live"] or {}
    client = find_gain(record, record["starts"][-1], "live")
    yield compare("Live gain", live.get("gain"), None, client)


def check_loser(record):
    yield from expect_end(record, "NoGain", None)
    yield from compare_gains(record)


def check_search(record, sweeps):
    yield from expect_end(record, "Passed", "eagle3")
    yield from compare_gains(record)
    if not sweeps or not all(each.get("finished") for each in sweeps):
        yield Check(False, "The sweep did not finish.")
        return
    timed = defaultdict(list)
    for start in (start for each in (record, *sweeps) for start in each["starts"]):
        if start["timings"]:
            timed[name_start(start)].append(start["timings"]["workload"]["tok_s"])
    kept, best = name_start(record["starts"][-1]), max(timed, key=lambda name: mean(timed[name]))
    ratio = mean(timed[kept]) / mean(timed[best])
    text = f"{kept} has {ratio:.1%} of the speed of the best, {best}"
    yield Check(ratio >= 1 - SEARCH_TOLERANCE, text, True)


def check_like_clients(record):
    """Whether a head pays here depends on the GPU, so the plain client says what is right."""
    tried = next(start for start in record["starts"] if start["speculative"] and start["up"])
    gain, needed = find_gain(record, tried), Verify().min_throughput_gain
    is_kept = record["starts"][-1]["speculative"] is not None
    reason = record["statuses"]["verdict"]["reason"]
    is_right = is_kept == (gain >= needed) or abs(gain - needed) <= TOLERANCE
    text = f"{reason}, where the client gains {gain:+.0%} and {needed:+.0%} is needed"
    yield Check(is_right and reason in ("Passed", "Marginal", "NoGain"), text, True)
    yield expect("Serving", record["serving"], True)
    yield from compare_gains(record)


def check_traffic(record):
    yield from expect_end(record, "Passed", "eagle3")
    verification = record["statuses"]["verdict"]["verification"] or {}
    yield expect("Timed by", verification.get("source"), "traffic")
    yield from compare_gains(record)


def check_regression(record):
    yield expect("While clients copy", record["statuses"]["verdict"]["reason"], "Passed")
    yield from compare_gains(record)
    yield from expect_end(record, "Regressed", None, "end")
    gain = find_gain(record, record["starts"][1], "fresh")
    yield Check(gain < 0, f"Once they stop, ngram costs the client {-gain:.0%}", True)


def check_memory(record):
    attempts = record["runs"][0]["attempts"]
    yield expect("The first attempt", attempts[0]["reason"], "OutOfMemory")
    failed, last = record["starts"][1], record["starts"][-1]
    text = f"The share fell from {failed['share']} to {last['share']}"
    yield Check(not failed["up"] and last["share"] < failed["share"], text)
    yield from expect_end(record, "Passed", "eagle3")
    yield expect("Restarts", record["statuses"]["verdict"]["run"]["restarts"], 2)
    yield from compare_gains(record)


def expect(name, found, wanted):
    return Check(found == wanted, f"{name}: {found}" + f", not {wanted}" * (found != wanted))


def expect_end(record, reason, method, status="verdict"):
    yield expect("Outcome", record["statuses"][status]["reason"], reason)
    running = Tuning(record["starts"][-1]["speculative"]).method or "no speculation"
    yield expect("Serving", record["serving"] and running, method or "no speculation")


def compare_gains(record):
    """Compare the gain of each command that jetspec measured with the plain client's."""
    attempts = [each for each in record["runs"][-1]["attempts"] if each["verification"]]
    if not attempts:
        yield Check(False, "jetspec reported no gain.")
    for attempt in attempts:
        figures, config = attempt["verification"], attempt["speculative_config"]
        start = next(e for e in record["starts"] if e["speculative"] == config and e["up"])
        gain, interval = figures["throughput_gain"], figures["throughput_gain_interval"]
        yield compare(name_start(start), gain, interval, find_gain(record, start))


def compare(name, gain, interval, client):
    if gain is None:
        return Check(False, f"{name}: jetspec gave no figure; the client {client:+.0%}")
    low, high = interval or (gain, gain)
    reported = f"{gain:+.0%}" + (f" ({low:+.0%} to {high:+.0%})" if interval else "")
    agrees = abs(gain - client) <= TOLERANCE or low <= client <= high
    return Check(agrees, f"{name}: jetspec {reported}, the client {client:+.0%}", True)


def find_gain(record, start, traffic="workload"):
    """Return the plain client's gain on one server over the case's first, which is plain."""
    plain = record["starts"][0]
    return start["timings"][traffic]["tok_s"] / plain["timings"][traffic]["tok_s"] - 1


def name_start(start):
    return Tuning(start["speculative"]).describe()


_CHECKS = {
    "head": check_head,
    "loser": check_loser,
    "shared-prompt": check_like_clients,
    "long-context": check_like_clients,
    "traffic": check_traffic,
    "regression": check_regression,
    "memory": check_memory,
}
