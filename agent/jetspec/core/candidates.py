"""The next thing to try with one method and draft: a first depth, another share, another depth."""

import math
from dataclasses import replace

from jetspec.core.depth import DepthPoint, choose_depth
from jetspec.core.drafts import Option, build_speculative
from jetspec.core.guards import has_batch_limit, starting_depth
from jetspec.core.ledger import find_winner, is_acceptable, read_gain
from jetspec.core.observation import Observation
from jetspec.core.reasons import Reason
from jetspec.core.state import Attempt, Candidate, State
from jetspec.core.tuning import Tuning, loads_weights

BATCH_LIMIT = "num_speculative_tokens_per_batch_size"
MOST_ADJUSTMENTS = 2
SHARE_STEP = 0.05
LEAST_SHARE = 0.05
WORTH_A_RESTART = 0.02


def derive_share(state: State, obs: Observation, method: str | None) -> float | None:
    """Always from the non-speculative share, so that repeated runs never ratchet it down."""
    memory, own = obs.desired.memory, obs.deployment.own
    asked = memory.gpu_memory_utilization
    if asked is None and own.speculative is not None:
        return own.share
    plain = _find_plain_share(state, obs)
    if plain is None or not loads_weights(method) or obs.deployment.fixed_kv_cache:
        return asked or own.share
    return round(max(plain - memory.draft_reserve, min(plain, LEAST_SHARE)), 4)


def open_option(state: State, obs: Observation, option: Option) -> Candidate:
    """The first candidate. One that is kept already is measured where it stands."""
    asked = obs.desired.speculation.num_speculative_tokens
    kept = state.kept.tuning if state.kept and is_option(state.kept.tuning, option) else None
    if isinstance(asked, int):
        depth = asked
    else:
        depth = option.fixed_depth or (kept and kept.depth) or starting_depth(obs.device)
    limited = bool(kept and kept.depth == depth and _is_limited(kept) and _can_limit(state, obs))
    return _build(obs, option, depth, derive_share(state, obs, option.method), limited)


def continue_option(
    state: State, obs: Observation, option: Option, tried: list[Attempt], restarts_left: int
) -> Candidate | None:
    last = tried[-1]
    if last.verification is None:
        # Once a depth has been measured, a failure ends the search on what is proven.
        return None if any(a.verification for a in tried) else mend_start(state, obs, tried)
    if last.finding.reason is Reason.BAD_OUTPUT:
        return None
    tuning = last.candidate.tuning
    if tuning.depth and _deserves_rescue(state, obs, tried):
        return _build(obs, option, tuning.depth, tuning.share, limited=True)
    if obs.desired.speculation.num_speculative_tokens != "auto" or option.fixed_depth:
        return None
    limited = _is_limited(tuning)
    if limited and last.finding.reason is Reason.LOAD_REGRESSION:
        return None
    points = {
        a.candidate.tuning.depth: DepthPoint(
            a.candidate.tuning.depth, a.verification, a.prefill_fraction
        )
        for a in tried
        if a.verification and a.candidate.tuning.depth
    }
    choice = choose_depth(list(points.values()), obs.desired.verify, restarts_left)
    if choice is None or choice.depth in points:
        return None
    candidate = _build(obs, option, choice.depth, tuning.share, limited)
    return replace(candidate, predicted_gain=choice.predicted_gain)


def mend_start(state: State, obs: Observation, tried: list[Attempt]) -> Candidate | None:
    """The same command again, or with its share moved the way that the failure points."""
    last = tried[-1]
    if last.failure is None:
        return None
    if last.failure.remedy == "again":
        repeats = sum(a.candidate == last.candidate for a in tried)
        return last.candidate if repeats == 1 and not last.recalled else None
    if last.candidate.purpose != "speculate":
        return None
    shares = {a.candidate.tuning.share or state.default_share for a in tried}
    share = _adjust_share(state, obs, last)
    if share is None or share in shares or len(shares) > MOST_ADJUSTMENTS:
        return None
    return replace(last.candidate, tuning=replace(last.candidate.tuning, share=share))


def is_option(tuning: Tuning, option: Option) -> bool:
    return (tuning.method, tuning.model) == (option.method, option.model)


def _find_plain_share(state: State, obs: Observation) -> float | None:
    asked = obs.desired.memory.gpu_memory_utilization
    return asked or obs.deployment.own.share or state.default_share


def _adjust_share(state: State, obs: Observation, last: Attempt) -> float | None:
    failure, ceiling = last.failure, _find_plain_share(state, obs)
    share = last.candidate.tuning.share or state.default_share
    if failure is None or share is None or ceiling is None:
        return None
    if failure.remedy == "lower":
        fitting = failure.fitting_share
        lower = fitting if fitting and fitting < share else share - SHARE_STEP
        lower = math.floor(lower * 100 + 1e-6) / 100
        return lower if lower >= LEAST_SHARE else None
    if failure.remedy == "raise" and not obs.deployment.fixed_kv_cache:
        fitting = failure.fitting_share
        higher = math.ceil(fitting * 100 - 1e-6) / 100 if fitting and fitting > share else ceiling
        return min(higher, ceiling) if share < ceiling else None
    return None


def _deserves_rescue(state: State, obs: Observation, tried: list[Attempt]) -> bool:
    last = tried[-1]
    if last.finding.reason is not Reason.LOAD_REGRESSION or is_acceptable(last, obs):
        return False
    if not (last.verification and last.verification.single_stream_passed):
        return False
    if any(_is_limited(a.candidate.tuning) for a in tried) or not _can_limit(state, obs):
        return False
    winner = find_winner(tried, obs)
    return winner is None or 1 + read_gain(last) >= (1 + read_gain(winner)) * (1 + WORTH_A_RESTART)


def _can_limit(state: State, obs: Observation) -> bool:
    return (
        has_batch_limit(state.identity.version if state.identity else None)
        and BATCH_LIMIT not in obs.desired.speculation.extra
        and _count_small_batch(obs) < obs.desired.verify.load_concurrency
    )


def _is_limited(tuning: Tuning) -> bool:
    return BATCH_LIMIT in (tuning.speculative or {})


def _count_small_batch(obs: Observation) -> int:
    return max(2, obs.desired.workload.concurrency)


def _build(
    obs: Observation, option: Option, depth: int, share: float | None, limited: bool
) -> Candidate:
    speculative = build_speculative(option, depth, obs.desired.speculation.extra)
    if limited and BATCH_LIMIT not in speculative:
        small = _count_small_batch(obs)
        speculative = {**speculative, BATCH_LIMIT: [[1, small, depth], [small + 1, 256, 0]]}
    return Candidate(Tuning(speculative, share), "speculate")
