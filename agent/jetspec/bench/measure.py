"""One measurement, from a job to its result."""

import time
from collections.abc import Callable
from dataclasses import replace

from jetspec.bench import summary
from jetspec.bench.job import MeasureJob, MeasureResult, Progress
from jetspec.bench.pacing import Crowded
from jetspec.bench.probes import Probes
from jetspec.bench.prompts import name_prompt
from jetspec.bench.sampling import BASELINE_SLICES, SamplePlan, Sampler
from jetspec.bench.sender import Overfull
from jetspec.bench.session import Recorded, Session
from jetspec.core.usage import Usage, add_usage
from jetspec.core.verdict.measurement import Counts, Level, Measurement
from jetspec.core.verdict.soundness import find_refusals
from jetspec.reasons import Finding, Reason, Refusal
from jetspec.server.client import Rejected, ServerError, TimedOut
from jetspec.server.probe import probe_server

SLICES_AN_INTERVAL = 4
"""Of `watch_interval`."""

LEAST_REFUSED_SHARE = 0.1
LOG_HINT = "vLLM's log should say why."
_ASLEEP = Finding(Reason.ASLEEP, "vLLM was put to sleep", "Wake it, then run `jetspec retry`.")


class TrafficTimer:
    """Times the clients' own requests, by watching vLLM's counters.

    Each rise with a new request and enough tokens is a slice. The probes, one round of prompts and
    the load check are still sent beside the traffic.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self.slices: list[Usage] = list(session.job.seen)

    def gather(self) -> bool:
        """Collect enough slices. Return False if no request ends for a while first."""
        session, traffic = self._session, self._session.sender.traffic
        pause = session.job.verify.watch_interval / SLICES_AN_INTERVAL
        patience = max(session.job.patience_seconds, SLICES_AN_INTERVAL * pause)
        first = last = traffic.refresh()
        moved = time.monotonic()
        while not session.plan.has_enough_traffic(self.slices, session.is_late()):
            session.pacing.note_slices(len(self.slices), session.plan.count_slices())
            if time.monotonic() - moved > patience:
                return False
            time.sleep(pause)
            now = traffic.refresh()
            moved, last = time.monotonic() if now.finished != last.finished else moved, now
            if now.usage and first.usage and (rise := now.usage.minus(first.usage)).is_slice(0):
                self.slices.append(rise)
                first = now
        return True


def measure(job: MeasureJob, tell: Callable[[Progress], None] = lambda _: None) -> MeasureResult:
    """Measure the server, or return the problem that stopped it.

    A problem's message is a clause, like a verdict's, and never quotes a prompt.
    """
    began = time.monotonic()
    # Both sides must be measured at the same load.
    admitted = job.baseline.admitted if job.baseline else None
    plan = SamplePlan(
        job.workload, job.verify, job.baseline, job.full, job.soundness_only, admitted
    )
    try:
        measurement = _measure_as_admitted(job, plan, tell)
    except Refusal as refusal:
        return MeasureResult(None, refusal.finding)
    except Rejected as error:
        hint = "Check service.api_key_file." if error.is_about_key else "Check service.url."
        return MeasureResult(None, Finding(Reason.BENCHMARK_FAILED, str(error), hint))
    except TimedOut as error:
        asleep = probe_server(job.endpoint, False, job.stall_seconds).state == "asleep"
        return MeasureResult(
            None, _ASLEEP if asleep else Finding(Reason.HUNG, str(error), LOG_HINT)
        )
    except ServerError as error:
        return MeasureResult(None, Finding(Reason.CRASHED, str(error), LOG_HINT))
    return MeasureResult(replace(measurement, seconds=round(time.monotonic() - began, 3)), None)


def _measure_as_admitted(
    job: MeasureJob, plan: SamplePlan, tell: Callable[[Progress], None]
) -> Measurement:
    """Measure, and start again at a lower load if the server's queue turns requests away."""
    session = Session(job, plan, tell)
    probes, sampler = Probes(session), Sampler(session, plan)
    session.pacing.total = probes.count_requests() + session.count_requests()
    try:
        probes.run()
        traffic = _time_single(session, probes, sampler)
        _time_loads(session, sampler)
    except Overfull as full:
        return _measure_as_admitted(job, replace(plan, admitted=full.admitted), tell)
    session.take_greedy()
    probes.follow_up()
    return _assemble(session, probes, sampler, traffic)


