"""Folding an observation into the state, before anything is decided."""

from dataclasses import replace

from jetspec.core.effects import CheckModels, Fetch
from jetspec.core.inputs import hash_context, hash_inputs
from jetspec.core.ledger import close_run, remember_attempt
from jetspec.core.observation import Observation
from jetspec.core.position import (
    find_good,
    find_running,
    is_home,
    is_serving,
    update_live,
    update_run,
)
from jetspec.core.reasons import Finding, Reason
from jetspec.core.state import Health, Identity, Move, Outcome, Running, State
from jetspec.core.tuning import Tuning

CRASH_MEMORY_SECONDS = 3600.0


def track_world(state: State, obs: Observation) -> State:
    for track in (
        _track_unit,
        _track_inputs,
        _track_boot,
        _track_kept,
        _track_move,
        _track_death,
        _track_running,
        _track_probe,
        _track_models,
    ):
        state = track(state, obs)
    return state


def note_clean_stop(state: State) -> State:
    """An orderly end of the agent: a reboot that follows is not the kept command's doing."""
    return replace(state, steady=True)


def count_restart(state: State, obs: Observation) -> State:
    state = update_run(state, restarts=state.run.restarts + 1) if state.run else state
    since = obs.now if state.down_since is None else state.down_since
    return replace(state, restarts_total=state.restarts_total + 1, down_since=since)


def track_arrival(state: State, obs: Observation) -> State:
    """Nothing is owed once the last good command serves, or someone has stopped the unit."""
    if state.trial:
        return state
    if obs.unit.state in ("stopped", "missing"):
        return replace(state, displaced=False, move=None, stranded=None, down_since=None)
    if not (is_serving(state, obs) and (is_home(state, obs) or state.stranded)):
        return state
    if obs.unit.stamp and obs.unit.stamp.kind == "trial":
        return state  # A kill now would make `recover` undo it.
    if state.move and state.move.invocation is None and state.move.tuning == find_good(state, obs):
        return state  # This is still the process that is about to be replaced.
    state = replace(state, displaced=False, move=None, stranded=None)
    if state.blamed:
        state = remember_attempt(state, replace(state.blamed, context=hash_context(state, obs)))
        state = update_run(replace(state, blamed=None), identity=state.identity)
    return state


def _track_unit(state: State, obs: Observation) -> State:
    """A unit that is new to us, or a lost state, starts from what the kept drop-in says."""
    if state.unit == obs.unit.name:
        return state
    kept = obs.unit.kept.kept if obs.unit.kept else None
    if kept:
        proofs = [a for a in state.remembered if a.candidate.tuning == kept.tuning]
        kept = replace(kept, written=True, proof=proofs[-1] if proofs else None)
    return State(
        unit=obs.unit.name,
        boot=obs.boot,
        generation=state.generation,
        runs=state.runs,
        kept=kept,
        baseline=state.baseline,
        remembered=state.remembered,
        abort_seen=obs.abort,
        release_seen=obs.release or "",
        restarts_total=state.restarts_total,
        outage_seconds_total=state.outage_seconds_total,
    )


def _track_inputs(state: State, obs: Observation) -> State:
    inputs = hash_inputs(obs)
    if inputs == state.inputs:
        return state
    return replace(state, inputs=inputs, generation=state.generation + 1)


def _track_boot(state: State, obs: Observation) -> State:
    if state.boot == obs.boot:
        return state
    at_risk = state.kept is not None and state.kept.tuning.speculative is not None
    lost = state.boots_lost + 1 if at_risk and not state.steady and not state.trial else 0
    # The trial is left for its own module, which knows it by the agent that began it.
    trial = state.trial and replace(state.trial, agent="")
    return replace(
        state,
        boot=obs.boot,
        boots_lost=lost,
        steady=not at_risk,
        trial=trial,
        move=None,
        down_since=None,
    )


def _track_kept(state: State, obs: Observation) -> State:
    kept, file = state.kept, obs.unit.kept
    if kept is None:
        return state
    on_disk = file is not None and file.kept.tuning == kept.tuning
    if file and file.stale:
        # Until their restart the operator may still undo the edit, and nothing is lost.
        return state if obs.unit.edited and on_disk else replace(state, kept=None)
    if on_disk:
        return replace(state, kept=replace(kept, written=True))
    if file or not kept.written:
        return state
    finding = Finding(
        Reason.NOT_APPLIED,
        f"Someone removed the drop-in that kept {kept.tuning.describe()}.",
        "Run `jetspec retry` to put it back, or `jetspec release` to leave the unit alone.",
    )
    return close_run(replace(state, kept=None, trial=None), obs, Outcome(finding, False))


