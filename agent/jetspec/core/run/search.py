"""The next thing to try with one method and draft: a first depth, another share, another depth."""

from dataclasses import replace

from jetspec.config.model import Verify
from jetspec.core.drafts.options import BATCH_LIMIT, Option, build_speculative, is_option
from jetspec.core.ledger.entries import Candidate, Verdict
from jetspec.core.ledger.evidence import Evidence
from jetspec.core.rules.guards import starting_depth
from jetspec.core.rules.runtimes import has_batch_limit
from jetspec.core.run.depth import (
    MIN_IMPROVEMENT,
    MIN_IMPROVEMENT_ON_THE_WAY,
    DepthPoint,
    Depths,
    choose_depth,
)
from jetspec.core.run.situation import Situation
from jetspec.reasons import Reason
from jetspec.tuning import Tuning, loads_weights

MOST_ADJUSTMENTS = 2
MOST_SEQUENCES = 256
DEEP = 6
"""From this depth, the depth itself takes much memory: CUDA graphs and cache for each token."""


def find_winner(verdicts: list[Verdict], verify: Verify) -> Verdict | None:
    def rank(verdict: Verdict) -> tuple[bool, bool, float]:
        # One that was set beside the incumbent and is still acceptable has beaten it, which
        # counts for more than gains over baselines that may be from different runs.
        weighed = bool(verdict.verification and verdict.verification.incumbent)
        return weighed, verdict.finding.reason is Reason.PASSED, verdict.gain

    return max((each for each in verdicts if each.is_acceptable(verify)), key=rank, default=None)


def open_option(situation: Situation, option: Option) -> Candidate:
    """The first candidate. A search begins where the incumbent, or the unit's own setting, is."""
    known = next((t for t in (situation.incumbent, situation.own) if is_option(t, option)), None)
    asked = situation.config.speculation.num_speculative_tokens
    depth: int | None
    if isinstance(asked, int):
        depth = asked
    else:
        depth = known.depth if known else _choose_start(situation, option)
    limited = bool(known and known.depth == depth and _is_limited(known) and _can_limit(situation))
    candidate = _build(situation, option, depth, situation.shares.derive(option.method), limited)
    incumbent = situation.incumbent
    if situation.run.incumbent_has_share and candidate.tuning.speculative == incumbent.speculative:
        return replace(candidate, tuning=incumbent)
    is_raced = situation.config.speculation.is_open and not known
    return _reuse_share(situation, candidate) if is_raced else candidate


def continue_option(situation: Situation, option: Option, tried: list[Verdict]) -> Candidate | None:
    measured = [each for each in tried if each.verification]
    if not measured:
        return _halve_depth_after_oom(situation, option, tried, mend_start(situation, tried))
    if any(each.finding.reason is Reason.BAD_OUTPUT for each in measured):
        return None
    last = measured[-1]
    if last.tuning.depth and _should_limit_batch_size(situation, tried):
        return _build(situation, option, last.tuning.depth, last.tuning.share, limited=True)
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
    failed = {each.tuning.depth or 0 for each in tried} - set(points)
    # The race asks for more where stopping would cost no restart.
    depths, least = _list_depths(situation, option), MIN_IMPROVEMENT_ON_THE_WAY
    choice = choose_depth(list(points.values()), situation.config.verify, failed, depths, least)
    if choice is None:
        return None
    candidate = _build(situation, option, choice.depth, last.tuning.share, limited)
    return replace(candidate, predicted_gain=choice.predicted_gain)


def mend_start(situation: Situation, tried: list[Verdict]) -> Candidate | None:
    """The same command again, or with its share moved the way that the failure points."""
    last = tried[-1]
    if last.failure is None:
        return None
    if last.failure.remedy == "again":
        return last.candidate if _count_trials(situation.evidence, last.tuning) == 1 else None
    if last.candidate.purpose != "speculate":
        return None
    shares = {each.tuning.share or situation.shares.default for each in tried}
    share = situation.shares.adjust(last.tuning, last.failure, situation.device)
    if share is None or share in shares or len(shares) > MOST_ADJUSTMENTS:
        return None
    return replace(last.candidate, tuning=replace(last.tuning, share=share))


def _halve_depth_after_oom(
    situation: Situation, option: Option, tried: list[Verdict], mended: Candidate | None
) -> Candidate | None:
    """A deep start that lacks memory is tried at half the depth, unless a higher share may do."""
    last, depth = tried[-1], tried[-1].tuning.depth or 0
    remedy = last.failure.remedy if last.failure else None
    is_short = remedy == "lower" or (remedy == "raise" and mended is None)
    if not is_short or depth < DEEP or option.fixed_depth or last.candidate.purpose != "speculate":
        return mended
    half = _round_down(situation, option, depth // 2)
    return _build(situation, option, half, (mended or last).tuning.share, limited=False)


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
    return _round_down(situation, option, start)


def _round_down(situation: Situation, option: Option, depth: int) -> int:
    return max(filter(_list_depths(situation, option).allows, range(1, depth + 1)))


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


def _count_trials(evidence: Evidence, tuning: Tuning) -> int:
    return sum(entry.tuning == tuning for entry in evidence.list_this_run())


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
    situation: Situation, option: Option, depth: int | None, share: float | None, limited: bool
) -> Candidate:
    extra = situation.config.speculation.extra
    speculative = build_speculative(option, depth, extra, situation.own)
    if limited and BATCH_LIMIT not in speculative:
        small = _count_small_batch(situation)
        speculative[BATCH_LIMIT] = [[1, small, depth], [small + 1, MOST_SEQUENCES, 0]]
    return Candidate(Tuning(speculative, share), "speculate")