def _check_clients(session: Session) -> Usage:
    """Count the clients' requests so far, and raise if they are refused as they were not before."""
    beside, baseline = session.sender.count_others(), session.job.baseline
    if baseline:
        before = add_usage([baseline.counts.clients, baseline.counts.beside])
        if found := find_refusals(before, beside, LEAST_REFUSED_SHARE):
            raise Refusal(found.reason, found.message, found.hint)
    return beside


def _time_single(session: Session, probes: Probes, sampler: Sampler) -> TrafficTimer | None:
    """Time concurrency 1 by rounds of prompts and return None, or else by traffic."""
    job, timer = session.job, TrafficTimer(session)
    has_counters = session.sender.traffic.metrics.usage is not None
    session.pacing.may_use_traffic = has_counters and job.source != "benchmark"
    # Soundness needs no client, so it does not wait for one.
    only_traffic = has_counters and job.source == "traffic" and not job.soundness_only
    by_traffic = only_traffic or bool(
        session.pacing.may_use_traffic and job.baseline and job.baseline.source == "traffic"
    )
    session.pacing.may_use_traffic &= not only_traffic
    while not (by_traffic and timer.gather()):
        _check_clients(session)
        if only_traffic:
            probes.check_life()
            continue
        try:
            sampler.sample_single()
            probes.time_long()
            return None
        except Crowded:
            by_traffic = True
    sampler.kept.clear()
    session.go_beside_traffic()
    session.take(1)  # For its answers.
    probes.time_long()
    return timer


def _time_loads(session: Session, sampler: Sampler) -> None:
    try:
        sampler.sample_loads()
    except Crowded:
        session.go_beside_traffic()
        sampler.sample_loads()
    session.pacing.may_use_traffic = False


def _assemble(
    session: Session, probes: Probes, sampler: Sampler, traffic: TrafficTimer | None
) -> Measurement:
    levels = tuple(Level(level, sampler.get_rounds(level)) for level in sampler.kept)
    records = {
        level: [record for each in kept if isinstance(each, Recorded) for record in each.records]
        for level, kept in sampler.kept.items()
    }
    counts = Counts(
        summary.add_counters(records.get(1, ())),
        probes.long,
        probes.repeated,
        session.count_clients(),
        _check_clients(session),
    )
    common = Measurement(
        runs=tuple(
            summary.summarize(e.concurrency, e.rounds, [r.reply for r in records[e.concurrency]])
            for e in levels
        ),
        prompts=tuple(map(name_prompt, session.prompts)),
        kinds=tuple(prompt.kind for prompt in session.prompts),
        output_tokens=session.output_tokens,
        levels=levels,
        answers=tuple(session.answers),
        requests=session.sender.sent,
        warnings=(*sampler.warnings, *_warn(session.job, session)),
        max_model_len=session.model.max_model_len,
        cache_hit=probes.cache_hit,
        counts=counts,
        long_words=probes.long_words,
        admitted=session.plan.admitted,
        has_fields=any(prompt.request for prompt in session.job.prompts or ()),
    )
    if traffic:
        return summary.add_traffic(
            common, traffic.slices, session.sender.traffic.metrics.has_drafts
        )
    single = records[1]
    return replace(
        common,
        # In case the other side has to be measured by its traffic.
        slices=(*session.job.seen, *summary.list_slices(single)[-BASELINE_SLICES:]),
        acceptance=counts.single if all(each.after.has_drafts for each in single) else None,
        prefill_fraction=summary.find_prefill_fraction(levels[0].rounds),
        ngram_ceiling=summary.find_ngram_ceiling(single),
    )


def _warn(job: MeasureJob, session: Session) -> list[Finding]:
    warnings = list(session.warnings)
    if session.sender.traffic.metrics.tokens is None:
        message = "The server has no metrics, so other traffic and acceptance could not be seen."
        warnings.append(Finding(Reason.NO_METRICS, message, "Remove --disable-log-stats."))
    if admitted := session.plan.admitted:
        message = f"The server's queue holds only {admitted} at once, so no higher load was tried."
        hint = "Raise its --max-num-queued-reqs, or lower verify.load_concurrency."
        warnings.append(Finding(Reason.BUSY, message, hint))
    if session.skipped and job.prompts:
        count, first = len(session.skipped), session.skipped[0]
        message = (
            f"The server refused {count} of {count + len(session.prompts)} prompts, which are "
            f"left out. For example, {first.message}."
        )
        warnings.append(Finding(Reason.PROMPTS_SKIPPED, message, first.hint))
    return warnings
