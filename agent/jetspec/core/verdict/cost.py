"""The one model of a request's time, with speculation and without.

    request     = first token + (answer - 1) * step / tokens that a step yields
    first token = a fixed part + a part for each token, which is small if that is cached
    step        = a plain step + what drafting adds; both grow with the context and the batch

It is fitted to three points of a trial: the prompts one at a time, the long prompt, and the waves.
Growth is read within each side, so a change in the machine's speed between starts does not tilt it.
The machine check, the depth prediction, a carried proof, the live gain and `Regressed` all read it.
"""

import math
from dataclasses import dataclass

from jetspec.core.usage import Usage, add_usage
from jetspec.core.verdict.measurement import Counts
from jetspec.core.verdict.result import SideSummary, Verification

COVERED = 1.5
"""How many times the measured context or batch the model is trusted for."""

EXTRAPOLATED = 2.0
"""Up to here, the model errs by less than other load can move the step times that vLLM reports."""

SHORT_CONTEXT = 1000
"""Added to contexts that are compared: a step takes about the same time with any shorter one."""

LEAST_SPAN = 500
"""Tokens. Two lengths that are closer show noise rather than a slope."""

GROWTH_PAST_SLOPE, GROWTH_UNSEEN = 1 / 8, 1 / 3
"""Beyond the measured loads, a plain step may grow by this power of the excess: on top of its
slopes where both were measured, and otherwise."""

MOST_DOUBT = 1.10
"""Of the trial's gain. Wider doubt would let any loss pass, and a wrong call near the break-even
takes away little."""

MOST_DELAY_STEPS = 1.25
"""Speculation delays the first token by up to this many of its own steps, as on an H100."""

_HEAD_PREFILL = 0.06
_PREFILL_SHARES = {None: 0.0, "draft_model": 0.4}
"""The most that a method adds to the work on a prompt. A whole draft model reads the prompt too."""


def request_speedup(decoding: float, plain_prefill: float, first_token: float = 1.0) -> float:
    """Return the speed-up of whole requests, given prefill's share of a plain request's time.

    `decoding` and `first_token` are how many times faster each of the two parts is.
    """
    return 1 / (plain_prefill / first_token + (1 - plain_prefill) / decoding)


def served_speedup(decoding: float, prefill_fraction: float, first_token: float = 1.0) -> float:
    """Return the same, given prefill's share of the time that requests took with the change."""
    return prefill_fraction * first_token + (1 - prefill_fraction) * decoding


def infer_decoding(speedup: float, prefill_fraction: float, first_token: float = 1.0) -> float:
    """Return the speed-up of decoding that explains a measured one of whole requests."""
    return (speedup - prefill_fraction * first_token) / (1 - prefill_fraction)


def find_prefill_share(method: str | None) -> float:
    return _PREFILL_SHARES.get(method, _HEAD_PREFILL)


def bound_delay(method: str | None, plain_step: float, step: float) -> tuple[float, float]:
    """Return the least and the most by which drafting delays a first token, at any length."""
    if method is None:
        return 0.0, 0.0
    # A whole model writes its first draft before the first token is sent.
    least = max(step - plain_step, 0.0) / 2 if method == "draft_model" else 0.0
    return least, MOST_DELAY_STEPS * step


@dataclass(frozen=True)
class Cost:
    """A command's times in seconds. The step is that at the trial's context and batch."""

    first_token: float
    per_uncached: float
    per_cached: float
    step: float
    per_context: float
    per_request: float

    def time_first_token(self, usage: Usage, more_cached: float = 0.0) -> float:
        uncached, cached = usage.uncached - more_cached, usage.cached + more_cached
        return self.first_token + self.per_uncached * uncached + self.per_cached * cached


