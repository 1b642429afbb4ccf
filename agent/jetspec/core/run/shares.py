"""The memory share that a command gets, and how a failed start moves it."""

import math
from dataclasses import dataclass

from jetspec.config.model import Memory
from jetspec.core.facts import Deployment, Device, Failure
from jetspec.tuning import Tuning, loads_weights

SHARE_STEP = 0.05
LEAST_SHARE = 0.05
UNSIZED_SHARE = 0.9
"""Stands in where vLLM, given no share, takes what is free and reports none, as from 0.34."""

MARGIN = 0.01
"""Free memory drifts between one start and the next."""


@dataclass(frozen=True)
class Shares:
    memory: Memory
    deployment: Deployment
    default: float | None
    """What vLLM was seen to take when it is given no share."""

    @property
    def asked(self) -> float | None:
        return self.memory.gpu_memory_utilization

    @property
    def plain(self) -> Tuning:
        """The command without speculation, as the file asks for it."""
        return Tuning(None, self.asked or self.deployment.own.share)

    @property
    def as_unit_has_it(self) -> Tuning:
        """The unit's own speculation, or lack of it, at the share that the file asks for."""
        return self.apply_to(self.deployment.own)

    def apply_to(self, tuning: Tuning) -> Tuning:
        """Return the same speculation, or lack of it, at the share that the file asks for."""
        speculative = tuning.speculative
        return Tuning(speculative, self.derive(tuning.method)) if speculative else self.plain

    def derive(self, method: str | None) -> float | None:
        """Always from the non-speculative share, so that repeated runs never ratchet it down."""
        own, plain = self.deployment.own, self.plain.share or self.default
        if self.asked is None and own.speculative is not None:
            return own.share
        if plain is None or not loads_weights(method) or self.deployment.fixed_kv_cache:
            return self.plain.share
        return round(max(plain - self.memory.find_reserve(plain), min(plain, LEAST_SHARE)), 4)

    def adjust(self, tuning: Tuning, failure: Failure, device: Device) -> float | None:
        """The share moved the way that the failure points; None if it cannot help."""
        share, highest = tuning.share or self.default, self.plain.share or self.default
        fitting = failure.fitting_share
        if failure.remedy == "lower" and self.deployment.fixed_kv_cache:
            # The share sizes nothing, so none is too small. vLLM still checks that it is free.
            return fitting if fitting and fitting < (share or UNSIZED_SHARE) else None
        if failure.remedy == "lower":
            share = share or UNSIZED_SHARE
            lower = fitting if fitting and fitting < share else share - SHARE_STEP
            lower = math.floor(lower * 100 + 1e-6) / 100
            return lower if lower >= LEAST_SHARE else None
        if share is None or highest is None or self.deployment.fixed_kv_cache:
            return None
        if failure.remedy == "raise" and share < highest:
            # Only on a Jetson is the GPU's memory known: it is the system's.
            if failure.missing_gib and device.memory_total_gib and device.board != "unknown":
                fitting = share + failure.missing_gib / device.memory_total_gib + MARGIN
            if fitting is None or fitting <= share:
                return highest
            if fitting > highest + 2 * MARGIN:
                return None  # Even the highest share would fail, so that start is saved.
            return min(math.ceil(fitting * 100 - 1e-6) / 100, highest)
        return None
