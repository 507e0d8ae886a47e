"""A warp: its registers, and the loop that runs its lanes, together or diverged."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tmabench.emulator.clocks import Access, Route
from tmabench.emulator.copies import BulkGroups, ThreadCopies
from tmabench.emulator.decoder import Instruction, Pointer
from tmabench.emulator.faults import FaultKind, KernelFault, Unsupported
from tmabench.emulator.lanes import Array, Lanes, bits_of, lanes_of
from tmabench.emulator.layout import Register, typed
from tmabench.emulator.ordering import Ordering
from tmabench.emulator.signals import EXIT, Branch, Wait
from tmabench.emulator.signals import Signal as Signal
from tmabench.emulator.warpgroup import WgmmaQueue

if TYPE_CHECKING:
    from tmabench.emulator.block import Block


@dataclass(slots=True, eq=False)
class Path:
    """Lanes that are at the same instruction."""

    pc: int
    lanes: Lanes
    wait: Wait | None = None
    converging: bool = False  # It is at a collective instruction, and other lanes have yet to come.
    spent: bool = False  # It used up a whole turn, so the other paths go first.


class Warp:
    def __init__(self, block: "Block", index: int, file: Array, lanes: int) -> None:
        self.block = block
        self.machine = block.machine
        self.program = block.machine.program
        self.index = index
        self.views = [typed(file, dtype, size) for dtype, size in self.program.layout.views]
        self.poison = self.program.poison.copy()
        local_bytes = -(-self.program.layout.ends["local"] // 16) * 16
        self.local = np.zeros((32, local_bytes), np.uint8)
        self.local_undefined = np.ones((32, local_bytes), bool)
        self.paths = [Path(0, lanes_of(lanes))]
        self.current: Instruction = self.program.code[0]
        self.order = Ordering(block.cluster.new_actor(), lanes)
        self.wgmmas = WgmmaQueue(self)
        self.bulk_groups: dict[int, BulkGroups] = {}  # By lane.
        self.copies = ThreadCopies(self)
        self.cycles = 0

    def __str__(self) -> str:
        return f"warp {self.index} of {self.block}"

    def read(self, register: Register) -> Array:
        values: Array = self.views[register[0]][register[1]]
        return values

    def write(self, register: Register, lanes: Lanes, values: Array | int | bool, poison: int = 0) -> None:
        view, row, _ = register
        if lanes.whole:
            self.views[view][row] = values
            self.poison[row] = poison
        else:
            np.copyto(self.views[view][row], values, casting="unsafe", where=lanes.mask)
            self.poison[row] = self.poison[row] & ~lanes.planes | poison & lanes.planes

    def defined(self, register: Register, lanes: Lanes, role: str) -> Array:
        """Reads a value that decides what the kernel does, and so must not be poison."""
        if self.poison[register[1]] & lanes.planes and self.machine.hazards:
            raise self.undefined(role)
        values: Array = self.views[register[0]][register[1]]
        return values

    def scalar(self, register: Register, lane: int) -> int:
        view, row, _ = register
        if self.poison[row]:
            self.defined(register, lanes_of(1 << lane), "an operand")
        value: int = self.views[view][row].item(lane)
        return value

    def address(self, pointer: Pointer, lane: int) -> int:
        return int(self.scalar(pointer.base, lane) + pointer.offset) % (1 << 8 * pointer.base.size_bytes)

    def addresses(self, pointer: Pointer, lanes: Lanes) -> Array:
        """One for each active lane."""
        base = self.defined(pointer.base, lanes, "an address")
        addresses = (base if lanes.whole else base[lanes.index]).astype(np.int64)
        if pointer.offset:
            addresses += pointer.offset
            if pointer.base.size_bytes == 4:
                addresses &= 0xFFFFFFFF
        return addresses

    def access(self, lanes: int, *, writes: bool = False, route: Route = Route.THREAD) -> Access:
        """A record of the current instruction."""
        current, order = self.current, self.order
        return Access(self, lanes, current.line, current.opcode, route, order.actor, order.time, writes)

    def shared_access(self, lanes: int, *, writes: bool) -> Access:
        """The same, for an ordinary access to shared memory."""
        access = self.access(lanes, writes=writes)
        if self.machine.hazards and not self.current.members:
            access.diverged = len(self.paths) > 1
            self.order.note(access)
        return access

    def fault(self, kind: FaultKind, message: str) -> KernelFault:
        return KernelFault(kind, self.current.line, f"{self.access(0)} {message}")

    def unsupported(self, message: str) -> Unsupported:
        return Unsupported(self.current.line, f"`{self.current.opcode}`: {message}")

    def undefined(self, role: str) -> KernelFault:
        return self.fault("uninitialised", f"uses an undefined value as {role}{self.block.poison_source()}")

    def run(self, budget: int) -> int:
        """Runs until every lane waits or has left, or for about `budget` steps. Returns the steps taken."""
        steps = 0
        while steps < budget and (path := self._next_path()):
            steps += self._follow(path, budget - steps)
            path.spent |= steps >= budget
        return steps

    def _next_path(self) -> Path | None:
        """The earliest path that can run, so that lanes which skipped a branch wait for those that took it."""
        for path in self.paths:
            if path.wait and path.wait.ready():
                self.resume(path, path.wait.then)
        if len(self.paths) == 1:
            path = self.paths[0]
            return None if path.wait or path.converging else path
        by_pc: dict[int, Path] = {}
        for path in [path for path in self.paths if not path.wait]:
            first = by_pc.setdefault(path.pc, path)
            if first is not path:
                first.lanes, first.converging = lanes_of(first.lanes.bits | path.lanes.bits), False
                self.paths.remove(path)
        ready = [path for path in by_pc.values() if not path.converging]
        if all(path.spent for path in ready):
            for path in ready:
                path.spent = False
        return min(ready, key=lambda path: (path.spent, path.pc), default=None)

    def resume(self, path: Path, action: Callable[[], None] | None) -> None:
        path.wait = None
        if action:
            self.current = self.program.code[path.pc - 1]
            action()

    def _follow(self, path: Path, budget: int) -> int:
        code, order, loading = self.program.code, self.order, self.order.loading
        others = len(self.paths) > 1 and {other.pc for other in self.paths if other is not path and not other.wait}
        pc, active, steps = path.pc, path.lanes, 0
        while True:
            instruction = self.current = code[pc]
            if (run := instruction.run) and not others:
                if loading and not loading.keys().isdisjoint(instruction.run_reads):
                    order.use(instruction.run_reads)
                for step in run:
                    step(self, active)
                pc, steps = pc + len(run), steps + len(run)
                continue
            lanes = active
            steps += 1
            if instruction.guard:
                lanes = self._guarded(instruction, instruction.guard, active)
            signal = None
            if lanes.bits:
                if instruction.members and not self._converged(instruction.members, lanes, active):
                    path.pc, path.converging = pc, True
                    return steps
                if loading and not loading.keys().isdisjoint(instruction.reads):
                    order.use(instruction.reads)
                signal = instruction.step(self, lanes)
            pc += 1
            if signal is None:
                if others and pc in others:
                    break
            elif isinstance(signal, int) and signal != EXIT and lanes.bits == active.bits:
                pc = signal
                if others or steps >= budget:
                    break
            else:
                path.pc = pc
                self._divert(path, lanes, signal)
                return steps
        path.pc = pc
        return steps

    def _guarded(self, instruction: Instruction, guard: Register, active: Lanes) -> Lanes:
        chosen = bits_of(self.defined(guard, active, "its guard"))
        return lanes_of(active.bits & (~chosen if instruction.negated else chosen))

    def _converged(self, members: Register, lanes: Lanes, active: Lanes) -> bool:
        if lanes.whole and members is self.program.layout.everyone:
            self.order.converge()
            return True
        needed = self.read(members).item(lanes.ids[0]) & self.order.alive
        if needed & ~active.bits:
            return False
        if needed & ~lanes.bits:
            raise self.fault("barrier-misuse", "is guarded off in some of the lanes that must execute it together")
        if needed == self.order.alive:
            self.order.converge()
        else:
            self.order.meet(needed)
        return True

    def _divert(self, path: Path, lanes: Lanes, signal: Signal) -> None:
        if isinstance(signal, Wait):
            path.wait = signal
            return
        path.lanes = lanes_of(path.lanes.bits & ~lanes.bits)
        if not path.lanes.bits:
            self.paths.remove(path)
        if isinstance(signal, Branch):
            self.paths += [Path(pc, lanes_of(bits)) for pc, bits in signal.targets.items()]
        elif signal != EXIT:
            self.paths.append(Path(signal, lanes))
        else:
            self._leave(lanes)

    def _leave(self, lanes: Lanes) -> None:
        self.block.exited.join(self.order.snapshot(lanes.bits))
        self.order.alive &= ~lanes.bits
        for path in self.paths:
            path.converging = False
        self.block.lanes_left(self)

    def discard_registers(self) -> None:
        self.views, self.poison = [], []

    def waits(self) -> list[tuple[int, str]]:
        """For a deadlock's report: each path's line, and what it is waiting for."""
        code = self.program.code
        return [
            (code[path.pc - 1].line, path.wait.describe())
            if path.wait
            else (code[path.pc].line, f"the warp's other lanes to reach `{code[path.pc].opcode}`")
            for path in self.paths
        ]
