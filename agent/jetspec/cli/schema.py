"""`jetspec schema`: the JSON Schema of the desired-state file or of status.json."""

import argparse
import json
from typing import Any

from jetspec.config.model import Config
from jetspec.report.document import Status

DIALECT = "https://json-schema.org/draft/2020-12/schema"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "document", choices=["config", "status"], help="describe jetspec.toml, or status.json"
    )


def run(args: argparse.Namespace) -> int:
    schema = build_config_schema() if args.document == "config" else build_status_schema()
    print(json.dumps(schema, indent=2))
    return 0


def build_config_schema() -> dict[str, Any]:
    return {"$schema": DIALECT, **Config.model_json_schema(), "title": "jetspec.toml"}


def build_status_schema() -> dict[str, Any]:
    schema = Status.model_json_schema(mode="serialization")
    return {"$schema": DIALECT, **schema, "title": "jetspec status.json"}