@dataclass(frozen=True)
class Costs:
    """The two commands of a trial, and the loads at which they were measured."""

    plain: Cost
    speculating: Cost
    trial: Usage
    contexts: tuple[float, ...]
    batches: tuple[float, ...]
    lost_tokens: float
    """Of a hit in the prefix cache, which speculation gives up."""

    has_cache_counts: bool

    clients: Usage
    """Their requests before the change."""

    doubt: float
    """Decoding may have gained this many times what the trial measured."""

    def find_reach(self, usage: Usage) -> float:
        """Return how many times beyond the measured loads these requests are; 1 within them."""

        def exceed(value: float, measured: tuple[float, ...], pad: float) -> float:
            return max((value + pad) / (max(measured) + pad), (min(measured) + pad) / (value + pad))

        most_read = max(max(self.contexts), self.contexts[0] * max(self.batches))
        return max(
            exceed(usage.context, self.contexts, SHORT_CONTEXT),
            exceed(usage.batch, self.batches, 1),
            exceed(usage.context * usage.batch, (0, most_read), SHORT_CONTEXT),
            1.0,
        )

    def covers(self, usage: Usage) -> bool:
        return self.find_reach(usage) <= COVERED

    def may_hide_lost_hits(self, usage: Usage) -> bool:
        """Return whether these requests may have lost large cache hits that nothing shows."""
        if usage.uncached < LEAST_SPAN:
            return False
        is_unseen = not (usage.cached_tokens or self.clients.requests)
        return not self.has_cache_counts or (self.lost_tokens >= LEAST_SPAN and is_unseen)

    def time_step(self, context: float, batch: float) -> tuple[float, float]:
        """Return the time of a plain step, and what drafting as in the trial adds to it."""
        plain, other = self.plain, self.speculating
        longer, more = context - self.contexts[0], batch - self.batches[0]
        step = plain.step + plain.per_context * longer * batch + plain.per_request * more
        added = other.step - plain.step + (other.per_context - plain.per_context) * longer
        added += (other.per_request - plain.per_request) * more
        return max(step, plain.step / 4), max(added, 0.0)

    def find_step_cost(self, served: Usage) -> float:
        """Return a step's time in plain steps, which is the tokens that it must yield to pay.

        The model gives a range, and the time that vLLM reports chooses within it. So other load on
        the GPU has no effect while the requests are like the trial's.
        """
        plain, added = self.time_step(served.context, served.batch)
        drafted = self.trial.drafted_per_step
        share = served.drafted_per_step / drafted if drafted else 1.0
        # One trial cannot tell a fixed cost from one for each drafted token.
        least, most = sorted((added, added * share))
        if self.find_reach(served) > EXTRAPOLATED:
            has_slopes = len(self.contexts) > 1 and len(self.batches) > 1
            plain *= self.find_reach(served) ** (GROWTH_PAST_SLOPE if has_slopes else GROWTH_UNSEEN)
            least, most = min(least, self.speculating.step - self.plain.step), math.inf
        return 1 + min(max(served.step_seconds - plain, least), most) / plain

    def estimate_speedup(
        self, served: Usage, prefill_fraction: float | None = None, credit: float = 1.0
    ) -> float:
        """Return the speed-up of requests that were served with speculation.

        `credit` multiplies the speed of decoding, to give it the benefit of a doubt.
        """
        lost = min(self.lost_tokens, served.uncached, max(served.cached, self.clients.cached))
        sooner = self.plain.time_first_token(served, lost) / self.speculating.time_first_token(
            served
        )
        decoding = credit * served.tokens_per_step / self.find_step_cost(served)
        fraction = served.prefill_fraction if prefill_fraction is None else prefill_fraction
        return served_speedup(decoding, fraction, sooner)

    def predict_speedup(self, asked: Usage, is_drafting: bool = True) -> float:
        """Return the speed-up of requests of these lengths, if a step yields as in the trial."""
        plain, added = self.time_step(asked.context, asked.batch)
        if asked.is_timed and not self.covers(asked):
            # Other load can only have slowed their own steps, so those bound the extrapolation.
            plain = min(plain, asked.step_seconds)
        per_token = (plain + added) / self.trial.tokens_per_step if is_drafting else plain
        tokens, lost = asked.decoded / asked.requests, min(self.lost_tokens, asked.cached)
        first = self.plain.time_first_token(asked)
        # Tokenizing depends on the text, and no command speeds it up, so the clients' own wait
        # counts where it was longer. Their steps show how much of that a slow machine explains.
        waited = asked.prefill_seconds / asked.requests * plain / max(asked.step_seconds, plain)
        unseen = max(waited - first, 0.0)
        before = first + unseen + tokens * plain
        after = self.speculating.time_first_token(asked, -lost) + unseen
        return before / (after + tokens * per_token)


