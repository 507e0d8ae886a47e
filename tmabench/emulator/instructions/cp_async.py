"""`cp.async`: each thread's own copy of 4, 8 or 16 bytes from global to shared memory."""

from typing import TYPE_CHECKING

import numpy as np

from tmabench.emulator import mbarrier
from tmabench.emulator.copies import Flight
from tmabench.emulator.decoder import Decoder, Step
from tmabench.emulator.global_memory import check_started
from tmabench.emulator.instructions import spaces
from tmabench.emulator.instructions.memory import by_address, take_cache_advice
from tmabench.emulator.lanes import Array, Lanes

if TYPE_CHECKING:
    from tmabench.emulator.warp import Warp


def decode(d: Decoder) -> Step:
    if d.flag("commit_group"):
        d.operands(0)
        return lambda warp, lanes: warp.copies.commit(lanes.bits)
    if d.flag("wait_group"):
        pending = abs(d.literal(d.operands(1)[0]))
        return lambda warp, lanes: warp.copies.wait(lanes.bits, pending)
    if d.flag("wait_all"):
        d.operands(0)
        return _wait_all
    return _arrive(d) if d.flag("mbarrier") else _copy(d)


def _wait_all(warp: "Warp", lanes: Lanes) -> None:
    warp.copies.commit(lanes.bits)
    warp.copies.wait(lanes.bits, 0)


def _copy(d: Decoder) -> Step:
    d.need("shared", "shared::cta")
    d.need("global")
    hints = take_cache_advice(d)
    operands = d.operands(3 + hints, 4 + hints)
    destination, source, size = d.pointer(operands[0]), d.pointer(operands[1]), d.literal(operands[2])
    if size not in (4, 8, 16):
        raise d.unsupported(f"it copies 4, 8 or 16 bytes, not {size}")
    wanted = d.source(operands[len(operands) - 1 - hints], "u32")  # The rest of the bytes become zero.

    def step(warp: "Warp", lanes: Lanes) -> None:
        check_started(warp, lanes.bits)
        sizes = warp.defined(wanted, lanes, "a size")[lanes.index]
        values = _read(warp, warp.addresses(source, lanes), sizes, size)
        ((memory, footprint),) = spaces.shared_parts(warp, "shared", warp.addresses(destination, lanes), size, lanes)
        access = warp.copies.add(lanes.bits, lambda: memory.store(footprint.units, size, values))
        memory.record(access, warp.order.view(lanes.bits), footprint.units, size, values)

    return step


def _read(warp: "Warp", addresses: Array, sizes: Array, size: int) -> Array:
    memory, values = warp.machine.memory, np.zeros((len(addresses), size), np.uint8)
    whole = np.flatnonzero(sizes == size)
    if len(whole):
        for chosen, table, rows in memory.pieces(warp, addresses[whole], size):
            values[whole[chosen]] = table.take(rows, axis=0)
    if len(whole) < np.count_nonzero(sizes):
        for lane in np.flatnonzero((sizes != size) & (sizes != 0)).tolist():
            if sizes[lane] > size:
                raise warp.fault("out-of-bounds", f"reads {sizes[lane]} bytes for a copy of {size}")
            values[lane, : sizes[lane]] = memory.span(warp, int(addresses[lane]), int(sizes[lane]))
    return values


def _arrive(d: Decoder) -> Step:
    """An arrival that is made once the thread's copies so far have landed."""
    d.need("arrive")
    d.need("b64")
    counted, space = d.flag("noinc"), spaces.take_space(d)
    pointer = d.pointer(d.operands(1)[0])

    def start(warp: "Warp", lanes: Lanes, address: int) -> None:
        barrier = mbarrier.find(warp, spaces.shared_address(space, address), remote=False)
        access, copies, time = warp.access(lanes.bits), warp.copies, warp.copies.issued
        clock = warp.order.snapshot(lanes.bits)
        barrier.use(access, clock)
        clock.advance(copies.actor, time)
        if not counted:
            barrier.pending += len(lanes.ids)

        def land() -> None:
            copies.finish(time)
            barrier.phase.has_copies = True
            barrier.arrive(access, clock, len(lanes.ids))

        warp.machine.in_flight.append(Flight(barrier, land))

    def step(warp: "Warp", lanes: Lanes) -> None:
        for address, team in by_address(warp.addresses(pointer, lanes), lanes):
            start(warp, team, address)

    return step
