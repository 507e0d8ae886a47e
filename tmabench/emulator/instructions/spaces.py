"""A warp's ordinary reads and writes, in each state space. Values are bytes, a row for each active lane."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from tmabench.emulator.decoder import Decoder
from tmabench.emulator.global_memory import check_started
from tmabench.emulator.lanes import Array, Lanes, lanes_of
from tmabench.emulator.layout import WINDOW_SHIFT, WINDOWS
from tmabench.emulator.shared_memory import Footprint, SharedMemory, footprints

if TYPE_CHECKING:
    from tmabench.emulator.warp import Warp

SHARED = ("shared", "shared::cta", "shared::cluster")

_ALIASES = {"shared::cta": "shared", "param::entry": "param", "const": "global"}
_BY_WINDOW = {window >> WINDOW_SHIFT: space for space, window in WINDOWS.items()}


def take_space(d: Decoder) -> str:
    space = d.take(*SHARED, "global", "local", "param", *_ALIASES) or "generic"
    return _ALIASES.get(space, space)


def resolve(warp: "Warp", space: str, addresses: Array) -> tuple[str, Array]:
    """The space that generic addresses point into, and the addresses there."""
    if space != "generic":
        return space, addresses
    spaces = {_BY_WINDOW.get(window, "global") for window in (addresses >> WINDOW_SHIFT).tolist()}
    if len(spaces) > 1:
        raise warp.unsupported("its lanes point into different state spaces")
    space = spaces.pop()
    return "shared::cluster" if space == "shared" else space, addresses - WINDOWS[space]


def shared_address(space: str, address: int) -> int:
    return address - WINDOWS["shared"] if space == "generic" else address


def shared_parts(
    warp: "Warp", space: str, addresses: Array, size: int, lanes: Lanes
) -> Iterator[tuple[SharedMemory, Footprint]]:
    for footprint in footprints(addresses.tobytes(), size, lanes.bits):
        memory = warp.block.owner(warp, footprint.rank, remote=space == "shared::cluster").shared
        memory.check(warp, footprint, size)
        yield memory, footprint


def load(
    warp: "Warp", space: str, addresses: Array, size: int, lanes: Lanes, targets: Iterable[int] = ()
) -> tuple[Array, Array | None]:
    """The bytes, and flags for the undefined ones if there are any. `targets` are the rows that they will fill."""
    space, addresses = resolve(warp, space, addresses)
    values, undefined = np.empty((len(addresses), size), np.uint8), None
    if space == "global":
        check_started(warp, lanes.bits)
        for chosen, table, rows in warp.machine.memory.pieces(warp, addresses, size):
            values[chosen] = table.take(rows, axis=0)
    elif space in SHARED:
        for memory, footprint in shared_parts(warp, space, addresses, size, lanes):
            access = warp.shared_access(lanes.bits, writes=False)
            memory.record(access, warp.order.view(lanes.bits), footprint.units, size)
            warp.order.start_load(access, targets)
            warp.machine.bank_conflicts += footprint.conflicts
            values[footprint.chosen], flags = memory.load(footprint.units, size, access)
            if flags is not None:
                undefined = np.zeros(values.shape, bool) if undefined is None else undefined
                undefined[footprint.chosen] = flags
    elif space == "param":
        parameters = warp.machine.parameters
        values = parameters[_private_bytes(warp, addresses, size, len(parameters))]
    else:
        index = lanes.index[:, None], _private_bytes(warp, addresses, size, warp.local.shape[1])
        values, undefined = warp.local[index], warp.local_undefined[index]
    return values, undefined


def store(warp: "Warp", space: str, addresses: Array, lanes: Lanes, values: Array, undefined: Array | None) -> None:
    space, addresses = resolve(warp, space, addresses)
    size = values.shape[1]
    if space == "global":
        check_started(warp, lanes.bits)
        if undefined is not None and warp.machine.hazards:
            address = int(addresses[undefined.any(axis=1)][0])
            warp.machine.postpone(warp.undefined(f"what it stores to {warp.machine.memory.describe(address)}"))
        for chosen, table, rows in warp.machine.memory.pieces(warp, addresses, size):
            table[rows] = values[chosen]
    elif space in SHARED:
        for memory, footprint in shared_parts(warp, space, addresses, size, lanes):
            access, part = warp.shared_access(lanes.bits, writes=True), values[footprint.chosen]
            memory.record(access, warp.order.view(lanes.bits), footprint.units, size, part)
            warp.machine.bank_conflicts += footprint.conflicts
            memory.store(footprint.units, size, part, None if undefined is None else undefined[footprint.chosen])
    elif space == "local":
        index = lanes.index[:, None], _private_bytes(warp, addresses, size, warp.local.shape[1])
        warp.local[index], warp.local_undefined[index] = values, False if undefined is None else undefined
    else:
        raise warp.fault("out-of-bounds", "writes to the kernel's parameters")


def _private_bytes(warp: "Warp", addresses: Array, size: int, limit: int) -> Array:
    if addresses.min() < 0 or addresses.max() > limit - size:
        raise warp.fault("out-of-bounds", f"reaches outside the {limit} bytes of its parameters or local memory")
    if np.count_nonzero(addresses % size):
        raise warp.fault("misaligned", f"has an address that is not a multiple of {size}")
    return addresses[:, None] + np.arange(size)


def first_lanes(count: int) -> Lanes:
    return lanes_of((1 << count) - 1)
