"""Folding an observation into the state, before anything is decided.

That includes whom to blame. A GPU that is late at one boot fails every command, and the kept one
gives way, since nobody can know that yet. If its fallback then fails in the same way before it
serves, the failure is taken out of the ledger, and a new run can bring the command back.
"""

from dataclasses import replace

from jetspec.core.ledger.conditions import MEASUREMENT, RUN, complete
from jetspec.core.ledger.entries import Entry
from jetspec.core.state.effects import CheckModels, Fetch
from jetspec.core.state.model import (
    Blame,
    Health,
    Identity,
    Intent,
    Running,
    State,
    update_live,
    update_run,
)
from jetspec.core.state.observation import Observation, read_conditions
from jetspec.core.unit.activity import (
    find_kept,
    find_running,
    is_serving,
    runs_kept,
    transition,
    update_activity,
    update_trial,
)
from jetspec.core.unit.health import add_probe, find_probe_timeout
from jetspec.core.unit.metering import save_tally, track_traffic
from jetspec.reasons import Reason
from jetspec.tuning import Tuning, digest

CRASH_MEMORY_SECONDS = 3600.0
SHARED_FAILURE = "shared_failure"
MOST_DOUBLINGS = 7
"""Of the wait after a failed download: by default, to about a day."""


def track_world(state: State, obs: Observation) -> State:
    for track in (
        _track_unit,
        _track_inputs,
        _track_boot,
        _track_restart,
        _track_death,
        _track_running,
        _track_probe,
        _track_models,
        track_traffic,
    ):
        state = track(state, obs)
    return state


def note_clean_stop(state: State) -> State:
    """An orderly end of the agent: a reboot that follows is not the kept command's doing."""
    return replace(save_tally(state), survived_boot=True)


def count_restart(state: State, now: float) -> State:
    state = update_run(state, restarts=state.run.restarts + 1) if state.run else state
    since = now if state.down_since is None else state.down_since
    return replace(state, restarts_total=state.restarts_total + 1, down_since=since)


def track_arrival(state: State, obs: Observation) -> State:
    """Nothing is owed once the kept command serves, or someone has stopped the unit."""
    unit, intent = obs.unit, state.activity.intent
    if state.trial:
        return state
    if unit.state in ("stopped", "missing"):
        return replace(transition(state, "rest"), down_since=None)
    if not is_serving(state, unit):
        return state
    if not (state.is_resting or runs_kept(state, obs) or state.is_down):
        return state
    if unit.runs_unproven:
        return state  # A kill now would make `recover` undo it.
    if intent and intent.invocation is None and intent.tuning == find_kept(state, obs):
        return state  # This is still the process that is about to be replaced.
    return _complete_conditions(settle_blame(transition(state, "rest")), obs)


def _complete_conditions(state: State, obs: Observation) -> State:
    if not obs.has_config:
        return state
    present = read_conditions(obs, state.identity)
    ledger = tuple(
        entry
        if (whole := complete(entry.conditions, present, MEASUREMENT)) is entry.conditions
        else replace(entry, conditions=whole)
        for entry in state.ledger
    )
    if state.run:
        state = update_run(state, conditions=complete(state.run.conditions, present, RUN))
    return replace(state, ledger=ledger)


def _track_unit(state: State, obs: Observation) -> State:
    """A unit that is new to us, or a lost state, starts from what the kept drop-in says."""
    if state.unit == obs.unit.name:
        return state
    file = obs.unit.kept
    return State(
        kept=replace(file.kept, written=True) if file else None,
        unit=obs.unit.name,
        boot=obs.boot,
        generation=state.generation,
        runs=state.runs,
        ledger=state.ledger,
        abort_seen=obs.abort,
        release_seen=obs.release or "",
        restarts_total=state.restarts_total,
        outage_seconds_total=state.outage_seconds_total,
    )


def _track_inputs(state: State, obs: Observation) -> State:
    """`generation` follows anything at all, comments included."""
    inputs = digest(obs.config_digest, obs.unit.files, obs.deployment.source_digest, obs.retry)
    if inputs == state.inputs:
        return state
    return replace(state, inputs=inputs, generation=state.generation + 1)


def _track_boot(state: State, obs: Observation) -> State:
    if state.boot == obs.boot:
        return state
    at_risk = state.kept is not None and state.kept.tuning.speculative is not None
    lost = state.boots_lost + 1 if at_risk and not state.survived_boot and not state.trial else 0
    if state.trial:  # `resume_trial` ends it, on seeing that no agent of this boot began it.
        state = update_trial(state, replace(state.trial, agent=""))
    return replace(
        transition(state, "forget_restart"),
        boot=obs.boot,
        boots_lost=lost,
        survived_boot=not at_risk,
        down_since=None,
    )


def _track_restart(state: State, obs: Observation) -> State:
    intent, invocation = state.activity.intent, obs.unit.invocation
    if intent is None or intent.invocation or invocation in ("", intent.from_invocation):
        return state
    return update_activity(state, intent=replace(intent, invocation=invocation))


