"""wgmma in flight. Each warp issues its part; the warpgroup's operation runs only when a wait retires it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from tmabench.emulator import fragments
from tmabench.emulator.clocks import Access, Clock, Route
from tmabench.emulator.decoder import Instruction, Step
from tmabench.emulator.faults import KernelFault
from tmabench.emulator.lanes import EVERY_LANE, PLANES, Array, Lanes, bits_of, lanes_of, poisoned_lanes
from tmabench.emulator.layout import typed
from tmabench.emulator.shared_memory import CHUNK
from tmabench.emulator.signals import Signal, Wait

if TYPE_CHECKING:
    from tmabench.emulator.block import Block
    from tmabench.emulator.warp import Warp


@dataclass(frozen=True, eq=False)
class Form:
    """What is fixed about one wgmma instruction."""

    n: int
    types: tuple[str, str, str]  # D, A and B.
    accumulators: list[int]  # Rows of the register file.
    a_registers: list[int]  # Empty if A is in shared memory.
    accumulator_set: int
    a_set: int
    sign: int
    mn_major: tuple[bool, bool]


@dataclass(slots=True, eq=False)
class Wgmma:
    form: Form
    operands: tuple[int, int, bool]  # The descriptors of A and B, and scale-d.
    access: Access
    clocks: dict[int, Clock] = field(default_factory=dict)  # By warp, at its issue.
    copies: list[Callable[[], object]] = field(default_factory=list)  # Moves of its result, made once it has one.
    done: bool = False


@dataclass(slots=True, eq=False)
class Issue:
    """One warp's part in a wgmma, until that warp has waited for it."""

    wgmma: Wgmma
    group: int
    results: int  # Rows that get their values from it, as a set of bits.


def row_set(rows: tuple[int, ...] | list[int]) -> int:
    return sum(1 << row for row in set(rows))


