"""The settings that ask for exactly the kept command, so that no search is needed to find it."""

from typing import Any

from jetspec.core.drafts.options import QUANTIZED_HEAD, name_method
from jetspec.core.ledger.conditions import CHOICE, holds, pick
from jetspec.core.rules.runtimes import has_quantized_head
from jetspec.core.run.shares import Shares
from jetspec.core.state.model import Outcome, State
from jetspec.core.state.observation import Observation, read_conditions
from jetspec.reasons import Reason, Refusal
from jetspec.tuning import Tuning, loads_weights

MOST_RESERVE = 0.5

_OWN_KEYS = ("method", "model", "num_speculative_tokens")


def find_success(state: State, obs: Observation) -> Outcome:
    """What this device found for the file as it is now. Refuses anything but a success."""
    run, present = state.run, read_conditions(obs, state.identity)
    outcome = run.outcome if run and holds(pick(run.conditions, CHOICE), present) else None
    if obs.release is not None:
        message = f"There is nothing to export, as {obs.unit.name} is released."
        raise Refusal(Reason.RELEASED, message, "Run `jetspec retry`, then `jetspec wait`.")
    if outcome is None or state.unit != obs.unit.name:
        message = "There is nothing to export, as jetspec has not finished with this file."
        raise Refusal(Reason.BUSY, message, "Run `jetspec wait` first.")
    if not outcome.as_asked:
        finding = outcome.finding
        raise Refusal(
            finding.reason, f"There is nothing to export. {finding.message}", finding.hint
        )
    return outcome


def pin_kept(state: State, obs: Observation) -> dict[str, dict[str, Any]]:
    """By table, the keys to set in the file. A value of None takes its key out."""
    tuning = state.kept.tuning if state.kept else obs.deployment.own
    if not obs.config.speculation.enabled or tuning.speculative is None:
        return {}  # Nothing was left to jetspec to choose.
    method = name_method(tuning)
    # TOML has no null, which to vLLM is a key's default anyway.
    extra = {k: v for k, v in tuning.speculative.items() if k not in _OWN_KEYS and v is not None}
    version = state.identity.version if state.identity else None
    if method == "mtp" and has_quantized_head(version):
        extra.setdefault(QUANTIZED_HEAD, False)
    speculation = {
        "method": method,
        "model": tuning.model if loads_weights(method) else None,
        "num_speculative_tokens": tuning.depth,
        "extra": extra or None,
    }
    shares = Shares(obs.config.memory, obs.deployment, state.default_share)
    return {"speculation": speculation, "memory": _pin_share(shares, tuning, method)}


def _pin_share(shares: Shares, tuning: Tuning, method: str | None) -> dict[str, Any]:
    """A share that had to be adjusted to fit would otherwise cost each device a failed start."""
    share, plain = tuning.share, shares.plain.share or shares.default
    if share is None or share == shares.derive(method):
        return {}
    if not loads_weights(method) or shares.deployment.fixed_kv_cache:
        return {"gpu_memory_utilization": share}
    has_plain = shares.asked is not None or shares.deployment.own.speculative is None
    if has_plain and plain is not None and 0 <= plain - share <= MOST_RESERVE:
        return {"draft_reserve": round(plain - share, 4)}
    return {"gpu_memory_utilization": share, "draft_reserve": 0}
