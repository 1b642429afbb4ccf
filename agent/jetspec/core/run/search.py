"""The next thing to try with one method and draft: a first candidate, then its variations."""

from dataclasses import replace

from jetspec.config.model import Verify
from jetspec.core.drafts.options import (
    Option,
    build_speculative,
    get_head_format,
    is_option,
    set_head_format,
)
from jetspec.core.ledger.entries import Candidate, Verdict
from jetspec.core.rules.guards import starting_depth
from jetspec.core.rules.runtimes import has_batch_limit
from jetspec.core.run.depth import (
    MIN_IMPROVEMENT,
    MIN_IMPROVEMENT_ON_THE_WAY,
    DepthPoint,
    Depths,
    choose_depth,
)
from jetspec.core.run.ladder import follow_failure
from jetspec.core.run.situation import Situation
from jetspec.reasons import Reason
from jetspec.tuning import BATCH_LIMIT, Tuning, loads_weights

MOST_SEQUENCES = 256
HEAD_GAIN = 0.13
"""What a quantized head is expected to add: the least that has been reported for its like."""

POOR_ACCEPTANCE = 0.5
"""Of a draft's first token. An MTP head's is usually far higher, so quantizing may be the cause."""


def find_winner(verdicts: list[Verdict], verify: Verify) -> Verdict | None:
    def rank(verdict: Verdict) -> tuple[bool, bool, float]:
        # One that was set beside the incumbent and is still acceptable has beaten it, which
        # counts for more than gains over baselines that may be from different runs.
        weighed = bool(verdict.verification and verdict.verification.incumbent)
        return weighed, verdict.finding.reason is Reason.PASSED, verdict.gain

    return max((each for each in verdicts if each.is_acceptable(verify)), key=rank, default=None)


def open_option(situation: Situation, option: Option) -> Candidate:
    """Return the first candidate: the incumbent or the unit's own setting, if it is this option."""
    known = next((t for t in (situation.incumbent, situation.own) if is_option(t, option)), None)
    asked = situation.config.speculation.num_speculative_tokens
    depth: int | None
    if isinstance(asked, int):
        depth = asked
    else:
        depth = known.depth if known else _choose_start(situation, option)
    limited = bool(known and known.depth == depth and _is_limited(known) and _can_limit(situation))
    head = get_head_format(known) if known else option.head_format
    like = set_head_format(Tuning(share=situation.shares.derive(option.method)), head)
    candidate = _build(situation, option, depth, like, limited)
    incumbent = situation.incumbent
    if situation.run.incumbent_has_share and candidate.tuning.speculative == incumbent.speculative:
        return replace(candidate, tuning=incumbent)
    is_raced = situation.config.speculation.is_open and not known
    return _reuse_share(situation, candidate) if is_raced else candidate


def continue_option(situation: Situation, option: Option, tried: list[Verdict]) -> Candidate | None:
    measured = [each for each in tried if each.verification]
    if not measured:
        return follow_failure(situation, option, tried)
    if any(each.finding.reason is Reason.BAD_OUTPUT for each in measured):
        return None
    best = max(measured, key=lambda verdict: verdict.gain)
    if other := _try_other_head(option, best, tried):
        return other
    # The search goes on with the better of the two heads.
    head = get_head_format(best.tuning)
    measured = [each for each in measured if get_head_format(each.tuning) == head]
    last = measured[-1]
    if last.tuning.depth and _should_limit_batch_size(situation, tried):
        return _build(situation, option, last.tuning.depth, last.tuning, limited=True)
    if option.fixed_depth:
        return None
    limited = _is_limited(last.tuning)
    if limited and last.finding.reason is Reason.LOAD_REGRESSION:
        return None
    points = {
        each.tuning.depth: DepthPoint(each.tuning.depth, each.verification, each.prefill_fraction)
        for each in measured
        if each.verification and each.tuning.depth
    }
    alike = (each.tuning for each in tried if get_head_format(each.tuning) == head)
    failed = {tuning.depth or 0 for tuning in alike} - set(points)
    # The race asks for more where stopping would cost no restart.
    depths, least = _list_depths(situation, option), MIN_IMPROVEMENT_ON_THE_WAY
    choice = choose_depth(list(points.values()), situation.config.verify, failed, depths, least)
    if choice is None:
        return None
    candidate = _build(situation, option, choice.depth, last.tuning, limited)
    return replace(candidate, predicted_gain=choice.predicted_gain)


