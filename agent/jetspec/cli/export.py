"""`jetspec export`: the file in use, with what this device found written into it."""

import argparse
import textwrap
from typing import Any

import tomli_w

from jetspec.config.files import decode_text
from jetspec.config.load import parse_config, parse_toml, read_bytes
from jetspec.core.export import find_success, pin_kept
from jetspec.core.state.model import Outcome, State
from jetspec.core.state.observation import Observation
from jetspec.daemon.config_reader import load_config, read_key
from jetspec.daemon.observer import Observer
from jetspec.daemon.state_file import open_store
from jetspec.host.store import Corrupt, TooNew
from jetspec.host.systemd.survey import Survey
from jetspec.reasons import Reason, Refusal
from jetspec.report.records import shorten


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Another device with the same unit verifies that file in one restart. "
        "It exits 1 unless the latest run ended as asked."
    )


def run(args: argparse.Namespace) -> int:
    locations, data = args.locations, read_bytes(args.locations.config)
    config = parse_config(data, locations.config)
    try:
        state = open_store(locations).load() or State()
    except (Corrupt, TooNew) as error:
        raise Refusal(Reason.STORAGE_FAILED, f"{error}.", "See `jetspec status`.") from None
    reading = Survey(locations, config.service.unit).look(config.service.inject)
    obs, _ = Observer(locations).observe(reading, load_config(config, locations), read_key(config))
    outcome = find_success(state, obs)
    # As they were written, so that "30m" and a relative path stay so.
    tables = parse_toml(decode_text(data), locations.config)
    print(
        f"{_write_heading(state, obs, outcome)}\n\n{_merge(tables, pin_kept(state, obs))}", end=""
    )
    return 0


def _merge(tables: dict[str, Any], pins: dict[str, dict[str, Any]]) -> str:
    for name, keys in pins.items():
        merged = {**tables.get(name, {}), **keys}
        if merged:
            tables[name] = {key: value for key, value in merged.items() if value is not None}
    return tomli_w.dumps(tables)


def _write_heading(state: State, obs: Observation, outcome: Outcome) -> str:
    """Return the comment that opens the file. It has no date, so a second export is identical."""
    identity = state.identity
    about = [f"board {obs.device.board}"]
    if identity:
        about += [identity.model, *([f"vLLM {identity.version}"] if identity.version else [])]
    text = f"Exported by jetspec from {', '.join(about)}. {outcome.finding.message}"
    return textwrap.fill(shorten(text), 100, initial_indent="# ", subsequent_indent="# ")
