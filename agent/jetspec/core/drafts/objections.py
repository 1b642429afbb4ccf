"""Find out, before any restart, why a method or a draft cannot work here or may not."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jetspec.config.model import Config
from jetspec.core.drafts.catalogue import CatalogueEntry
from jetspec.core.facts import Deployment, Device, ModelConfig, ModelReport
from jetspec.core.rules.runtimes import (
    BOARD_NAMES,
    SMALL_BOARDS,
    describe_runtime,
    is_older,
    lacks_async,
    lacks_method,
    parse_version,
)
from jetspec.reasons import Finding, Reason
from jetspec.tuning import is_path, loads_weights

_NEEDS_MODEL = ("eagle3", "eagle", "draft_model", "dflash", "medusa", "mlp_speculator")
_READS_HIDDEN_STATES = ("eagle3", "eagle", "dflash")
_FIRST_TO_LOWER_CONTEXT = (0, 34)
_PARALLEL = ("dflash", "dspark")
_LAST_WITH_DEPTH_CEILING = (0, 27)
_LARGE_GPU_GIB = 70
_LOSSY_SAMPLING = ("fly", "synthetic")

SURE_METHODS = ("eagle3", "dflash", "dspark")
"""Where a config shows one of these, the draft starts as no other."""


@dataclass(frozen=True)
class Setting:
    """The device, server and settings that a draft would run with."""

    config: Config
    device: Device
    served: ModelReport
    max_model_len: int | None
    version: str | None
    deployment: Deployment


def list_objections(
    setting: Setting, method: str, draft: ModelReport | None, entry: CatalogueEntry | None
) -> list[tuple[Finding, bool]]:
    """Return each reason to refuse, and whether `force` lifts it."""
    config, served = setting.config, setting.served
    automatic = config.speculation.method == "auto"
    own_head = None if draft else _check_own_head(method, served, automatic and entry is None)
    objections = [
        (_check_target(served), False),
        (_check_board(setting.device, method), method != "eagle3"),
        (_check_version(setting, method, draft, entry), True),
        (_check_scheduling(setting, method), True),
        (_check_draft(config, method, served, draft), False),
        (_check_method(method, draft), True),
        (_check_window(setting, method, draft), False),
        (own_head, not automatic),
        (_check_multiple(config, count_mtp_layers(method, draft or served)), True),
        (_check_ceiling(setting, method), True),
    ]
    return [(finding, liftable) for finding, liftable in objections if finding]


def count_mtp_layers(method: str, checkpoint: ModelReport) -> int:
    """Return the MTP head's layers, or 1. vLLM takes a greater depth only if it is a multiple."""
    return max(1, checkpoint.config.mtp_layers) if method == "mtp" and checkpoint.config else 1


def find_depth_ceiling(setting: Setting, method: str) -> int | None:
    """Return the greatest depth that vLLM starts at, or None if its batch limits set none.

    Up to 0.27, a draft that fills a block in one pass takes depth - 1 of a step's tokens for each
    of max_num_seqs, and some of max_num_batched_tokens must be left.
    """
    version, deployment = parse_version(setting.version), setting.deployment
    is_parallel = method in _PARALLEL or setting.config.speculation.extra.get("parallel_drafting")
    if not (is_parallel and version and version <= _LAST_WITH_DEPTH_CEILING):
        return None
    is_large = (setting.device.memory_total_gib or 0) >= _LARGE_GPU_GIB
    tokens = deployment.max_num_batched_tokens or (8192 if is_large else 2048)
    sequences = deployment.max_num_seqs or (1024 if is_large else 256)
    return (tokens - 1) // sequences + 1


def warn_of_lossy_sampling(speculative: Mapping[str, Any]) -> Finding | None:
    if (sampling := speculative.get("rejection_sample_method")) not in _LOSSY_SAMPLING:
        return None
    return Finding(
        Reason.ANSWERS_UNCHECKED,
        f"rejection_sample_method {sampling} accepts tokens that the model would not have chosen, "
        "so answers change, and jetspec cannot tell whether they are worse.",
        "Remove that key to get the model's own answers.",
    )


def _check_target(served: ModelReport) -> Finding | None:
    if served.config is None or served.config.method not in SURE_METHODS:
        return None
    return Finding(
        Reason.UNIT_NOT_MANAGEABLE,
        f"The served model {served.model} is itself a speculator, so vLLM speculates with no flag "
        "and there is no baseline to measure.",
        "Serve the model that it drafts for, and name the speculator as model under [speculation].",
    )


def _check_window(setting: Setting, method: str, draft: ModelReport | None) -> Finding | None:
    """Refuse a draft model whose window would make vLLM shorten the context.

    A head's window is usually stretched to the model's, so only its trial can tell.
    """
    window, length = draft and draft.config and draft.config.window, setting.max_model_len
    lowers = (parse_version(setting.version) or (0, 0)) >= _FIRST_TO_LOWER_CONTEXT
    if not (method == "draft_model" and lowers and draft and window and length and window < length):
        return None
    return Finding(
        Reason.CONTEXT_REDUCED,
        f"vLLM would lower the context length from {length:,} tokens to the {window:,} of the "
        f"draft {draft.model}.",
        f"Choose a draft with a longer window, or set --max-model-len {window} in the unit.",
    )


