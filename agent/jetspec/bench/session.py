"""The requests of one measurement: warm-up, probes, rounds and waves."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice, starmap
from pathlib import Path
from typing import Any

import httpx

from jetspec.bench import prompts
from jetspec.bench.job import MeasureJob, Progress
from jetspec.bench.rejections import advise, quote_rejection
from jetspec.bench.sampling import Plan, Taken
from jetspec.bench.sender import Body, Sender
from jetspec.bench.summary import Record, read_answer, time_reply
from jetspec.config.model import Prompt
from jetspec.core.verdict.measurement import Answer, ProbeKind
from jetspec.host.board import is_throttled
from jetspec.reasons import Finding, Reason, Refusal
from jetspec.server.client import Rejected, fetch_model
from jetspec.server.stream import CHAT, COMPLETIONS, Reply, Route, build_body

EASY_TOKENS = 32
TOOL_TOKENS = 384
"""Room for a reasoning model to think before it calls."""

HEAD_WINDOW = 2048
"""Many draft heads are trained to this length, and some crash the server past it."""

LONG_TOKENS = 48


@dataclass(frozen=True)
class Recorded(Taken):
    records: tuple[Record, ...] = ()


class Session:
    def __init__(
        self, client: httpx.Client, job: MeasureJob, plan: Plan, tell: Callable[[Progress], None]
    ) -> None:
        self._job, self._plan, self._tell = job, plan, tell
        self._model = fetch_model(client)
        self._route: Route = CHAT
        self._tools = job.tools
        self._spares = self._list_prompts()
        self._step, self._done = "waiting for the server to be idle", 0
        self.prompts: list[Prompt] = []
        self._total = self._count_requests()
        self.skipped: list[Finding] = []
        self.answers: dict[Answer, None] = {}
        self.output_tokens = self._fit(job.workload.output_tokens)
        self.sender = Sender(client, job.stall_seconds, lambda: self._report(busy=True))
        self._began = time.monotonic()

    def warm_up(self) -> None:
        """One wave that thins out, so that every batch size has run before any is timed."""
        self._begin("warming up")
        size = max(self._plan.loads)
        tools = prompts.TOOL_PROMPTS[: size - 1] if self._tools else ()
        easy = list(islice(cycle(prompts.EASY_PROMPTS), size - len(tools)))
        bodies = [*map(self._write_tool_probe, tools), *starmap(self._write_easy, enumerate(easy))]
        outcomes = self.sender.exchange(self._route, bodies, timed=False).outcomes
        if isinstance(error := outcomes[-1], Rejected):
            if self._route == CHAT and (error.status != 400 or "chat" in error.said.lower()):
                # A base model has no chat template.
                self._route, self._tools = COMPLETIONS, False
                return self.warm_up()
            raise self._refuse(error)
        for prompt, outcome in zip(tools, outcomes, strict=False):
            self._tools &= self._note_probe(prompt, outcome, size, "tool") is not None
        for prompt, outcome in zip(easy, outcomes[len(tools) :], strict=True):
            self._note_probe(prompt, outcome, size, "easy")
        return self._advance(size)

    def follow_up(self) -> None:
        """A loop on one or two prompts may be the model's own; on easy ones as well, it is not."""
        known = self._job.baseline.answers if self._job.baseline else ()
        digests = {each.digest for each in known}
        if not any(
            e.flaws and e.concurrency == 1 and e.digest not in digests for e in self.answers
        ):
            return
        asked = {each.prompt for each in known}
        for number, prompt in enumerate(prompts.EASY_PROMPTS):
            if prompts.name_prompt(prompt) in asked:
                self._begin("checking answers")
                outcome = self._send_probe(self._write_easy(number, prompt))
                self._note_probe(prompt, outcome, 1, "easy")

    def probe_tools(self) -> None:
        for prompt in prompts.TOOL_PROMPTS if self._tools else ():
            self._begin("checking tool calls")
            outcome = self._send_probe(self._write_tool_probe(prompt))
            answer = self._note_probe(prompt, outcome, 1, "tool")
            # One missing call proves little, so it is followed up.
            if answer is None or not answer.flaws:
                return

    def probe_long(self) -> None:
        """Token counts are the server's to know, so the prompt is resized until it says it fits."""
        words = HEAD_WINDOW + LONG_TOKENS
        for _ in range(6 if self._has_long_context() else 0):
            self._begin("checking a long prompt")
            prompt = prompts.write_long_prompt(words)
            outcome = self._send_probe(self._write(prompt, LONG_TOKENS, {}))
            self._note_probe(prompt, outcome, 1, "long")
            if isinstance(outcome, Rejected):
                words = words * 9 // 10
            elif outcome.prompt_tokens and outcome.prompt_tokens <= HEAD_WINDOW:
                words = words * (HEAD_WINDOW + LONG_TOKENS) // outcome.prompt_tokens
            else:
                return

    def take(self, concurrency: int) -> Recorded:
        self._begin(f"measuring at concurrency {concurrency}")
        if concurrency > 1:
            batches = [[self.prompts[n % len(self.prompts)] for n in range(concurrency)]]
        elif self.prompts:
            batches = [[prompt] for prompt in self.prompts]
        else:
            return self._take_first_round()
        return _join([self._measure(batch) for batch in batches])

    def is_late(self) -> bool:
        return time.monotonic() - self._began > self._job.budget_seconds

    def _take_first_round(self) -> Recorded:
        """It also settles the prompts: one that a baseline turns down gives way to a spare."""
        taken: list[Recorded] = []
        for prompt in self._spares:
            if len(taken) == prompts.ROUND_SIZE:
                break
            try:
                taken.append(self._measure([prompt]))
                self.prompts.append(prompt)
            except Refusal as refusal:
                cause = refusal.__cause__
                if self._job.baseline or not isinstance(cause, Rejected) or cause.is_about_key:
                    raise
                hint = advise(cause, self.output_tokens)
                self.skipped.append(replace(refusal.finding, hint=hint))
        if not taken:
            first = self.skipped[0]
            message = f"all {len(self.skipped)} prompts were turned down; for one, {first.message}"
            raise Refusal(Reason.BENCHMARK_FAILED, message, first.hint)
        self._total = self._count_requests()
        return _join(taken)

    def _measure(self, batch: Sequence[Prompt]) -> Recorded:
        request = self._job.workload.request
        bodies = [self._write(prompt, self.output_tokens, request) for prompt in batch]
        exchange = self.sender.exchange(self._route, bodies, timed=True)
        records = []
        for prompt, outcome in zip(batch, exchange.outcomes, strict=True):
            if isinstance(outcome, Rejected):
                raise self._refuse(outcome, prompt.messages) from outcome
            if outcome.tokens is None:
                hint = "Point service.url at vLLM itself, not at a proxy."
                raise Refusal(Reason.BENCHMARK_FAILED, "the server reports no token counts", hint)
            records.append(Record(prompt, outcome, exchange.before, exchange.after))
            self.answers[read_answer(prompt, outcome, len(batch), _name_tools(request))] = None
        self._advance(len(batch))
        samples = tuple(time_reply(record.reply) for record in records)
        return Recorded(samples, is_throttled(Path(self._job.sysroot)), tuple(records))

    def _send_probe(self, body: Body) -> Reply | Rejected:
        outcome = self.sender.exchange(self._route, [body], timed=False).outcomes[0]
        self._advance(1)
        return outcome

    def _note_probe(
        self, prompt: Prompt, outcome: Reply | Rejected, size: int, probe: ProbeKind
    ) -> Answer | None:
        if isinstance(outcome, Rejected):
            known = self._job.baseline.answers if self._job.baseline else ()
            if any(each.prompt == prompts.name_prompt(prompt) for each in known):
                raise self._refuse(outcome)
            return None
        tools = _name_tools(prompts.TOOLS) if probe == "tool" else []
        answer = read_answer(prompt, outcome, size, tools, probe)
        self.answers[answer] = None
        return answer

    def _refuse(self, error: Rejected, private: Sequence[Any] = ()) -> Refusal:
        message = quote_rejection(error, private, self._job.endpoint.api_key)
        if self._job.baseline and error.status in (400, 422):
            hint = "Check workload.request: speculation rules out min_p and logit_bias."
            return Refusal(Reason.CONFIG_REJECTED, f"unlike the baseline, {message}", hint)
        hint = "Check service.api_key_file." if error.is_about_key else "Check workload.request."
        return Refusal(Reason.BENCHMARK_FAILED, message, hint)

    def _list_prompts(self) -> list[Prompt]:
        given, baseline = self._job.prompts or prompts.load_built_in(), self._job.baseline
        if baseline is None or not baseline.prompts:
            return prompts.rank_prompts(given)
        named = {prompts.name_prompt(prompt): prompt for prompt in given}
        if not named.keys() >= set(baseline.prompts):
            message = "the prompts are not those that the baseline was measured with"
            hint = "Use the same prompts on both sides, or measure the baseline again."
            raise Refusal(Reason.BENCHMARK_FAILED, message, hint)
        return [named[name] for name in baseline.prompts]

    def _write(self, prompt: Prompt, tokens: int, extra: Mapping[str, Any]) -> Body:
        return build_body(self._route, self._model.id, prompt.messages, self._fit(tokens), extra)

    def _write_easy(self, number: int, prompt: Prompt) -> Body:
        return self._write(prompt, EASY_TOKENS + number % 16, self._job.workload.request)

    def _write_tool_probe(self, prompt: Prompt) -> Body:
        return self._write(prompt, TOOL_TOKENS, prompts.TOOLS)

    def _fit(self, tokens: int) -> int:
        """Half of the context is left for the prompt."""
        length = self._model.max_model_len
        return min(tokens, length // 2) if length else tokens

    def _has_long_context(self) -> bool:
        length = self._model.max_model_len
        return length is None or length > HEAD_WINDOW + 2 * LONG_TOKENS

    def _count_requests(self) -> int:
        plan = self._plan
        size = len(self.prompts) or min(len(self._spares), prompts.ROUND_SIZE)
        untimed = max(plan.loads) + self._tools + self._has_long_context()
        return untimed + size * plan.count_rounds(size) + sum(plan.loads) * plan.count_waves()

    def _begin(self, step: str) -> None:
        self._step = step
        self._report()

    def _advance(self, requests: int) -> None:
        self._done += requests
        self._report()

    def _report(self, busy: bool = False) -> None:
        self._tell(Progress(self._step, self._done, max(self._total, self._done), busy))


def _join(parts: Sequence[Recorded]) -> Recorded:
    return Recorded(
        tuple(sample for part in parts for sample in part.samples),
        any(part.throttled for part in parts),
        tuple(record for part in parts for record in part.records),
    )


def _name_tools(request: Mapping[str, Any]) -> list[str]:
    tools = request.get("tools")
    functions = [t.get("function") for t in tools if isinstance(t, dict)] if tools else []
    return [str(each.get("name")) for each in functions if isinstance(each, dict)]
