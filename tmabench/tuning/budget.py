"""Shares a run's time between its cases, and keeps back enough for each one's final round."""

import math
import time
from collections.abc import Callable

_FIRST_GUESS_S = 1.5  # What a finalist costs, until a final round has shown it.


class Budget:
    """The time runs from when it is made. With no `time_s`, it never runs out."""

    def __init__(self, time_s: float | None = None, clock: Callable[[], float] = time.monotonic) -> None:
        self.now = clock
        self.started = clock()
        self._end = self.started + (time_s or math.inf)
        self._finalist_s = _FIRST_GUESS_S

    @property
    def spent(self) -> bool:
        """Whether it is too late to begin a case. The first always gets its turn."""
        return self.now() >= self._end

    def deadline(self, turns_left: int) -> float:
        """When the case that begins now must be done. What it doesn't use goes to those after it."""
        now = self.now()
        return now + (self._end - now) / turns_left

    def search_deadline(self, deadline: float, finalists: int) -> float:
        return deadline - min(finalists * self._finalist_s, (deadline - self.now()) / 2)

    def affordable(self, deadline: float, finalists: int) -> int:
        """How many finalists fit before the deadline. A result needs one, whatever the time."""
        return max(1, round(min(finalists, (deadline - self.now()) / self._finalist_s)))

    def note_final_round(self, seconds: float, finalists: int) -> None:
        """Cached checks make some rounds cheap, so the guess rises at once and falls slowly."""
        self._finalist_s = max(seconds / finalists, (seconds / finalists + self._finalist_s) / 2)
