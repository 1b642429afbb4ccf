"""Ending a trial with no daemon and no state, from the drop-ins and the stamp alone."""

from jetspec.core.state.observation import Stamp, UnitState


def needs_restart(
    state: UnitState, stamp: Stamp | None, kept_token: str | None, had_trial: bool
) -> bool:
    """Whether the unit must be restarted, once the trial's drop-in is gone."""
    if state in ("missing", "stopped", "stopping"):
        return False
    if stamp and stamp.kind == "trial":
        # A process that passed is proven, though the agent died before it could say so.
        return state == "dead" or stamp.token != kept_token
    return state == "dead" and had_trial