def _track_death(state: State, obs: Observation) -> State:
    ending, running = obs.unit.ending, state.running
    if ending is None or ending.asked or ending.invocation == state.live.last_dead_invocation:
        return state
    if running and running.invocation == ending.invocation:
        ran = running.tuning
    else:
        ran = _name_running(state, obs) if ending.invocation == obs.unit.invocation else None
    deaths = [at for at in state.live.deaths if obs.now - at < CRASH_MEMORY_SECONDS]
    if ran == find_kept(state, obs):
        state = note_failure(state, ending.failure.finding.reason)
        deaths += [obs.now] * ending.count
    return update_live(
        state,
        last_dead_invocation=ending.invocation,
        deaths=tuple(deaths),
        last_failure=ending.failure,
    )


def _track_running(state: State, obs: Observation) -> State:
    unit = obs.unit
    if unit.invocation != state.live.health.invocation:
        traffic = replace(state.live.traffic, counters=None)
        state = update_live(state, health=Health(unit.invocation), traffic=traffic)
    if unit.state != "up":
        return state
    state = replace(state, running=Running(unit.invocation, _name_running(state, obs)))
    intent, kept, file = state.activity.intent, find_kept(state, obs), unit.kept
    if state.is_resting and file and not file.stale and obs.release is None:
        # A boot has run a drop-in that was given up, and that a bad disk would not let go of.
        given_up = find_running(state, unit) == file.kept.tuning != kept
        return transition(state, "leave") if given_up else state
    if (
        intent
        and intent.tuning != kept
        and intent.invocation
        and runs_kept(state, obs)
        and not (state.trial and state.trial.agent == obs.agent)
    ):
        # `recover`, or systemd after a crash, has already taken the way back.
        taken = Intent(kept, intent.invocation, obs.now, 1, unit.invocation)
        return transition(count_restart(state, obs.now), "restart", intent=taken)
    return state


def _name_running(state: State, obs: Observation) -> Tuning | None:
    stamp, last, intent = obs.unit.stamp, state.running, state.activity.intent
    if stamp is None:
        # Removing the package takes the stamp away, and leaves the process as it was.
        trusted = obs.unit.edited or (last and state.kept and last.tuning == state.kept.tuning)
        same = last and last.invocation == obs.unit.invocation and trusted
        return last.tuning if last and same else obs.deployment.own
    known = (
        obs.deployment.own,
        state.kept and state.kept.tuning,
        obs.unit.kept and obs.unit.kept.kept.tuning,
        intent and intent.tuning,
        state.trial and state.trial.candidate.tuning,
        last and last.tuning,
    )
    return next((tuning for tuning in known if tuning and tuning.token == stamp.token), None)


def _track_probe(state: State, obs: Observation) -> State:
    if not obs.probed or obs.probed.invocation != obs.unit.invocation or obs.unit.state != "up":
        return state
    patience = max(obs.config.verify.watch_interval, find_probe_timeout(obs.config.verify))
    health = add_probe(state.live.health, obs.probed.probe, obs.now, patience)
    if not health.answering:
        return update_live(state, health=health)
    return _note_serving(update_live(state, health=health, last_failure=None), obs.now)


def _note_serving(state: State, now: float) -> State:
    intent, facts = state.activity.intent, state.live.health.facts
    if state.down_since is not None and (intent is None or intent.invocation):
        total = state.outage_seconds_total + max(0.0, now - state.down_since)
        seconds = now - intent.at if intent else state.start_seconds
        state = replace(state, down_since=None, outage_seconds_total=total, start_seconds=seconds)
    if facts is None:
        return state
    # One probe that misses /version must not look like an upgrade.
    version = facts.version or (state.identity.version if state.identity else None)
    state = replace(state, identity=Identity(facts.model, version, facts.max_model_len))
    if state.running and state.running.tuning and state.running.tuning.share is None:
        state = replace(state, default_share=facts.share or state.default_share)
    return state


def _track_models(state: State, obs: Observation) -> State:
    done = obs.done
    if done and isinstance(done.work, CheckModels):
        reports = {report.model: report for report in done.reports}
        return update_live(state, reports=reports, fetched={}, checked_at=obs.now)
    if done and isinstance(done.work, Fetch):
        fetched = {**state.live.fetched, done.work.report.model: done.problem}
        failed = min(state.live.failed_fetches + 1, MOST_DOUBLINGS) if done.problem else 0
        return update_live(state, fetched=fetched, failed_fetches=failed, checked_at=obs.now)
    return state


def add_blame(state: State, entry: Entry) -> State:
    assert entry.problem is not None
    earlier = state.blame
    same = earlier.entries if earlier and earlier.reason is entry.problem.reason else ()
    # Two commands can share a fault of their own, so only one that goes on to serve clears them.
    return replace(state, blame=Blame(entry.problem.reason, (*same, entry.number)))


def note_failure(state: State, reason: Reason) -> State:
    """Of the command that is kept now."""
    blame = state.blame
    shared = blame is not None and blame.reason is reason
    return replace(state, blame=replace(blame, shared=True)) if blame and shared else state


def settle_blame(state: State) -> State:
    """The command that is kept now serves."""
    blame = state.blame
    if blame is None or not blame.shared:
        return replace(state, blame=None)
    ledger = tuple(entry for entry in state.ledger if entry.number not in blame.entries)
    return replace(state, ledger=ledger, blame=None, reopen_for=SHARED_FAILURE)
