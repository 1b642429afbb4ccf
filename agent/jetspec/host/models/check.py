"""Look for a model where the service would: a path, then its cache, then the hub."""

import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Event

from jetspec.command.launch import Launch, find_hub_cache
from jetspec.core.drafts.checkpoints import CARD, parse_card, parse_model_config
from jetspec.core.facts import ModelCard, ModelReport
from jetspec.host.files import read_text
from jetspec.host.jobs import Job
from jetspec.host.models import caches
from jetspec.host.models.hub import HubError
from jetspec.tuning import is_path

_REPO_ID = re.compile(r"(?!.*(\.\.|--))(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_OFFLINE = ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")
_CARD_SECONDS = 3.0


def check_models(
    models: Sequence[str], launch: Launch, seconds: float = 10.0
) -> tuple[ModelReport, ...]:
    """Report on each model within `seconds`, with the card of the first. It never raises."""
    late = f"no answer came within {seconds:g} s"
    reports = [ModelReport(model, "unknown", detail=late) for model in models]

    def check(at: int, _: Event) -> None:
        reports[at] = _check_safely(models[at], launch, seconds * 0.9)
        if at == 0 and reports[0].config:
            card = _find_card(models[0], launch, min(seconds, _CARD_SECONDS))
            reports[0] = replace(reports[0], card=card)

    # As jobs, since neither a name lookup nor a dead network mount honours a timeout.
    deadline = time.monotonic() + seconds
    for job in [Job(partial(check, at)) for at in range(len(models))]:
        job.wait(deadline - time.monotonic())
    return tuple(reports)


def _find_card(model: str, launch: Launch, seconds: float) -> ModelCard | None:
    """Look for a model's card. vLLM downloads none, so it is seldom in the cache."""
    with suppress(OSError, HubError):
        folder = caches.find_visible(launch, model)
        if folder and folder.is_dir():
            return _read_card(folder)
        cached = caches.find_repo_folder(launch, find_hub_cache(launch), model)
        for snapshot in cached.glob("snapshots/*") if cached else ():
            if card := _read_card(snapshot):
                return card
        if not caches.is_set(launch, *_OFFLINE):
            return parse_card(caches.find_hub(launch, seconds).read_card(model))
    return None


def _read_card(folder: Path) -> ModelCard | None:
    text = read_text(folder / CARD)
    return parse_card(text[: 1 << 16].encode(errors="replace").decode()) if text else None


def _check_safely(model: str, launch: Launch, seconds: float) -> ModelReport:
    try:
        report = _check_path(model, launch) or _check_repo(model, launch, seconds)
    except OSError as error:
        return ModelReport(model, "unknown", detail=f"{error.filename}: {error.strerror}")
    except Exception as error:  # Only its type: its text could hold a token.
        return ModelReport(model, "unknown", detail=f"the check failed ({type(error).__name__})")
    if report.state in ("absent", "gated") and launch.deployment.runtime == "hidden":
        detail = f"{report.detail}, but the wrapper may have other folders or another token"
        return replace(report, state="unknown", detail=detail)
    return report


def _check_path(model: str, launch: Launch) -> ModelReport | None:
    """Report on a model that is a path. Return None if it may be a repository."""
    path = caches.find_visible(launch, model)
    if path is not None and path.is_file():
        return ModelReport(model, "local", size_bytes=path.stat().st_size)
    if path is not None and path.is_dir():
        return _check_folder(model, path, launch)
    if _REPO_ID.fullmatch(model):
        return None
    if "://" in model:
        return ModelReport(model, "unknown", detail="jetspec does not look into object stores")
    if path is not None and not (launch.engine and path.is_symlink()):
        what = "does not exist" if is_path(model) else "is neither a folder nor a repository id"
        return ModelReport(model, "absent", detail=f"{path if is_path(model) else 'it'} {what}")
    unmounted = launch.engine and model[0] == "/" and not launch.is_mounted(model)
    if unmounted and (Path(model) / "config.json").exists():
        return ModelReport(model, "absent", detail="it is on the host, but not in the container")
    return ModelReport(model, "unknown", detail="its path cannot be seen from outside the service")


def _check_folder(model: str, folder: Path, launch: Launch) -> ModelReport:
    found = caches.read_folder(folder)
    config = parse_model_config(found.config) if found.config is not None else None
    if found.size is not None and (config or (folder / "params.json").exists()):
        return ModelReport(model, "local", config, found.size)
    if launch.engine and any(f.is_symlink() and not f.exists() for f in folder.iterdir()):
        return ModelReport(model, "unknown", config, detail="its links lead into the container")
    lacks = "lacks some or all of its weights" if config else "has no readable config.json"
    return ModelReport(model, "absent", config, detail=f"{folder} {lacks}")


def _check_repo(repo: str, launch: Launch, seconds: float) -> ModelReport:
    if caches.is_set(launch, "VLLM_USE_MODELSCOPE"):
        return ModelReport(repo, "unknown", detail="the service downloads from ModelScope")
    configs = caches.find_repo_folder(launch, find_hub_cache(launch), repo)
    weights = configs
    if launch.download_dir:
        weights = caches.find_repo_folder(launch, launch.download_dir, repo)
    cached, size = caches.read_cached(configs).config, caches.read_cached(weights).size
    config = parse_model_config(cached) if cached is not None else None
    if config and size is not None:
        return ModelReport(repo, "local", config, size)
    seen = configs is not None and weights is not None
    if caches.is_set(launch, *_OFFLINE):
        where = "its files in the cache are incomplete" if seen else "its cache cannot be seen"
        detail = f"the service is offline, and {where}"
        return ModelReport(repo, "absent" if seen else "unknown", config, detail=detail)
    hub = caches.find_hub(launch, seconds)
    try:
        config = parse_model_config(hub.read_config(repo))
    except HubError as error:
        if error.state == "absent" and hub.is_in_mistral_format(repo):
            detail = "it is in Mistral's own format, which vLLM downloads as it starts"
            return ModelReport(repo, "unknown", detail=detail)
        hidden = hub.token is None and caches.may_hide_token(launch)
        return ModelReport(repo, "unknown" if hidden else error.state, config, detail=str(error))
    try:
        files, size = hub.list_files(repo)
    except HubError:  # Some mirrors serve files and no listing.
        return ModelReport(repo, "remote", config)
    if not files:
        return ModelReport(repo, "absent", config, detail="it holds no weights that vLLM loads")
    return ModelReport(repo, "remote", config, size)
