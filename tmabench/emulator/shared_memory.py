"""A block's shared memory: its bytes, which of them are undefined, and its banks."""

from collections import Counter
from functools import lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tmabench.emulator.clocks import Access, Clock
from tmabench.emulator.lanes import Array, lanes_of
from tmabench.emulator.layout import RANK_SHIFT
from tmabench.emulator.shadow import Shadow
from tmabench.hopper.limits import SHARED_BYTES_RESERVED, round_up

if TYPE_CHECKING:
    from tmabench.emulator.block import Block
    from tmabench.emulator.warp import Warp

CHUNK = 16  # Swizzles, TMA and wgmma all move shared memory in pieces of this many bytes.


class Footprint(NamedTuple):
    """The part of a warp's access that falls in one block."""

    rank: int
    chosen: Array | slice  # Which of the access's addresses.
    units: Array  # Offsets, divided by the access's size.
    low: int
    high: int
    misaligned: int | None  # An offset that is not a multiple of the size.
    conflicts: int


@lru_cache(maxsize=16384)
def footprints(addresses: bytes, size: int, lanes: int) -> tuple[Footprint, ...]:
    """Splits an access by block. Loops repeat their addresses, so this is worked out once for each."""
    values = np.frombuffer(addresses, np.int64)
    ranks, result = values >> RANK_SHIFT, []
    distinct = sorted(set(ranks.tolist()))
    for rank in distinct:
        chosen = slice(None) if len(distinct) == 1 else np.flatnonzero(ranks == rank)
        offsets = values[chosen] % (1 << RANK_SHIFT)
        listed = offsets.tolist()
        misaligned = next((offset for offset in listed if offset % size), None)
        conflicts = _conflicts(listed, lanes_of(lanes).index[chosen].tolist(), size)
        result.append(Footprint(rank, chosen, offsets // size, min(listed), max(listed) + size, misaligned, conflicts))
    return tuple(result)


def _conflicts(offsets: list[int], lanes: list[int], size: int) -> int:
    """A wavefront serves the lanes that could fill 128 bytes, and one word from each of the 32 banks."""
    width = max(size, 4)
    group = 128 // width
    words = {(lane // group, offset // width) for lane, offset in zip(lanes, offsets, strict=True)}
    banks = Counter([(phase, word % group) for phase, word in words])
    wavefronts = {phase: count for (phase, _), count in reversed(banks.most_common())}
    return sum(wavefronts.values()) - len(wavefronts)


def swizzled(offsets: Array, width_bytes: int) -> Array:
    """The chunks at which these unswizzled offsets really lie: bits 7 and up of an address flip bits 4 and up."""
    chunks: Array = offsets // CHUNK
    return chunks ^ (chunks >> 3) % (width_bytes // CHUNK) if width_bytes else chunks


class SharedMemory:
    def __init__(self, block: "Block") -> None:
        self.block = block
        machine = block.machine
        self.dynamic_start = machine.program.layout.ends["shared"]
        self.end = self.dynamic_start + machine.kernel.shared_bytes
        size = round_up(self.end, 128)
        self.data = np.full(size, 0xFF, np.uint8)  # NaN, in every floating type.
        self.undefined = np.full(size, machine.hazards)
        self.shadow = Shadow(self, size) if machine.hazards else None
        self._barrier_span = (size, 0)

    def describe(self, offset: int) -> str:
        offset -= self.dynamic_start
        for buffer in self.block.machine.kernel.buffers:
            if 0 <= offset - buffer.offset_bytes < buffer.size_bytes:
                return f"`{buffer.name}`+{offset - buffer.offset_bytes} in {self.block}"
        return f"shared{offset:+} in {self.block}"

    def check_span(self, warp: "Warp", offset: int, size_bytes: int, *, alignment: int) -> None:
        if offset < SHARED_BYTES_RESERVED or offset + size_bytes > self.end:
            start = offset - self.dynamic_start
            raise warp.fault(
                "out-of-bounds",
                f"reaches bytes {start} to {start + size_bytes - 1} of the dynamic shared memory of {self.block}, "
                f"which has {self.end - self.dynamic_start}",
            )
        if offset % alignment:
            raise warp.fault(
                "misaligned",
                f"addresses {self.describe(offset)}, {offset % alignment} bytes past a multiple of {alignment}",
            )

    def check(self, warp: "Warp", footprint: Footprint, size: int) -> None:
        self.check_span(warp, footprint.low, footprint.high - footprint.low, alignment=size)
        if footprint.misaligned is not None:
            self.check_span(warp, footprint.misaligned, size, alignment=size)

    def holds_barrier(self, offset: int) -> None:
        self._barrier_span = (min(self._barrier_span[0], offset), max(self._barrier_span[1], offset + 8))

    def record(self, access: Access, clock: Clock, units: Array, size: int, values: Array | None = None) -> None:
        """Checks an access for hazards. An asynchronous one is recorded when it is issued, and carried out later."""
        if not self.shadow:
            return
        if access.warp.block is not self.block:
            access.remote = True
            self.block.visit(access, clock)
        unchanged = None if values is None else partial(self._unchanged, units, values)
        self.shadow.record(access, clock, units, size, unchanged)
        if access.writes and self.block.mbarriers:
            self._end_barriers(access, clock, units, size)

    def _unchanged(self, units: Array, values: Array) -> Array:
        """Flags the bytes that a store leaves as they are. Where lanes share an address, only the last one counts."""
        before = self.data.reshape(-1, values.shape[1])
        after = before.copy()
        after[units] = values
        flags: Array = after[units] == before[units]
        return flags

    def _end_barriers(self, access: Access, clock: Clock, units: Array, size: int) -> None:
        low, high = self._barrier_span
        for unit in units[(units >= low // size) & (units < -(-high // size))].tolist():
            for offset in range(unit * size // 8 * 8, (unit + 1) * size, 8):
                barrier = self.block.mbarriers.get(offset)
                if barrier and not barrier.ended_by:
                    barrier.end(access, clock)

    def load(self, units: Array, size: int, reader: Access) -> tuple[Array, Array | None]:
        """Bytes by unit, and flags for the undefined ones if there are any."""
        values = self.data.reshape(-1, size).take(units, axis=0)
        undefined = self.undefined.reshape(-1, size).take(units, axis=0)
        if not np.count_nonzero(undefined):
            return values, None
        if not reader.warp.block.first_undefined_read:
            first = int(units[undefined.any(axis=-1)][0]) * size
            reader.warp.block.first_undefined_read = f"of {self.describe(first)}, in {reader}"
        return values, undefined

    def store(self, units: Array, size: int, values: Array, undefined: Array | None = None) -> None:
        self.data.reshape(-1, size)[units] = values
        self.undefined.reshape(-1, size)[units] = False if undefined is None else undefined
