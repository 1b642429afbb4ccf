"""List the methods and drafts to try, in order, and build their --speculative-config."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from jetspec.config.model import Config, Speculation
from jetspec.core.drafts.catalogue import USUAL_RANK, Catalogue, Match
from jetspec.core.drafts.objections import (
    SURE_METHODS,
    Setting,
    count_mtp_layers,
    find_depth_ceiling,
    list_doubts,
    list_objections,
    warn_of_lossy_sampling,
)
from jetspec.core.facts import Deployment, Device, ModelReport
from jetspec.core.rules.guards import lift_refusal
from jetspec.core.rules.runtimes import has_quantized_head, lacks_async
from jetspec.reasons import Finding, Reason
from jetspec.tuning import BATCH_LIMIT, Tuning, loads_weights

QUANTIZED_HEAD = "draft_lm_head_quantization"

_HEADS = ("mtp", "eagle3", "dflash", "dspark", "eagle")
_ALWAYS_LISTED = ("mtp", "eagle3", "draft_model", "ngram")
"""These are listed even with no draft, so that `plan` can say why they are not tried."""

# vLLM's own default, 5 to 5, drafts only once five tokens in a row have repeated.
_LOOKUP_MIN, _LOOKUP_MAX = 2, 4
_LOOKUP_MIN_WITH_TOOLS = 8
"""Shorter matches have been reported to corrupt half of all tool calls (vLLM's report 40875)."""

_DRAFT_SPECIFIC_KEYS = ("model", "revision", "code_revision", "quantization")

_Pair = tuple[str, str | None]


@dataclass(frozen=True)
class Option:
    method: str
    model: str | None = None
    fixed_depth: int | None = None
    """The depth that the operator set. None: jetspec searches for one."""

    refusal: Finding | None = None
    warnings: tuple[Finding, ...] = ()
    needs_fetch: bool = False
    start: int | None = None
    """The depth that its publisher starts from."""

    block: int | None = None
    """The most tokens that it can draft in a step."""

    ceiling: int | None = None
    """The greatest depth that vLLM starts at with the unit's batch limits."""

    multiple: int = 1
    """A depth above this must be a multiple of it."""

    extra: Mapping[str, Any] = field(default_factory=dict)
    """Its publisher's keys for --speculative-config."""

    head_format: str | None = None
    """For a quantized copy of the output head, which makes drafting cheaper. It is optional."""

    source: str | None = None
    is_operators: bool = False
    is_doubtful: bool = False
    """It may have been made for another model than the served one."""

    least_lookup: int = _LOOKUP_MIN
    """The default of prompt_lookup_min, for ngram."""

    def describe(self) -> str:
        return f"{self.method} ({self.model})" if self.model else self.method


def models_to_check(
    config: Config, served: ModelReport, catalogue: Catalogue, in_use: Sequence[Tuning] = ()
) -> tuple[str, ...]:
    """Return the served model and then its drafts.

    Ask again once the served model is checked: its config and card can match more drafts.
    """
    pairs = _list_pairs(config, _find_matches(catalogue, served), in_use)
    return tuple(dict.fromkeys((served.model, *(model for _, model in pairs if model))))


def list_options(
    config: Config,
    device: Device,
    target: str,
    max_model_len: int | None,
    version: str | None,
    catalogue: Catalogue,
    reports: Mapping[str, ModelReport],
    in_use: Sequence[Tuning] = (),
    deployment: Deployment | None = None,
) -> list[Option]:
    """Return every option, the most promising first, the refused ones included; never none.

    `in_use` are commands that are known to start here, whose drafts come before the catalogue's.
    """
    served = reports.get(target) or ModelReport(target, "unknown")
    deployment = deployment or Deployment()
    setting = Setting(config, device, served, max_model_len, version, deployment)
    matches = _find_matches(catalogue, served)
    pairs = _list_pairs(config, matches, in_use)
    if config.speculation.is_open and deployment.async_scheduling and lacks_async(version, "ngram"):
        pairs = list(dict.fromkeys([*pairs, ("ngram_gpu", None)]))
    options = []
    for method, model in pairs:
        draft = (reports.get(model) or ModelReport(model, "unknown")) if model else None
        match = matches.get((method, model))
        if draft and config.speculation.method == "auto":
            is_running = (method, model) in map(_name_pair, in_use)
            method = method if is_running else _choose_method(method, draft, matches)
        option = _build_option(setting, method, draft, matches.get((method, model), match))
        used = next((tuning for tuning in in_use if is_option(tuning, option)), None)
        # A short lookup that already runs here has passed the probe of tool calls.
        runs_short = used and (used.speculative or {}).get("prompt_lookup_min") == _LOOKUP_MIN
        if deployment.tools and not runs_short and method.startswith("ngram"):
            option = replace(option, least_lookup=_LOOKUP_MIN_WITH_TOOLS)
        option = _accept_as_running(option, used) if used else option
        keys = build_speculative(option, None, config.speculation.extra, deployment.own)
        if lossy := warn_of_lossy_sampling(keys):
            option = replace(option, warnings=(*option.warnings, lossy))
        options.append(option)
    return options


def build_speculative(
    option: Option, depth: int | None, extra: Mapping[str, Any], own: Tuning | None = None
) -> dict[str, Any]:
    """Return the value of --speculative-config.

    Keys from the unit's `own` command carry over to every trial of the same method.
    """
    config: dict[str, Any] = {"method": option.method}
    if option.model:
        config["model"] = option.model
    config["num_speculative_tokens"] = depth
    if option.model:
        config["draft_tensor_parallel_size"] = 1
    config |= option.extra
    if option.method in ("ngram", "ngram_gpu"):
        # vLLM rejects a minimum above the maximum, so our defaults give way to the operator's.
        low, high = extra.get("prompt_lookup_min"), extra.get("prompt_lookup_max")
        least = min(option.least_lookup, high if isinstance(high, int) else 99)
        config["prompt_lookup_min"] = least
        config["prompt_lookup_max"] = max(_LOOKUP_MAX, low if isinstance(low, int) else least)
    if own and own.speculative and name_method(own) == option.method:
        theirs = change_depth(own, depth).speculative or {}
        shared = {key: value for key, value in theirs.items() if key not in _DRAFT_SPECIFIC_KEYS}
        config = theirs if is_option(own, option) else {**config, **shared}
    # TOML has no null, so false stands for leaving this key out.
    return {k: v for k, v in {**config, **extra}.items() if (k, v) != (QUANTIZED_HEAD, False)}


def set_head_format(tuning: Tuning, head_format: str | None) -> Tuning:
    config = {key: v for key, v in (tuning.speculative or {}).items() if key != QUANTIZED_HEAD}
    return Tuning({**config, QUANTIZED_HEAD: head_format} if head_format else config, tuning.share)


def get_head_format(tuning: Tuning) -> str | None:
    return (tuning.speculative or {}).get(QUANTIZED_HEAD)


def name_method(tuning: Tuning) -> str | None:
    """Return the method as the file would name it. A unit may omit it, or use an alias of MTP."""
    if tuning.speculative is None:
        return None
    method = tuning.method or ("ngram" if tuning.model == "ngram" else None)
    method = str(method or guess_method(str(tuning.model or "")))
    return "mtp" if method.endswith("_mtp") else method


def is_option(tuning: Tuning, option: Option) -> bool:
    return _name_pair(tuning) == (option.method, option.model)


def allows(speculation: Speculation, tuning: Tuning) -> bool:
    """Return whether the file leaves jetspec free to choose this speculation."""
    speculative = tuning.speculative
    return (
        speculative is not None
        and _allows_draft(speculation, tuning)
        and speculation.num_speculative_tokens in ("auto", tuning.depth)
        and all(
            {QUANTIZED_HEAD: False, **speculative}.get(key) == value
            for key, value in speculation.extra.items()
        )
    )


def guess_method(model: str) -> str:
    """Return the method that a draft's name suggests, for when its config does not tell."""
    name = model.lower().replace("eagle-3", "eagle3")
    marks = ("eagle3", "eagle", "dspark", "dflash", "medusa", "mtp")
    return next((mark for mark in marks if mark in name), "draft_model")


def _choose_method(listed: str, draft: ModelReport, matches: Mapping[_Pair, Match]) -> str:
    """Return a draft's method. Its config outranks the catalogue, and that its name."""
    shown = draft.config.method if draft.config else None
    if shown and (listed == "auto" or shown in SURE_METHODS):
        return shown
    if listed != "auto":
        return listed
    in_catalogue = (method for method, model in matches if model == draft.model)
    return next(in_catalogue, None) or guess_method(draft.model)


def _name_pair(tuning: Tuning) -> tuple[str | None, str | None]:
    method = name_method(tuning)
    return method, tuning.model if loads_weights(method) else None


def _allows_draft(speculation: Speculation, tuning: Tuning) -> bool:
    method, model = _name_pair(tuning)
    named = (
        not speculation.model or model in speculation.model or not loads_weights(speculation.method)
    )
    return method is not None and speculation.method in ("auto", method) and named


def change_depth(tuning: Tuning, depth: int | None) -> Tuning:
    config = dict(tuning.speculative or {})
    if depth is None or depth == tuning.depth:
        return tuning
    config["num_speculative_tokens"] = depth
    with suppress(KeyError, TypeError, ValueError):
        # Each range of batch sizes has a depth too, which may not be above the main one.
        config[BATCH_LIMIT] = [
            [least, most, depth if own == tuning.depth else min(own, depth)]
            for least, most, own in config[BATCH_LIMIT]
        ]
    return Tuning(config, tuning.share)


def _find_matches(catalogue: Catalogue, served: ModelReport) -> dict[_Pair, Match]:
    return {(each.entry.method, each.entry.model): each for each in catalogue.find(served)}


def _list_pairs(
    config: Config, matches: Mapping[_Pair, Match], in_use: Sequence[Tuning]
) -> list[_Pair]:
    speculation = config.speculation
    if not loads_weights(speculation.method):
        return [(speculation.method, None)]
    pairs = [_name_pair(tuning) for tuning in in_use if _allows_draft(speculation, tuning)]
    used: list[_Pair] = [(method, model) for method, model in dict.fromkeys(pairs) if method]
    if speculation.model:
        methods = {model: method for method, model in used}
        return [(methods.get(model, speculation.method), model) for model in speculation.model]
    # A draft that runs takes the place of the published ones for its method.
    listed = used + [
        pair
        for pair, match in matches.items()
        if speculation.method in ("auto", pair[0])
        and pair not in used
        and (match.entry.is_operators or pair[0] not in dict(used))
    ]
    wanted = _ALWAYS_LISTED if speculation.method == "auto" else (speculation.method,)
    listed += [(method, None) for method in wanted if method not in dict(listed)]
    return _put_in_order(listed, matches, used)


def _put_in_order(
    pairs: list[_Pair], matches: Mapping[_Pair, Match], used: list[_Pair]
) -> list[_Pair]:
    """Sort the pairs: heads, then small models, then methods with no weights."""
    keys, seen = {}, Counter[str]()
    for pair in pairs:
        method, match = pair[0], matches.get(pair)
        entry = match.entry if match else None
        keys[pair] = (
            not loads_weights(method),
            bool(pair[1] and match and not match.is_sure) and pair not in used,
            not (entry and entry.is_operators),
            method == "draft_model",
            0 if pair in used else entry.rank if entry else USUAL_RANK,
            seen[method],
            _HEADS.index(method) if method in _HEADS else len(_HEADS),
        )
        seen[method] += 1
    return sorted(pairs, key=keys.__getitem__)


def _build_option(
    setting: Setting, method: str, draft: ModelReport | None, match: Match | None
) -> Option:
    speculation, entry = setting.config.speculation, match.entry if match else None
    # There is no doubt about a head in the served checkpoint, or a draft that the file names.
    is_doubtful = bool(match and not match.is_sure and draft and not speculation.model)
    asked = speculation.num_speculative_tokens
    option = Option(
        method,
        draft.model if draft else None,
        None if asked == "auto" else asked,
        block=draft.config.block if draft and draft.config else None,
        ceiling=find_depth_ceiling(setting, method),
        multiple=count_mtp_layers(method, draft or setting.served),
        is_doubtful=is_doubtful,
        head_format=_choose_head_format(setting, method, draft),
    )
    if entry:
        option = replace(option, start=entry.depth, extra=entry.extra, source=entry.source)
        option = replace(option, is_operators=entry.is_operators)
    objections = list_objections(setting, method, draft, entry)
    standing = (each for each, liftable in objections if not (speculation.force and liftable))
    if refusal := next(standing, None):
        return replace(option, refusal=refusal)
    warnings = [lift_refusal(finding) for finding, _ in objections]
    if entry and is_doubtful:
        message = (
            f"The draft {option.model} may not be for {setting.served.model}, which only "
            f"resembles {' or '.join(entry.targets)}."
        )
        hint = "If it is, list the served model as its target in catalogue.d."
        warnings.append(Finding(Reason.DRAFT_UNCHECKED, message, hint))
    if draft:
        warnings += list_doubts(setting, draft)
    fetch = draft is not None and draft.state == "remote"
    is_pinned = "revision" in speculation.extra or "revision" in option.extra
    return replace(option, warnings=tuple(warnings), needs_fetch=fetch and not is_pinned)


def _choose_head_format(setting: Setting, method: str, draft: ModelReport | None) -> str | None:
    """Choose nvfp4, whose kernel runs on every Jetson. fp8 needs a newer GPU than an Orin's."""
    is_stated = QUANTIZED_HEAD in setting.config.speculation.extra
    if method != "mtp" or is_stated or not has_quantized_head(setting.version):
        return None
    configs = [each.config for each in (setting.served, draft) if each and each.config]
    # nvfp4 scales its weights in groups of 16.
    fits = all(each.shares_plain_head and (each.hidden_size or 16) % 16 == 0 for each in configs)
    return "nvfp4" if fits else None


def _accept_as_running(option: Option, used: Tuning) -> Option:
    """Drop the refusal, the doubts and any new catalogue keys of an option that has run here."""
    keys = used.speculative or {}
    return replace(
        option,
        refusal=None,
        warnings=tuple(each for each in option.warnings if each.reason is Reason.DRAFT_WINDOW),
        needs_fetch=False,
        ceiling=option.ceiling and max(option.ceiling, used.depth or 0),
        extra={key: value for key, value in option.extra.items() if key in keys},
        is_doubtful=False,
    )
