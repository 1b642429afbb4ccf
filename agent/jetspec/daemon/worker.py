"""Do what the loop must not wait for: a probe, a model check, a download or a benchmark."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from threading import Event
from typing import Any

from pydantic import TypeAdapter

from jetspec.bench.job import MeasureJob, MeasureResult
from jetspec.command.launch import Launch
from jetspec.command.redact import redact
from jetspec.config.model import Config
from jetspec.config.records import Prompt
from jetspec.core.facts import ModelReport
from jetspec.core.state.effects import CheckModels, Fetch, Measure, SendProbe, Work
from jetspec.core.state.observation import Done, Probed
from jetspec.daemon.logs import log
from jetspec.host.jobs import Job, follow_program
from jetspec.host.models.check import check_models
from jetspec.host.models.fetch import Spawn, fetch_model
from jetspec.host.process import Running, start_program, stop_afterwards
from jetspec.reasons import Finding, Reason
from jetspec.report.status import JobProgress
from jetspec.server.client import Endpoint
from jetspec.server.probe import probe_server

_BENCHMARK_DIED = Finding(
    Reason.BENCHMARK_FAILED,
    "the benchmark's own process ended with no result",
    "See `journalctl -u jetspec`, then run `jetspec retry`.",
)


@dataclass(frozen=True)
class WorkContext:
    """What work needs that decisions do not: secrets, prompts, and a way to run programs."""

    config: Config
    load_prompts: Callable[[], tuple[Prompt, ...] | None]
    endpoint: Endpoint
    launch: Launch
    sysroot: str
    spawn: Spawn

    @property
    def secrets(self) -> tuple[str, ...]:
        return (*self.launch.secrets, self.endpoint.api_key or "")


class WorkProgress:
    """How far the work under way has come."""

    def __init__(self) -> None:
        self.step: JobProgress | None = None
        self.busy = False
        """The benchmark is waiting for other clients' requests to end."""

        self._counted_from = (0.0, 0)

    def note_step(self, name: str, done: int, total: int | None) -> None:
        """Record a count, and estimate the time left from its pace so far."""
        now = time.monotonic()
        if self.step is None or done < (self.step.done or 0):
            self._counted_from = (now, done)
        since, first = self._counted_from
        left = (now - since) * (total - done) / (done - first) if total and done > first else None
        self.step = JobProgress(name, done, total, left)


class Worker:
    """Runs one piece of work and one probe at a time, and calls `wake` as each ends."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self.progress = WorkProgress()
        self._wake = wake
        self._work: Work | None = None
        self._job: Job[Done] | None = None
        self._probe: Job[Probed] | None = None
        self._probed_invocation = ""

    def keep_doing(self, work: Work | None, context: WorkContext) -> None:
        """Start `work` unless it is under way, and cancel any other."""
        if work != self._work:
            self.stop()
            self._work = work
            self._job = (
                Job(partial(_do, work, context, self.progress), self._wake) if work else None
            )

    def take_result(self) -> Done | None:
        if done := self._job.result if self._job else None:
            self.stop()
        return done

    def stop(self) -> None:
        if self._job:
            self._job.cancel()
        self._work, self._job, self.progress = None, None, WorkProgress()

    def probe(self, look: SendProbe, endpoint: Endpoint) -> None:
        """Start a probe, unless one of the same vLLM process is still to be taken."""
        if self._probe and not self._probe.crashed and look.invocation == self._probed_invocation:
            return

        def ask(_: Event) -> Probed:
            found = probe_server(endpoint, look.generate, look.timeout, look.unless_past)
            return Probed(look.invocation, found)

        self._probe, self._probed_invocation = Job(ask, self._wake), look.invocation

    def take_probe(self) -> Probed | None:
        if probed := self._probe.result if self._probe else None:
            self._probe = None
        return probed


def _do(work: Work, context: WorkContext, progress: WorkProgress, cancelled: Event) -> Done:
    try:
        if isinstance(work, CheckModels):
            done = Done(work, reports=check_models(work.models, context.launch))
        elif isinstance(work, Measure):
            done = _measure(work, context, progress, cancelled)
        else:
            tell = partial(progress.note_step, f"downloading {work.report.model}")
            tell(0, work.report.size_bytes)
            problem = fetch_model(work.report, context.launch, context.spawn, tell, cancelled)
            done = Done(work, problem)
    except Exception:
        # With no result at all, the run would wait for ever.
        log.exception("A piece of work failed.")
        return _fail(work)
    if done.problem is None:
        return done
    message = redact(done.problem.message, context.secrets)
    return replace(done, problem=replace(done.problem, message=message))


def _measure(work: Measure, context: WorkContext, progress: WorkProgress, cancelled: Event) -> Done:
    with follow_program(lambda: _start_benchmark(_write_job(work, context)), cancelled) as lines:
        for message in map(json.loads, filter(None, lines)):
            if count := message.get("progress"):
                progress.note_step(count["step"], count["done"], count["total"])
                progress.busy = count["busy"]
            elif "result" in message:
                result = _adapt(MeasureResult).validate_python(message["result"])
                return Done(work, result.problem, result.measurement)
    return _fail(work)


def _write_job(work: Measure, context: WorkContext) -> MeasureJob:
    config = context.config
    return MeasureJob(
        context.endpoint,
        config.workload,
        config.verify,
        context.load_prompts(),
        context.sysroot,
        context.launch.deployment.tools,
        work.baseline,
        soundness_only=work.soundness_only,
        stall_seconds=work.stall_seconds,
        budget_seconds=config.service.trial_timeout / 2,
        source=config.verify.source,
        patience_seconds=config.service.drain_timeout,
        seen=work.seen,
        clients=work.clients,
        counted=work.counted,
    )


@cache
def _adapt(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _start_benchmark(job: MeasureJob) -> Running:
    """Start the benchmark as a process, so that it can be killed and its memory goes with it."""
    data = _adapt(MeasureJob).dump_json(job)
    process = start_program(
        [sys.executable, "-m", "jetspec.bench"],
        {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        stdin=subprocess.PIPE,
        stderr=None,
        cwd="/",
        start_new_session=True,
    )
    assert process.stdin is not None
    with suppress(BrokenPipeError), process.stdin:
        process.stdin.write(data)
    return stop_afterwards(process)


def _fail(work: Work) -> Done:
    if isinstance(work, CheckModels):
        return Done(work, reports=tuple(ModelReport(model, "unknown") for model in work.models))
    if isinstance(work, Fetch):
        message = f"{work.report.model} could not be downloaded ahead, so vLLM will fetch it."
        return Done(work, Finding(Reason.DRAFT_NOT_FETCHED, message))
    return Done(work, _BENCHMARK_DIED)