def _track_move(state: State, obs: Observation) -> State:
    move, invocation = state.move, obs.unit.invocation
    if move is None or move.invocation or invocation in ("", move.from_invocation):
        return state
    return replace(state, move=replace(move, invocation=invocation))


def _track_death(state: State, obs: Observation) -> State:
    ending, running = obs.unit.ending, state.running
    if ending is None or ending.asked or ending.invocation == state.live.mourned:
        return state
    if running and running.invocation == ending.invocation:
        ran = running.tuning
    else:
        ran = _name_running(state, obs) if ending.invocation == obs.unit.invocation else None
    deaths = [at for at in state.live.deaths if obs.now - at < CRASH_MEMORY_SECONDS]
    if ran == find_good(state, obs):
        deaths.append(obs.now)
    return update_live(
        state, mourned=ending.invocation, deaths=tuple(deaths), last_failure=ending.failure
    )


def _track_running(state: State, obs: Observation) -> State:
    unit = obs.unit
    if unit.invocation != state.live.health.invocation:
        state = update_live(state, health=Health(unit.invocation))
    if unit.state != "up":
        return state
    state = replace(state, running=Running(unit.invocation, _name_running(state, obs)))
    move, good, file = state.move, find_good(state, obs), unit.kept
    if file and not file.stale and obs.release is None and not state.trial:
        # A boot has run a drop-in that was given up, and that a bad disk would not let go of.
        given_up = find_running(state, obs) == file.kept.tuning != good
        state = replace(state, displaced=state.displaced or given_up)
    if (
        move
        and move.tuning != good
        and move.invocation
        and is_home(state, obs)
        and not (state.trial and state.trial.agent == obs.agent)
    ):
        # `recover`, or systemd after a crash, has already taken the way back.
        state = count_restart(state, obs)
        state = replace(state, move=Move(good, move.invocation, obs.now, 1, unit.invocation))
    return state


def _name_running(state: State, obs: Observation) -> Tuning | None:
    stamp, last = obs.unit.stamp, state.running
    if stamp is None:
        same = last and last.invocation == obs.unit.invocation and obs.unit.edited
        return last.tuning if last and same else obs.deployment.own
    known = (
        obs.deployment.own,
        state.kept and state.kept.tuning,
        obs.unit.kept and obs.unit.kept.kept.tuning,
        state.move and state.move.tuning,
        state.trial and state.trial.candidate.tuning,
        last and last.tuning,
    )
    return next((tuning for tuning in known if tuning and tuning.token == stamp.token), None)


def _track_probe(state: State, obs: Observation) -> State:
    if not obs.probed or obs.probed.invocation != obs.unit.invocation or obs.unit.state != "up":
        return state
    probe, health = obs.probed.probe, state.live.health
    health = replace(health, probed_at=obs.now, facts=probe.facts or health.facts)
    if probe.state != "healthy":
        health = replace(health, generated_at=obs.now)
    if probe.state in ("down", "stuck"):
        stuck = probe.state == "stuck"
        starting_over = health.ready_at is None and stuck != health.stuck
        misses = 1 if starting_over else health.misses + 1
        return update_live(
            state, health=replace(health, answering=False, misses=misses, stuck=stuck)
        )
    if probe.state == "healthy" and (health.ready_at is None or health.stuck):
        return update_live(state, health=health)
    ready_at = obs.now if health.ready_at is None else health.ready_at
    health = replace(
        health, ready_at=ready_at, answered_at=obs.now, answering=True, misses=0, stuck=False
    )
    return _note_serving(update_live(state, health=health, last_failure=None), obs)


def _note_serving(state: State, obs: Observation) -> State:
    move, facts = state.move, state.live.health.facts
    if state.down_since is not None and (move is None or move.invocation):
        total = state.outage_seconds_total + max(0.0, obs.now - state.down_since)
        seconds = obs.now - move.at if move else state.start_seconds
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
        return update_live(state, fetched=fetched, checked_at=obs.now)
    return state
