"""Vector clocks, and the record of one access that they put in order.

An actor is anything that counts time: a warp, an mbarrier (in phases), a warpgroup's wgmmas, a thread's bulk groups.
A clock says how much of each actor's time lies in its past, at three strengths.
"""

from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING

import numpy as np

from tmabench.emulator.lanes import Array, lanes_of

if TYPE_CHECKING:
    from tmabench.emulator.warp import Warp

EXECUTED = 0  # It has happened. Relaxed operations pass on only this.
ORDERED = 1  # A release and an acquire lie between: happens-before.
PUBLISHED = 2  # And a release on the way had cluster scope.

NEVER = 2**31 - 1  # The time of an asynchronous operation that is still in flight.
PREVIOUS_GRID = 0  # The actor that `griddepcontrol.wait` waits for.


class Clock:
    __slots__ = ("times",)

    def __init__(self, times: Array | None = None) -> None:
        self.times: Array = np.zeros((1, 3), np.int32) if times is None else times

    def copy(self) -> "Clock":
        return Clock(self.times.copy())

    def knows(self, actor: int, time: int, strength: int = ORDERED) -> bool:
        return bool(actor < len(self.times) and self.times.item(actor, strength) >= time)

    def advance(self, actor: int, time: int) -> None:
        if actor >= len(self.times):
            self._widen(actor + 1)
        self.times[actor, EXECUTED] = self.times[actor, ORDERED] = time

    def join(self, other: "Clock") -> None:
        if len(other.times) > len(self.times):
            self._widen(len(other.times))
        shared = self.times[: len(other.times)]
        np.maximum(shared, other.times, out=shared)

    def meet(self, other: "Clock") -> "Clock":
        """What both know."""
        size = min(len(self.times), len(other.times))
        return Clock(np.minimum(self.times[:size], other.times[:size]))

    def publish(self) -> None:
        self.times[:, PUBLISHED] = self.times[:, ORDERED]

    def relaxed(self) -> "Clock":
        times = np.zeros_like(self.times)
        times[:, EXECUTED] = self.times[:, EXECUTED]
        return Clock(times)

    def _widen(self, actors: int) -> None:
        self.times = np.concatenate([self.times, np.zeros((actors - len(self.times), 3), np.int32)])


class Route(Enum):
    """How an access reaches memory. The value says what a later access has to wait for."""

    THREAD = "a barrier that its warp reaches afterwards (bar.sync, or an mbarrier arrive and wait)"
    CP_ASYNC = "cp.async.commit_group and wait_group in its thread, and then a barrier"
    ST_ASYNC = "a wait on its mbarrier, for the phase that counts its bytes"
    TMA_LOAD = "a wait on its mbarrier, with the parity of the phase that expects all its bytes"
    TMA_STORE = "cp.async.bulk.commit_group and wait_group.read in its thread, and then a barrier"
    WGMMA = "the wgmma.wait_group that retires it, and then a barrier"


ASYNC_PROXY = (Route.TMA_LOAD, Route.TMA_STORE, Route.WGMMA)


@dataclass(slots=True, eq=False)
class Access:
    warp: "Warp"
    lanes: int
    line: int
    opcode: str
    route: Route
    actor: int  # A clock is past the access once it knows this actor at this time.
    time: int
    writes: bool = False
    atomic: bool = False
    remote: bool = False  # To another block of the cluster.
    returned: int = NEVER  # For a thread's load: the warp's time when the value was known to have arrived.
    met: int = 0  # For a thread's access: the warp's time when each of its lanes had synchronised since.
    diverged: bool = False  # Some of the warp's lanes were in another branch.

    def __str__(self) -> str:
        ids = lanes_of(self.lanes).ids
        lane = f"lane {ids[0]} of " if len(ids) == 1 else ""
        return f"`{self.opcode}` by {lane}{self.warp} at {self.warp.program.place(self.line)}"
