"""`jetspec validate`: check a desired-state file and the files that it names."""

import argparse
import json
import shutil
import sys
from pathlib import Path
from typing import Any

from jetspec.config.load import InvalidFile, read_api_key, read_config, use_installed_files
from jetspec.config.model import Config
from jetspec.config.prompts import PromptSet, read_prompts
from jetspec.host.models.catalogue import read_catalogue
from jetspec.reasons import Finding, Refusal
from jetspec.tuning import count, loads_weights

_FORMAT_NAMES = {
    "json": "JSON",
    "lines": "plain text, one prompt a line",
    "separated": "plain text, with --- between prompts",
    "table": "a table",
    "vllm-log": "vLLM's request log",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", nargs="?", type=Path, metavar="FILE", help="the file to check; else the one in use"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    path: Path = args.file or args.locations.config
    errors: list[Finding] = []
    notes: list[str] = []
    prompts = None
    try:
        config = read_config(path)
    except Refusal as refusal:
        errors = refusal.findings if isinstance(refusal, InvalidFile) else [refusal.finding]
    else:
        config, replaced = use_installed_files(config, path, args.locations.config)
        notes += _list_notes(config) + _list_missing_hooks(config) + replaced
        problems: list[Finding] = []
        prompts = _check_named_files(config, problems, notes)
        if config.is_switched_off:
            notes += [f"{each.message} That matters once jetspec is on again." for each in problems]
        else:
            errors += problems
    # A copy that is checked elsewhere, as Ansible makes, does not answer for the installed drafts.
    if path.absolute().parent == args.locations.config.parent:
        errors += read_catalogue(args.locations.catalogue_dir).problems
    if args.json:
        rows = [{"reason": e.reason.value, "message": e.message, "hint": e.hint} for e in errors]
        result = {"file": str(path), "valid": not errors, "errors": rows, "notes": notes}
        print(json.dumps({**result, "prompts": prompts}, indent=2))
    else:
        _print_result(path, errors, notes, prompts)
    return 1 if errors else 0


def _check_named_files(
    config: Config, errors: list[Finding], notes: list[str]
) -> dict[str, Any] | None:
    try:
        if config.service.api_key_file:
            read_api_key(config.service.api_key_file)
    except Refusal as refusal:
        errors.append(refusal.finding)
    try:
        if config.workload.prompts:
            found = read_prompts(config.workload.prompts)
            notes += found.notes
            return _describe_prompts(found)
    except Refusal as refusal:
        errors.append(refusal.finding)
    return None


def _describe_prompts(found: PromptSet) -> dict[str, Any]:
    return {
        "total": found.total,
        "sampled": len(found.prompts),
        "digest": found.digest,
        "format": found.format,
        "characters": found.lengths._asdict(),
        "request_fields": sorted({name for each in found.prompts for name in each.request}),
        "unused_fields": sorted(found.left.fields),
        "unused_turns": found.left.later_turns,
        "skipped_records": found.left.records,
    }


def _list_notes(config: Config) -> list[str]:
    """Name the settings that are valid and will have no effect."""
    asked = config.speculation
    if asked.enabled is None and asked.model_fields_set:
        return ["[speculation] has no effect until it has enabled = true."]
    if asked.enabled and asked.model and not loads_weights(asked.method):
        return [f"speculation.model has no effect, since {asked.method} needs no draft."]
    return []


def _list_missing_hooks(config: Config) -> list[str]:
    """Note each missing hook. It is no error: the program may be installed after the file."""
    hooks = {name: getattr(config.hooks, name) for name in ("before_restart", "after_restart")}
    return [
        f"hooks.{name} would fail, since {words[0]} is not an executable program here."
        for name, words in hooks.items()
        if words and not shutil.which(words[0])
    ]


def _print_result(
    path: Path, errors: list[Finding], notes: list[str], prompts: dict[str, Any] | None
) -> None:
    for error in errors:
        print(error.message + (f"\n  hint: {error.hint}" if error.hint else ""), file=sys.stderr)
    if not errors:
        print(f"{path} is valid.")
    if prompts and not errors:
        _print_prompts(prompts)
    for note in notes:
        print(f"note: {note}")


def _print_prompts(prompts: dict[str, Any]) -> None:
    total = count(prompts["total"], "prompt")
    print(f"The benchmark uses {prompts['sampled']} of {total}.")
    lengths = "{shortest:,} to {longest:,} characters, {mean:,} on average"
    rows = {
        "format": _FORMAT_NAMES[prompts["format"]],
        "lengths": lengths.format(**prompts["characters"]),
        "request fields": ", ".join(prompts["request_fields"]),
        "fields not sent": ", ".join(prompts["unused_fields"]),
        "later turns not sent": prompts["unused_turns"],
        "records skipped": prompts["skipped_records"],
    }
    for name, value in rows.items():
        if value:
            print(f"  {name}: {value}")