def fit_costs(proof: Verification, prefill_fraction: float) -> Costs | None:
    """Fit the model to a trial; None without counters. `prefill_fraction` is the candidate's."""
    trial, gain, sooner = proof.acceptance, proof.throughput_gain, proof.first_token_speedup
    if trial is None or gain is None or not (trial.steps and proof.candidate.runs):
        return None
    step = trial.step_seconds or proof.candidate.runs[0].tpot_ms_p50 / 1000 * trial.tokens_per_step
    if step <= 0 or prefill_fraction >= min((1 + gain) / sooner, 1):
        return None
    decoding = infer_decoding(1 + gain, prefill_fraction, sooner)
    first = prefill_fraction / (1 - prefill_fraction) * step * trial.steps / max(trial.requests, 1)
    before, after = proof.counts
    has_long = all(_count_span(each) for each in proof.counts)
    # Waves beside traffic have other prompts and other company than the requests that were timed.
    has_waves = proof.source == "benchmark" and len(proof.baseline.runs) > 1

    def fit(side: SideSummary, counts: Counts, first: float, step: float) -> Cost:
        per_uncached, per_cached = _find_prefill_slopes(counts)
        for_tokens = per_uncached * counts.single.uncached + per_cached * counts.single.cached
        return Cost(
            max(first - for_tokens, min(first, step), 1e-6),
            per_uncached,
            per_cached,
            step,
            step * _find_context_growth(counts) if has_long else 0.0,
            step * _find_batch_growth(side) if has_waves else 0.0,
        )

    plain_step = step * min(decoding / trial.tokens_per_step, 1)
    plain = fit(proof.baseline, before, first * sooner, plain_step)
    speculating = fit(proof.candidate, after, first, step)
    interval = proof.throughput_gain_interval
    best = min(1 + interval.high if interval else math.inf, (1 + gain) * MOST_DOUBT)
    return Costs(
        plain,
        _raise_slopes(speculating, plain, after),
        trial,
        (trial.context, *([after.long.context] if has_long else [])),
        (
            trial.batch if proof.source == "traffic" else 1.0,
            *([proof.candidate.runs[-1].concurrency] if has_waves else []),
        ),
        _count_lost_tokens(before, after),
        all(each.single.requests for each in proof.counts),
        max(after.clients, before.clients, key=lambda each: each.requests),
        max(infer_decoding(best, prefill_fraction, sooner) / decoding, 1.0),
    )


def _count_span(counts: Counts) -> float:
    """Return how much longer the long prompt was than the others; 0 if too close to tell."""
    span = counts.long.context - counts.single.context
    return (
        span if counts.long.is_timed and counts.single.is_timed and abs(span) >= LEAST_SPAN else 0
    )


def _find_context_growth(counts: Counts) -> float:
    long = add_usage([counts.long, counts.repeated])
    return max((long.step_seconds / counts.single.step_seconds - 1) / _count_span(counts), 0.0)


def _find_batch_growth(side: SideSummary) -> float:
    alone, loaded = side.runs[0], side.runs[-1]
    if loaded is alone or alone.tpot_ms_p50 <= 0:
        return 0.0
    return max((loaded.tpot_ms_p50 / alone.tpot_ms_p50 - 1) / (loaded.concurrency - 1), 0.0)


def _find_prefill_slopes(counts: Counts) -> tuple[float, float]:
    """Return the seconds for an uncached token, and for a cached one, which is still tokenized."""
    long, repeated, single = counts.long, counts.repeated, counts.single
    if not (long.requests and single.requests):
        return 0.0, 0.0
    longer = long.prefill_seconds - single.prefill_seconds / single.requests
    span = long.uncached + long.cached - single.uncached - single.cached
    hit = repeated.cached - long.cached
    if hit < LEAST_SPAN / 2:
        return max(longer / span, 0.0) if span >= LEAST_SPAN / 2 else 0.0, 0.0
    saved = max((long.prefill_seconds - repeated.prefill_seconds) / hit, 0.0)
    rest = longer - saved * (long.uncached - single.uncached)
    per_cached = max(rest / span, 0.0) if span >= long.uncached / 2 else 0.0
    return saved + per_cached, per_cached


def _raise_slopes(cost: Cost, plain: Cost, counts: Counts) -> Cost:
    """Return the speculating command's cost with no slope below the plain one's, which is noise."""
    per_context, drafted = cost.per_context, counts.single.drafted_per_step
    if per_context and drafted:
        # A lookup may draft more in the long prompt, which is no cost of its length.
        more = max(counts.long.drafted_per_step / drafted - 1, 0.0)
        per_context -= (cost.step - plain.step) * more / _count_span(counts)
    per_uncached = max(cost.per_uncached, plain.per_uncached)
    shift = (per_uncached - cost.per_uncached) * counts.single.uncached
    return Cost(
        max(cost.first_token - shift, min(cost.first_token, plain.first_token)),
        per_uncached,
        cost.per_cached,
        cost.step,
        max(per_context, plain.per_context),
        max(cost.per_request, plain.per_request),
    )


def _count_lost_tokens(before: Counts, after: Counts) -> float:
    pairs = ((before.single, after.single), (before.repeated, after.repeated))
    lost = (
        min(one.cached - other.cached, other.uncached - one.uncached)
        for one, other in pairs
        if one.requests and other.requests
    )
    return max([0.0, *lost])
