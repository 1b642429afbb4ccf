"""Taking turns on one GPU: servers start side by side, and a measurement has the GPU alone."""

import fcntl
import signal


class Turns:
    """One process's place in the turns. They are file locks, so a process that dies frees them.

    Measurements go first. So starts gather into batches, which take little longer than one start.
    One that keeps the GPU for over `most_seconds` is ended by SIGALRM, and the others go on.
    """

    def __init__(self, folder, most_seconds):
        self._most_seconds = most_seconds
        self._gpu, self._queue = ((folder / name).open("w") for name in ("gpu.lock", "queue.lock"))
        self._is_alone = False

    def share(self):
        """Wait until nobody measures or waits to."""
        signal.setitimer(signal.ITIMER_REAL, 0)
        self._is_alone = False
        fcntl.flock(self._gpu, fcntl.LOCK_UN)
        fcntl.flock(self._queue, fcntl.LOCK_UN)
        fcntl.flock(self._queue, fcntl.LOCK_EX)
        fcntl.flock(self._gpu, fcntl.LOCK_SH)
        fcntl.flock(self._queue, fcntl.LOCK_UN)

    def take(self):
        """Wait until nobody else starts a server or measures."""
        if not self._is_alone:
            fcntl.flock(self._queue, fcntl.LOCK_SH)
            fcntl.flock(self._gpu, fcntl.LOCK_UN)
            fcntl.flock(self._gpu, fcntl.LOCK_EX)
            self._is_alone = True
            signal.setitimer(signal.ITIMER_REAL, self._most_seconds)