def _try_other_head(option: Option, best: Verdict, tried: list[Verdict]) -> Candidate | None:
    """Try once with a quantized head if none was, or once without one if acceptance is poor."""
    if option.head_format is None or len({get_head_format(each.tuning) for each in tried}) > 1:
        return None
    if get_head_format(best.tuning) is None:
        tuning = set_head_format(best.tuning, option.head_format)
        return Candidate(tuning, "speculate", (1 + best.gain) * (1 + HEAD_GAIN) - 1)
    counts = best.verification.acceptance if best.verification else None
    is_poor = counts and any(n < POOR_ACCEPTANCE for n in counts.acceptance_per_position[:1])
    return Candidate(set_head_format(best.tuning, None), "speculate") if is_poor else None


def _list_depths(situation: Situation, option: Option) -> Depths:
    block = option.block
    if block is None and option.method == "dflash":
        block = starting_depth(situation.device, option.method)
    # A publisher may run a draft deeper than its config says.
    limits = (block and max(block, option.start or 0), option.ceiling)
    return Depths(min(filter(None, limits), default=None), option.multiple)


def _choose_start(situation: Situation, option: Option) -> int:
    """A DSpark draft can stop early by itself, and is the one that starts below its block."""
    whole = None if option.method == "dspark" else option.block
    start = option.start or whole or starting_depth(situation.device, option.method)
    return max(filter(_list_depths(situation, option).allows, range(1, start + 1)))


def _reuse_share(situation: Situation, candidate: Candidate) -> Candidate:
    """If another draft did not start at this share, begin at the one where it did."""
    tuning, evidence = candidate.tuning, situation.evidence
    if evidence.list_entries(tuning) or not loads_weights(tuning.method):
        return candidate
    entries = [e for e in evidence.list_entries() if e.candidate.purpose == "speculate"]
    unfit = [
        (entry.tuning.method, entry.tuning.model)
        for entry in entries
        if entry.failure and entry.failure.remedy in ("lower", "raise")
        if entry.tuning.share == tuning.share
    ]
    measured = (entry.tuning for entry in entries if entry.measurement)
    mended = (each for each in measured if (each.method, each.model) in unfit)
    return replace(candidate, tuning=replace(tuning, share=next(mended, tuning).share))


def _should_limit_batch_size(situation: Situation, tried: list[Verdict]) -> bool:
    last = tried[-1]
    if last.finding.reason is not Reason.LOAD_REGRESSION:
        return False
    if not (last.verification and last.verification.single_stream_passed):
        return False
    if any(_is_limited(each.tuning) for each in tried) or not _can_limit(situation):
        return False
    winner = find_winner(tried, situation.config.verify)
    return winner is None or 1 + last.gain >= (1 + winner.gain) * (1 + MIN_IMPROVEMENT)


def _can_limit(situation: Situation) -> bool:
    config, identity = situation.config, situation.identity
    return (
        has_batch_limit(identity.version if identity else None)
        and BATCH_LIMIT not in config.speculation.extra
        and _count_small_batch(situation) < config.verify.load_concurrency
    )


def _is_limited(tuning: Tuning) -> bool:
    return BATCH_LIMIT in (tuning.speculative or {})


def _count_small_batch(situation: Situation) -> int:
    return max(2, situation.config.workload.concurrency)


def _build(
    situation: Situation, option: Option, depth: int | None, like: Tuning, limited: bool
) -> Candidate:
    """Build the option's candidate at this depth, with the share and the head of `like`."""
    extra = situation.config.speculation.extra
    speculative = build_speculative(option, depth, extra, situation.own)
    if limited and BATCH_LIMIT not in speculative:
        small = _count_small_batch(situation)
        speculative[BATCH_LIMIT] = [[1, small, depth], [small + 1, MOST_SEQUENCES, 0]]
    tuning, head = Tuning(speculative, like.share), get_head_format(like)
    # With no format of ours, the key is the operator's or the unit's, and is there already.
    return Candidate(set_head_format(tuning, head) if option.head_format else tuning, "speculate")
