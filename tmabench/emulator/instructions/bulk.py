"""The `cp` family: TMA loads, stores, reductions and prefetches, bulk copies with no map, and `cp.async`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tmabench.emulator import boxes, mbarrier
from tmabench.emulator.boxes import Box
from tmabench.emulator.clocks import NEVER, Route
from tmabench.emulator.copies import Action, BulkGroups, send
from tmabench.emulator.decoder import Decoder, Pointer, Step
from tmabench.emulator.faults import KernelFault
from tmabench.emulator.global_memory import check_started
from tmabench.emulator.instructions import cp_async
from tmabench.emulator.instructions.atomics import UPDATES
from tmabench.emulator.instructions.tensormaps import find_map
from tmabench.emulator.lanes import Array, Lanes
from tmabench.emulator.layout import DTYPES, RANK_SHIFT, Register
from tmabench.emulator.shared_memory import CHUNK
from tmabench.emulator.syntax import Address, Operand
from tmabench.hopper import TensorMap
from tmabench.hopper.limits import TMA_SHARED_ALIGNMENT

if TYPE_CHECKING:
    from tmabench.emulator.warp import Warp

_ELEMENT_TYPES = ("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f64", "bf16")  # In the order of `Element`.
_REDUCTIONS = ("add", "min", "max", "inc", "dec", "and", "or", "xor")


@dataclass(frozen=True)
class _Tensor:
    """The global side of a copy through a tensor map."""

    map: Pointer
    start: list[Register]
    offsets: list[Register] | None  # None if it is tiled.
    alignment = TMA_SHARED_ALIGNMENT

    def checked(self, warp: "Warp", lane: int) -> tuple[TensorMap, list[int]]:
        map = find_map(warp, warp.address(self.map, lane), lane)
        start = [warp.scalar(register, lane) for register in self.start]
        boxes.check_start(warp, map, start, im2col=self.offsets is not None)
        return map, start

    def box(self, warp: "Warp", lane: int, *, storing: bool) -> tuple[Box, TensorMap | None]:
        map, start = self.checked(warp, lane)
        if self.offsets is None:
            box = boxes.tiled(warp, map, start)
        else:
            offsets = [warp.scalar(register, lane) for register in self.offsets] or [0] * (len(start) - 2)
            box = boxes.im2col(warp, map, start, offsets)
        if storing:
            boxes.check_store(warp, map, start, box)
        return box, map


@dataclass(frozen=True)
class _Bytes:
    """The global side of a copy with no map."""

    pointer: Pointer
    size: Register
    alignment = CHUNK

    def box(self, warp: "Warp", lane: int, *, storing: bool) -> tuple[Box, TensorMap | None]:
        address, size = warp.address(self.pointer, lane), _bulk_size(warp, self.size, lane)
        if address % CHUNK:
            raise warp.fault("misaligned", f"addresses {warp.machine.memory.describe(address)}, not a multiple of 16")
        return Box((size,), (slice(None),), warp.machine.memory.span(warp, address, size), slice(None)), None


def _bulk_size(warp: "Warp", register: Register, lane: int) -> int:
    size = warp.scalar(register, lane)
    if size % CHUNK or not size:
        raise warp.fault("misaligned", f"copies {size} bytes, and a bulk copy takes a positive multiple of 16")
    return size


def _each_lane(start: Callable[["Warp", int], object]) -> Step:
    """Every thread that executes a bulk instruction starts a copy of its own."""

    def step(warp: "Warp", lanes: Lanes) -> None:
        for lane in lanes.ids:
            start(warp, lane)

    return step


def _cp(d: Decoder) -> Step:
    reduces = d.flag("reduce")
    d.need("async")
    if not d.flag("bulk"):
        if reduces:
            raise d.unsupported("only bulk copies reduce")
        return cp_async.decode(d)
    if d.flag("commit_group"):
        d.operands(0)
        return _commit
    if d.flag("wait_group"):
        return _wait(d.literal(d.operands(1)[0]), read_only=d.flag("read"))
    rank = int(d.need("1d", "2d", "3d", "4d", "5d")[0]) if d.flag("tensor") else 0
    hints = int(d.flag("L2::cache_hint"))
    if d.flag("prefetch"):
        return _prefetch(d, rank, hints)
    destination = d.need("global", "shared::cta", "shared::cluster")
    if destination == "global":
        return _store(d, rank, hints, d.need(*_REDUCTIONS) if reduces else None)
    if reduces:
        raise d.unsupported("reductions into shared memory are not emulated")
    d.need("mbarrier::complete_tx::bytes")
    if not rank and d.flag("shared::cta"):
        return _between_blocks(d)
    d.need("global")
    return _load(d, rank, hints, remote=destination == "shared::cluster")


def _tensor(d: Decoder, operand: Operand, rank: int, offsets: Operand | None) -> _Tensor:
    pointer = d.pointer(operand, rank)
    assert isinstance(operand, Address)
    start = [d.source(name, "s32") for name in operand.coordinates]
    if offsets is None:
        d.take("tile")
        return _Tensor(pointer, start, None)
    if rank < 3:
        raise d.unsupported("im2col needs rank 3 to 5")
    return _Tensor(pointer, start, [d.source(name, "u16") for name in d.vector(offsets, rank - 2)] if offsets else [])


def _prefetch(d: Decoder, rank: int, hints: int) -> Step:
    d.need("L2")
    d.need("global")
    if not rank:
        address, size = d.operands(2 + hints)[:2]
        d.pointer(address)
        register = d.source(size, "u32")
        return _each_lane(lambda warp, lane: _bulk_size(warp, register, lane))
    im2col = d.flag("im2col")
    operands = d.operands(1 + im2col + hints)
    return _each_lane(_tensor(d, operands[0], rank, operands[1] if im2col else None).checked)


def _load(d: Decoder, rank: int, hints: int, *, remote: bool) -> Step:
    im2col, multicast = bool(rank) and d.flag("im2col"), d.flag("multicast::cluster")
    operands = d.operands((3 if rank else 4) + im2col + multicast + hints)
    source: _Tensor | _Bytes
    if rank:
        source = _tensor(d, operands[1], rank, operands[3] if im2col else None)
    else:
        source = _Bytes(d.pointer(operands[1]), d.source(operands[2], "u32"))
    destination, counter = d.pointer(operands[0]), d.pointer(operands[2 if rank else 3])
    mask = d.source(operands[-1 - hints], "u16") if multicast else None

    def start(warp: "Warp", lane: int) -> None:
        check_started(warp, 1 << lane)
        box, map = source.box(warp, lane, storing=False)
        target, offset = divmod(warp.address(destination, lane), 1 << RANK_SHIFT)
        owner, barrier_offset = divmod(warp.address(counter, lane), 1 << RANK_SHIFT)
        ranks = [target]
        if mask:
            chosen = warp.scalar(mask, lane)
            ranks = [rank for rank in range(16) if chosen >> rank & 1]
        elif owner != target:
            raise warp.fault("barrier-misuse", "reports to an mbarrier that is not in the block that it writes")
        for rank in ranks:
            block = warp.block.owner(warp, rank, remote=remote)
            block.shared.check_span(warp, offset, box.size_bytes, alignment=source.alignment)
            chunks = boxes.image(offset, box.size_bytes, map.format.swizzle_bytes if map else 0)
            barrier = mbarrier.find(warp, (rank << RANK_SHIFT) + barrier_offset, remote=remote)
            _deliver(warp, lane, barrier, chunks, lambda: (box.read(map), None))

    return _each_lane(start)


def _deliver(
    warp: "Warp", lane: int, barrier: mbarrier.Mbarrier, chunks: Array, read: Callable[[], tuple[Array, Array | None]]
) -> None:
    memory = barrier.block.shared
    access = warp.access(1 << lane, writes=True, route=Route.TMA_LOAD)
    access.actor, access.time = barrier.actor, NEVER
    clock = warp.order.snapshot(1 << lane)
    send(warp, barrier, access, clock, CHUNK * len(chunks), lambda: memory.store(chunks, CHUNK, *read()))
    memory.record(access, clock, chunks, CHUNK)


def _between_blocks(d: Decoder) -> Step:
    operands = d.operands(4)
    destination, source, counter = d.pointer(operands[0]), d.pointer(operands[1]), d.pointer(operands[3])
    size_register = d.source(operands[2], "u32")

    def start(warp: "Warp", lane: int) -> None:
        size, own = _bulk_size(warp, size_register, lane), warp.block.shared
        barrier = mbarrier.find(warp, warp.address(counter, lane), remote=True)
        rank, offset = divmod(warp.address(destination, lane), 1 << RANK_SHIFT)
        if rank != barrier.block.rank:
            raise warp.fault("barrier-misuse", f"reports to {barrier}, which is not in the block that it writes")
        barrier.block.shared.check_span(warp, offset, size, alignment=CHUNK)
        chunks = _own_chunks(warp, warp.address(source, lane), size, CHUNK, 0)
        reader = warp.access(1 << lane, route=Route.TMA_LOAD)
        reader.actor, reader.time = barrier.actor, NEVER

        def read() -> tuple[Array, Array | None]:
            reader.time = barrier.time_of_phase()
            return own.load(chunks, CHUNK, reader)

        own.record(reader, warp.order.view(1 << lane), chunks, CHUNK)
        warp.block.visit(reader, warp.order.clock)
        _deliver(warp, lane, barrier, boxes.image(offset, size, 0), read)

    return _each_lane(start)


def _own_chunks(warp: "Warp", address: int, size_bytes: int, alignment: int, swizzle_bytes: int) -> Array:
    rank, offset = divmod(address, 1 << RANK_SHIFT)
    warp.block.owner(warp, rank, remote=False).shared.check_span(warp, offset, size_bytes, alignment=alignment)
    return boxes.image(offset, size_bytes, swizzle_bytes)


def _store(d: Decoder, rank: int, hints: int, reduction: str | None) -> Step:
    d.need("shared::cta")
    d.need("bulk_group")
    operands = d.operands((2 if rank else 3) + hints)
    destination: _Tensor | _Bytes
    if rank:
        destination = _tensor(d, operands[0], rank, () if d.flag("im2col_no_offs") else None)
    else:
        destination = _Bytes(d.pointer(operands[0]), d.source(operands[2], "u32"))
    source, named_type = d.pointer(operands[1]), "u8"
    if reduction and not rank:
        d.take("noftz")
        named_type = d.need(*_ELEMENT_TYPES, "b32", "b64")

    def start(warp: "Warp", lane: int) -> None:
        check_started(warp, 1 << lane)
        box, map = destination.box(warp, lane, storing=True)
        dtype = DTYPES[_ELEMENT_TYPES[map.format.element] if map else named_type]
        if reduction not in (None, "add", "min", "max") and dtype.kind not in "iu":
            raise warp.unsupported(f"there is no .{reduction} of floating-point elements")
        swizzle = map.format.swizzle_bytes if map else 0
        chunks = _own_chunks(warp, warp.address(source, lane), box.size_bytes, destination.alignment, swizzle)
        if lane not in warp.bulk_groups:
            warp.bulk_groups[lane] = BulkGroups(warp, lane)
        groups, memory = warp.bulk_groups[lane], warp.block.shared
        access, clock = groups.access(), warp.order.view(1 << lane)
        memory.record(access, clock, chunks, CHUNK)
        warp.block.visit(access, clock)

        def read() -> Action:
            data, undefined = memory.load(chunks, CHUNK, access)
            if box.tensor is not None and undefined is not None and undefined.reshape(box.shape)[box.inside].any():
                message = f"{access} stores undefined bytes to global memory{warp.block.poison_source()}"
                warp.machine.postpone(KernelFault("uninitialised", access.line, message))
            return lambda: _write(box, data, reduction, dtype)

        groups.add(read)

    return _each_lane(start)


def _write(box: Box, data: Array, reduction: str | None, dtype: "np.dtype[np.generic]") -> None:
    if box.tensor is None:
        return
    values = data.reshape(box.shape)[box.inside]
    if reduction:
        old, new = (np.ascontiguousarray(each).view(dtype) for each in (box.tensor[box.index], values))
        values = UPDATES[reduction](old, new).view(np.uint8)
    box.tensor[box.index] = values


def _commit(warp: "Warp", lanes: Lanes) -> None:
    for lane, groups in warp.bulk_groups.items():  # Empty groups ahead of a thread's first store change nothing.
        groups.committed += lanes.bits >> lane & 1


def _wait(pending: int, *, read_only: bool) -> Step:
    def step(warp: "Warp", lanes: Lanes) -> None:
        for lane, groups in warp.bulk_groups.items():
            if lanes.bits >> lane & 1:
                groups.wait(pending, read_only=read_only)

    return step


DECODERS: dict[str, Callable[[Decoder], Step]] = {"cp": _cp}
