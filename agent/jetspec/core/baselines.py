"""Which "before" a candidate is judged against, and when it has to be measured."""

from jetspec.core.inputs import hash_baseline
from jetspec.core.observation import Observation
from jetspec.core.position import find_plain, find_running, is_serving
from jetspec.core.state import Baseline, Candidate, State

LONGEST_REUSE = 7 * 86400.0
FRESH = 2 * 3600.0


def find_baseline(state: State, obs: Observation, candidate: Candidate) -> Baseline | None:
    """The stored baseline, while its fingerprint holds."""
    stored = state.baseline
    speculative = None if candidate.purpose == "speculate" else candidate.tuning.speculative
    if stored is None or stored.fingerprint != hash_baseline(state, obs, speculative):
        return None
    return stored if abs(obs.now_unix - stored.at_unix) <= LONGEST_REUSE else None


def plan_baseline(state: State, obs: Observation, candidate: Candidate) -> Candidate | None:
    """What must be measured before this candidate, if anything."""
    assert state.run is not None
    stored = find_baseline(state, obs, candidate)
    running = find_running(state, obs) if is_serving(state, obs) else None
    speculative = None if candidate.purpose == "speculate" else candidate.tuning.speculative
    if running and running != candidate.tuning and running.speculative == speculative:
        # It is running, so a fresh figure costs no restart.
        fresh = stored and stored.run == state.run.id and obs.now_unix - stored.at_unix < FRESH
        return None if fresh else Candidate(running, "baseline")
    if stored or candidate.purpose == "apply":
        return None
    return Candidate(find_plain(state, obs), "baseline")