def _check_board(device: Device, method: str) -> Finding | None:
    # NVIDIA's pages run MTP on these boards; the rule for headroom says whether it fits.
    if device.board not in SMALL_BOARDS or not loads_weights(method) or method == "mtp":
        return None
    hint = 'Use method = "mtp" or "ngram", or a smaller model'
    tuning = "NVIDIA's jetson-inference-mem-tune shows what to free"
    return Finding(
        Reason.UNSUPPORTED_BOARD,
        f"{BOARD_NAMES[device.board]} has too little memory for the weights that {method} loads.",
        f"{hint}; {tuning}." if method == "eagle3" else f"{hint}, or set force = true.",
    )


def _check_version(
    setting: Setting, method: str, draft: ModelReport | None, entry: CatalogueEntry | None
) -> Finding | None:
    version = setting.version
    stated = (each.min_vllm_version for each in (entry, draft and draft.config) if each)
    needed = next((each for each in stated if is_older(version, each)), None)
    if lacks_method(version, method):
        message = f"vLLM {version} does not have {method}."
    elif needed:
        name = draft.model if draft else method
        message = f"{name} needs vLLM {needed} or later, and this is {version}."
    else:
        return None
    hint = f"Choose another method, or another vLLM. {describe_runtime(setting.device)}"
    return Finding(Reason.WRONG_RUNTIME, message, hint)


def _check_scheduling(setting: Setting, method: str) -> Finding | None:
    if not (setting.deployment.async_scheduling and lacks_async(setting.version, method)):
        return None
    other = "" if lacks_method(setting.version, "ngram_gpu") else ', or use method = "ngram_gpu"'
    return Finding(
        Reason.WRONG_RUNTIME,
        f"vLLM {setting.version} does not start with both {method} and --async-scheduling.",
        f"Remove --async-scheduling from the unit{other}.",
    )


def _check_own_head(method: str, served: ModelReport, must_show_head: bool) -> Finding | None:
    if method != "mtp" or (served.config.mtp_layers if served.config else not must_show_head):
        return None
    if served.config is None:
        message = f"The config.json of {served.model} could not be read to look for an MTP head."
        return Finding(Reason.NO_DRAFT, message, 'If it has one, set method = "mtp".')
    message = f"The config.json of {served.model} shows no MTP head."
    return Finding(Reason.NO_DRAFT, message, 'Name a draft as model, or use method = "auto".')


def _check_multiple(config: Config, layers: int) -> Finding | None:
    depth = config.speculation.num_speculative_tokens
    if depth == "auto" or depth <= layers or depth % layers == 0:
        return None
    return Finding(
        Reason.CONFIG_REJECTED,
        f"The MTP head has {layers} layers, so vLLM would reject a depth of {depth}.",
        f'Set num_speculative_tokens to "auto", or to a multiple of {layers}.',
    )


def _check_ceiling(setting: Setting, method: str) -> Finding | None:
    depth = setting.config.speculation.num_speculative_tokens
    ceiling = find_depth_ceiling(setting, method)
    if depth == "auto" or ceiling is None or depth <= ceiling:
        return None
    return Finding(
        Reason.CONFIG_REJECTED,
        f"With the unit's batch limits, vLLM {setting.version} starts {method} with at most "
        f"{ceiling} tokens, not {depth}.",
        'Set num_speculative_tokens to "auto"; or, in the unit, lower --max-num-seqs or raise '
        "--max-num-batched-tokens.",
    )


def _check_method(method: str, draft: ModelReport | None) -> Finding | None:
    shown = draft and draft.config and draft.config.method
    if draft is None or shown == method or shown not in SURE_METHODS:
        return None
    return Finding(
        Reason.DRAFT_UNAVAILABLE,
        f"The config.json of {draft.model} shows a draft for {shown}, not for {method}.",
        f'Set method = "{shown}", or "auto".',
    )


def _check_draft(
    config: Config, method: str, served: ModelReport, draft: ModelReport | None
) -> Finding | None:
    if draft is None:
        if method not in _NEEDS_MODEL:
            return None
        return Finding(
            Reason.NO_DRAFT,
            f"jetspec knows no published {method} draft for {served.model}.",
            'Name one as speculation.model or in catalogue.d, or use method = "ngram".',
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


def list_doubts(setting: Setting, draft: ModelReport) -> list[Finding]:
    """Return the warnings about a draft that is not refused."""
    config, served, max_model_len = setting.config, setting.served, setting.max_model_len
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
    if "revision" in config.speculation.extra and not is_path(draft.model):
        message = f"jetspec checks and downloads only the main revision of {draft.model}."
        hint = "Download the revision named in [speculation.extra] into the service's cache first."
        doubts.append(Finding(Reason.DRAFT_NOT_FETCHED, message, hint))
    return doubts
