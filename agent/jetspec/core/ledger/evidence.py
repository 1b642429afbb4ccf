"""Verdicts, derived from the entries of the ledger that hold under the present conditions.

A command is judged by its measurements in one run, against the baselines of that run or else the
latest one before it. So repeats are pooled, and a later baseline changes no earlier verdict.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, takewhile

from jetspec.config.model import Verify
from jetspec.core.drafts.options import name_method
from jetspec.core.ledger.carrying import carry_proof
from jetspec.core.ledger.conditions import Conditions, holds
from jetspec.core.ledger.entries import Entry, Ledger, Verdict
from jetspec.core.verdict.judge import (
    judge_soundness,
    judge_speculation,
)
from jetspec.core.verdict.machine import Side
from jetspec.core.verdict.measurement import Measurement
from jetspec.core.verdict.result import Verification
from jetspec.reasons import Finding
from jetspec.tuning import Tuning


@dataclass(frozen=True)
class Evidence:
    ledger: Ledger
    present: Conditions
    verify: Verify
    run: int
    power_mode: str | None
    proof: Verdict | None = None
    """Of the speculation that was last chosen for this model, under whatever conditions."""

    _verdicts: dict[str, Verdict | None] = field(default_factory=dict, init=False, compare=False)

    def list_entries(self, tuning: Tuning | None = None) -> list[Entry]:
        return [
            entry
            for entry in self.ledger
            if (tuning is None or entry.tuning == tuning) and holds(entry.conditions, self.present)
        ]

    def list_this_run(self) -> list[Entry]:
        return [entry for entry in self.list_entries() if entry.run == self.run]

    def find_baseline(self, like: Tuning) -> Entry | None:
        """The latest baseline with this speculation, at any share, in the present power mode."""
        return next(reversed(self._list_baselines(like, self.power_mode)), None)

    def list_measured(self, tuning: Tuning) -> list[Entry]:
        """The full measurements of a command in the latest run that has any."""
        entries = [
            entry
            for entry in self.list_entries(tuning)
            if entry.measurement
            and entry.candidate.purpose != "apply"
            and entry.power_mode == self.power_mode
        ]
        return [entry for entry in entries if entry.run == entries[-1].run]

    def get_entries(self, numbers: Sequence[int]) -> list[Entry]:
        return [entry for entry in self.ledger if entry.number in numbers]

    def judge(self, tuning: Tuning) -> Verdict | None:
        """The verdict on a speculating command; None until it and a baseline are measured."""
        if tuning.token not in self._verdicts:
            entries = self._choose_run(tuning)
            self._verdicts[tuning.token] = self._judge_entries(entries) if entries else None
        return self._verdicts[tuning.token]

    def judge_applied(self, tuning: Tuning, replaced: Tuning | None = None) -> Verdict | None:
        """Judge a command that promises no speed, with its figures beside the `replaced` one's."""
        entries = self.list_entries(tuning)
        entries = [e for e in entries if e.candidate.purpose == "apply" or e.while_kept]
        if not entries:
            return None
        last = entries[-1]
        if last.measurement is None:
            return self.restate(last)
        baselines = self._match_baselines(tuning, last)[-1:]
        before = baselines[0].measurement if baselines else None
        verification = judge_soundness(before, last.measurement)
        other = replaced and replaced.speculative != tuning.speculative
        ran = self.list_measured(replaced)[-1:] if replaced and other else []
        if ran and verification.verdict == "pass":
            # Switching speculation off gives speed up on purpose, so that is no warning.
            change = judge_soundness(ran[0].measurement, last.measurement)
            if change.verdict == "pass":
                baselines, verification = ran, replace(change, warnings=last.measurement.warnings)
        return self._describe_judged([last], baselines, verification)

    def restate(self, entry: Entry) -> Verdict:
        """Return the verdict of a failure, which needs no comparison."""
        assert entry.problem is not None
        verdict = self._describe([entry], [], entry.problem)
        return replace(verdict, failure=entry.failure, verification=entry.verification)

    def _judge_entries(self, entries: list[Entry]) -> Verdict | None:
        last = entries[-1]
        if last.problem:
            return self.restate(last)
        own = [*takewhile(lambda entry: _is_repeat(entry, last), reversed(entries))][::-1]
        baselines = self._match_baselines(Tuning(), last)
        if not baselines:
            return self._carry_proof(last)
        verification = judge_speculation(make_side(baselines), make_side(own), self.verify)
        return self._describe_judged(own, baselines, verification)

    def _choose_run(self, tuning: Tuning) -> list[Entry]:
        """The entries to judge a command by.

        An incumbent is measured in each run, to compare candidates with. Unless that run has a
        baseline too, this is weaker evidence of its own gain than the trial that it once passed.
        """
        entries = [
            entry
            for entry in self.list_entries(tuning)
            if entry.candidate.purpose == "speculate"
            or entry.while_kept
            or (entry.candidate.purpose == "baseline" and (entry.measurement or entry.is_failure))
        ]
        runs = [list(each) for _, each in groupby(entries, lambda entry: entry.run)]
        return max(reversed(runs), key=self._has_own_baseline, default=[])

    def _has_own_baseline(self, entries: list[Entry]) -> bool:
        if any(entry.problem or entry.candidate.purpose == "speculate" for entry in entries):
            return True
        last = entries[-1]
        return any(each.run == last.run for each in self._match_baselines(Tuning(), last))

    def _list_baselines(self, like: Tuning, power_mode: str | None) -> list[Entry]:
        return [
            entry
            for entry in self.list_entries()
            if entry.measurement
            and entry.candidate.purpose == "baseline"
            and (entry.tuning.speculative, entry.power_mode) == (like.speculative, power_mode)
        ]

    def _match_baselines(self, like: Tuning, entry: Entry) -> list[Entry]:
        baselines = self._list_baselines(like, entry.power_mode)
        same_run = [each for each in baselines if each.run == entry.run]
        return same_run or [each for each in baselines if each.number < entry.number][-1:]

    def _carry_proof(self, entry: Entry) -> Verdict | None:
        """Judge a measurement that has no baseline by the command's earlier proof."""
        proof = self.proof
        if proof is None or proof.tuning.speculative != entry.tuning.speculative:
            return None
        if entry.number in proof.entries:
            return replace(proof, recalled=entry.run != self.run)
        then = self.get_entries(proof.entries)[-1:]
        carried = carry_proof(proof, then[0], entry, self.verify) if then else None
        if carried is None:
            return None
        compared_with = (then[0].number, *proof.compared_with[-1:])
        return replace(self._describe_judged([entry], [], carried), compared_with=compared_with)

    def _describe_judged(
        self, own: list[Entry], baselines: list[Entry], result: Verification
    ) -> Verdict:
        """Return the verdict for a comparison, with each side's KV cache size filled in."""
        before = baselines[-1].kv_cache_tokens if baselines else result.baseline.kv_cache_tokens
        result = replace(
            result,
            baseline=replace(result.baseline, kv_cache_tokens=before),
            candidate=replace(result.candidate, kv_cache_tokens=own[-1].kv_cache_tokens),
        )
        return replace(self._describe(own, baselines, result.finding), verification=result)

    def _describe(self, own: list[Entry], baselines: list[Entry], finding: Finding) -> Verdict:
        last = own[-1]
        return Verdict(
            own[0].candidate,
            finding,
            last.conditions,
            prefill_fraction=last.measurement.prefill_fraction if last.measurement else 0.0,
            power_mode=last.power_mode,
            at_unix=last.at_unix,
            recalled=last.run != self.run,
            entries=tuple(entry.number for entry in own),
            compared_with=tuple(entry.number for entry in baselines),
        )


def make_side(entries: Sequence[Entry]) -> Side:
    tuning = entries[-1].tuning
    return Side(tuple(map(_get_measurement, entries)), name_method(tuning), tuning.most_batch)


def _get_measurement(entry: Entry) -> Measurement:
    assert entry.measurement is not None
    return entry.measurement


def _is_repeat(entry: Entry, of: Entry) -> bool:
    return entry.measurement is not None and entry.power_mode == of.power_mode
