"""Fit a `docker run` command for a service, and say what that changed."""

import re
from dataclasses import replace

from jetspec.command.container import Run
from jetspec.command.inspected import Document, make_literal_unit, read_variables
from jetspec.command.launch import Launch, inspect_command
from jetspec.command.options import find_value
from jetspec.command.restarts import add_image_variables, find_lost_caches
from jetspec.command.unit import ReadFile, Unmanageable

_DROPPED = {
    "--interactive": "a service has no terminal",
    "--tty": "a service has no terminal",
    "--attach": "the journal takes all output",
    "--detach": "systemd follows the container through its client",
    "--sig-proxy": "the client passes on systemd's signals",
    "--restart": "systemd restarts it",
    "--cidfile": "a second start would find the file there",
    "--pull": "a start must work with no network, and keep its image",
}
# What these images set, for when one has not been pulled yet.
_ASSUMED = {
    "nvidia-ai-iot/": {"Env": ["HUGGINGFACE_HUB_CACHE=/data/models/huggingface"]},
    "vllm-openai": {"Entrypoint": ["vllm", "serve"]},
}
_DEFAULT_HUB = "/root/.cache/huggingface/hub"


def fit_for_service(
    run: Run, name: str, image: Document | None, cache: str, read: ReadFile
) -> tuple[Run, list[str]]:
    """`name` is for the container, and `cache` the host's folder for the caches that it lacks."""
    config = image["Config"] if image else _assume_config(run.image)
    changes, options = [], [("--rm", ""), ("--name", name)]
    for option, value in run.options:
        if option in _DROPPED and (option, value) != ("--pull", "never"):
            changes.append(f"Dropped {f'{option} {value}'.strip()}: {_DROPPED[option]}.")
        elif option not in ("--rm", "--name"):
            options.append((option, value))
    if find_value(run.options, "--name") != name:
        changes.append(f"Named the unit's container {name}.")
    run = replace(run, options=options)
    starts_itself = (config.get("Entrypoint") or [])[-2:] == ["vllm", "serve"]
    inherits = find_value(options, "--entrypoint") is None
    if starts_itself and inherits and run.arguments[:2] == ("vllm", "serve"):
        run = replace(run, arguments=run.arguments[2:])
        changes.append("Dropped `vllm serve`: the image's entrypoint is that already.")
    launch = study_run(run, config, read)
    for folder, path in find_lost_caches(launch).items():
        # An image that moves the cache would pass by a mount of the usual place.
        usual = launch.host_path(_DEFAULT_HUB) if folder != "vllm" else None
        mount = f"{usual or f'{cache}/{folder}'}:{path}"
        run = run.add(("--volume", mount))
        cost = "compile" if folder == "vllm" else "download"
        changes.append(f"Added -v {mount}: a restart need not {cost} the model again.")
    return run, changes


def study_run(run: Run, config: Document, read: ReadFile) -> Launch:
    """`config` is the image's."""
    try:
        launch = inspect_command(make_literal_unit(run.spell()), "auto", read)
    except Unmanageable as refusal:
        hint = refusal.finding.hint or ""
        if "hidden inside" in refusal.finding.message or "JETSPEC_" in hint:
            hint = "The container's own command must be `vllm serve MODEL ...`."
        message = re.sub(r"^The unit\b", "The command", refusal.finding.message)
        raise Unmanageable(message, hint) from None
    return add_image_variables(launch, read_variables(config))


def _assume_config(image: str) -> Document:
    return next((config for part, config in _ASSUMED.items() if part in image), {})
