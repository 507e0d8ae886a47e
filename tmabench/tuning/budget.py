"""Shares a run's time between its cases, and keeps back enough for the last one's final round."""

import math
import time
from collections.abc import Callable

_FIRST_GUESS_S = 4.0  # What a final round takes, checks included, until one has shown it.
_MOST_KEPT_BACK = 0.5  # Of the whole time.


class Budget:
    """The time runs from when it is made. With no `time_s`, it never runs out."""

    def __init__(self, time_s: float | None = None, clock: Callable[[], float] = time.monotonic) -> None:
        self.now = clock
        self.started = clock()
        self._time_s = time_s or math.inf
        self._round_s = _FIRST_GUESS_S

    @property
    def spent(self) -> bool:
        return self.now() >= self.started + self._time_s

    @property
    def searching_s(self) -> float:
        """What is left for searches. Only the last final round counts, since the others overlap the next search."""
        kept_s = min(self._round_s, _MOST_KEPT_BACK * self._time_s)
        return self.started + self._time_s - kept_s - self.now()

    def deadline(self, cases_left: int) -> Callable[[int], float]:
        """When the search that begins now must end, by the number of devices, which may change while it runs.

        What it doesn't use goes to those after it.
        """
        now, left_s = self.now(), self.searching_s
        return lambda devices: now + left_s / math.ceil(cases_left / max(1, devices))

    def note_final_round(self, seconds: float) -> None:
        """Cached checks make some rounds cheap, so the guess rises at once and falls slowly."""
        self._round_s = max(seconds, (seconds + self._round_s) / 2)
