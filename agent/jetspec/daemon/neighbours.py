"""The leases that this agent holds, so that it keeps out of the way of other instances."""

from dataclasses import replace

from jetspec.core.sharing import needs_turn, needs_unit
from jetspec.core.state.effects import Decision
from jetspec.core.state.observation import Observation, UnitView
from jetspec.host.leases import TURN, Lease
from jetspec.host.locations import Locations


class Neighbours:
    def __init__(self, locations: Locations) -> None:
        self._locations = locations
        self.turn = Lease(locations, TURN)
        self._unit: Lease | None = None

    def keep_leases(self, decision: Decision, obs: Observation) -> Observation | None:
        """Take and drop leases. If another instance got there first, return `obs` saying so."""
        unit = Lease(self._locations, obs.unit.name)
        if self._unit and self._unit.path != unit.path:
            self._unit.drop()
        self._unit = unit
        owner = _keep(unit, needs_unit(decision.state, obs))
        # Drop-ins of our own come before the lease of another, which will soon see them.
        if owner and not (obs.unit.kept or obs.unit.override or obs.unit.prepared):
            return replace(obs, unit=UnitView(obs.unit.name, "missing", claimed_by=owner))
        other = _keep(self.turn, needs_turn(decision, obs))
        return replace(obs, other_trial=other) if other else None

    def drop_leases(self, disturbed: bool) -> None:
        """Drop the leases. If vLLM is restarting (`disturbed`), the turn is left to lapse."""
        if self._unit:
            self._unit.drop()
        if not disturbed:
            self.turn.drop()


def _keep(lease: Lease, needed: bool) -> str | None:
    if needed:
        return lease.take()
    lease.drop()
    return None
