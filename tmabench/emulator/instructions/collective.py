"""Instructions that exchange values among the lanes of a warp."""

from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from tmabench.emulator.decoder import Decoder, Step
from tmabench.emulator.lanes import (
    EVERY_LANE,
    LANE_IDS,
    PLANES,
    Array,
    Lanes,
    bits_of,
    lanes_of,
    poison_flags,
    poison_of,
)

if TYPE_CHECKING:
    from tmabench.emulator.warp import Warp

_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


@lru_cache(maxsize=1024)
def _shuffle_sources(mode: str, b_bytes: bytes, c_bytes: bytes) -> tuple[Array, Array]:
    """The lane that each lane reads, and whether that was in range."""
    b, c = np.frombuffer(b_bytes, np.int32) & 31, np.frombuffer(c_bytes, np.int32)
    segment = c >> 8 & 31
    bound = LANE_IDS & segment | c & 31 & ~segment
    source = {"up": LANE_IDS - b, "down": LANE_IDS + b, "bfly": LANE_IDS ^ b, "idx": LANE_IDS & segment | b & ~segment}
    inside = source[mode] >= bound if mode == "up" else source[mode] <= bound
    return np.where(inside, source[mode], LANE_IDS), inside


def _shfl(d: Decoder) -> Step:
    d.need("sync")
    mode, type = d.need("up", "down", "bfly", "idx"), d.need("b32")
    targets, *operands, members = d.operands(5)
    name, _, flag = d.word(targets).partition("|")
    target, in_range = d.target(name.strip(), type), d.target(flag.strip(), "pred") if flag else None
    value, b, c = (d.source(operand, type) for operand in operands)
    d.converge(members)

    def step(warp: "Warp", lanes: Lanes) -> None:
        sources, inside = _shuffle_sources(mode, warp.defined(b, lanes, "a lane").tobytes(), warp.read(c).tobytes())
        poison = warp.poison[value.row] | (EVERY_LANE & ~lanes.bits) * PLANES[4]  # An idle lane gives no value.
        warp.write(target, lanes, warp.read(value)[sources], poison and poison_of(poison_flags(poison, 4)[sources]))
        if in_range:
            warp.write(in_range, lanes, inside)

    return step


def _teams(lanes: Lanes, masks: Array) -> list[Lanes]:
    """The groups into which member masks split the lanes."""
    return [lanes_of(mask & lanes.bits) for mask in set(masks[lanes.index].tolist()) if mask & lanes.bits]


def _redux(d: Decoder) -> Step:
    d.need("sync")
    reduction, type = _REDUCTIONS[d.need(*_REDUCTIONS)], d.need("u32", "s32", "b32")
    operands = d.operands(3)
    target, value, members = d.target(operands[0], type), d.source(operands[1], type), d.converge(operands[2])

    def step(warp: "Warp", lanes: Lanes) -> None:
        for team in _teams(lanes, warp.read(members)):
            values = warp.read(value)[team.index]
            poison = team.planes if warp.poison[value.row] & team.planes else 0
            warp.write(target, team, reduction.reduce(values, dtype=values.dtype), poison)

    return step


def _vote(d: Decoder) -> Step:
    d.need("sync")
    mode = d.need("all", "any", "uni", "ballot")
    operands = d.operands(3)
    target = d.target(operands[0], d.need("b32" if mode == "ballot" else "pred"))
    (condition, negated), members = d.condition(operands[1]), d.converge(operands[2])

    def step(warp: "Warp", lanes: Lanes) -> None:
        for team in _teams(lanes, warp.read(members)):
            ayes = bits_of(warp.read(condition) ^ negated) & team.bits
            result = {"all": ayes == team.bits, "any": ayes != 0, "uni": ayes in (0, team.bits), "ballot": ayes}[mode]
            warp.write(target, team, np.array(result), team.planes if warp.poison[condition.row] & team.planes else 0)

    return step


def _match(d: Decoder) -> Step:
    d.need("any")
    d.need("sync")
    operands = d.operands(3)
    target, value = d.target(operands[0], "b32"), d.source(operands[1], d.need("b32", "b64"))
    members = d.converge(operands[2])

    def step(warp: "Warp", lanes: Lanes) -> None:
        values = warp.defined(value, lanes, "the value to match")
        equal = ((values[:, None] == values) << LANE_IDS).sum(axis=1)
        warp.write(target, lanes, equal & warp.read(members) & lanes.bits)

    return step


def _elect(d: Decoder) -> Step:
    d.need("sync")
    targets, members = d.operands(2)
    name, _, flag = d.word(targets).partition("|")
    leader, elected = d.target(name.strip(), "u32"), d.target(flag.strip(), "pred")
    d.converge(members)

    def step(warp: "Warp", lanes: Lanes) -> None:
        warp.write(leader, lanes, lanes.ids[0])
        warp.write(elected, lanes, np.equal(LANE_IDS, lanes.ids[0]))

    return step


def _activemask(d: Decoder) -> Step:
    target = d.target(d.operands(1)[0], d.need("b32"))
    return lambda warp, lanes: warp.write(target, lanes, np.array(lanes.bits))


DECODERS: dict[str, Callable[[Decoder], Step]] = {
    "shfl": _shfl,
    "redux": _redux,
    "vote": _vote,
    "match": _match,
    "elect": _elect,
    "activemask": _activemask,
}
