"""Loads and stores between registers and memory."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from tmabench.emulator import mbarrier
from tmabench.emulator.clocks import NEVER, Route
from tmabench.emulator.copies import send
from tmabench.emulator.decoder import Decoder, Step
from tmabench.emulator.instructions import spaces
from tmabench.emulator.instructions.control import no_effect
from tmabench.emulator.lanes import LANE_IDS, Array, Lanes, bits_of, lanes_of, poison_flags, poison_of
from tmabench.emulator.layout import DTYPES, RANK_SHIFT, Register
from tmabench.emulator.syntax import Operand

if TYPE_CHECKING:
    from tmabench.emulator.warp import Warp

SCOPES = ("cta", "cluster", "gpu", "sys")
_TYPES = tuple(type for type in DTYPES if type != "pred")
_CACHE_ADVICE = (
    *("nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "L1::no_allocate", "L2::64B", "L2::128B", "L2::256B"),
    *(f"{cache}::evict_{when}" for cache in ("L1", "L2") for when in ("first", "last", "normal", "unchanged")),
)


def take_cache_advice(d: Decoder) -> int:
    """Drops the modifiers that steer only caches. Returns the number of operands that they add."""
    while d.take(*_CACHE_ADVICE):
        pass
    return int(d.flag("L2::cache_hint"))


def take_elements(d: Decoder) -> tuple[int, str]:
    """The vector's length, and the integer type that moves its elements' bits."""
    count, type = int((d.take("v2", "v4", "v8") or "v1")[1:]), d.need(*_TYPES)
    if count * DTYPES[type].itemsize > 16:
        raise d.unsupported("a vector holds at most 16 bytes")
    return count, type if type[0] == "s" else f"b{8 * DTYPES[type].itemsize}"


def _take_order(d: Decoder, space: str) -> None:
    order = d.take("weak", "volatile", "relaxed", "acquire", "release")
    d.take(*SCOPES)
    if order in ("acquire", "release") and space in spaces.SHARED:
        raise d.unsupported("flags in shared memory are not followed as synchronisation: use an mbarrier")


def gather(warp: "Warp", sources: list[Register], lanes: Lanes) -> tuple[Array, Array | None]:
    """The registers' bytes, a row for each active lane, and flags for the undefined ones if there are any."""
    size = sources[0].size_bytes
    values, poison = np.empty((32, len(sources)), f"u{size}"), 0
    for index, (view, row, _) in enumerate(sources):
        values[:, index] = warp.views[view][row]
        poison |= warp.poison[row]
    data = values.view(np.uint8) if lanes.whole else values.view(np.uint8)[lanes.index]
    if not poison & lanes.planes:
        return data, None
    flags = np.hstack([poison_flags(warp.poison[source.row], size) for source in sources])[lanes.index]
    return data, flags if flags.any() else None


def scatter(warp: "Warp", targets: list[Register], lanes: Lanes, values: Array, undefined: Array | None) -> None:
    """The inverse of `gather`, with a column of `values` for each register."""
    if not lanes.whole:
        values = _to_all_lanes(values, lanes)
        undefined = None if undefined is None else _to_all_lanes(undefined, lanes)
    for index, target in enumerate(targets):
        poison = 0 if undefined is None else poison_of(undefined.reshape(32, len(targets), -1)[:, index])
        warp.write(target, lanes, values[:, index], poison)


def _to_all_lanes(rows: Array, lanes: Lanes) -> Array:
    result = np.zeros((32, rows.shape[1]), rows.dtype)
    result[lanes.index] = rows
    return result


def _ld(d: Decoder) -> Step:
    space = spaces.take_space(d)
    _take_order(d, space)
    operands = d.operands(2 + take_cache_advice(d))
    count, type = take_elements(d)
    targets, pointer = [d.target(name, type) for name in d.vector(operands[0], count)], d.pointer(operands[1])
    dtype, rows = DTYPES[type], [target.row for target in targets]

    def step(warp: "Warp", lanes: Lanes) -> None:
        data, undefined = spaces.load(warp, space, warp.addresses(pointer, lanes), count * dtype.itemsize, lanes, rows)
        scatter(warp, targets, lanes, data.view(dtype), undefined)

    return step


def _st(d: Decoder) -> Step:
    space = spaces.take_space(d)
    if d.flag("async"):
        return _st_async(d, space)
    _take_order(d, space)
    operands = d.operands(2 + take_cache_advice(d))
    pointer, sources = d.pointer(operands[0]), _sources(d, operands[1])
    return lambda warp, lanes: spaces.store(
        warp, space, warp.addresses(pointer, lanes), lanes, *gather(warp, sources, lanes)
    )


def _sources(d: Decoder, operand: Operand) -> list[Register]:
    count, type = take_elements(d)
    return [d.source(name, type) for name in d.vector(operand, count)]


