"""Planned outages stay inside `restart_window`."""

from jetspec.config.model import Service
from jetspec.core.ledger.entries import Candidate, Ledger
from jetspec.reasons import Finding, Reason
from jetspec.tuning import count

ASSUMED_START_SECONDS = 480.0
ASSUMED_MEASURE_SECONDS = 600.0
DAY_MINUTES = 24 * 60


def estimate_start(start_seconds: float | None) -> float:
    return start_seconds or ASSUMED_START_SECONDS


def estimate_trial(candidate: Candidate, ledger: Ledger, start_seconds: float | None) -> float:
    """Seconds until the service is back, should the candidate be rejected."""
    baselines = [e.measurement for e in ledger if e.candidate.purpose == "baseline"]
    measure = next((each.seconds for each in reversed(baselines) if each), ASSUMED_MEASURE_SECONDS)
    measurements = 2 if candidate.purpose == "baseline" else 1
    return 2 * estimate_start(start_seconds) + measure * measurements


def check_window(service: Service, minute_of_day: float, seconds: float) -> Finding | None:
    """Why work that takes this long may not begin now."""
    if service.window_minutes is None:
        return None
    opens, closes = service.window_minutes
    length = (closes - opens) % DAY_MINUTES or DAY_MINUTES
    elapsed, needed = (minute_of_day - opens) % DAY_MINUTES, seconds / 60
    if elapsed + needed <= length:
        return None
    minutes = count(max(round(needed), 1), "minute")
    message = f"The next step needs about {minutes} inside {service.restart_window}"
    if needed > length:
        return Finding(
            Reason.OUTSIDE_WINDOW,
            f"{message}, which is only {count(length, 'minute')} long.",
            "Widen service.restart_window.",
        )
    return Finding(Reason.OUTSIDE_WINDOW, f"{message}, and waits for it to open.")
