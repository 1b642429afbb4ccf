"""Phase, health and reason. They are derived from a decision, and never stored."""

from dataclasses import dataclass, replace
from typing import Literal

from jetspec.core.drafts.options import Option, is_option
from jetspec.core.ledger.conditions import holds
from jetspec.core.ledger.entries import Verdict
from jetspec.core.loop import Decision
from jetspec.core.run.checks import check_baseline, check_service, find_options
from jetspec.core.run.regression import find_regression
from jetspec.core.run.situation import Situation, describe_situation
from jetspec.core.run.untried import warn_of_untried
from jetspec.core.state.effects import CheckModels, Fetch, Measure
from jetspec.core.state.model import NEVER, State
from jetspec.core.state.observation import Observation, UnitView, read_conditions
from jetspec.core.unit.activity import find_kept, find_running, is_serving, runs_kept
from jetspec.core.unit.condition import find_condition
from jetspec.core.unit.drain import is_drain_futile
from jetspec.core.unit.watch import CRASH_LOOP
from jetspec.reasons import Finding, Reason

Phase = Literal["settled", "waiting", "measuring", "restarting", "reverting", "paused", "stopped"]

_PREPARING = Finding(Reason.PREPARING, "Preparing the next step.")
_ASLEEP = Finding(
    Reason.ASLEEP,
    "vLLM is asleep or paused, so jetspec sends it nothing and begins no trial.",
    "Wake it with POST /wake_up or /resume; jetspec then goes on.",
)
_REPAIRING = Finding(Reason.PREPARING, "Repairing a damaged drop-in of jetspec's.")
_SEE_LOG = "vLLM's log should say why."


@dataclass(frozen=True)
class Summary:
    phase: Phase
    health: Literal[0, 1, 2]
    finding: Finding


def summarize_decision(decision: Decision, obs: Observation) -> Summary:
    if obs.unit.claimed_by:
        return Summary("settled", 1, describe_claimed(obs.unit))
    if obs.unit.orphaned:
        down = obs.unit.state == "missing" and not obs.unit.lingers
        health: Literal[0, 1, 2] = 2 if down else 1 if obs.blocker else 0
        return Summary("waiting" if obs.blocker else "measuring", health, obs.blocker or _REPAIRING)
    summary = (
        _describe_motion(decision, obs)
        or _describe_outage(decision, obs)
        or _describe_hands_off(decision.state, obs)
        or _describe_run(decision, obs)
    )
    if summary.phase in ("settled", "paused") and summary.health == 0:
        contradiction = _find_contradiction(decision.state, obs)
        summary = Summary(summary.phase, 1, contradiction) if contradiction else summary
    unfinished = obs.settling or decision.effect or obs.hook.stage != "idle"
    if summary.phase in ("settled", "paused") and unfinished:
        return Summary("measuring", 2 if summary.health == 2 else 0, _PREPARING)
    return summary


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


def find_explanation(state: State, obs: Observation) -> Verdict | None:
    """The verdict that explains what runs or, after a rejection, the rejected one."""
    outcome = state.run.outcome if state.run else None
    if outcome and outcome.verdict and obs.release is None:
        return outcome.verdict
    return state.kept.proof if state.kept else None


def find_proof(state: State, obs: Observation) -> Verdict | None:
    """The verdict on what runs, while it is about this vLLM, this model and this workload."""
    proof = state.kept.proof if state.kept and runs_kept(state, obs) else None
    if proof is None or proof.verification is None:
        return None
    return proof if holds(proof.conditions, read_conditions(obs, state.identity)) else None


def list_warnings(state: State, obs: Observation) -> list[Finding]:
    warnings = list(state.run.outcome.warnings) if state.run and state.run.outcome else []
    verdict = find_explanation(state, obs)
    if verdict and verdict.verification:
        warnings += verdict.verification.warnings
        if verdict.power_mode != obs.device.power_mode:
            message = (
                f"The verdict was reached in power mode {verdict.power_mode}, "
                f"and the board is now in {obs.device.power_mode}."
            )
            warnings.append(Finding(Reason.STALE_VERDICT, message, "Run `jetspec retry`."))
    manageable = not obs.unmanageable and obs.unit.state != "missing"
    if obs.config.speculation.enabled and manageable and state.run:
        warnings += _warn_of_speculation(describe_situation(state, obs), verdict is not None)
    if slow := find_regression(state, obs):
        warnings.append(replace(slow, message=f"Speculation has stopped paying: {slow.message}."))
    warnings += obs.unit_warnings
    if obs.unmanageable and obs.unit.state == "dead":
        warnings.append(obs.unmanageable)  # It may be why the unit does not start.
    if obs.blocker:
        warnings.append(obs.blocker)
    return list(dict.fromkeys(warnings))


def _warn_of_speculation(situation: Situation, measured: bool) -> list[Finding]:
    checks = check_service(situation) + (check_baseline(situation) if measured else [])
    warnings = [check.finding for check in checks if check.result == "warn" and check.finding]
    options = find_options(situation)
    if isinstance(options, list):
        usable = [option for option in options if option.refusal is None]
        warnings += _find_in_focus(situation, usable).warnings if usable else ()
        warnings += filter(None, [warn_of_untried(situation, options)])
        if not any(option.model for option in usable):
            # With no draft to download, it is no matter that one could not be.
            warnings = [w for w in warnings if w.reason is not Reason.DRAFT_NOT_FETCHED]
    warnings += situation.catalogue.problems
    return warnings + [problem for problem in situation.fetched.values() if problem]


