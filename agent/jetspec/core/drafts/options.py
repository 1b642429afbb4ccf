"""Which methods and drafts to try, in what order, and which of them cannot work."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from jetspec.config.model import Config, Speculation
from jetspec.core.drafts.catalogue import Catalogue
from jetspec.core.facts import Device, ModelConfig, ModelReport
from jetspec.core.rules.guards import lift_refusal
from jetspec.core.rules.runtimes import BOARD_NAMES, SMALL_BOARDS, describe_runtime, lacks_method
from jetspec.reasons import Finding, Reason
from jetspec.tuning import Tuning, loads_weights

BATCH_LIMIT = "num_speculative_tokens_per_batch_size"

_AUTO_ORDER = ("eagle3", "mtp", "draft_model", "ngram")
_NEEDS_MODEL = ("eagle3", "eagle", "draft_model", "dflash", "medusa", "mlp_speculator")
_READS_HIDDEN_STATES = ("eagle3", "eagle", "dflash")
# vLLM's own default, 5 to 5, drafts only once five tokens in a row have repeated.
_LOOKUP_MIN, _LOOKUP_MAX = 2, 4
_OF_ONE_DRAFT = ("model", "revision", "code_revision", "quantization")


@dataclass(frozen=True)
class Option:
    method: str
    model: str | None = None
    fixed_depth: int | None = None
    """The operator's number, else one that the draft's config fixes. None: free to search."""

    refusal: Finding | None = None
    warnings: tuple[Finding, ...] = ()
    needs_fetch: bool = False


def models_to_check(
    config: Config, target: str, catalogue: Catalogue, in_use: Sequence[Tuning] = ()
) -> tuple[str, ...]:
    drafts = (model for _, model in _list_pairs(config, target, catalogue, in_use) if model)
    return tuple(dict.fromkeys((target, *drafts)))


def list_options(
    config: Config,
    device: Device,
    target: str,
    max_model_len: int | None,
    version: str | None,
    catalogue: Catalogue,
    reports: Mapping[str, ModelReport],
    in_use: Sequence[Tuning] = (),
) -> list[Option]:
    """Every option in the order to try it, the refused ones included. Never empty.

    `in_use` are commands that are known to start here, whose drafts come before the catalogue's.
    """
    served = reports.get(target) or ModelReport(target, "unknown")
    options = []
    for method, model in _list_pairs(config, target, catalogue, in_use):
        draft = (reports.get(model) or ModelReport(model, "unknown")) if model else None
        if draft and method == "auto":
            method = (draft.config and draft.config.method) or guess_method(draft.model)
        option = _judge(config, device, max_model_len, version, method, served, draft)
        if any(is_option(tuning, option) for tuning in in_use):
            # That it has run here says more than any check can.
            doubts = tuple(w for w in option.warnings if w.reason is Reason.DRAFT_WINDOW)
            option = Option(method, model, option.fixed_depth, warnings=doubts)
        options.append(option)
    return options


def build_speculative(
    option: Option, depth: int | None, extra: Mapping[str, Any], own: Tuning | None = None
) -> dict[str, Any]:
    """The value of --speculative-config. The unit's `own` keys go to every trial of its method."""
    config: dict[str, Any] = {"method": option.method}
    if option.model:
        config["model"] = option.model
    config["num_speculative_tokens"] = depth
    if option.model:
        config["draft_tensor_parallel_size"] = 1
    if option.method in ("ngram", "ngram_gpu"):
        # vLLM rejects a minimum above the maximum, so our defaults give way to the operator's.
        low, high = extra.get("prompt_lookup_min"), extra.get("prompt_lookup_max")
        config["prompt_lookup_min"] = min(_LOOKUP_MIN, high if isinstance(high, int) else 99)
        config["prompt_lookup_max"] = max(_LOOKUP_MAX, low if isinstance(low, int) else 0)
    if own and own.speculative and name_method(own) == option.method:
        theirs = _change_depth(own, depth)
        shared = {key: value for key, value in theirs.items() if key not in _OF_ONE_DRAFT}
        config = theirs if is_option(own, option) else {**config, **shared}
    return {**config, **extra}


def name_method(tuning: Tuning) -> str | None:
    """The method as the file would name it. A unit may leave it out, or use an alias of MTP."""
    if tuning.speculative is None:
        return None
    method = tuning.method or ("ngram" if tuning.model == "ngram" else None)
    method = str(method or guess_method(str(tuning.model or "")))
    return "mtp" if method.endswith("_mtp") else method


def is_option(tuning: Tuning, option: Option) -> bool:
    return _name_pair(tuning) == (option.method, option.model)


