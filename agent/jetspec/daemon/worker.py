"""Slow work, one piece at a time, beside the loop: checking drafts, fetching one, measuring."""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from pydantic import TypeAdapter

from jetspec.bench.job import MeasureJob, MeasureResult
from jetspec.command.launch import Launch
from jetspec.command.redact import redact
from jetspec.config.fields import Prompt
from jetspec.config.model import Config
from jetspec.core.facts import ModelReport
from jetspec.core.state.effects import CheckModels, Fetch, Measure, Work
from jetspec.core.state.observation import Done
from jetspec.daemon.logs import log
from jetspec.host.models.check import check_models
from jetspec.host.models.fetch import Spawn, fetch_model
from jetspec.reasons import Finding, Reason
from jetspec.report.status import Step
from jetspec.server.client import Endpoint

# Downloads share one unit's name, so a cancelled one must have ended before the next begins.
_FETCHING = threading.Lock()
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


class Worker:
    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._job: _Job | None = None

    @property
    def step(self) -> Step | None:
        return self._job.step if self._job else None

    @property
    def busy(self) -> bool:
        return self._job is not None and self._job.busy

    def keep_doing(self, work: Work | None, context: WorkContext) -> None:
        if self._job and self._job.work == work:
            return
        self.stop()
        self._job = _Job(work, context, self._wake) if work else None

    def take_result(self) -> Done | None:
        done = self._job.done if self._job else None
        if done:
            self._job = None
        return done

    def stop(self) -> None:
        if self._job:
            self._job.cancel()
        self._job = None


class _Job:
    def __init__(self, work: Work, context: WorkContext, wake: Callable[[], None]) -> None:
        self.work = work
        self.step: Step | None = None
        self._counted_from = (0.0, 0)
        self.busy = False
        self.done: Done | None = None
        self._context, self._wake = context, wake
        self._cancelled = threading.Event()
        self._child = _start_benchmark() if isinstance(work, Measure) else None
        threading.Thread(target=self._run, name="work", daemon=True).start()

    def cancel(self) -> None:
        self._cancelled.set()
        if self._child:
            self._child.kill()

    def _note_step(self, name: str, done: int, total: int | None) -> None:
        """The time left is at the pace since this count began."""
        now = time.monotonic()
        if self.step is None or done < (self.step.done or 0):
            self._counted_from = (now, done)
        since, first = self._counted_from
        left = (now - since) * (total - done) / (done - first) if total and done > first else None
        self.step = Step(name, done, total, left)

    def _run(self) -> None:
        try:
            done = self._do(self.work)
        except Exception:
            # With no result at all, the run would wait for ever.
            log.exception("A piece of work failed.")
            done = _fail(self.work)
        if done.problem:
            secrets = (*self._context.launch.secrets, self._context.endpoint.api_key or "")
            message = redact(done.problem.message, secrets)
            done = replace(done, problem=replace(done.problem, message=message))
        self.done = done
        self._wake()

    def _do(self, work: Work) -> Done:
        launch = self._context.launch
        if isinstance(work, CheckModels):
            return Done(work, reports=check_models(work.models, launch))
        if isinstance(work, Measure):
            return self._measure(work)

        def tell(done: int, total: int | None) -> None:
            self._note_step(f"downloading {work.report.model}", done, total)

        tell(0, work.report.size_bytes)
        with _FETCHING:
            if self._cancelled.is_set():
                return _fail(work)
            problem = fetch_model(work.report, launch, self._context.spawn, tell, self._cancelled)
        return Done(work, problem)

    def _measure(self, work: Measure) -> Done:
        child = self._child
        assert child and child.stdin and child.stdout
        done = _fail(work)
        with suppress(BrokenPipeError), child:
            child.stdin.write(_adapt(MeasureJob).dump_json(_write_job(work, self._context)))
            child.stdin.close()
            for line in child.stdout:
                message = json.loads(line) if line.endswith(b"\n") else {}
                if progress := message.get("progress"):
                    self._note_step(progress["step"], progress["done"], progress["total"])
                    self.busy = progress["busy"]
                elif "result" in message:
                    result = _adapt(MeasureResult).validate_python(message["result"])
                    done = Done(work, result.problem, result.measurement)
        return done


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
    )


@cache
def _adapt(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _start_benchmark() -> subprocess.Popen[bytes]:
    """A process of its own: it can be killed, and its memory goes with it."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    environment.pop("NOTIFY_SOCKET", None)
    return subprocess.Popen(
        [sys.executable, "-m", "jetspec.bench"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
        cwd="/",
        start_new_session=True,
    )


def _fail(work: Work) -> Done:
    if isinstance(work, CheckModels):
        return Done(work, reports=tuple(ModelReport(model, "unknown") for model in work.models))
    if isinstance(work, Fetch):
        message = f"{work.report.model} could not be downloaded ahead, so vLLM will fetch it."
        return Done(work, Finding(Reason.DRAFT_NOT_FETCHED, message))
    return Done(work, _BENCHMARK_DIED)