def _find_in_focus(situation: Situation, options: list[Option]) -> Option:
    """The one that runs or is kept, else the first."""
    tunings = [each for each in (situation.running, situation.kept_tuning) if each]
    return next((o for each in tunings for o in options if is_option(each, o)), options[0])


def _describe_motion(decision: Decision, obs: Observation) -> Summary | None:
    state = decision.state
    if state.trial:
        name = state.trial.candidate.tuning.describe()
        if obs.work_is_busy and isinstance(decision.work, Measure):
            message = f"Measuring {name} is held up by other requests, and waits for gaps."
            return Summary("waiting", 1, Finding(Reason.BUSY, message))
        if (
            is_serving(state, obs.unit)
            and find_running(state, obs.unit) == state.trial.candidate.tuning
        ):
            return Summary("measuring", 0, Finding(Reason.MEASURING, f"Measuring {name}."))
        return Summary("restarting", 0, Finding(Reason.STARTING, f"Starting vLLM on {name}."))
    arrived = runs_kept(state, obs) and is_serving(state, obs.unit)
    if state.is_resting or state.is_down or decision.hold or arrived:
        return None
    if runs_kept(state, obs) and state.live.health.condition in ("asleep", "foreign"):
        return None
    if obs.blocker and obs.unit.reload_needed:
        return Summary("reverting", 1, obs.blocker)
    outcome, name = state.run.outcome if state.run else None, find_kept(state, obs).describe()
    off = outcome is None and obs.config.speculation.enabled is False
    if off or (outcome and outcome.as_asked):
        return Summary("restarting", 0, Finding(Reason.STARTING, f"Starting vLLM on {name}."))
    going = Finding(Reason.STARTING, f"Going back to {name}.")
    return Summary("reverting", 1, outcome.finding if outcome else going)


def _describe_outage(decision: Decision, obs: Observation) -> Summary | None:
    state, unit = decision.state, obs.unit
    phase: Phase = "paused" if obs.config.paused else "settled"
    condition = find_condition(state.live.health, unit)
    if unit.unusable:
        return Summary(phase, 1 if unit.lingers else 2, _explain_unusable(unit))
    if unit.state == "missing":
        return Summary(phase, 1, obs.config_error or describe_missing(unit.name, unit.hint))
    if is_serving(state, obs.unit) or decision.hold:
        return None
    if condition == "asleep":
        is_owed = state.run is not None and state.run.outcome is None and obs.config.asks_for_change
        return Summary("waiting" if is_owed and phase == "settled" else phase, 1, _ASLEEP)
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
        return Summary("measuring", 0, Finding(Reason.PREPARING, "Looking at the server."))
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


def _find_contradiction(state: State, obs: Observation) -> Finding | None:
    """What the server itself shows against a run that ended as asked."""
    health = state.live.health
    if health.condition == "refusing":
        message = f"vLLM turns a plain request down: {health.detail.rstrip('.')}."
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


def _describe_hands_off(state: State, obs: Observation) -> Summary | None:
    if obs.release is not None:
        running = find_running(state, obs.unit)
        until = "" if running == obs.deployment.own else "; its next restart runs its own command"
        message = f"jetspec has let go of {state.unit}{until}."
        finding = Finding(Reason.RELEASED, message, "Run `jetspec retry` to hand it back.")
        return Summary("settled", 1, finding)
    if obs.config.paused:
        paused = Finding(Reason.PAUSED, "jetspec only observes.", "Set paused = false.")
        return Summary("paused", 1 if obs.config_error else 0, obs.config_error or paused)
    if not obs.unit.edited:
        return None
    if not obs.config.asks_for_change and state.kept is None:
        observing = Finding(Reason.OBSERVING, "No change is asked for.")
        return Summary("settled", 1 if obs.config_error else 0, obs.config_error or observing)
    finding = Finding(
        Reason.UNIT_EDITED,
        f"{state.unit} was edited since vLLM started, and jetspec will not deploy that for you.",
        f"Run `systemctl daemon-reload` and `systemctl restart {state.unit}`.",
    )
    return Summary("waiting", 1, finding)


def _describe_run(decision: Decision, obs: Observation) -> Summary:
    run = decision.state.run
    if decision.waiting:
        # Like a refusal, it then stands until its cause has gone.
        futile = decision.waiting.reason is Reason.BUSY and is_drain_futile(decision.state, obs)
        return Summary("settled" if futile else "waiting", 1, decision.waiting)
    if isinstance(decision.work, Fetch):
        message = f"Downloading {decision.work.report.model} while the server still serves."
        return Summary("measuring", 0, Finding(Reason.PREPARING, message))
    outcome = run.outcome if run and decision.state.unit == obs.config.service.unit else None
    unread = isinstance(decision.work, CheckModels) and not decision.state.live.reports
    if outcome and outcome.provisional and unread:
        outcome = None  # The refusal is an earlier agent's, and its cause may have gone.
    if outcome is None and obs.hook.stage == "asking" and obs.config.hooks.before_restart:
        return Summary("measuring", 0, Finding(Reason.PREPARING, "Running hooks.before_restart."))
    if outcome is None and obs.has_config:
        return Summary("measuring", 0, _PREPARING)
    if obs.config_error:
        return Summary("settled", 1, obs.config_error)
    assert outcome is not None
    return Summary("settled", 0 if outcome.as_asked else 1, outcome.finding)
