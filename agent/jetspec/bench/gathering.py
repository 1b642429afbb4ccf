"""Timing the clients' own requests, by watching vLLM's counters.

Each rise of the counters with a new request and enough tokens is a slice. The probes, one round of
prompts and the load check are still sent beside the traffic. The figures that are reported for
concurrency 1 are then the traffic's own, unadjusted, with percentiles over slices.
"""

import time

from jetspec.bench.session import Session
from jetspec.core.usage import Usage

SLICES_AN_INTERVAL = 4
"""Of `watch_interval`."""


class Gatherer:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.slices: list[Usage] = list(session.job.seen)

    def gather(self) -> bool:
        """Until there are enough slices; False if no request ends for a while first."""
        session, traffic = self._session, self._session.sender.traffic
        pause = session.job.verify.watch_interval / SLICES_AN_INTERVAL
        patience = max(session.job.patience_seconds, SLICES_AN_INTERVAL * pause)
        first = last = traffic.refresh()
        moved = time.monotonic()
        while not session.plan.has_enough_traffic(self.slices, session.is_late()):
            session.pacing.note_slices(len(self.slices), session.plan.count_slices())
            if time.monotonic() - moved > patience:
                return False
            time.sleep(pause)
            now = traffic.refresh()
            moved, last = time.monotonic() if now.finished != last.finished else moved, now
            if now.usage and first.usage and (rise := now.usage.minus(first.usage)).is_slice(0):
                self.slices.append(rise)
                first = now
        return True
