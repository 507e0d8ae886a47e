"""What one warp knows to have happened, and what it passes on when it synchronises."""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

from tmabench.emulator.clocks import EXECUTED, NEVER, Access, Clock
from tmabench.emulator.lanes import EVERY_LANE


@dataclass(frozen=True, slots=True)
class ProxyFence:
    time: int
    lanes: int
    clock: Clock
    converged_at: int  # Accesses by the warp's other lanes up to this time come before the fence.


class Ordering:
    def __init__(self, actor: int, lanes: int) -> None:
        self.actor = actor
        self.alive = lanes
        self.time = 1
        self.clock = Clock()  # Known to every lane.
        self.clock.advance(actor, 1)
        self._private: dict[int, Clock] = {}  # Known only to some lanes, until the warp next converges.
        self._converged_at = 0
        self._fenced: Clock | None = None  # What a relaxed arrival releases: all before the last fence.
        self._observed = Clock()  # What relaxed waits have seen, and the next fence acquires.
        self.proxy_fences: list[ProxyFence] = []
        self.init_fences: list[int] = []
        self.loading: dict[int, int] = {}  # Rows that shared loads are filling, and each load's number.
        self._unmet: dict[Access, int] = {}  # The lanes of each that have yet to synchronise.
        self._loads: list[Access] = []
        self._returned = 0

    def view(self, lanes: int) -> Clock:
        """What each of these lanes knows. The caller must not keep it."""
        if not self._private:
            return self.clock
        groups = [(lanes, self.clock)]  # Lanes that know the same.
        for owners, private in self._private.items():
            outside = [(group & ~owners, clock) for group, clock in groups if group & ~owners]
            inside = [(group & owners, clock.copy()) for group, clock in groups if group & owners]
            for _, clock in inside:
                clock.join(private)
            groups = outside + inside
        return reduce(Clock.meet, (clock for _, clock in groups))

    def snapshot(self, lanes: int) -> Clock:
        """What any of these lanes knows, to pass on. Whatever the warp does next is later than it."""
        self.meet(lanes)
        return self._tick(lanes)

    def _tick(self, lanes: int) -> Clock:
        clock = self.clock.copy()
        for owners, private in self._private.items():
            if lanes & owners:
                clock.join(private)
        self.time += 1
        self.clock.advance(self.actor, self.time)
        return clock

    def release(self, lanes: int, *, relaxed: bool = False, cluster: bool = False) -> Clock:
        clock = self.snapshot(lanes)
        if relaxed:
            clock = clock.relaxed()
            if self._fenced:
                clock.join(self._fenced)
        elif cluster:
            clock.publish()
        return clock

    def acquire(self, lanes: int, clock: Clock, *, relaxed: bool = False) -> None:
        if relaxed:
            self._observed.join(clock)
            clock = clock.relaxed()
        if not self.alive & ~lanes:
            self.clock.join(clock)
        elif lanes in self._private:
            self._private[lanes].join(clock)
        else:
            self._private[lanes] = clock.copy()

    def learn(self, lanes: int, actor: int, time: int) -> None:
        clock = Clock()
        clock.advance(actor, time)
        self.acquire(lanes, clock)

    def note(self, access: Access) -> None:
        """Until its lanes synchronise, another lane can't speak for them."""
        access.met = NEVER
        self._unmet[access] = access.lanes

    def meet(self, lanes: int) -> None:
        if self._unmet:
            for access, unmet in self._unmet.items():
                if not unmet & ~lanes:
                    access.met = self.time
            self._unmet = {access: unmet & ~lanes for access, unmet in self._unmet.items() if unmet & ~lanes}

    def converge(self) -> None:
        """All the lanes have met, so each knows what any did."""
        self.meet(EVERY_LANE)
        if self._private:
            for private in self._private.values():
                self.clock.join(private)
            self._private.clear()

    def synchronise(self) -> None:
        """A barrier among all the lanes: it also orders their accesses before one another's fences."""
        self.converge()
        self._converged_at = self.time
        self.snapshot(0)

    def memory_fence(self, lanes: int, *, cluster: bool) -> None:
        self.acquire(lanes, self._observed)
        self._fenced = self.release(lanes, cluster=cluster)
        self.acquire(lanes, self._fenced)
        if cluster:
            self.init_fence()

    def init_fence(self) -> None:
        self.init_fences.append(self.time)
        self.snapshot(0)

    def init_fenced(self, init: Access, clock: Clock) -> bool:
        """Whether `clock` is past a fence that this warp made after initialising an mbarrier."""
        first = bisect.bisect_left(self.init_fences, init.time)
        return first < len(self.init_fences) and clock.knows(self.actor, self.init_fences[first], EXECUTED)

    def proxy_fence(self, lanes: int) -> None:
        self.proxy_fences.append(ProxyFence(self.time, lanes, self._tick(lanes), self._converged_at))

    def fenced_own(self, access: Access, clock: Clock) -> bool:
        """Whether each lane of this warp's `access` made a proxy fence after it, and before `clock`."""
        unfenced = access.lanes
        first = bisect.bisect_left(self.proxy_fences, access.time, key=lambda fence: fence.time)
        for index in range(first, len(self.proxy_fences)):
            fence = self.proxy_fences[index]
            if not unfenced or not clock.knows(self.actor, fence.time):
                break
            unfenced &= ~fence.lanes
        return not unfenced

    def fenced_for(self, access: Access, clock: Clock) -> bool:
        """Whether this warp made a proxy fence that is ordered after another thread's `access`, and before `clock`."""
        for fence in reversed(self.proxy_fences):
            if clock.knows(self.actor, fence.time):
                if access.actor == self.actor:
                    return fence.converged_at >= access.time
                return fence.clock.knows(access.actor, access.time)
        return False

    def start_load(self, access: Access, rows: Iterable[int]) -> None:
        self._loads.append(access)
        self.loading.update(dict.fromkeys(rows, self._returned + len(self._loads)))

    def use(self, rows: Iterable[int]) -> None:
        """Using a loaded value waits for it, and so for the loads before it."""
        newest = max(self.loading.pop(row, 0) for row in rows)
        self._settle(max(0, newest - self._returned))

    def settle_loads(self) -> None:
        self._settle(len(self._loads))

    def _settle(self, count: int) -> None:
        for load in self._loads[:count]:
            load.returned = self.time
        del self._loads[:count]
        self._returned += count
        if not self._loads:
            self.loading.clear()
