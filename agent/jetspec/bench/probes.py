"""Requests that use what the server has switched on. Only the long prompt is timed.

A probe that the baseline's server turns down is passed over. One that it answered, the
candidate's server must answer too.

If it turns one down, the reason is ConfigRejected; if it gives HTTP 500, BadOutput; and if it dies,
Crashed. Each probe looks for one thing:

    no sampling set   a default of the server's, such as min_p, that speculation rules out
    tool calls        calls that are malformed, lack a required argument, or come as text
    two calls at once the same, where only one of the calls is broken
    response_format   errors, and answers that are not JSON
    image, adapters   errors and crashes
    a long prompt     a crash past the window of a head, and what a long context costs
    the same again    an answer that is broken only on a prefix-cache hit, or a lost hit
"""

from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from typing import Any, NamedTuple

from jetspec.bench import prompts
from jetspec.bench.prompts import name_prompt
from jetspec.bench.sender import Exchange
from jetspec.bench.session import GREEDY, Session
from jetspec.bench.summary import read_answer
from jetspec.config.records import Prompt
from jetspec.core.usage import Usage
from jetspec.core.verdict.measurement import Answer, ProbeKind
from jetspec.reasons import Finding, Reason
from jetspec.server.client import Rejected, ServerError
from jetspec.server.stream import CHAT, COMPLETIONS, Reply

EASY_TOKENS = 32
ANSWER_TOKENS = 1024
"""Room for a reasoning model to think before it calls a tool or writes JSON. Others stop early."""

TOOLS_IN_WAVE = 4
MOST_ADAPTERS = 2
HEAD_WINDOW = 2048
"""Many draft heads are trained to this length, and some crash the server past it."""

LONG_TOKENS = 48
USUAL_LONG = 8000
"""Tokens of the long prompt, unless clients send long ones or the window is under twice this."""

LENGTH_STEP = 500
"""The clients' length is rounded to this, so that a second baseline is sent the same prompt."""

CACHE_BLOCKS = 3
"""A method may give up one block of a hit, which must not look like the loss of all."""

WORDS_A_TOKEN = 0.93
LEAST_LONG_WORDS = 72
LEAST_HIT = 0.25
"""The share of a repeated prompt that the cache must have had. It holds only whole blocks."""

_TWO_CALLS = "Read the temperature in the kitchen and in the cellar. Make both tool calls at once."
_NO_JSON = Finding(
    Reason.ANSWERS_UNCHECKED,
    "The probe with response_format reached its token limit, so JSON was not checked.",
    "If clients ask for JSON, add such requests, with enough max_tokens, to the prompts file.",
)

_NAMES: dict[ProbeKind, str] = {
    "easy": "a short question",
    "plain": "a request that sets no sampling",
    "long": "a long prompt",
    "cached": "a repeated prompt",
    "tool": "a request with tools",
    "calls": "a request for two tool calls",
    "json": "a request with response_format",
    "image": "a request with an image",
    "adapter": "a request to a LoRA adapter",
}


class _Probe(NamedTuple):
    kind: ProbeKind
    prompt: Prompt
    tokens: int = EASY_TOKENS
    fields: Mapping[str, Any] = GREEDY