class Warpgroup:
    def __init__(self, block: "Block", first: int) -> None:
        self.block = block
        self.first = first
        self.warps = block.warps[first : first + 4]
        self.actor = block.cluster.new_actor()
        self.queue: list[Wgmma] = []
        self.retired = 0

    def issue(self, warp: "Warp", number: int, form: Form, operands: tuple[int, int, bool]) -> Wgmma:
        if number - self.retired == len(self.queue):
            access = warp.access(EVERY_LANE, route=Route.WGMMA)
            access.actor, access.time = self.actor, number + 1
            self.queue.append(Wgmma(form, operands, access))
        wgmma = self.queue[number - self.retired]
        if wgmma.form is not form or wgmma.operands != operands:
            raise warp.fault(
                "barrier-misuse",
                f"differs from {wgmma.access}. A warpgroup's warps must issue the same wgmma, with equal descriptors",
            )
        wgmma.clocks[warp.index - self.first] = warp.order.snapshot(EVERY_LANE)
        if len(wgmma.clocks) == 4:
            self._start(warp, wgmma)
        return wgmma

    def _start(self, warp: "Warp", wgmma: Wgmma) -> None:
        """Each warp reads all of B, but only its own rows of A."""
        shared, form, clocks = self.block.shared, wgmma.form, wgmma.clocks
        common = clocks[0].meet(clocks[1]).meet(clocks[2]).meet(clocks[3])
        for operand in (1,) if form.a_registers else (0, 1):
            chunks, low, high = self._chunks(wgmma, operand)
            shared.check_span(warp, low, high - low, alignment=CHUNK)
            try:
                shared.record(wgmma.access, common, chunks.ravel(), CHUNK)
            except KernelFault:  # The warps may each be in order by a path, or a proxy fence, of their own.
                parts = [chunks] * 4 if operand else np.split(chunks, 4, axis=int(form.mn_major[0]))
                for index, part in enumerate(parts):
                    shared.record(wgmma.access, clocks[index], part.ravel(), CHUNK)
        warp.machine.progress += 1

    def _chunks(self, wgmma: Wgmma, operand: int) -> tuple[Array, int, int]:
        form = wgmma.form
        rows = form.n if operand else 64
        return fragments.operand_chunks(int(wgmma.operands[operand]), rows, mn_major=form.mn_major[operand])

    def retire(self, last: Wgmma) -> None:
        """Runs the queue up to `last`. A chain on one accumulator is summed before it goes to the registers."""
        while not last.done:
            chain = [self.queue.pop(0)]
            while chain[-1] is not last and not chain[-1].copies and self._continues(chain[-1], self.queue[0]):
                chain.append(self.queue.pop(0))
            self._run(chain)
            self.retired += len(chain)
            for wgmma in chain:
                wgmma.done = True
            for copy in chain[-1].copies:
                copy()

    @staticmethod
    def _continues(previous: Wgmma, wgmma: Wgmma) -> bool:
        same = wgmma.form.accumulators == previous.form.accumulators and wgmma.form.types == previous.form.types
        return same and wgmma.operands[2]

    def _run(self, chain: list[Wgmma]) -> None:
        form, keep = chain[0].form, chain[0].operands[2]
        words = typed(self.block.file[self.first : self.first + 4], np.dtype(np.uint32), 4)
        total: Array | None = None
        undefined: Array | None = None
        for wgmma in chain:
            (a, bad_rows), (b, bad_columns) = self._operand(wgmma, 0, words), self._operand(wgmma, 1, words)
            # A warp at a time: products this small stay on one thread in every BLAS.
            product = (a if wgmma.form.sign > 0 else -a).reshape(4, 16, -1) @ b.T
            total = product if total is None else np.add(total, product, out=total)
            if bad_rows is not None or bad_columns is not None:
                undefined = np.zeros((64, form.n), bool) if undefined is None else undefined
                undefined[[] if bad_rows is None else bad_rows] = True
                undefined[:, [] if bad_columns is None else bad_columns] = True
        assert total is not None
        rows = form.accumulators
        words[:, rows] = fragments.accumulate(words[:, rows] if keep else None, total, form.types[0])
        if undefined is not None or not keep:
            self._poison(rows, undefined, keep=keep)

    def _operand(self, wgmma: Wgmma, operand: int, words: Array) -> tuple[Array, Array | None]:
        """A or B with K along its rows, and which rows hold an undefined value."""
        form, type = wgmma.form, wgmma.form.types[1 + operand]
        if not operand and form.a_registers:
            values = fragments.numbers(fragments.a_rows(words[:, form.a_registers]), type)
            poison = [[warp.poison[row] for row in form.a_registers] for warp in self.warps]
            if not any(map(any, poison)):
                return values, None
            flags = np.array([[lanes_of(poisoned_lanes(each)).mask for each in warp] for warp in poison], np.uint32)
            return values, fragments.a_rows(flags).max(axis=1) != 0
        chunks = self._chunks(wgmma, operand)[0]
        data, undefined = self.block.shared.load(chunks, CHUNK, wgmma.access)
        values = fragments.numbers(data.reshape(len(chunks), -1), type)
        if form.mn_major[operand]:
            return values.T, None if undefined is None else undefined.reshape(16, -1, 2).max(axis=(0, 2))
        return values, None if undefined is None else undefined.max(axis=(1, 2))

    def _poison(self, rows: list[int], undefined: Array | None, *, keep: bool) -> None:
        flags = None
        if undefined is not None:
            flags = fragments.accumulator_values(undefined).reshape(4, len(rows), -1, 32).max(axis=2)
        for index, warp in enumerate(self.warps):
            poison = warp.poison
            for position, row in enumerate(rows if poison else ()):
                fresh = 0 if flags is None else bits_of(flags[index, position]) * PLANES[4]
                poison[row] = poison[row] | fresh if keep else fresh


