"""One measurement, from a job to its result."""

import time
from collections.abc import Callable

from jetspec.bench import summary
from jetspec.bench.job import MeasureJob, MeasureResult, Progress
from jetspec.bench.prompts import name_prompt
from jetspec.bench.sampling import Plan, Sampler
from jetspec.bench.session import Recorded, Session
from jetspec.core.verdict.measurement import Level, Measurement
from jetspec.reasons import Finding, Reason, Refusal
from jetspec.server.client import Rejected, ServerError, TimedOut, open_client

LOG_HINT = "vLLM's log should say why."


def measure(job: MeasureJob, tell: Callable[[Progress], None] = lambda _: None) -> MeasureResult:
    """A problem's message is a clause, like a verdict's, and never quotes a prompt."""
    began = time.monotonic()
    plan = Plan(job.workload, job.verify, job.baseline, job.full, job.soundness_only)
    try:
        with open_client(job.endpoint, job.stall_seconds) as client:
            session = Session(client, job, plan, tell)
            session.warm_up()
            session.probe_tools()
            session.probe_long()
            sampler = Sampler(session, plan)
            sampler.run()
            session.follow_up()
    except Refusal as refusal:
        return MeasureResult(None, refusal.finding)
    except Rejected as error:
        hint = "Check service.api_key_file." if error.is_about_key else "Check service.url."
        return MeasureResult(None, Finding(Reason.BENCHMARK_FAILED, str(error), hint))
    except ServerError as error:
        reason = Reason.HUNG if isinstance(error, TimedOut) else Reason.CRASHED
        return MeasureResult(None, Finding(reason, str(error), LOG_HINT))
    return MeasureResult(_assemble(job, session, sampler, time.monotonic() - began), None)


def _assemble(job: MeasureJob, session: Session, sampler: Sampler, seconds: float) -> Measurement:
    levels = tuple(Level(level, sampler.get_rounds(level)) for level in sampler.kept)
    records = {
        level: [record for each in kept if isinstance(each, Recorded) for record in each.records]
        for level, kept in sampler.kept.items()
    }
    return Measurement(
        runs=tuple(
            summary.summarize(e.concurrency, e.rounds, [r.reply for r in records[e.concurrency]])
            for e in levels
        ),
        seconds=round(seconds, 3),
        acceptance=summary.add_acceptance(records[1]),
        prefill_fraction=summary.find_prefill_fraction(levels[0].rounds),
        ngram_ceiling=summary.find_ngram_ceiling(records[1]),
        prompts=tuple(map(name_prompt, session.prompts)),
        kinds=tuple(prompt.kind for prompt in session.prompts),
        output_tokens=session.output_tokens,
        levels=levels,
        answers=tuple(session.answers),
        requests=session.sender.sent,
        warnings=(*sampler.warnings, *_warn(job, session)),
    )


def _warn(job: MeasureJob, session: Session) -> list[Finding]:
    warnings = []
    if session.sender.traffic.metrics.tokens is None:
        message = "The server has no metrics, so other traffic and acceptance could not be seen."
        warnings.append(Finding(Reason.NO_METRICS, message, "Remove --disable-log-stats."))
    if session.skipped and job.prompts:
        count, first = len(session.skipped), session.skipped[0]
        message = (
            f"The server turned down {count} of {count + len(session.prompts)} prompts, which are "
            f"left out. For one, {first.message}."
        )
        warnings.append(Finding(Reason.PROMPTS_SKIPPED, message, first.hint))
    return warnings