def allows(speculation: Speculation, tuning: Tuning) -> bool:
    """Whether the file leaves jetspec free to choose this speculation."""
    speculative = tuning.speculative
    return (
        speculative is not None
        and _allows_draft(speculation, tuning)
        and speculation.num_speculative_tokens in ("auto", tuning.depth)
        and all(speculative.get(key) == value for key, value in speculation.extra.items())
    )


def guess_method(model: str) -> str:
    """The method that a draft's name suggests, for when its config does not tell."""
    name = model.lower().replace("eagle-3", "eagle3")
    marks = ("eagle3", "eagle", "dspark", "dflash", "medusa", "mtp")
    return next((mark for mark in marks if mark in name), "draft_model")


def _name_pair(tuning: Tuning) -> tuple[str | None, str | None]:
    method = name_method(tuning)
    return method, tuning.model if loads_weights(method) else None


def _allows_draft(speculation: Speculation, tuning: Tuning) -> bool:
    method, model = _name_pair(tuning)
    named = (
        not speculation.model or model in speculation.model or not loads_weights(speculation.method)
    )
    return method is not None and speculation.method in ("auto", method) and named


def _change_depth(tuning: Tuning, depth: int | None) -> dict[str, Any]:
    config = dict(tuning.speculative or {})
    if depth is None or depth == tuning.depth:
        return config
    config["num_speculative_tokens"] = depth
    with suppress(KeyError, TypeError, ValueError):
        # Each range of batch sizes has a depth too, which may not be above the main one.
        config[BATCH_LIMIT] = [
            [least, most, depth if own == tuning.depth else min(own, depth)]
            for least, most, own in config[BATCH_LIMIT]
        ]
    return config


def _list_pairs(
    config: Config, target: str, catalogue: Catalogue, in_use: Sequence[Tuning]
) -> list[tuple[str, str | None]]:
    speculation = config.speculation
    if not loads_weights(speculation.method):
        return [(speculation.method, None)]
    pairs = [_name_pair(tuning) for tuning in in_use if _allows_draft(speculation, tuning)]
    used = [(method, model) for method, model in dict.fromkeys(pairs) if method]
    if speculation.model:
        methods = {model: method for method, model in used}
        return [(methods.get(model, speculation.method), model) for model in speculation.model]
    order = list(_AUTO_ORDER) if speculation.method == "auto" else [speculation.method]
    for method in dict.fromkeys(method for method, _ in used if method not in order):
        # Another kind of head ranks with the heads, and a method with no weights comes last.
        order.insert(order.index("draft_model") if loads_weights(method) else len(order), method)
    return [
        (method, model)
        for method in order
        for model in [model for each, model in used if each == method]
        or catalogue.find(method, target)
        or [None]
    ]


def _judge(
    config: Config,
    device: Device,
    max_model_len: int | None,
    version: str | None,
    method: str,
    served: ModelReport,
    draft: ModelReport | None,
) -> Option:
    speculation = config.speculation
    automatic = speculation.method == "auto"
    # Each objection, and whether `force` lifts it.
    objections = [
        (_check_target(served), False),
        (_check_board(device, method), method != "eagle3"),
        (_check_version(device, version, method), True),
        (_check_draft(config, method, served, draft), False),
        (None if draft else _check_own_head(method, served, automatic), not automatic),
    ]
    found = [
        (finding, speculation.force and liftable) for finding, liftable in objections if finding
    ]
    refusal = next((finding for finding, lifted in found if not lifted), None)
    depth = (
        None if speculation.num_speculative_tokens == "auto" else speculation.num_speculative_tokens
    )
    if depth is None and draft and draft.config:
        depth = draft.config.fixed_depth
    model = draft.model if draft else None
    if refusal:
        return Option(method, model, depth, refusal)
    warnings = [lift_refusal(finding) for finding, _ in found]
    if draft:
        warnings += _list_doubts(config, max_model_len, served, draft)
    fetch = draft is not None and draft.state == "remote" and "revision" not in speculation.extra
    return Option(method, model, depth, None, tuple(warnings), fetch)


def _check_target(served: ModelReport) -> Finding | None:
    if served.config is None or served.config.method not in ("eagle3", "dflash", "dspark"):
        return None
    return Finding(
        Reason.UNIT_NOT_MANAGEABLE,
        f"The served model {served.model} is itself a speculator, so vLLM speculates with no flag "
        "and there is no baseline to measure.",
        "Serve the model that it drafts for, and name the speculator as model under [speculation].",
    )