def _st_async(d: Decoder, space: str) -> Step:
    d.take("weak")
    d.need("mbarrier::complete_tx::bytes")
    if space not in ("shared::cluster", "generic"):
        raise d.unsupported("it stores only to .shared::cluster")
    operands = d.operands(3)
    pointer, sources, counter = d.pointer(operands[0]), _sources(d, operands[1]), d.pointer(operands[2])

    def start(warp: "Warp", lanes: Lanes, address: int) -> None:
        barrier = mbarrier.find(warp, spaces.shared_address(space, address), remote=True)
        values, undefined = gather(warp, sources, lanes)
        addresses, size = spaces.resolve(warp, space, warp.addresses(pointer, lanes))[1], values.shape[1]
        if np.count_nonzero(addresses >> RANK_SHIFT != barrier.block.rank):
            raise warp.fault("barrier-misuse", f"reports to {barrier}, which is not in the block that it writes")
        ((memory, footprint),) = spaces.shared_parts(warp, "shared::cluster", addresses, size, lanes)
        access = warp.access(lanes.bits, writes=True, route=Route.ST_ASYNC)
        access.actor, access.time = barrier.actor, NEVER
        clock = warp.order.snapshot(lanes.bits)
        send(warp, barrier, access, clock, values.size, lambda: memory.store(footprint.units, size, values, undefined))
        memory.record(access, clock, footprint.units, size)

    def step(warp: "Warp", lanes: Lanes) -> None:
        for address, team in by_address(warp.addresses(counter, lanes), lanes):
            start(warp, team, address)

    return step


def by_address(addresses: Array, lanes: Lanes) -> list[tuple[int, Lanes]]:
    """Each distinct address, and the lanes that have it."""
    listed = addresses.tolist()
    if listed.count(listed[0]) == len(listed):
        return [(listed[0], lanes)]
    everyone = np.full(32, -1)
    everyone[lanes.index] = addresses
    return [(address, lanes_of(bits_of(everyone == address) & lanes.bits)) for address in dict.fromkeys(listed)]


def _matrix_form(d: Decoder) -> tuple[int, Array, str]:
    """The number of matrices, where each lane's halves lie among their 16-bit values, and the state space."""
    for modifier in ("sync", "aligned", "m8n8", "b16"):
        d.need(modifier)
    d.converge()
    count = int(d.need("x1", "x2", "x4")[1])
    lane, matrix, half = LANE_IDS[:, None, None], np.arange(count)[:, None], np.arange(2)
    row, column = lane // 4, 2 * (lane % 4) + half
    positions = 64 * matrix + (8 * column + row if d.flag("trans") else 8 * row + column)
    return count, positions.reshape(32, -1), "shared" if d.take("shared", "shared::cta") else "generic"


def _check_whole(warp: "Warp", lanes: Lanes) -> None:
    if not lanes.whole:
        raise warp.fault("barrier-misuse", "needs all 32 lanes of its warp")


def _ldmatrix(d: Decoder) -> Step:
    count, positions, space = _matrix_form(d)
    names, address = d.operands(2)
    targets, pointer = [d.target(name, "b32") for name in d.vector(names, count)], d.pointer(address)
    givers, rows = spaces.first_lanes(8 * count), [target.row for target in targets]

    def step(warp: "Warp", lanes: Lanes) -> None:
        _check_whole(warp, lanes)
        data, undefined = spaces.load(warp, space, warp.addresses(pointer, givers), 16, givers, rows)
        if undefined is not None:
            undefined = undefined.view(np.uint16).take(positions).view(bool)
        scatter(warp, targets, lanes, data.view(np.uint16).take(positions).view(np.uint32), undefined)

    return step


def _stmatrix(d: Decoder) -> Step:
    count, positions, space = _matrix_form(d)
    address, names = d.operands(2)
    sources, pointer = [d.source(name, "b32") for name in d.vector(names, count)], d.pointer(address)
    givers, inverse = spaces.first_lanes(8 * count), np.argsort(positions.ravel()).reshape(-1, 8)

    def step(warp: "Warp", lanes: Lanes) -> None:
        _check_whole(warp, lanes)
        data, undefined = gather(warp, sources, lanes)
        if undefined is not None:
            undefined = np.ascontiguousarray(undefined).view(np.uint16).take(inverse).view(bool)
        values = data.view(np.uint16).take(inverse).view(np.uint8)
        spaces.store(warp, space, warp.addresses(pointer, givers), givers, values, undefined)

    return step


def _movmatrix(d: Decoder) -> Step:
    for modifier in ("sync", "aligned", "m8n8", "trans", "b16"):
        d.need(modifier)
    d.converge()
    target, source = d.target(d.operands(2)[0], "b32"), d.source(d.operands(2)[1], "b32")

    def transposed(data: Array) -> Array:
        return np.ascontiguousarray(data.reshape(8, 8, 2).swapaxes(0, 1)).reshape(32, 4)

    def step(warp: "Warp", lanes: Lanes) -> None:
        _check_whole(warp, lanes)
        data, undefined = gather(warp, [source], lanes)
        flags = None if undefined is None else transposed(undefined)
        scatter(warp, [target], lanes, transposed(data).view(np.uint32), flags)

    return step


def _prefetch(d: Decoder) -> Step:
    """A prefetch never faults, and changes no value."""
    spaces.take_space(d)
    d.need("tensormap", "L1", "L2", "L2::evict_last", "L2::evict_normal")
    d.pointer(d.operands(1)[0])
    return no_effect


DECODERS: dict[str, Callable[[Decoder], Step]] = {
    "ld": _ld,
    "st": _st,
    "ldmatrix": _ldmatrix,
    "stmatrix": _stmatrix,
    "movmatrix": _movmatrix,
    "prefetch": _prefetch,
}
