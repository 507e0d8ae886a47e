"""What warps wait on other than mbarriers: named barriers, the cluster's barrier, and the block's spare registers."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tmabench.emulator.clocks import EXECUTED, Access, Clock
from tmabench.emulator.lanes import EVERY_LANE
from tmabench.emulator.signals import Wait
from tmabench.hopper.limits import WARP

if TYPE_CHECKING:
    from tmabench.emulator.warp import Warp


@dataclass(eq=False)
class Meeting:
    """One use of a barrier."""

    clock: Clock = field(default_factory=Clock)
    lanes: dict["Warp", int] = field(default_factory=dict)
    arrivals: list[Access] = field(default_factory=list)  # One for each warp that is all there.
    votes: int = 0  # For `bar.red`: the threads whose predicate is true.
    over: bool = False


class NamedBarrier:
    def __init__(self, warps: list["Warp"], id: int) -> None:
        self.warps = warps
        self.id = id
        self.threads: int | None = None  # None is every thread that has not exited.
        self.meeting = Meeting()
        self.previous = Meeting()

    def arrive(self, warp: "Warp", lanes: int, threads: int | None) -> Meeting:
        meeting, everyone = self.meeting, WARP * len(self.warps)
        if threads is not None and (threads <= 0 or threads % WARP):
            raise warp.fault("barrier-misuse", f"counts {threads} threads, and a count is a positive multiple of 32")
        if meeting.lanes and (threads or everyone) != (self.threads or everyone):
            raise warp.fault(
                "barrier-misuse",
                f"counts {threads or everyone} threads at barrier {self.id}, where {next(iter(meeting.lanes))} "
                f"counts {self.threads or everyone}. Give each group of warps a barrier id of its own",
            )
        if meeting.lanes.get(warp, 0) & lanes:
            raise warp.fault("barrier-misuse", f"comes to barrier {self.id} again before it has completed")
        self.threads = threads
        meeting.lanes[warp] = meeting.lanes.get(warp, 0) | lanes
        self._count(warp)
        return meeting

    def wait(self, warp: "Warp", lanes: int, meeting: Meeting) -> Wait:
        return Wait(
            lambda: meeting.over,
            lambda: f"barrier {self.id}, which {WARP * len(meeting.arrivals)} of {self._needed()} threads have reached",
            lambda: warp.order.acquire(warp.order.alive | lanes, meeting.clock),
        )

    def lanes_left(self, warp: "Warp") -> None:
        if self.meeting.lanes:
            self._count(warp)

    def _needed(self) -> int:
        return self.threads or WARP * sum(bool(w.order.alive) or w in self.meeting.lanes for w in self.warps)

    def _count(self, warp: "Warp") -> None:
        """A warp counts as 32 threads, once all its lanes have come or exited."""
        meeting = self.meeting
        here = meeting.lanes.get(warp, 0)
        if here and not warp.order.alive & ~here and all(arrival.warp is not warp for arrival in meeting.arrivals):
            warp.order.synchronise()
            self._check_order(warp)
            meeting.arrivals.append(warp.access(here))
            meeting.clock.join(warp.order.release(here))
            warp.machine.progress += 1
        if WARP * len(meeting.arrivals) >= self._needed():
            meeting.over = True
            self.previous, self.meeting = meeting, Meeting()

    def _check_order(self, warp: "Warp") -> None:
        """Which warps meet must not depend on timing."""
        if not warp.machine.hazards or (self.threads == WARP and len(self.previous.arrivals) == 1):
            return
        for arrival in self.previous.arrivals:
            if not warp.order.clock.knows(arrival.actor, arrival.time, EXECUTED):
                raise warp.fault(
                    "barrier-misuse",
                    f"may be counted in the previous use of barrier {self.id}, in place of {arrival}. "
                    "The count must cover every warp that comes, and other groups need ids of their own",
                )


class ClusterBarrier:
    def __init__(self, warps: list["Warp"]) -> None:
        self.warps = warps
        self.meeting = Meeting()
        self.unwaited: dict[Warp, list[tuple[int, Meeting]]] = {warp: [] for warp in warps}

    def arrive(self, warp: "Warp", lanes: int, *, relaxed: bool) -> None:
        if any(lanes & arrived for arrived, _ in self.unwaited[warp]):
            raise warp.fault("barrier-misuse", "arrives at the cluster's barrier twice with no wait between")
        meeting = self.meeting
        meeting.lanes[warp] = meeting.lanes.get(warp, 0) | lanes
        meeting.clock.join(warp.order.release(lanes, relaxed=relaxed, cluster=True))
        self.unwaited[warp].append((lanes, meeting))
        warp.machine.progress += 1
        self._complete()

    def wait(self, warp: "Warp", lanes: int) -> Wait:
        arrivals = self.unwaited[warp]
        meeting = next((meeting for arrived, meeting in arrivals if arrived & lanes), None)
        self.unwaited[warp] = [(arrived & ~lanes, meeting) for arrived, meeting in arrivals if arrived & ~lanes]
        if meeting is None or lanes & ~meeting.lanes[warp]:
            return Wait(lambda: False, lambda: "the cluster's barrier, at which it has not itself arrived")
        return Wait(
            lambda: meeting.over,
            lambda: f"the cluster's barrier, which {self._missing()} threads have yet to reach",
            lambda: warp.order.acquire(lanes, meeting.clock),
        )

    def lanes_left(self) -> None:
        if self.meeting.lanes:
            self._complete()

    def _missing(self) -> int:
        return sum((warp.order.alive & ~self.meeting.lanes.get(warp, 0)).bit_count() for warp in self.warps)

    def _complete(self) -> None:
        meeting = self.meeting
        if self._missing():
            return
        # Threads that exit instead of arriving have ended by now, though they release nothing.
        for warp in self.warps:
            if warp not in meeting.lanes:
                ended = warp.order.snapshot(EVERY_LANE)
                meeting.clock.join(ended.relaxed())
        meeting.over = True
        self.meeting = Meeting()


class RegisterPool:
    """The registers that a block was launched with, which `setmaxnreg` moves between its warps."""

    def __init__(self, entry: int, warps: int) -> None:
        self.entry = entry
        self.held = [entry] * warps

    def _spare(self) -> int:
        return self.entry * len(self.held) - sum(self.held)

    def resize(self, warp: "Warp", count: int, *, grow: bool) -> Wait | None:
        held = self.held[warp.index]
        if count != held and grow != (count > held):
            raise warp.fault("barrier-misuse", f"goes the wrong way, from {held} registers to {count}")

        def grant() -> None:
            self.held[warp.index] = count
            warp.machine.progress += 1

        if not grow:
            grant()
            return None
        return Wait(
            lambda: self._spare() >= count - held,
            lambda: (
                f"registers: {count} a thread, and the block has too few to spare. Its {len(self.held) // 4} "
                f"warpgroups start with {self.entry} each, so their counts may add up to "
                f"{self.entry * len(self.held) // 4}"
            ),
            grant,
        )
