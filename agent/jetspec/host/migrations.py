"""Bringing what earlier releases stored into today's shape, once, as it is loaded."""

from typing import Any


def reshape_verdicts(value: Any) -> Any:
    """Give every verdict in a state of format 1 or 2 the shape of the published one."""
    if isinstance(value, list):
        return [reshape_verdicts(each) for each in value]
    if not isinstance(value, dict):
        return value
    value = {key: reshape_verdicts(each) for key, each in value.items()}
    old = value.get("verification")
    if not (isinstance(old, dict) and isinstance(old.get("baseline"), list)):
        return value
    new = {
        **old,
        "baseline": {"runs": old["baseline"], "kv_cache_tokens": value["kv_cache_tokens_before"]},
        "candidate": {"runs": old["candidate"], "kv_cache_tokens": value["kv_cache_tokens_after"]},
        "gain_per_kind": {e["kind"]: e["throughput_gain"] for e in old["gain_per_kind"]},
        "gain_per_concurrency": {str(e["concurrency"]): e["throughput_gain"] for e in old["loads"]},
    }
    if counts := old["acceptance"]:
        drafts, positions = counts["drafts"], counts["accepted_per_position"]
        new["acceptance_rate"] = round(counts["accepted_tokens"] / (counts["draft_tokens"] or 1), 4)
        new["acceptance_per_position"] = [round(n / drafts, 4) for n in positions if drafts]
    if incumbent := old.get("incumbent"):
        new["incumbent"] = {**incumbent, "speculative_config": incumbent["tuning"]["speculative"]}
    return {**value, "verification": new}
