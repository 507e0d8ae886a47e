"""Follows a job's series of times from run to run, and finds their steps and drifts.

Values are logarithms, so a difference of 0.03 is 3%. Every array has an entry for each series. The constants were
chosen on real histories: `benchmarks/verdicts.py` shows what a change to one does.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Places = NDArray[np.int64]

ENOUGH_RUNS = 10
LARGE = float(np.log(1.15))  # Judged however short the history, and worth timing again at once.
SMALLEST = 0.03  # No smaller step is reported, however quiet the series.

_RESTLESS = 0.065  # The smallest step in a job whose series often leave their limits.
_SURPRISES = (0.008, 0.016)  # The shares of values outside their limits between which a job turns restless.
_CALM_VALUES = 600  # Assumed before any are seen, so that a small job isn't called restless by chance.
_WINDOW = 40
_SIGMAS = 2.9
_ABOVE_PEAK = 0.3  # Of the smallest step.
_STEADY = 0.04  # The limit of a series that a slow host hardly moves.
_HOLD = 10  # Runs that a faster level must last before it is demanded.
_RECENT = 5  # Runs that show a drift.
_DRIFT_SIGMAS = 6


@dataclass(frozen=True)
class Reading:
    """What one run showed. Where a series has no value in the run, it neither rose nor is slower."""

    change: Floats  # From the level that it should have.
    detectable: Floats  # The smallest step that nine runs in ten would show.
    steady: Flags  # Its own noise is known to be small.
    rose: Flags  # Above its limit tonight, whether or not that is confirmed.
    fell: Flags
    stepped: Flags  # A rise was confirmed tonight.
    slower: Flags  # A confirmed rise stands.
    faster: Flags
    drifted: Flags  # The rise that stands came slowly.
    since: Places  # The first run of the rise or fall.

    @property
    def up(self) -> Flags:
        return self.rose | self.slower


class Levels:
    """A confirmed step moves the window with it, so the noise stays known and a second step is seen too.

    The level before the step is remembered as owed, until the series is back there or is forgiven.
    """

    def __init__(self, count: int) -> None:
        self.runs = np.zeros(count, np.int64)
        self._window = np.full((count, _WINDOW), np.nan)
        self._window_runs = np.zeros((count, _WINDOW), np.int64)
        self._level, self._limit, self._own_limit, self._sigma, self._best, self._owed = np.full((6, count), np.nan)
        self._rises, self._falls, self._returns, self._since, self._owed_since = np.zeros((5, count), np.int64)
        self._drifted = np.zeros(count, bool)
        self._surprises: deque[tuple[float, int]] = deque(maxlen=5 * _WINDOW)
        self._smallest = SMALLEST

    @property
    def owing(self) -> Flags:
        owing: Flags = ~np.isnan(self._owed)
        return owing

    def read(self, run: int, values: Floats, retimed: Flags, doubted: Flags | bool = False) -> Reading:
        """A large rise that was `retimed` needs no second run. In a short history, a `doubted` one is noise."""
        present = ~np.isnan(values)
        settled = present & (self._rises == 0) & (self._falls == 0)
        self._fit(settled & (self.runs > 0))
        excess = values - self._level
        self._count_surprises(excess, settled & (self.runs >= ENOUGH_RUNS - 1))
        change = values - np.where(self.owing, self._owed, self._level)
        back = values - self._owed < np.clip((self._level - self._owed) / 2, self._limit / 2, self._limit)
        rose, fell = excess > self._limit, excess < -self._limit
        self._since[(rose & (self._rises == 0)) | (fell & (self._falls == 0))] = run
        for streak, goes_on in (self._rises, rose), (self._falls, fell), (self._returns, back):
            streak[present] = np.where(goes_on, streak + 1, 0)[present]
        self.runs += present
        for window, newest in (self._window, values[present]), (self._window_runs, run):
            window[present, :-1], window[present, -1] = window[present, 1:], newest

        faster = (change < -self._limit) & (self._falls > 1)
        stepped = rose & ((self._rises > 1) | (retimed & (excess > LARGE)))
        noise = stepped & doubted & (self.runs < ENOUGH_RUNS)
        self._rises[noise] = 0
        stepped &= ~noise
        self._owe(stepped, self._level, drifted=False)
        self._move(stepped, self._rises)
        recovered = back & (self._returns > 1)
        self._move(recovered, self._returns)
        self._owed[recovered] = np.nan
        self._move(self._falls >= _HOLD, self._falls)
        drifted = self._find_drifts(present & ~rose & ~fell & ~back)
        slower = present & ~back & self.owing
        return Reading(
            change=np.where(slower, values - self._owed, change),
            detectable=self._limit + 1.3 * self._sigma,
            steady=(self._own_limit < _STEADY) & (self.runs >= ENOUGH_RUNS),
            rose=rose,
            fell=fell,
            stepped=stepped | drifted,
            slower=slower,
            faster=faster,
            drifted=slower & self._drifted,
            since=np.where(slower, self._owed_since, self._since),
        )

    def forgive(self, which: Flags) -> None:
        """Where these series stand becomes their level."""
        self._move(which & (self._rises > 0), self._rises)
        self._best[which] = self._owed[which] = np.nan

    def _fit(self, which: Flags) -> None:
        """Sets the level and the limit. Both are held while a rise or a fall waits to be confirmed."""
        window = self._window[which]
        count = np.minimum(self.runs[which], _WINDOW)
        ranked, rows = np.sort(window, axis=1), np.arange(len(window))
        level = (ranked[rows, (count - 1) // 2] + ranked[rows, count // 2]) / 2
        # The extremes are pulled in to their neighbours, so one freak run hides nothing, while two show a habit.
        freaks = np.minimum(count // 4, 1)
        low, peak = ranked[rows, freaks], ranked[rows, count - 1 - freaks]
        squares = (np.clip(window, low[:, None], peak[:, None]) - level[:, None]) ** 2
        sigma = np.sqrt(np.nansum(squares, axis=1) / np.maximum(count - 1, 1))
        enough = self.runs[which] >= ENOUGH_RUNS - 1
        limit = np.maximum(_SIGMAS * sigma, peak - level + _ABOVE_PEAK * self._smallest)
        self._own_limit[which] = np.maximum(limit, SMALLEST)
        self._limit[which] = np.where(enough, np.maximum(limit, self._smallest), np.maximum(2 * limit, LARGE))
        self._level[which], self._sigma[which] = level, sigma
        self._best[which] = np.where(enough, np.fmin(self._best[which], level), np.nan)

    def _count_surprises(self, excess: Floats, among: Flags) -> None:
        """Real noise has long tails that no one series shows in a window. The job's series together do show them."""
        outside, count = int((among & (np.abs(excess) > self._own_limit)).sum()), int(among.sum())
        self._surprises.append((min(outside, max(1, count / 12)), count))  # A real slowdown may lift them all.
        surprises, values = np.sum([(0, _CALM_VALUES), *self._surprises], axis=0)
        self._smallest = float(np.interp(surprises / values, _SURPRISES, (SMALLEST, _RESTLESS)))

    def _find_drifts(self, which: Flags) -> Flags:
        """The window follows a drift, so recent runs are also held against the best level that it has had."""
        recent = np.minimum(np.sort(self._window[:, -_RECENT:], axis=1)[:, _RECENT // 2], self._window[:, -1])
        drifted: Flags = which & (recent - self._best > 2 * self._smallest)
        for series in np.flatnonzero(drifted):
            known = np.flatnonzero(~np.isnan(self._window[series]))
            values, rise = self._window[series, known], recent[series] - self._best[series]
            residuals = values - np.polyval(np.polyfit(known, values, 2), known)
            drifted[series] = rise > _DRIFT_SIGMAS * residuals.std()
            if drifted[series]:
                self._since[series] = self._window_runs[series, known[np.argmax(values > recent[series] - rise / 2)]]
                self._window[series, known] = recent[series] + residuals
        self._owe(drifted, self._best, drifted=True)
        self._level[drifted] = self._best[drifted] = recent[drifted]
        return drifted

    def _owe(self, which: Flags, level: Floats, drifted: bool) -> None:
        first = which & ~self.owing
        self._owed[first], self._owed_since[first], self._drifted[first] = level[first], self._since[first], drifted

    def _move(self, which: Flags, newest: Places) -> None:
        """Moves the older values of the window to the level of the `newest` few."""
        for series in np.flatnonzero(which):
            older, newer = np.split(self._window[series], [-newest[series]])
            level = min(float(np.median(newer)), newer.min() + self._limit[series])
            older += level - self._level[series]
            self._level[series], self._best[series] = level, np.nan
            self._rises[series] = self._falls[series] = self._returns[series] = 0
