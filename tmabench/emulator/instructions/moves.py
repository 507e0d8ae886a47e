"""Instructions that move bytes between registers, and so move poison byte by byte."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from tmabench.emulator.decoder import Decoder, Step
from tmabench.emulator.instructions.lanewise import lanewise
from tmabench.emulator.lanes import (
    EVERY_LANE,
    LANE_IDS,
    PLANES,
    Array,
    Lanes,
    bits_of,
    poison_flags,
    poison_of,
    spread,
)
from tmabench.emulator.layout import DTYPES, RANK_SHIFT, WINDOWS, Register

if TYPE_CHECKING:
    from tmabench.emulator.warp import Warp

_CLOCKS = ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo")
_CYCLES_A_READ = 500  # Time is not modelled. It only has to pass, so that a spin on the clock ends.


def _mov(d: Decoder) -> Step:
    type = d.need(*DTYPES)
    to, source = d.operands(2)
    d.is_copy = isinstance(source, tuple) or d.is_register(source)
    if isinstance(source, tuple) and len(source) > 1:
        return _pack(d.target(to, type), [d.source(name, _part(d, type, source)) for name in source])
    if isinstance(to, tuple) and len(to) > 1:
        return _unpack([d.target(name, _part(d, type, to)) for name in to], d.source(source, type))
    target = d.target(to, type)
    if source in _CLOCKS:
        return _read_clock(target)
    view, row, _ = d.source(source, type)
    return lambda warp, lanes: warp.write(target, lanes, warp.views[view][row], warp.poison[row])


def _part(d: Decoder, type: str, names: tuple[str, ...]) -> str:
    if type[0] != "b" or len(names) not in (2, 4) or DTYPES[type].itemsize < len(names):
        raise d.unsupported(f"{len(names)} parts don't make a .{type}")
    return f"b{8 * DTYPES[type].itemsize // len(names)}"


def _pack(target: Register, parts: list[Register]) -> Step:
    size = parts[0].size_bytes
    part_type, whole_type = np.dtype(f"u{size}"), np.dtype(f"u{size * len(parts)}")

    def step(warp: "Warp", lanes: Lanes) -> None:
        values, poison = np.empty((32, len(parts)), part_type), 0
        for index, part in enumerate(parts):
            values[:, index] = warp.read(part)
            poison |= (warp.poison[part.row] & EVERY_LANE * PLANES[size]) << 32 * size * index
        warp.write(target, lanes, values.view(whole_type)[:, 0], poison)

    return step


def _unpack(parts: list[Register], source: Register) -> Step:
    size = source.size_bytes // len(parts)
    part_type = np.dtype(f"u{size}")

    def step(warp: "Warp", lanes: Lanes) -> None:
        values, poison = warp.read(source).copy().view(part_type), warp.poison[source.row]
        for index, part in enumerate(parts):
            own = poison >> 32 * size * index & EVERY_LANE * PLANES[size]
            warp.write(part, lanes, values[index :: len(parts)], own)

    return step


def _read_clock(target: Register) -> Step:
    def step(warp: "Warp", lanes: Lanes) -> None:
        warp.cycles += _CYCLES_A_READ
        warp.write(target, lanes, np.full(32, warp.cycles, np.uint64))

    return step


def _selp(d: Decoder) -> Step:
    type = d.need(*DTYPES)
    operands = d.operands(4)
    target, a, b = d.target(operands[0], type), d.source(operands[1], type), d.source(operands[2], type)
    condition = d.source(operands[3], "pred")

    def step(warp: "Warp", lanes: Lanes) -> None:
        choice, poison = warp.read(condition), warp.poison
        result = poison[a.row] | poison[b.row] | poison[condition.row]
        if result:
            first = bits_of(choice) * PLANES[8]
            result = poison[a.row] & first | poison[b.row] & ~first | spread(poison[condition.row], target.size_bytes)
        warp.write(target, lanes, np.where(choice, warp.read(a), warp.read(b)), result)

    return step


def _prmt(d: Decoder) -> Step:
    operands = d.operands(4)
    target = d.target(operands[0], d.need("b32"))
    a, b, selector = (d.source(operand, "b32") for operand in operands[1:])
    shifts, rows = np.arange(0, 16, 4, dtype=np.uint32), LANE_IDS[:, None]

    def step(warp: "Warp", lanes: Lanes) -> None:
        nibbles = warp.read(selector)[:, None] >> shifts
        pool = np.empty((32, 2), np.uint32)
        pool[:, 0], pool[:, 1] = warp.read(a), warp.read(b)
        picked = pool.view(np.int8)[rows, nibbles & 7]
        picked = np.where(nibbles & 8, picked >> 7, picked)
        poison = warp.poison[a.row] | warp.poison[b.row] | warp.poison[selector.row]
        if poison:
            flags = np.hstack([poison_flags(warp.poison[source.row], 4) for source in (a, b)])
            poison = poison_of(flags[rows, nibbles & 7]) | spread(warp.poison[selector.row], 4)
        warp.write(target, lanes, picked.view(np.uint32)[:, 0], poison)

    return step


def _cvta(d: Decoder) -> Step:
    inward = d.flag("to")
    space = d.need(*WINDOWS, "const", "shared::cta", "shared::cluster", "param::entry").split("::")[0]
    window = np.uint64(WINDOWS.get(space, 0))
    return lanewise(d, lambda address: address - window if inward else address + window, d.need("u64"), "u64")


def _mapa(d: Decoder) -> Step:
    d.take("shared::cluster")
    type = d.need("u32", "u64")

    def remap(address: Array, rank: Array) -> Array:
        moved: Array = address & ~address.dtype.type(0xFF << RANK_SHIFT) | rank << RANK_SHIFT
        return moved

    return lanewise(d, remap, type, type, "u32")


def _createpolicy(d: Decoder) -> Step:
    """A cache policy never changes a result, so its bits don't matter here."""
    d.need("fractional")
    d.need("L2::evict_first", "L2::evict_last", "L2::evict_normal", "L2::evict_unchanged")
    d.take("L2::evict_first", "L2::evict_unchanged")
    target = d.target(d.operands(1, 2)[0], d.need("b64"))
    return lambda warp, lanes: warp.write(target, lanes, 0)


DECODERS: dict[str, Callable[[Decoder], Step]] = {
    "mov": _mov,
    "selp": _selp,
    "prmt": _prmt,
    "cvta": _cvta,
    "mapa": _mapa,
    "createpolicy": _createpolicy,
}
