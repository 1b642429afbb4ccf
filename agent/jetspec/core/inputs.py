"""Which inputs each remembered thing depends on. An input left out here costs no restart."""

from typing import Any

from jetspec.core.observation import Observation
from jetspec.core.state import State
from jetspec.core.tuning import digest


def hash_inputs(obs: Observation) -> str:
    """Anything at all, comments included: it drives `generation`."""
    return digest(obs.config_digest, obs.unit.files, obs.deployment.fingerprint, obs.retry)


def hash_run(obs: Observation) -> str:
    """What deserves a fresh look, though that may end on remembered verdicts alone."""
    desired = obs.desired
    return digest(
        _hash_request(obs),
        _hash_test(obs),
        hash_timeouts(obs),
        (desired.service.unit, desired.service.max_restarts),
        (desired.speculation.force, desired.memory.min_free_gib),
        (obs.unit.files, obs.endpoint_digest, obs.unmanageable is None),
    )


def hash_context(state: State, obs: Observation) -> str:
    """What a verdict on a given command depends on. A new power mode only makes it stale."""
    return digest(_hash_test(obs), _identify(state))


def hash_goal(state: State, obs: Observation) -> str:
    return digest(_hash_request(obs), hash_context(state, obs))


def hash_baseline(state: State, obs: Observation, speculative: dict[str, Any] | None) -> str:
    return digest(_hash_workload(obs), _identify(state), obs.device.power_mode, speculative)


def hash_timeouts(obs: Observation) -> str:
    return digest(obs.desired.service.start_timeout, obs.desired.service.trial_timeout)


def _hash_request(obs: Observation) -> str:
    desired = obs.desired
    return digest(
        desired.speculation.model_dump(exclude={"force"}) if desired.speculation.enabled else None,
        desired.speculation.enabled,
        (desired.memory.gpu_memory_utilization, desired.memory.draft_reserve),
        desired.verify.on_marginal,
    )


def _hash_test(obs: Observation) -> str:
    verify = obs.desired.verify
    thresholds = (verify.min_throughput_gain, verify.min_tpot_drop, verify.disable_below)
    return digest(_hash_workload(obs), thresholds, obs.retry)


def _hash_workload(obs: Observation) -> str:
    workload = obs.desired.workload
    return digest(
        obs.deployment.fingerprint,
        (workload.concurrency, workload.output_tokens, workload.request, obs.prompts_digest),
        obs.desired.verify.load_concurrency,
    )


def _identify(state: State) -> tuple[str, str | None] | None:
    return (state.identity.model, state.identity.version) if state.identity else None
