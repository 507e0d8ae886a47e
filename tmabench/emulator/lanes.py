"""Sets of a warp's lanes, and poison: which bytes of a register hold no defined value.

A register's poison is one integer of eight 32-bit planes. Bit `32 * byte + lane` is set if that byte is undefined in
that lane. Nearly always it is 0, so following it costs one `or` an instruction.
"""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

EVERY_LANE = 0xFFFFFFFF
LANE_IDS = np.arange(32)

# Times a set of lanes, `PLANES[n]` poisons the low n bytes of each.
PLANES = tuple(sum(1 << 32 * byte for byte in range(size)) for size in range(9))
UNDEFINED = EVERY_LANE * PLANES[8]


class Lanes:
    """One set of lanes in each form that an instruction may want. Get it from `lanes_of`."""

    __slots__ = ("bits", "ids", "index", "mask", "planes", "whole")

    def __init__(self, bits: int) -> None:
        self.bits = bits
        self.whole = bits == EVERY_LANE
        self.planes = bits * PLANES[8]
        self.mask: Array = (bits >> LANE_IDS) & 1 == 1
        self.index: Array = np.flatnonzero(self.mask)
        self.ids: list[int] = self.index.tolist()


lanes_of = lru_cache(maxsize=4096)(Lanes)


@lru_cache(maxsize=4096)
def _pack(flags: bytes) -> int:
    return int.from_bytes(np.packbits(np.frombuffer(flags, np.uint8), bitorder="little").tobytes(), "little")


def bits_of(flags: Array) -> int:
    """Booleans as an integer, the first in bit 0."""
    return _pack(flags.tobytes())


def poisoned_lanes(poison: int) -> int:
    """The lanes in which any byte is undefined."""
    poison |= poison >> 128
    poison |= poison >> 64
    return (poison | poison >> 32) & EVERY_LANE


def spread(poison: int, size_bytes: int) -> int:
    """The poison of a computed value: one undefined byte of an input spoils all of the result."""
    return poisoned_lanes(poison) * PLANES[size_bytes]


def poison_flags(poison: int, size_bytes: int) -> Array:
    """Poison as booleans, by lane and byte."""
    flags = np.unpackbits(np.frombuffer(poison.to_bytes(32, "little"), np.uint8), bitorder="little")
    return flags.reshape(8, 32)[:size_bytes].T.astype(bool)


def poison_of(flags: Array) -> int:
    """The inverse of `poison_flags`."""
    return bits_of(flags.T)