def _check_board(device: Device, method: str) -> Finding | None:
    if device.board not in SMALL_BOARDS or not loads_weights(method):
        return None
    hint = 'Use method = "ngram", which loads no weights'
    return Finding(
        Reason.UNSUPPORTED_BOARD,
        f"{BOARD_NAMES[device.board]} has too little memory for the weights that {method} loads.",
        f"{hint}." if method == "eagle3" else f"{hint}, or set force = true.",
    )


def _check_version(device: Device, version: str | None, method: str) -> Finding | None:
    if not lacks_method(version, method):
        return None
    hint = f"Choose another method, or a newer vLLM. {describe_runtime(device)}"
    return Finding(Reason.WRONG_RUNTIME, f"vLLM {version} does not have {method}.", hint)


def _check_own_head(method: str, served: ModelReport, automatic: bool) -> Finding | None:
    if method != "mtp" or (served.config.has_mtp if served.config else not automatic):
        return None
    if served.config is None:
        message = f"The config.json of {served.model} could not be read to look for an MTP head."
        return Finding(Reason.NO_DRAFT, message, 'If it has one, set method = "mtp".')
    message = f"The config.json of {served.model} shows no MTP head."
    return Finding(Reason.NO_DRAFT, message, 'Name a draft as model, or use method = "auto".')


def _check_draft(
    config: Config, method: str, served: ModelReport, draft: ModelReport | None
) -> Finding | None:
    if draft is None:
        if method not in _NEEDS_MODEL:
            return None
        return Finding(
            Reason.NO_DRAFT,
            f"jetspec knows no published {method} draft for {served.model}.",
            'Name one as model under [speculation], or use method = "ngram", which needs none.',
        )
    if draft.state == "gated":
        problem = f"is gated: {draft.detail or 'the service may not download it'}"
        hint = "Accept its licence on the hub, and give the service an HF_TOKEN of that account."
    elif draft.state == "absent":
        problem = f"is missing: {draft.detail or 'it was not found'}"
        hint = "Check its spelling, or put it where the service can read it; jetspec looks again."
    elif draft.config and (misfit := _find_misfit(config, method, served, draft.config)):
        problem = misfit
        hint = f"Name a draft made for {served.model}, with the method that it was made for."
    else:
        return None
    return Finding(Reason.DRAFT_UNAVAILABLE, f"The draft {draft.model} {problem}.", hint)


def _find_misfit(
    config: Config, method: str, served: ModelReport, draft: ModelConfig
) -> str | None:
    if method in _READS_HIDDEN_STATES and draft.method == "draft_model":
        return f"is a whole language model, not a head for {method}"
    if method == "draft_model" and draft.method not in (None, method):
        return f"is a head for {draft.method}, not a whole language model"
    target = served.config or ModelConfig()
    mapped = config.speculation.extra.get("use_heterogeneous_vocab")
    shares_tokens = method in _READS_HIDDEN_STATES or (method == "draft_model" and not mapped)
    if shares_tokens and _differ(draft.vocab_size, target.vocab_size):
        return (
            f"has a vocabulary of {draft.vocab_size:,} tokens, "
            f"and the served model has {target.vocab_size:,}"
        )
    width = draft.target_hidden_size or (method in _READS_HIDDEN_STATES and draft.hidden_size)
    if _differ(width, target.hidden_size):
        return f"expects a hidden size of {width}, and the served model has {target.hidden_size}"
    return None


def _differ(one: int | None, other: int | None) -> bool:
    return bool(one and other and one != other)


def _list_doubts(
    config: Config, max_model_len: int | None, served: ModelReport, draft: ModelReport
) -> list[Finding]:
    doubts = []
    unread = next((report for report in (draft, served) if report.config is None), None)
    if draft.state == "unknown" or unread:
        what = "checked" if draft.state == "unknown" else f"compared with {served.model}"
        why = (draft if draft.state == "unknown" else unread or draft).detail
        message = f"The draft {draft.model} could not be {what}: {why or 'no config was read'}."
        doubts.append(Finding(Reason.DRAFT_UNCHECKED, message))
    window = draft.config.window if draft.config else None
    if window and max_model_len and window < max_model_len:
        message = (
            f"The draft {draft.model} has a window of {window:,} tokens and the server takes "
            f"{max_model_len:,}; some releases of vLLM crash on a longer request."
        )
        hint = f"Choose a draft with a longer window, or lower --max-model-len to {window}."
        doubts.append(Finding(Reason.DRAFT_WINDOW, message, hint))
    if "revision" in config.speculation.extra and not draft.model.startswith(("/", ".")):
        message = f"jetspec checks and downloads only the main revision of {draft.model}."
        hint = "Download the revision named in [speculation.extra] into the service's cache first."
        doubts.append(Finding(Reason.DRAFT_NOT_FETCHED, message, hint))
    return doubts