class Probes:
    def __init__(self, session: Session) -> None:
        self._session, self._pacing = session, session.pacing
        self._known = session.job.baseline.answers if session.job.baseline else ()
        self.cache_hit: bool | None = None
        self.long_words = self._count_long_words()
        self.long = self.repeated = Usage()

    def count_requests(self) -> int:
        has_long = self.long_words >= LEAST_LONG_WORDS
        return len(self._list_wave()) + len(self._list_features()) + 2 * has_long

    def run(self) -> None:
        self._warm_up()
        for probe in self._list_features():
            outcome = self._send([probe])[0].outcomes[0]
            if probe.kind == "json" and isinstance(outcome, Reply) and outcome.finish == "length":
                self._session.warnings.append(_NO_JSON)

    def time_long(self) -> None:
        """Send a long prompt twice, resizing it until the server's count of its tokens fits."""
        baseline, timed = self._session.job.baseline, not self._session.beside_traffic
        passes_head = self.long_words > HEAD_WINDOW and not (baseline and baseline.long_words)
        for _ in range(6 if self.long_words >= LEAST_LONG_WORDS else 0):
            exchange, cold = self._send([_write_long("long", self.long_words)], timed=timed)
            outcome = exchange.outcomes[0]
            if isinstance(outcome, Rejected):
                self.long_words = self.long_words * 4 // 5
            elif not (isinstance(outcome, Reply) and cold):
                return
            elif passes_head and 0 < (tokens := outcome.prompt_tokens or 0) <= HEAD_WINDOW:
                self.long_words = self.long_words * (HEAD_WINDOW + LONG_TOKENS) // tokens
            else:
                self._probe_cache(exchange, cold, outcome.prompt_tokens or self.long_words, timed)
                return

    def check_life(self) -> None:
        """Send one short request, since a server that has hung looks like one with no clients."""
        self._exchange([self._write_easy(0, prompts.EASY_PROMPTS[0])])

    def follow_up(self) -> None:
        """Ask the easy prompts again if a new answer had a flaw.

        A loop on one or two prompts may be the model's own; on easy ones as well, it is not.
        """
        digests, asked = {each.digest for each in self._known}, {e.prompt for e in self._known}
        answers = self._session.answers
        if any(e.flaws and e.concurrency == 1 and e.digest not in digests for e in answers):
            for number, prompt in enumerate(prompts.EASY_PROMPTS):
                if name_prompt(prompt) in asked:
                    self._send([self._write_easy(number, prompt)])

    def _warm_up(self) -> None:
        """Send one wave that thins out, so that every batch size has run before any is timed."""
        session, wave = self._session, self._list_wave()
        self._pacing.begin("warming up")
        exchange = self._exchange(wave)
        plain = exchange.outcomes[-1]
        lacks_chat = isinstance(plain, Rejected) and (
            plain.status != 400 or "chat" in plain.said.lower()
        )
        if lacks_chat and session.route == CHAT:
            session.route = COMPLETIONS  # A base model has no chat template.
            return self._warm_up()
        self._note(wave, exchange)
        return None

    def _list_wave(self) -> list[_Probe]:
        size = max(self._session.plan.loads, default=1)
        tools = self._list_tools()[: min(max(size - 2, 0), TOOLS_IN_WAVE)]
        *easy, last = islice(cycle(prompts.EASY_PROMPTS), size - len(tools))
        # Temperature 0 would hide a default of the server's that speculation rules out.
        plain = _Probe("plain", last, EASY_TOKENS, {})
        return [*tools, *(self._write_easy(*each) for each in enumerate(easy)), plain]

    def _write_easy(self, number: int, prompt: Prompt) -> _Probe:
        fields = {**self._session.job.workload.request, **GREEDY}
        return _Probe("easy", prompt, EASY_TOKENS + number % 16, fields)

    def _list_tools(self) -> list[_Probe]:
        offered = self._session.job.tools and self._session.route == CHAT
        fields = {**prompts.TOOLS, **GREEDY}
        single = [_Probe("tool", e, ANSWER_TOKENS, fields) for e in prompts.TOOL_PROMPTS]
        # A kind of its own is judged alone: one flaw among sound single calls could be chance.
        double = Prompt(({"role": "user", "content": _TWO_CALLS},), "tool")
        return [*single, _Probe("calls", double, ANSWER_TOKENS, fields)] if offered else []

    def _list_features(self) -> list[_Probe]:
        session, wave = self._session, self._list_wave()
        probes = [each for each in self._list_tools() if each not in wave]
        fields = {**prompts.JSON_FORMAT, **GREEDY}
        probes.append(_Probe("json", prompts.JSON_PROMPT, ANSWER_TOKENS, fields))
        if session.route == CHAT:
            probes.append(_Probe("image", prompts.write_image_prompt()))
        # Each adapter has a prompt of its own, by which its answer is known again.
        adapters = zip(
            sorted(session.model.adapters)[:MOST_ADAPTERS], prompts.EASY_PROMPTS, strict=False
        )
        return probes + [
            _Probe("adapter", prompt, EASY_TOKENS, {"model": name, **GREEDY})
            for name, prompt in adapters
        ]

    def _count_long_words(self) -> int:
        session, baseline = self._session, self._session.job.baseline
        if baseline and baseline.long_words:
            return baseline.long_words
        clients, window = session.count_clients(), session.model.max_model_len or 2 * USUAL_LONG
        theirs = round((clients.cached + clients.uncached) / LENGTH_STEP) * LENGTH_STEP
        tokens = theirs if theirs >= HEAD_WINDOW else min(USUAL_LONG, window // 2)
        words = int(min(tokens, window - 2 * LONG_TOKENS) * WORDS_A_TOKEN)
        # A word is at least a token, so these many words are sure to be enough.
        floors = (HEAD_WINDOW, CACHE_BLOCKS * session.sender.first.block_size)
        fitting = (each + LONG_TOKENS for each in floors if each + 2 * LONG_TOKENS < window)
        return max([words, *fitting])

    def _probe_cache(self, first: Exchange, cold: Answer, tokens: int, timed: bool) -> None:
        words = self.long_words
        exchange, again = self._send([_write_long("cached", words)], first.salts, timed)
        if exchange.after.usage:
            self.cache_hit = exchange.rise.cached_tokens >= LEAST_HIT * tokens
            if timed and again:
                self.long, self.repeated = first.rise, exchange.rise
        if again is None or set(again.flaws) <= set(cold.leanings):
            return
        # One flawed answer may be chance, so it is followed up.
        for fewer in (words - prompts.LINE_WORDS, words - 2 * prompts.LINE_WORDS):
            salts = self._send([_write_long("long", fewer)])[0].salts
            self._send([_write_long("cached", fewer)], salts)

    def _send(
        self, probes: Sequence[_Probe], salts: Sequence[str] = (), timed: bool = False
    ) -> tuple[Exchange, Answer | None]:
        self._pacing.begin(f"checking {_NAMES[probes[0].kind]}")
        exchange = self._exchange(probes, salts, timed)
        return exchange, self._note(probes, exchange)[0]

    def _exchange(
        self, probes: Sequence[_Probe], salts: Sequence[str] = (), timed: bool = False
    ) -> Exchange:
        session = self._session
        bodies = [session.write(each.prompt, each.tokens, each.fields) for each in probes]
        return session.sender.exchange(
            session.route, bodies, timed, (lambda: salts) if salts else None
        )

    def _note(self, probes: Sequence[_Probe], exchange: Exchange) -> list[Answer | None]:
        answers: list[Answer | None] = []
        for probe, outcome in zip(probes, exchange.outcomes, strict=True):
            if isinstance(outcome, ServerError):
                if self._must_be_answered(probe):
                    raise self._session.explain(outcome, what=_NAMES[probe.kind])
                answers.append(None)
            else:
                answer = read_answer(probe.prompt, outcome, len(probes), probe.fields, probe.kind)
                self._session.answers[answer] = None
                answers.append(answer)
        self._pacing.advance(len(probes))
        return answers

    def _must_be_answered(self, probe: _Probe) -> bool:
        name = name_prompt(probe.prompt)
        answered = any((each.probe, each.prompt) == (probe.kind, name) for each in self._known)
        return answered or probe.kind in ("easy", "plain")


def _write_long(kind: ProbeKind, words: int) -> _Probe:
    return _Probe(kind, prompts.write_long_prompt(words), LONG_TOKENS)
