"""Making OpenMP's idle threads sleep while other processes want the cores.

GNU OpenMP spins for milliseconds at both ends of a parallel call. On free cores that saves a
wake-up. On shared ones it holds the core that the awaited thread needs, which can halve the speed.
Its setting is read only as torch loads, but it hardly spins while it has more threads than there
are processors. So for as long as the cores are crowded, we keep spare teams of its threads asleep.
"""

import threading
import time
from collections.abc import Callable
from pathlib import Path

_SECONDS_BETWEEN_LOOKS = 0.05
_CROWDED_SHARE = 0.15  # of the time, that the caller has waited for a core
_SPARE_TEAMS = 2  # With two processors to a core, one would be too few.
HOLD_SECONDS = 2.0


class _Look(threading.local):
    seconds, waited = 0.0, float("inf")


class Crowding:
    """Threads may share one: a race only starts more teams."""

    def __init__(
        self, start_team: Callable[[], object], file: Path = Path("/proc/thread-self/schedstat")
    ) -> None:
        """A team lasts as long as the thread that called `start_team`. Only Linux has `file`."""
        self._start_team, self._file = start_team, file if file.exists() else None
        self._last, self._until = _Look(), 0.0

    def check(self) -> None:
        now, last = time.monotonic(), self._last
        if self._file is None or now - last.seconds < _SECONDS_BETWEEN_LOOKS:
            return
        waited = int(self._file.read_bytes().split()[1]) / 1e9
        if waited - last.waited > _CROWDED_SHARE * (now - last.seconds):
            has_teams, self._until = now < self._until, now + HOLD_SECONDS
            for _ in range(0 if has_teams else _SPARE_TEAMS):
                threading.Thread(target=self._keep_team, daemon=True).start()
        last.seconds, last.waited = now, waited

    def _keep_team(self) -> None:
        self._start_team()
        while (left := self._until - time.monotonic()) > 0:
            time.sleep(left)
