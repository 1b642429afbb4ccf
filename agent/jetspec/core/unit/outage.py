"""The summary for a unit that does not simply serve: it is going back, down, or not as asked."""

from jetspec.core.state.effects import Phase, Summary, preparing
from jetspec.core.state.model import NEVER, State
from jetspec.core.state.observation import Observation, UnitView
from jetspec.core.unit.activity import find_kept, is_serving, runs_kept
from jetspec.core.unit.health import find_condition
from jetspec.core.unit.watch import CRASH_LOOP
from jetspec.reasons import Finding, Reason

_ASLEEP = Finding(
    Reason.ASLEEP,
    "vLLM is asleep or paused, so jetspec sends it nothing and begins no trial.",
    "Wake it with POST /wake_up or /resume; jetspec then goes on.",
)


_SEE_LOG = "vLLM's log should say why."


def describe_return(state: State, obs: Observation) -> Summary | None:
    """Summarize a unit that is on its way to the kept command."""
    is_quiet = state.live.health.condition in ("asleep", "foreign")
    has_arrived = runs_kept(state, obs) and (is_serving(state, obs.unit) or is_quiet)
    if state.is_resting or state.is_down or has_arrived:
        return None
    if obs.blocker and obs.unit.reload_needed:
        return Summary("reverting", 1, obs.blocker)
    outcome, name = state.run.outcome if state.run else None, find_kept(state, obs).describe()
    off = outcome is None and obs.config.speculation.enabled is False
    if off or (outcome and outcome.as_asked):
        return Summary("restarting", 0, Finding(Reason.STARTING, f"Starting vLLM on {name}."))
    going = Finding(Reason.STARTING, f"Going back to {name}.")
    return Summary("reverting", 1, outcome.finding if outcome else going)


def describe_missing(unit: str, hint: str | None = None) -> Finding:
    return Finding(
        Reason.UNIT_NOT_FOUND,
        f"systemd has no usable unit named {unit}.",
        hint or "Set service.unit, or have `jetspec init --model MODEL` write one.",
    )


def describe_claimed(unit: UnitView) -> Finding:
    return Finding(
        Reason.UNIT_NOT_MANAGEABLE,
        f"{unit.name} is managed by {unit.claimed_by}, and a unit can have only one agent.",
        "Name another unit in service.unit, disable this agent, or have that one release it.",
    )


def describe_outage(state: State, obs: Observation) -> Summary | None:
    """Summarize a unit that does not serve."""
    unit = obs.unit
    phase: Phase = "paused" if obs.config.paused else "settled"
    condition = find_condition(state.live.health, unit)
    if unit.unusable:
        return Summary(phase, 1 if unit.lingers else 2, _explain_unusable(unit))
    if unit.state == "missing":
        return Summary(phase, 1, obs.config_error or describe_missing(unit.name, unit.hint))
    if is_serving(state, obs.unit):
        return None
    if condition == "asleep":
        has_work = (
            state.run is not None and state.run.outcome is None and obs.config.asks_for_change
        )
        return Summary("waiting" if has_work and phase == "settled" else phase, 1, _ASLEEP)
    if condition == "foreign":
        message = f"Another program answers at vLLM's address: {state.live.health.detail}."
        hint = "See which has the port with `ss -ltnp`, or correct service.url."
        return Summary(phase, 2, Finding(Reason.NOT_SERVING, message, hint))
    if state.activity.finding:
        return Summary(phase, 2, state.activity.finding)
    if condition == "stopped":
        message = f"{unit.name} is stopped, and jetspec leaves it so."
        hint = f"Run `systemctl restart {unit.name}`."
        return Summary(phase, 2, Finding(Reason.UNIT_STOPPED, message, hint))
    health, failure = state.live.health, state.live.last_failure
    if unit.state == "up" and health.probed_at == NEVER and failure is None:
        return preparing("Looking at the server.")
    young = health.ready_at is None and unit.uptime <= obs.config.service.start_timeout
    starting = unit.state == "stopping" or (unit.state != "dead" and young)
    # Where the unit is not even seen to start vLLM, nothing may ever answer at the guessed address.
    unseen = obs.deployment.model is None and state.identity is None
    if obs.unmanageable and unseen and unit.state == "up" and failure is None:
        return Summary(phase, 1 if young else 2, obs.unmanageable)
    if starting and failure is None:
        return Summary("waiting", 1, Finding(Reason.STARTING, f"{unit.name} is starting."))
    cause = failure.finding.message.rstrip(".") if failure else "it does not answer"
    hint = f"See `journalctl -u {unit.name}`, and check service.url."
    down = Finding(Reason.NOT_SERVING, f"vLLM is down: {cause}.", hint)
    # After a crash it is down until it serves, but a start may yet let a run go on.
    hopeful = starting and len(state.live.deaths) < CRASH_LOOP
    return Summary("waiting" if hopeful else phase, 2, down)


def _explain_unusable(unit: UnitView) -> Finding:
    hint = f"See `systemctl status {unit.name}`."
    hint = f"Run `systemctl unmask {unit.name}`." if unit.unusable == "masked" else hint
    cause = f"systemd will not start {unit.name}, which it marks as {unit.unusable}"
    if unit.lingers:
        return Finding(Reason.UNIT_NOT_MANAGEABLE, f"vLLM runs on, but {cause}.", hint)
    return Finding(Reason.NOT_SERVING, f"vLLM is down, and {cause}.", hint)


def find_contradiction(state: State, obs: Observation) -> Finding | None:
    """Return what the server itself shows against a run that ended as asked."""
    health = state.live.health
    if health.condition == "refusing":
        message = f"vLLM refuses a plain request: {health.detail.rstrip('.')}."
        hint = "If its API key has changed, put the new one in service.api_key_file."
        return Finding(Reason.REFUSING, message, hint if "API key" in message else _SEE_LOG)
    if obs.config.speculation.enabled is False and health.facts and health.facts.speculating:
        message = "vLLM speculates, though the command that jetspec can see does not ask for that."
        hint = "Take --speculative-config out of the script or file that starts vLLM."
        return None if obs.config.paused else Finding(Reason.NOT_APPLIED, message, hint)
    kept = state.kept.tuning if state.kept and runs_kept(state, obs) else None
    if kept and kept.speculative and health.facts and health.facts.speculating is False:
        message = f"{kept.describe()} is kept, but the server's metrics show no speculation."
        return Finding(Reason.NOT_APPLIED, message, f"Run `systemctl restart {state.unit}`.")
    return None
