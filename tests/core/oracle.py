"""The five promises, checked against what the world knows to be true."""

from collections import Counter
from dataclasses import replace

from jetspec.core.state.effects import Restart, SetKept, SetOverride
from jetspec.core.warnings import list_warnings
from jetspec.reasons import Reason

AS_ASKED = {Reason.OBSERVING, Reason.APPLIED, Reason.PASSED, Reason.MARGINAL}
DOWN = {Reason.NOT_SERVING, Reason.UNIT_STOPPED, Reason.REVERT_FAILED}
JUDGED = {Reason.PASSED, Reason.MARGINAL, Reason.NO_GAIN, Reason.LOAD_REGRESSION}


class Oracle:
    def __init__(self, world):
        self.world, self.config = world, None
        self.proven, self.own_shares = set(), set()
        self.restarts, self.ended, self.budgets = Counter(), set(), {}
        self.in_a_row = self.most_in_a_row = 0
        """Restarts for trials since the unit was last at rest, and the limit on them."""
        self.quiet = None
        """The process that it settled on, if nothing has happened since to call for a restart."""
        self.ran, self.edits = None, 0
        """What ran when it last settled, and the edits since then."""
        self.drifted = False
        self.errs = False
        """Timings are noisy, so a verdict may be wrong: whatever was measured counts as proven."""
        self._last = self._trial = None
        self.answered_at = 0.0
        """When a plain client would last have been answered, or jetspec had work under way."""

    # What happens.

    def note_edit(self, config):
        self.config, self.edits = config, self.edits + 1
        self.note_input()
        if config.speculation.enabled is False:
            # The off switch is durable at once, by design.
            self.proven.add((None, config.memory.gpu_memory_utilization))

    def trust(self, tuning):
        """It was proven before the history began."""
        self.proven.add(_name(tuning))

    def note_input(self):
        self.quiet = None

    def note_disturbance(self):
        """Something other than an edit that may rightly change what runs."""
        self.quiet = self.ran = None

    def note_measurement(self, work):
        tuning, own = self.world.process.tuning, self.world.own
        self.drifted |= self.world.speed != 1 or self.errs
        if work.soundness_only or self.errs or self._passes(tuning) or self._could_pass(tuning):
            self.proven.add(_name(tuning))
        asked = self.config.memory.gpu_memory_utilization
        if tuning.speculative and asked and _name(tuning) in self.proven:
            # What a proven command falls back to has the share that was asked for.
            self.proven.add((None, asked))
            self.own_shares.add(round(asked - 0.05, 4) if own.speculative else None)

    def note_effect(self, decision, obs):
        if not isinstance(decision.effect, Restart):
            return
        # 2: no restart without an input or a failure.
        assert self.quiet != self.world.process or not self.world.pays(), (
            "a restart that nothing called for"
        )
        # 2: a server that makes tokens is restarted only in the course of a change.
        world, kept = self.world, _kept(decision.state, obs)
        is_change = decision.state.trial or world.process.tuning != kept
        assert is_change or not world.is_making_tokens(), "a restart of a server that works"
        assert not world.masked
        # 2: no run exceeds its restarts. What happens to a settled device is not the run's.
        state, run = decision.state, decision.state.run
        fell_back = run and any(
            e.run == run.id and e.is_failure and e.while_kept for e in state.ledger
        )
        if run and run.id not in self.ended and not fell_back and obs.release is None:
            self.restarts[run.id] += 1
            assert self.restarts[run.id] <= self.budgets[run.id]
        if state.trial:
            # 2: nor do edits get round the limit.
            self.in_a_row += 1
            assert self.in_a_row < self.most_in_a_row

    # The checks.

    def check_durable(self):
        """1: only a proven command outlives a reboot."""
        assert not self.world.kept or self._is_allowed(self.world.kept[0].tuning)

    def check_in_force(self):
        """1: with no trial under way, what runs and what would start next are both proven."""
        world = self.world
        assert not world.is_up() or self._is_allowed(world.process.tuning)
        assert not world.loaded or self._is_allowed(world.loaded[0])

    def check_decision(self, before, decision, obs):
        effect, state, limit = decision.effect, decision.state, obs.config.service.max_restarts
        if run := state.run:
            self.budgets.setdefault(run.id, limit)
            if run.is_over and state.is_resting:
                self.ended.add(run.id)
        afresh = (obs.retry, state.runs // 100, len([e for e in state.ledger if e.while_kept]))
        if before.is_resting or before.activity.kind == "down" or afresh != self._last:
            self.in_a_row, self.most_in_a_row, self._last = 0, 0, afresh
        self.most_in_a_row = max(self.most_in_a_row, limit)
        if isinstance(effect, Restart):
            # 3: a stopped unit stays stopped, and only going back may take up the operator's edit.
            assert not self.world.stopped
            assert not (obs.unit.edited and state.trial)
            if state.trial:
                # 2: there is always a restart left for going back.
                assert state.run.restarts < limit or state.trial.candidate.tuning == _kept(
                    state, obs
                )
                assert not obs.blocker and not obs.config.paused and obs.release is None
        known = [e.number for e in before.ledger]
        failed = [e for e in state.ledger if e.while_kept and e.number not in known]
        if any(e.problem.reason in (Reason.HUNG, Reason.START_TIMEOUT) for e in failed):
            assert not self.world.is_making_tokens(), "a server that works was called hung"
            assert self.world.mood != "asleep"
        writes = isinstance(effect, SetKept | SetOverride) and next(iter(vars(effect).values()))
        assert not (writes and obs.unit.edited), "a drop-in would mask the operator's edit"
        self._check_gate(before, state, obs)
        self._check_deadline(state, obs)
        if state.trial and (not before.trial or before.trial.started_at != state.trial.started_at):
            self._check_new_trial(state, obs, restarted=bool(before.trial))

    def check_summary(self, summary, decision, obs):
        self._check_health(summary, obs)
        if summary.phase != "settled":
            return
        if self.world.masked:
            assert summary.health == (1 if self.world.is_up() else 2)
            return
        self.check_in_force()
        # 4: a stable reason, a sentence, and a hint where the operator can act.
        finding, process = summary.finding, self.world.process
        assert finding.message.endswith(".")
        assert (summary.health == 2) == (finding.reason in DOWN)
        assert finding.reason in AS_ASKED if summary.health == 0 else finding.hint
        if summary.health == 2 or finding.reason in (
            Reason.RELEASED,
            Reason.ASLEEP,
            Reason.REFUSING,
        ):
            return
        # 4: status never says what the server contradicts.
        run = decision.state.run
        verdict = run.outcome.verdict if run and finding.reason is not Reason.BUSY else None
        if finding.reason is Reason.PASSED:
            assert process.tuning == decision.state.kept.tuning == verdict.tuning
        if "is not kept" in finding.message:
            assert process.tuning != verdict.tuning, '"not kept" must mean not running'
            if process.tuning == _kept(decision.state, obs):
                assert not finding.message.startswith(f"{process.tuning.describe()} is not kept")
        self._check_speed(summary, decision.state)
        self._check_share(summary, decision.state, obs)
        self.ran, self.edits = process.tuning, 0
        # A refusal may lift by itself: a draft appears, or a disk gets room.
        lifts = obs.blocker or finding.reason in (Reason.DRAFT_UNAVAILABLE, Reason.BUSY)
        self.quiet = None if lifts or process.fate == "hangs" else replace(process)

    def _check_gate(self, before, state, obs):
        """3: a sound server is given up only inside the window, and with the hook's consent."""
        world, config = self.world, obs.config
        is_sound = before.is_resting and before.live.health.answering and world.would_answer()
        wanted = state.trial.candidate.tuning if state.trial else _kept(state, obs)
        if not is_sound or state.is_resting or wanted == world.process.tuning:
            return
        last = state.ledger[-1] if state.ledger else None
        failed = last and last.while_kept and last.problem.reason is not Reason.REGRESSED
        ordered = config.speculation.enabled is False or obs.release is not None
        # A drop-in that could not be removed, or an edit under it, started what was never kept.
        unproven = obs.unit.runs_unproven or world.process.tuning not in (
            _kept(before, obs),
            self.ran,
        )
        if failed or ordered or unproven:
            return
        assert not config.hooks.is_set or (obs.hook.stage, obs.hook.why) == ("open", "trial")
        if window := config.service.window_minutes:
            assert (obs.minute_of_day - window[0]) % 1440 <= (window[1] - window[0]) % 1440

    def _check_deadline(self, state, obs):
        """2: whoever restarts the unit meanwhile, a trial of another command ends in time."""
        trial, service = state.trial, obs.config.service
        if not trial or trial.candidate.tuning == _kept(state, obs):
            self._trial = None
        elif not self._trial or self._trial[0] != (state.runs, len(state.ledger), trial.agent):
            self._trial = (state.runs, len(state.ledger), trial.agent), obs.now
        else:
            turns = 2 * 61
            assert obs.now - self._trial[1] <= service.start_timeout + service.trial_timeout + turns

    def _check_health(self, summary, obs):
        """4: health is 0 only while a plain client would be answered, or work is under way."""
        world = self.world
        planned = summary.phase in ("measuring", "restarting")
        # A paused agent sends no request, and a hang with no counters takes one to see.
        unseen = world.process.fate == "hangs" and (obs.config.paused or world.mood)
        if (
            world.would_answer()
            or planned
            or unseen
            or summary.health
            or obs.now - self.answered_at > 1e5
        ):
            self.answered_at = obs.now
        assert obs.now - self.answered_at <= 4 * obs.config.verify.watch_interval, "health 0"

    def _check_new_trial(self, state, obs, restarted):
        assert self.world.mood != "asleep" or state.live.health.condition != "asleep"
        candidate, window = state.trial.candidate, obs.config.service.window_minutes
        in_place = candidate.tuning == self.world.process.tuning
        if window and not restarted and not (in_place and candidate.purpose == "apply"):
            since, length = ((each - window[0]) % 1440 for each in (obs.minute_of_day, window[1]))
            assert since <= length, "a trial outside the window"
        # 2: only a doubt, or a start that may well work the next time, is repeated, and once.
        entries = [
            e for e in state.ledger if e.run == state.run.id and e.tuning == candidate.tuning
        ]
        same = [e for e in entries if e.conditions == entries[-1].conditions]
        if candidate.purpose == "speculate" and not restarted:
            trials = [entry for entry in same if entry.candidate.purpose == "speculate"]
            assert len(trials) <= (3 if self.drifted else 1)

    def _check_share(self, summary, state, obs):
        """4: the share that is asked for is in force, or its failure and a warning say why not."""
        asked, tuning = obs.config.memory.gpu_memory_utilization, self.world.process.tuning
        if asked is None or (tuning.share or 1) <= asked or tuning != _kept(state, obs):
            return
        warned = [warning.reason for warning in list_warnings(state, obs)]
        assert Reason.NOT_APPLIED in warned, "another share runs, and nothing says so"
        if summary.finding.reason in (*JUDGED, Reason.DRAFT_UNAVAILABLE, Reason.NO_DRAFT):
            failed = [entry for entry in state.ledger if entry.problem]
            # A baseline that fails ends the run before any share is tried.
            tried = [
                e
                for e in failed
                if (e.tuning.share or 1) <= asked or e.candidate.purpose == "baseline"
            ]
            cut_short = {Reason.RESTART_LIMIT, Reason.STORAGE_FAILED, Reason.OUTSIDE_WINDOW}
            assert tried or cut_short & set(warned), "the share was never tried"

    def _check_speed(self, summary, state):
        """5: never worse than what ran."""
        world, asked = self.world, self.config.speculation
        tuning, reason = world.process.tuning, summary.finding.reason
        if self.drifted or not asked.enabled or reason not in JUDGED:
            return
        if tuning.speculative and (
            summary.health == 0 or tuning.speculative != world.own.speculative
        ):
            unmeasured = summary.health and not any(e.run == state.run.id for e in state.ledger)
            left_running = tuning != (state.kept and state.kept.tuning)
            assert self._passes(tuning) or unmeasured or left_running, "kept without a pass"
        is_ours = (asked.method, asked.model, asked.num_speculative_tokens) == ("auto", (), "auto")
        if is_ours and self.ran and self.edits <= 1 and self.ran.speculative != tuning.speculative:
            ran, now = (world.find_speeds(each)[0] for each in (self.ran, tuning))
            was_own = self.ran.speculative == world.own.speculative
            if self._passes(self.ran) or was_own:
                assert now >= ran, "jetspec's own choice is slower than what ran"

    def _passes(self, tuning):
        alone, loaded = self.world.find_speeds(tuning)
        return alone >= 1 + self.config.verify.needed_gain and loaded >= 1

    def _could_pass(self, tuning):
        """A threshold may be lowered later; and a machine that drifts blurs them all."""
        alone, loaded = self.world.find_speeds(tuning)
        return alone > 1.05 and (self.drifted or (loaded >= 1 and tuning == self.ran))

    def _is_allowed(self, tuning):
        own = self.world.own
        self.proven |= {_name(own), (None, own.share)}
        as_unit_has_it = tuning.speculative == own.speculative and tuning.share in self.own_shares
        return as_unit_has_it or _name(tuning) in self.proven


def _kept(state, obs):
    return state.kept.tuning if state.kept else obs.deployment.own


def _name(tuning):
    return (tuning.token if tuning.speculative else None, tuning.share)
