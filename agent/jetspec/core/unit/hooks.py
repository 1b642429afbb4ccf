"""The operator's hooks: asking before an outage, and saying when it is over.

One `before_restart` and one `after_restart` enclose all the restarts of a run, so that no restart
follows the all-clear. Only a run that has to wait, as for the window, asks again.

The hooks run in a process that outlives the agent, and `obs.hook` says how far that has come.
Nothing about them is in the saved state.
"""

from jetspec.core.state.effects import Announce, Conclude
from jetspec.core.state.model import NEVER, State, update_live
from jetspec.core.state.observation import Observation
from jetspec.core.unit.activity import find_kept, is_serving, runs_kept
from jetspec.reasons import Finding, Reason
from jetspec.tuning import Tuning


def has_hooks(obs: Observation) -> bool:
    return obs.hook.available and obs.config.hooks.is_set


def allows_restart(obs: Observation) -> bool:
    """The hook has said "yes" for this outage, when it could have said "no"."""
    return not has_hooks(obs) or (obs.hook.stage, obs.hook.why) == ("open", "trial")


def ask_for_restart(state: State, obs: Observation, tuning: Tuning) -> Announce | None:
    hook, seconds = obs.hook, _find_time_left(state, obs)
    # With a drain under way, the last answer was "yes", and the server never fell idle.
    in_vain = hook.refusal or (state.is_resting and state.live.drain_since is not None)
    too_soon = in_vain and obs.now - hook.since < obs.config.verify.watch_interval
    if hook.stage != "idle" or too_soon or seconds <= 0:
        return None
    return Announce("trial", tuning.describe(), seconds)


def may_yet_allow(state: State, obs: Observation) -> bool:
    """An answer about a trial is on its way, and going back can still wait for it."""
    hook = obs.hook
    pending = hook.stage == "closing" or (hook.stage != "idle" and hook.why == "trial")
    return pending and _find_time_left(state, obs) > 0


def explain_refusal(obs: Observation) -> Finding | None:
    if not obs.hook.refusal:
        return None
    return Finding(
        Reason.DEFERRED,
        f"The next restart waits, as hooks.before_restart {obs.hook.refusal.rstrip('.')}.",
        f"jetspec asks again every {obs.config.verify.watch_interval:g} s, and goes on once it "
        "exits 0.",
    )


def begin_delay(state: State, now: float) -> State:
    """From here on the hooks keep the unit from going back. All of them share one timeout."""
    since = state.live.delayed_since
    return state if since is not None else update_live(state, delayed_since=now)


def end_delay(state: State) -> State:
    return state if state.live.delayed_since is None else update_live(state, delayed_since=None)


def delays_going_back(state: State, obs: Observation) -> bool:
    hook = obs.hook
    # Starting a unit that has been given up on takes nothing from anyone.
    if not has_hooks(obs) or state.is_down or hook.stage == "open":
        return False
    could_not_run = hook.why == "revert" and hook.refusal and hook.invocation == obs.unit.invocation
    return not could_not_run and _find_time_left(state, obs) > 0


def announce_going_back(state: State, obs: Observation) -> Announce | None:
    if obs.hook.stage != "idle":
        return None
    return Announce("revert", find_kept(state, obs).describe(), _find_time_left(state, obs))


def conclude_outage(state: State, obs: Observation, run_goes_on: bool = False) -> Conclude | None:
    """Return the effect that runs after_restart, once no further restart can follow."""
    if obs.hook.stage != "open" or not _is_outage_over(state, obs):
        return None
    if run_goes_on and obs.hook.why == "trial" and is_serving(state, obs.unit):
        return None
    if not is_serving(state, obs.unit):
        return Conclude("down")
    return Conclude("cancelled" if obs.hook.invocation == obs.unit.invocation else "serving")


def _is_outage_over(state: State, obs: Observation) -> bool:
    unit, health, intent = obs.unit, state.live.health, state.activity.intent
    answers = is_serving(state, unit) or health.condition in ("asleep", "foreign")
    if state.is_down:
        return True
    if state.is_resting:
        # The restart may have been that of `recover`, which leaves no intent.
        young = unit.uptime <= obs.config.service.start_timeout and not state.live.last_failure
        unheard = health.probed_at == NEVER or (health.ready_at is None and young)
        starting = unit.state in ("stopping", "launching") or (unit.state == "up" and unheard)
        return answers or not starting
    issued = intent is not None and intent.invocation is None
    return answers and not issued and not state.trial and runs_kept(state, obs)


def _find_time_left(state: State, obs: Observation) -> float:
    since = state.live.delayed_since
    return obs.config.hooks.timeout - (0.0 if since is None else obs.now - since)
