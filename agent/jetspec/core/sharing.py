"""When an instance needs its unit, or the whole device, to itself."""

from jetspec.core.state.effects import Decision
from jetspec.core.state.model import State
from jetspec.core.state.observation import Observation


def needs_unit(state: State, obs: Observation) -> bool:
    """An agent that only observes claims nothing, as the one that the package enables does."""
    asks = obs.config.asks_for_change and obs.release is None
    return not obs.unit.claimed_by and (asks or not state.is_resting)


def needs_turn(decision: Decision, obs: Observation) -> bool:
    """For as long as a run moves, so that its measurements see the same neighbours."""
    moving = decision.summary.phase in ("measuring", "restarting", "reverting")
    is_asking = obs.hook.stage != "idle" or decision.effect is not None
    return not obs.other_trial and (moving or is_asking or decision.state.trial is not None)
