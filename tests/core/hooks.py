"""The process that runs the operator's hooks, in virtual time, and the promises about them."""

from dataclasses import replace

from jetspec.core.state.effects import Announce, Conclude, Restart
from jetspec.core.state.observation import HookView
from jetspec.core.unit.activity import runs_kept

HOOKS = {"before_restart": "/bin/park", "after_restart": "/bin/resume", "timeout": 30}
MANNERS = ("allows", "refuses", "hangs")
TURN_SECONDS = 8
"""How often the driver looks while a hook runs."""


class Runner:
    def __init__(self, world):
        self.world, self.manner = world, "allows"
        self.view, self.calls = HookView(available=True), []
        self._ends_at, self._answer = 0.0, None
        self._delayed, self._last_seen, self._overdue = 0.0, None, 0

    def observe(self):
        view, due = self.view, self.world.now >= self._ends_at
        if view.stage == "asking" and due:
            refusal = self._answer if view.why == "trial" else None
            stage = "idle" if refusal else "open"
            self.view = replace(view, stage=stage, since=self._ends_at, refusal=refusal)
        elif view.stage == "closing" and due:
            self.view = replace(view, stage="idle", since=self._ends_at)
        return self.view

    def apply(self, effect, obs):
        now, hangs = self.world.now, self.manner == "hangs"
        if isinstance(effect, Announce):
            assert self.view.stage == "idle", "after_restart was still owed"
            self.calls.append(effect.why)
            self._ends_at = now + (effect.patience if hangs else 0.1)
            self._answer = None if self.manner == "allows" else "exited 1"
            refusal = self.view.refusal if effect.why == "trial" else None
            self.view = HookView(True, "asking", effect.why, obs.unit.invocation, now, refusal)
        elif isinstance(effect, Conclude):
            assert self.view.stage == "open"
            assert effect.result != "serving" or self.world.is_ready()
            self.calls.append(effect.result)
            self._ends_at = now + (obs.config.hooks.timeout if hangs else 0.1)
            self.view = replace(self.view, stage="closing")

    def reboot(self):
        self.view = HookView(available=True)

    def check(self, decision, summary, obs):
        state, view, timeout = decision.state, obs.hook, obs.config.hooks.timeout
        restarts = isinstance(decision.effect, Restart)
        if restarts and obs.config.hooks.is_set and state.trial:
            assert (view.stage, view.why) == ("open", "trial"), "a trial that no hook allowed"
        elif restarts and obs.config.hooks.is_set and state.activity.kind != "down":
            assert view.stage == "open" or self._last_seen, "going back with no notice"
        if isinstance(decision.effect, Conclude) and decision.effect.result != "down":
            assert (not state.trial and runs_kept(state, obs)) or state.activity.kind in (
                "resting",
                "down",
            ), "an all-clear in mid-trial"
        assert summary.phase != "settled" or view.stage == "idle", "after_restart is owed"

        # Time in which the unit is off its kept command, and a hook is what it waits for.
        waits = state.activity.kind == "away" and state.live.delayed_since is not None
        if waits and self._last_seen and self._last_seen[0] == obs.agent:
            held = self._last_seen[2] in ("asking", "closing") and not decision.effect
            self._delayed += obs.now - self._last_seen[1] if held else 0
            in_hook = view.stage in ("asking", "closing") and state.live.drain_since is None
            free = obs.unit.state in ("up", "dead") and not (obs.settling or decision.work)
            assert not (in_hook and free and self._delayed > timeout), "going back was held up"
        else:
            self._delayed = 0.0
        self._last_seen = (obs.agent, obs.now, view.stage) if waits else None

        is_new = view.invocation != obs.unit.invocation and state.live.health.answering
        is_over = state.is_resting and state.run and state.run.outcome
        late = view.stage == "open" and is_new and is_over and not decision.effect
        self._overdue = self._overdue + 1 if late else 0
        assert self._overdue < 3, "vLLM serves, and after_restart has not run"