class WgmmaQueue:
    """One warp's view of its warpgroup's wgmmas, and of the registers that they own."""

    def __init__(self, warp: "Warp") -> None:
        self.warp = warp
        self.issued = 0
        self.groups = 0
        self.pending: list[Issue] = []
        self.results = 0  # The rows that pending wgmmas will write, and
        self.inputs = 0  # those that they read as A.
        self.touched = -1  # Rows that other instructions have used since the last `wgmma.fence`.
        self.fenced = False  # Whether there has been a `wgmma.fence` since the last commit.

    def _group(self) -> Warpgroup:
        groups = self.warp.block.warpgroups
        if self.warp.index // 4 >= len(groups) or self.warp.order.alive != EVERY_LANE:
            raise self.warp.fault("barrier-misuse", "needs all 128 threads of a warpgroup")
        return groups[self.warp.index // 4]

    def fence(self) -> None:
        self.touched, self.fenced = 0, True

    def commit(self) -> None:
        self.groups += 1
        self.fenced = False

    def issue(self, form: Form, operands: tuple[int, int, bool]) -> None:
        if self.warp.machine.hazards:
            self._check_issue(form)
        wgmma = self._group().issue(self.warp, self.issued, form, operands)
        self.issued += 1
        self.pending.append(Issue(wgmma, self.groups, form.accumulator_set))
        self.results |= form.accumulator_set
        self.inputs |= form.a_set

    def _check_issue(self, form: Form) -> None:
        if self.touched & (form.accumulator_set | form.a_set):
            raise self.warp.fault(
                "missing-fence",
                "needs a wgmma.fence ahead of it: the first wgmma does, and so does any whose accumulator or A "
                "registers another instruction has used",
            )
        if form.a_set & self.results or form.accumulator_set & self.inputs:
            raise self._race(form.a_set, form.accumulator_set & self.inputs)

    def wait(self, pending: int) -> Wait | None:
        due = [issue for issue in self.pending if issue.group < self.groups - pending]
        self.warp.order.settle_loads()
        if not due:
            return None
        last, group = due[-1].wgmma, self._group()

        def retire() -> None:
            group.retire(last)
            del self.pending[: len(due)]
            self.results = self.inputs = 0
            for issue in self.pending:
                self.results |= issue.results
                self.inputs |= issue.wgmma.form.a_set
            clock = self.warp.order.clock
            for issued in last.clocks.values():  # It can't have ended before all four warps began it.
                clock.join(issued)
            self.warp.order.learn(EVERY_LANE, group.actor, last.access.time)

        return Wait(lambda: len(last.clocks) == 4, lambda: f"the rest of its warpgroup to issue {last.access}", retire)

    def defer(self, step: Step, lanes: Lanes, reads: int, writes: int) -> None:
        """A compiler's copy of a pending result. ptxas gives both names one register, so the copy follows the value."""
        issue = next(issue for issue in reversed(self.pending) if issue.results & (reads | writes))
        issue.results |= writes
        self.results |= writes
        if issue.wgmma.done:
            step(self.warp, lanes)
        else:
            issue.wgmma.copies.append(lambda: step(self.warp, lanes))

    def touch(self, reads: int, writes: int) -> None:
        if (self.results & (reads | writes) or self.inputs & writes) and self.warp.machine.hazards:
            raise self._race(reads, writes)

    def _race(self, reads: int, writes: int) -> KernelFault:
        for issue in reversed(self.pending):
            if issue.results & (reads | writes):
                role = "uses an accumulator of"
                break
            if issue.wgmma.form.a_set & writes:
                role = "overwrites an A register of"
                break
        return self.warp.fault(
            "race",
            f"{role} {issue.wgmma.access}, which may still be running. "
            "It must follow a wgmma.commit_group and the wgmma.wait_group that retires that group",
        )

    def check_finished(self) -> None:
        if self.pending and self.warp.machine.hazards:
            access = self.pending[-1].wgmma.access
            message = f"{self.warp} exits while {access} may still be running. End with wgmma.wait_group 0"
            raise KernelFault("race", access.line, message)


def watch_registers(code: list[Instruction]) -> None:
    """Makes each instruction that can touch a wgmma's registers report to its warp's queue first."""
    others = [instruction for instruction in code if not instruction.opcode.startswith("wgmma")]
    watched = {row for each in code if each.opcode.startswith("wgmma.mma_async") for row in each.writes}
    copies = [instruction for instruction in others if instruction.is_copy]
    while spread := {row for copy in copies if not watched.isdisjoint(copy.reads) for row in copy.writes} - watched:
        watched |= spread
    watched.update(row for each in code if each.opcode.startswith("wgmma.mma_async") for row in each.reads)
    for instruction in others:
        if not watched.isdisjoint(instruction.reads + instruction.writes):
            instruction.step, instruction.pure = _watched(instruction), False


def _watched(instruction: Instruction) -> Step:
    step, reads, writes = instruction.step, row_set(instruction.reads), row_set(instruction.writes)
    is_copy = instruction.is_copy
    # ptxas places a plain `mov` itself, and compilers leave them on either side of the fence.
    needs_fence = 0 if instruction.opcode.startswith("mov") else reads | writes

    def watched(warp: "Warp", lanes: Lanes) -> Signal | None:
        queue = warp.wgmmas
        if queue.pending:
            if is_copy and queue.results & reads:
                queue.defer(step, lanes, reads, writes)
                return None
            queue.touch(reads, writes)
        queue.touched |= needs_fence if queue.fenced else reads | writes
        return step(warp, lanes)

    return watched
