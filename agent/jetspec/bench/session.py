"""The timed requests of one measurement, and what they share with its probes."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jetspec.bench import prompts
from jetspec.bench.job import MeasureJob, Progress
from jetspec.bench.pacing import Pacing
from jetspec.bench.prefixes import SharedPrefixes
from jetspec.bench.sampling import SamplePlan, Taken
from jetspec.bench.sender import Body, Exchange, Sender
from jetspec.bench.summary import TimedRequest, read_answer, time_reply
from jetspec.command.redact import redact
from jetspec.config.records import Prompt
from jetspec.core.usage import Usage, add_usage
from jetspec.core.verdict.measurement import Answer, Round
from jetspec.host.board import is_throttled
from jetspec.reasons import Finding, Reason, Refusal
from jetspec.server.client import Broken, Rejected, ServerError, call_server, fetch_model
from jetspec.server.stream import CHAT, Route, build_body

GREEDY = {"temperature": 0}
GREEDY_PROMPTS = 3
DISPLACED = 2
"""A shared prefix takes a request before each round and wave, so a round has this many fewer
prompts, and one fewer is asked at temperature 0."""


@dataclass(frozen=True)
class Recorded(Taken):
    records: tuple[TimedRequest, ...] = ()


class Session:
    def __init__(self, job: MeasureJob, plan: SamplePlan, tell: Callable[[Progress], None]) -> None:
        self.job, self.plan = job, plan
        self.model = call_server(job.endpoint, job.stall_seconds, fetch_model)
        self.route: Route = CHAT
        self._spares = self._list_prompts()
        self.prompts: list[Prompt] = []
        self.skipped: list[Finding] = []
        self.warnings: list[Finding] = []
        self.answers: dict[Answer, None] = {}
        self.output_tokens = self.fit(job.workload.output_tokens)
        self.pacing = Pacing(job, tell)
        self.sender = Sender(job.endpoint, job.stall_seconds, self._note_waiting)
        self.beside_traffic = False
        self._prefixes = SharedPrefixes(self._spares[: prompts.ROUND_SIZE], self._send_prefix)
        self._size = prompts.ROUND_SIZE - DISPLACED * bool(self._prefixes)
        if job.baseline and job.baseline.prompts:
            self._size = len(job.baseline.prompts)
        self._greedy = GREEDY_PROMPTS - bool(self._prefixes)

    def count_clients(self) -> Usage:
        """Return what clients had sent when the measurement began."""
        job, now = self.job, self.sender.first.usage
        if not (now and job.counted) or now.generated_tokens < job.counted.generated_tokens:
            return job.clients
        return add_usage([job.clients, now.minus(job.counted)])

    def go_beside_traffic(self) -> None:
        """Stop waiting for an idle server before each request."""
        self.beside_traffic, self.pacing.may_use_traffic = True, False

    def count_requests(self) -> int:
        """Return the fewest requests that are sent after the probes."""
        plan, size = self.plan, min(len(self._spares), self._size)
        timed = size * plan.count_rounds(size) + sum(plan.loads) * plan.count_waves()
        return timed + sum(map(self._is_sampled, self._spares[: self._greedy]))

    def take(self, concurrency: int) -> Recorded:
        self.pacing.begin(f"measuring at concurrency {concurrency}")
        if concurrency > 1:
            batches = [[self.prompts[n % len(self.prompts)] for n in range(concurrency)]]
        elif self.prompts:
            batches = [[prompt] for prompt in self.prompts]
        else:
            return self._take_first_round()
        return _join([self._measure(batch) for batch in batches])

    def take_greedy(self) -> None:
        """Ask a few prompts again at temperature 0, since sampled answers differ by chance."""
        for prompt in filter(self._is_sampled, self.prompts[: self._greedy]):
            self.pacing.begin("checking answers")
            self._ask([prompt], GREEDY, timed=False)

    def is_late(self) -> bool:
        return self.pacing.is_late()

    def write(self, prompt: Prompt, tokens: int, fields: Mapping[str, Any]) -> Body:
        """Build a request's body. A `model` field counts only if it names a served adapter."""
        model = fields["model"] if fields.get("model") in self.model.adapters else self.model.id
        limit = fields.get("max_tokens") or self.fit(tokens)
        return build_body(self.route, model, prompt.messages, limit, fields)

    def fit(self, tokens: int) -> int:
        """Limit an answer's length so that half of the context is left for the prompt."""
        length = self.model.max_model_len
        return min(tokens, length // 2) if length else tokens

    def explain(self, error: ServerError, what: str = "", private: bool = False) -> Exception:
        """Return what to raise for a failed request that must be answered. `what` names a probe.

        An error can echo its request, so for a `private` prompt only the HTTP status is given.
        """
        key = self.job.endpoint.api_key
        message = str(error) if private else redact(error.describe(), [key] if key else [])
        unlike = f"unlike the baseline, {what and f'for {what} '}{message}"
        if isinstance(error, Broken):
            hint = "Try another method, draft or vLLM release; vLLM's log has the error."
            return Refusal(Reason.BAD_OUTPUT, unlike, hint) if self.job.baseline else error
        if self.job.baseline and error.status in (400, 422):
            hint = (
                "Before vLLM 0.35, speculation rules out min_p and logit_bias. Check your prompts, "
                "workload.request and the model's generation_config.json for them."
            )
            return Refusal(Reason.CONFIG_REJECTED, unlike, hint)
        is_about_key = isinstance(error, Rejected) and error.is_about_key
        hint = "Check service.api_key_file." if is_about_key else "Check workload.request."
        return Refusal(Reason.BENCHMARK_FAILED, message, hint)

    def _note_waiting(self) -> None:
        self.pacing.note_waiting(self.sender.traffic.others)

    def _take_first_round(self) -> Recorded:
        """Take a round, and settle the prompts: a spare replaces one that is turned down."""
        taken: list[Recorded] = []
        self.skipped = []
        for prompt in self._spares:
            if len(taken) == self._size:
                break
            try:
                taken.append(self._measure([prompt]))
            except Refusal as refusal:
                cause = refusal.__cause__
                if self.job.baseline or not isinstance(cause, Rejected) or cause.is_about_key:
                    raise
                self.skipped.append(replace(refusal.finding, hint=self._advise(prompt, cause)))
        if not taken:
            first = self.skipped[0]
            message = f"every prompt was refused; for example, {first.message}"
            raise Refusal(Reason.BENCHMARK_FAILED, message, first.hint)
        whole = _join(taken)
        self.prompts = [record.prompt for record in whole.records]
        return whole

    def _advise(self, prompt: Prompt, error: Rejected) -> str:
        if not re.search(r"context length|max_model_len|model length|too long", error.said):
            return (
                "Use prompts that the model and its chat template take; vLLM's log has the error."
            )
        tokens = prompt.request.get("max_tokens") or self.output_tokens
        length = self.model.max_model_len
        return (
            f"Use shorter prompts, which leave room for {tokens} tokens in the context"
            f"{f' of {length}' if length else ''}, or lower workload.output_tokens."
        )

    def _measure(self, batch: Sequence[Prompt]) -> Recorded:
        exchange, records = self._ask(batch, {}, timed=not self.beside_traffic)
        samples = tuple(time_reply(record.reply) for record in records)
        if self.beside_traffic:
            samples = _allow_for_others(samples, exchange)
        return Recorded(samples, is_throttled(Path(self.job.sysroot)), records)

    def _ask(
        self, batch: Sequence[Prompt], override: Mapping[str, Any], timed: bool
    ) -> tuple[Exchange, tuple[TimedRequest, ...]]:
        written = {
            id(each): self.write(each, self.output_tokens, {**self._list_fields(each), **override})
            for each in batch
        }
        bodies = [written[id(each)] for each in batch]

        def choose_salts() -> list[str]:
            return [self._prefixes.choose_salt(each) for each in batch]

        exchange = self.sender.exchange(
            self.route, bodies, timed, None if override else choose_salts
        )
        records = []
        for prompt, body, outcome in zip(batch, bodies, exchange.outcomes, strict=True):
            if isinstance(outcome, ServerError):
                raise self.explain(outcome, private=bool(self.job.prompts)) from outcome
            if outcome.tokens is None:
                hint = "Point service.url at vLLM itself, not at a proxy."
                raise Refusal(Reason.BENCHMARK_FAILED, "the server reports no token counts", hint)
            records.append(TimedRequest(prompt, outcome, exchange.before, exchange.after))
            self.answers[read_answer(prompt, outcome, len(batch), body)] = None
        self.pacing.advance(
            len(batch), max(each.reply.ended - each.reply.started for each in records)
        )
        return exchange, tuple(records)

    def _send_prefix(self, prefix: Prompt, salt: str) -> None:
        """Put a prefix in the cache. If it is turned down, the prompts are timed uncached."""
        fields = {**self._list_fields(prefix), "max_tokens": 1, "min_tokens": 0}
        self.sender.exchange(self.route, [self.write(prefix, 1, fields)], False, lambda: [salt])

    def _list_fields(self, prompt: Prompt) -> dict[str, Any]:
        return {**self.job.workload.request, **prompt.request}

    def _is_sampled(self, prompt: Prompt) -> bool:
        return self._list_fields(prompt).get("temperature") != 0

    def _list_prompts(self) -> list[Prompt]:
        given, baseline = self.job.prompts or prompts.load_built_in(), self.job.baseline
        if baseline is None or not baseline.prompts:
            return prompts.rank_prompts(given)
        named = {prompts.name_prompt(prompt): prompt for prompt in given}
        if not named.keys() >= set(baseline.prompts):
            message = "the prompts are not those that the baseline was measured with"
            hint = "Use the same prompts on both sides, or measure the baseline again."
            raise Refusal(Reason.BENCHMARK_FAILED, message, hint)
        return [named[name] for name in baseline.prompts]


def _allow_for_others(wave: Round, exchange: Exchange) -> Round:
    """Return the times that the wave would have had with no other traffic.

    At this size a step's time grows about as the square root of its batch.
    """
    own = sum(sample.tokens for sample in wave)
    served = (exchange.after.generated_tokens or 0) - (exchange.before.generated_tokens or 0)
    scale = math.sqrt(own / served) if served > own > 0 else 1.0
    return tuple(
        replace(each, ttft=round(each.ttft * scale, 6), latency=round(each.latency * scale, 6))
        for each in wave
    )


def _join(parts: Sequence[Recorded]) -> Recorded:
    return Recorded(
        tuple(sample for part in parts for sample in part.samples),
        any(part.throttled for part in parts),
        tuple(record for part in parts for record in part.records),
    )
