"""Requests that a server answers without speculation, and would turn down with it."""

from collections.abc import Mapping
from typing import Any

from jetspec.core.facts import Deployment
from jetspec.core.rules.runtimes import parse_version
from jetspec.reasons import Finding, Reason

_LAST_TO_REFUSE = (0, 34)


def find_clashing_field(request: Mapping[str, Any]) -> str | None:
    if request.get("logit_bias"):
        return "logit_bias"
    # vLLM sets min_p aside at temperature 0.
    return "min_p" if request.get("min_p") and request.get("temperature") != 0 else None


def refuses_fields(version: str | None) -> bool | None:
    parsed = parse_version(version)
    return None if parsed is None else parsed <= _LAST_TO_REFUSE


def find_clash(
    request: Mapping[str, Any], of_prompts: str | None, deployment: Deployment
) -> Finding | None:
    if deployment.default_min_p:
        field, where = "min_p", "the unit's --override-generation-config"
    elif found := find_clashing_field(request):
        field, where = found, "your clients and [workload.request]"
    elif of_prompts:
        field, where = of_prompts, "your clients and workload.prompts"
    else:
        return None
    return Finding(
        Reason.REQUEST_PARAMETERS,
        f"With speculation on, vLLM before 0.35 answers a request that has {field} with HTTP 400.",
        f"Take {field} out of {where}, upgrade vLLM, or leave speculation off.",
    )
