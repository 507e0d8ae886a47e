"""Copies in flight. Each is carried out as late as the kernel's waits allow, so a missing wait shows in the result."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tmabench.emulator.clocks import Access, Clock, Route

if TYPE_CHECKING:
    from tmabench.emulator.mbarrier import Mbarrier
    from tmabench.emulator.warp import Warp

Action = Callable[[], None]


@dataclass(slots=True, eq=False)
class Flight:
    """An operation that reports to an mbarrier."""

    barrier: "Mbarrier"
    land: Action


def send(warp: "Warp", barrier: "Mbarrier", access: Access, clock: Clock, size_bytes: int, move: Action) -> None:
    """Starts a copy whose end `barrier` counts. `access` has the barrier as its actor, and no time yet."""
    barrier.use(access, clock)
    barrier.block.visit(access, clock)
    issued = warp.current

    def land() -> None:
        running, warp.current = warp.current, issued
        move()
        barrier.deliver(access, clock, size_bytes)
        warp.current = running

    warp.machine.in_flight.append(Flight(barrier, land))
    warp.machine.progress += 1


class BulkGroups:
    """One thread's bulk stores. A store first reads shared memory, which gives the action that writes global."""

    def __init__(self, warp: "Warp", lane: int) -> None:
        self.warp = warp
        self.lanes = 1 << lane
        self.actor = warp.block.cluster.new_actor()
        self.committed = 0
        self._unread: list[tuple[int, Callable[[], Action]]] = []
        self._unwritten: list[tuple[int, Action]] = []

    def access(self) -> Access:
        access = self.warp.access(self.lanes, route=Route.TMA_STORE)
        access.actor, access.time = self.actor, self.committed + 1
        return access

    def add(self, read: Callable[[], Action]) -> None:
        self._unread.append((self.committed + 1, read))

    def wait(self, pending: int, *, read_only: bool) -> None:
        done = self.committed - pending
        self._finish(done, write=not read_only)
        if done > 0:
            self.warp.order.learn(self.lanes, self.actor, done)

    def drain(self) -> None:
        self._finish(self.committed + 1, write=True)

    def _finish(self, group: int, *, write: bool) -> None:
        while self._unread and self._unread[0][0] <= group:
            number, read = self._unread.pop(0)
            self._unwritten.append((number, read()))
        while write and self._unwritten and self._unwritten[0][0] <= group:
            self._unwritten.pop(0)[1]()


class ThreadCopies:
    """A warp's `cp.async` copies. Its lanes must commit and wait together."""

    def __init__(self, warp: "Warp") -> None:
        self.warp = warp
        self.actor = warp.block.cluster.new_actor()
        self.issued = 0  # The actor's time counts copies.
        self._groups: list[int] = []  # The time at each commit.
        self._pending: list[tuple[int, int, Action]] = []  # Time, lanes, and the copy.

    def add(self, lanes: int, move: Action) -> Access:
        self.issued += 1
        self._pending.append((self.issued, lanes, move))
        access = self.warp.access(lanes, writes=True, route=Route.CP_ASYNC)
        access.actor, access.time = self.actor, self.issued
        return access

    def commit(self, lanes: int) -> None:
        self._check_together(lanes)
        self._groups.append(self.issued)

    def wait(self, lanes: int, pending: int) -> None:
        self._check_together(lanes)
        if len(self._groups) > pending:
            time = self._groups[-pending - 1]
            del self._groups[: len(self._groups) - pending]
            self.finish(time)
            self.warp.order.learn(lanes, self.actor, time)

    def finish(self, time: int) -> None:
        while self._pending and self._pending[0][0] <= time:
            self._pending.pop(0)[2]()

    def _check_together(self, lanes: int) -> None:
        if any(issuers & ~lanes for _, issuers, _ in self._pending):
            raise self.warp.unsupported("the lanes of a warp that copy must all commit and wait together")
