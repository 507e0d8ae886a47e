"""The epilogue: scale, add the bias, round, and store through stmatrix and TMA.

Each warp stores its own 16 rows of each accumulator from a buffer of its own, so no warp waits for another.
"""

import math
from dataclasses import dataclass

from tmabench.hopper import Element, MapFormat
from tmabench.kernels.pipeline.geometry import WARP_ROWS, Geometry
from tmabench.kernels.pipeline.scheduler import Tile
from tmabench.ptx import (
    WGMMA_M,
    Accumulator,
    Builder,
    Float,
    GlobalPointer,
    Half,
    Int,
    MapParam,
    SharedPointer,
)

_PIECE_COLUMNS = 16  # What one stmatrix.x4 writes of a warp's rows.


@dataclass(frozen=True)
class Bias:
    values: GlobalPointer
    length: Int


@dataclass(frozen=True)
class Output:
    """The result, as a map over (n, m) and any batch, and what is fused into it."""

    map: MapParam
    bias: Bias | None = None
    scales: tuple[GlobalPointer, ...] = ()


def output_format(geometry: Geometry, rank: int = 2) -> MapFormat:
    layout = geometry.store_layout
    element = Element.FLOAT16 if geometry.output_type == "f16" else Element.BFLOAT16
    return MapFormat(element, (layout.row_bytes // 2, layout.rows, *[1] * (rank - 2)), layout.swizzle_bytes)


class Epilogue:
    def __init__(
        self, k: Builder, geometry: Geometry, output: Output, staging: SharedPointer, warp: Int, lane: Int
    ) -> None:
        self._k, self._geometry, self._output, self._lane = k, geometry, output, lane
        self._swapped = geometry.config.swap_ab
        # Pairs of neighbouring columns, rounded: the registers that stmatrix takes.
        self.pairs = [[Int(k, "rounded") for _ in range(geometry.columns // 4)] for _ in range(geometry.row_blocks)]
        group_top = warp // 4 % geometry.groups_per_tile * (geometry.row_blocks * WGMMA_M)
        self._top = (group_top + warp % 4 * WARP_ROWS).named("warp_row")
        self._buffer = staging.at(warp // geometry.config.split_k, geometry.warp_staging_bytes)

    def round(self, total: list[Accumulator], tile: Tile) -> None:
        """Fills `pairs`, after which the accumulators are free."""
        k = self._k
        k.comment("Epilogue.")
        factors = [k.load_global(Float, pointer) for pointer in self._output.scales]
        scale = math.prod(factors[1:], start=factors[0]) if factors else None
        biases = self._biases(self._output.bias, tile) if self._output.bias else None
        for block, (values, pairs) in enumerate(zip(total, self.pairs, strict=True)):
            if scale is not None:
                values = [value * scale for value in values]
            if biases:
                values = [value + bias for value, bias in zip(values, biases[block], strict=True)]
            for i, pair in enumerate(pairs):
                k.pack(pair, values[2 * i], values[2 * i + 1], self._geometry.output_type)

    def store(self, tile: Tile) -> None:
        for round in range(self._geometry.rounds):
            self.store_round(tile, round)

    def store_round(self, tile: Tile, round: int) -> None:
        """As many boxes as the warp's buffer holds, under one fence."""
        k, geometry = self._k, self._geometry
        width, layout = geometry.store_columns, geometry.store_layout
        boxes = [(block, left) for block in range(geometry.row_blocks) for left in range(0, geometry.columns, width)]
        placed = list(enumerate(boxes[round * geometry.staged_boxes :][: geometry.staged_boxes]))
        pieces = self._piece_rows()
        k.wait_stores(pending=0)  # An earlier store may still be reading the buffer.
        k.sync_warp()
        for place, (block, left) in placed:
            pairs = self.pairs[block][left // 4 : (left + width) // 4]
            for i, rows in enumerate(pieces):
                values = pairs[4 * i : 4 * i + 4]
                k.stmatrix(rows.at(place, layout.size_bytes), values, len(values), transpose=self._swapped)
        k.fence_proxy()
        k.sync_warp()
        with k.one_lane():
            for place, (block, left) in placed:
                row = self._top + block * WGMMA_M
                corner = (tile.n + row, tile.m + left) if self._swapped else (tile.n + left, tile.m + row)
                source = self._buffer.at(place, layout.size_bytes)
                k.tma_store(self._output.map, corner + tile.batch, source, geometry.config.hint_out)
            k.commit_stores()

    def drain(self) -> None:
        """Shared memory must outlive the stores that read it."""
        self._k.wait_stores(pending=0)

    def _piece_rows(self) -> list[SharedPointer]:
        """For each stmatrix of a box, the row that this lane points at."""
        layout, lane = self._geometry.store_layout, self._lane
        pieces = range(0, self._geometry.store_columns, _PIECE_COLUMNS)
        if not self._swapped:
            return [layout.unit(self._buffer, lane % 16, lane // 16 + left // 8) for left in pieces]
        first = layout.unit(self._buffer, (lane % 8 + lane // 16 * 8) % layout.rows, lane // 8 % 2)
        return [first.at(layout.offset(left, 0)) for left in pieces]

    def _biases(self, bias: Bias, tile: Tile) -> list[list[Float]]:
        """One for each accumulator value. Past the edge they repeat the last, and are never stored."""
        k, geometry, type = self._k, self._geometry, self._geometry.output_type
        eights = geometry.columns // 8
        if self._swapped:
            row, last = tile.n + self._top + self._lane // 4, bias.length - 1
            rows = [[row + (block * WGMMA_M + half) for half in (0, 8)] for block in range(geometry.row_blocks)]
            halves = [[k.load_global(Half, bias.values.at(r.minimum(last), 2)) for r in both] for both in rows]
            wide = [(k.widen(upper, type), k.widen(lower, type)) for upper, lower in halves]
            return [[upper, upper, lower, lower] * eights for upper, lower in wide]
        column, last = tile.n + self._lane % 4 * 2, bias.length - 2
        pairs = [k.load_global(Int, bias.values.at((column + 8 * i).minimum(last), 2)) for i in range(eights)]
        return [[value for pair in pairs for value in k.unpack(pair, type) * 2]] * geometry.row_blocks
