"""What state the server is in. This is the one place that decides it, from all the evidence.

    stopped   Someone stopped the unit.
    starting  It has not generated yet.
    serving   It generates.
    busy      It has no room for a probe, and makes tokens for others.
    refusing  It turns the probe down, as for a wrong key. A restart would not help.
    asleep    It was put to sleep or paused, and holds requests until it is woken.
    foreign   Another program answers on its port.
    hung      It answers /health, and makes no token for anyone.
    dead      Its process has ended, or it does not answer.

Only the last two are ever held against a command.
"""

from dataclasses import replace

from jetspec.core.facts import Probe
from jetspec.core.state.model import Condition, Health
from jetspec.core.state.observation import UnitView


def find_condition(health: Health, unit: UnitView) -> Condition:
    if unit.state == "up":
        return health.condition
    if unit.state in ("stopping", "launching"):
        return "starting"
    return "dead" if unit.state == "dead" else "stopped"


def add_probe(health: Health, probe: Probe, now: float, patience: float) -> Health:
    """`patience` is how long a server with no room for a probe may go without a token."""
    facts, known = probe.facts, health.facts
    moved = facts is not None and (known is None or facts.tokens != known.tokens)
    health = replace(
        health,
        probed_at=now,
        facts=facts or known,
        moved_at=now if moved else health.moved_at,
        generated_at=health.generated_at if probe.state == "healthy" else now,
    )
    condition = _judge(health, probe, working=now - health.moved_at < patience)
    if condition is None:
        return health
    # Misses at a port that is not open yet do not count toward a hang.
    afresh = health.ready_at is None and condition != health.condition
    misses = (1 if afresh else health.misses + 1) if condition in ("hung", "dead") else 0
    health = replace(health, condition=condition, misses=misses, detail=probe.detail)
    if not health.answering:
        return health
    return replace(
        health, ready_at=now if health.ready_at is None else health.ready_at, answered_at=now
    )


def _judge(health: Health, probe: Probe, working: bool) -> Condition | None:
    """None: this probe says nothing new."""
    blind = probe.facts is not None and probe.facts.tokens is None
    match probe.state:
        case "healthy":
            return health.condition if health.answering else None
        case "full":
            return "busy" if working or blind else "hung"
        case "failed":
            return "refusing" if working and not blind and health.ready_at is not None else "dead"
        case "refused":
            return "refusing"
        case "stuck":
            return "hung"
        case "down":
            return "dead"
        case found:
            return found
