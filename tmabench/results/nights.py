"""Plays a history run by run, and decides whose fault each rise is: the kernel's, or the machine's."""

from dataclasses import dataclass

import numpy as np

from tmabench.results.levels import SMALLEST, Flags, Floats, Levels, Places, Reading

_FEWEST = 4  # Cases that count as many.
_CROWD = 20


@dataclass(frozen=True)
class Night:
    """One run's state of every case."""

    time: Reading
    control: Reading
    runs: Places  # So far, this one included.
    detectable: Floats
    suspect: Flags
    slower: Flags
    new: Flags  # Became slower tonight, or slower still.
    with_machine: Flags  # Slow, and so is its control or, where it has none, a crowd of other cases.
    since: Places
    machine_since: int | None  # While the machine is slow, the run in which that began.


class Nights:
    """Follows each case's time, its control's time and their ratio, which is quieter on a restless machine."""

    def __init__(self, cases: int) -> None:
        self._time, self._control, self._ratio = Levels(cases), Levels(cases), Levels(cases)
        self._blamed = np.zeros(cases, bool)
        self._crowd = np.zeros(cases, bool)
        self._rose_with_crowd = np.zeros(cases, bool)
        self._follows_crowds = np.zeros(cases, bool)  # It rose with an earlier one, and came back with it.
        self._machine_since: int | None = None

    def read(self, run: int, times: Floats, controls: Floats, retimed: Flags) -> Night:
        """Takes logarithms, with NaN for a time that the run lacks."""
        present, controlled = ~np.isnan(times), ~np.isnan(times + controls)
        time = self._time.read(run, times, retimed, doubted=self._crowd)
        control = self._control.read(run, controls, retimed)
        ratio = self._ratio.read(run, times - controls, retimed & ~control.up)
        self._ratio.forgive(control.fell)  # A better baseline is no fault of the kernel's.

        by_ratio = controlled & ~control.fell & (ratio.detectable < 0.7 * time.detectable)
        excused = time.up & (control.change > time.change / 2) & ~ratio.up
        excused |= self._in_crowd(time, present & ~controlled)
        excused &= ~self._blamed | time.rose
        # With its control slow as well, a case is confirmed only by its ratio.
        by_time = time.slower & (self._blamed | (~excused & (ratio.slower | ~control.up)))
        slower = by_time | (by_ratio & ratio.slower & (self._blamed | (time.change > 0)))
        new = slower & (~self._blamed | (time.stepped & ~excused & (ratio.up | ~control.up)))
        self._blamed = slower | (self._blamed & (self._time.owing | self._ratio.owing))

        both = excused & control.up
        slow_machine = (
            (excused & self._crowd).any()
            or _many(control.up, control.change, controlled)
            or (both.any() and 2 * both.sum() > controlled.sum())
        )
        if not slow_machine and present.any():
            self._machine_since = None
        elif slow_machine and self._machine_since is None:
            self._machine_since = run
        return Night(
            time=time,
            control=control,
            runs=self._time.runs.copy(),
            detectable=np.where(by_ratio, ratio.detectable, time.detectable),
            suspect=~slower & (time.up | (by_ratio & ratio.up & (time.change > 0))),
            slower=slower,
            new=new,
            with_machine=excused & ~slower,
            since=np.where(by_ratio & ratio.up & (control.up | ~time.up), ratio.since, time.since),
            machine_since=self._machine_since,
        )

    def accept(self, cases: Flags) -> None:
        self._time.forgive(cases)
        self._ratio.forgive(cases)
        self._blamed &= ~cases
        self._crowd &= ~cases

    def accept_machine(self, night: Night) -> None:
        """A case that is slower than the machine explains stays so."""
        self._control.forgive(night.control.up)
        self.accept(night.with_machine)
        self._machine_since = None

    def _in_crowd(self, time: Reading, among: Flags) -> Flags:
        """Cases with no control that rose together. Once half are back, the rest answer for themselves."""
        if among.any() and 2 * (self._crowd & time.up).sum() <= (self._crowd & among).sum():
            self._follows_crowds |= self._rose_with_crowd & ~time.up
            self._crowd[:] = self._rose_with_crowd[:] = False
        risen = among & time.rose
        if _many(risen, time.change, among):
            self._rose_with_crowd |= risen
            if 4 * (risen & time.steady).sum() < (among & time.steady).sum():
                # This crowd left the steady cases alone, so one that rose has another cause.
                risen &= ~time.steady | self._follows_crowds
            typical = np.median(time.change[risen])
            scatter = np.median(np.abs(time.change[risen] - typical))
            self._crowd |= risen & (time.change < typical + np.maximum(2 * time.detectable, 10 * scatter))
        return self._crowd & among & time.up


def _many(risen: Flags, changes: Floats, among: Flags) -> bool:
    """Most of them or, in a large job, a crowd: a slow host lifts only the short kernels, whose limits are wide."""
    count, total = int((risen & among).sum()), int(among.sum())
    if count >= _FEWEST and 2 * count > total:
        return True
    return count >= max(_CROWD, total / 20) and (changes[among] > SMALLEST).sum() > 0.4 * total
