"""Which tiles a block takes, in what order, and which part of K."""

from collections.abc import Iterator
from dataclasses import dataclass

from tmabench.hopper import sizes
from tmabench.hopper.sizes import Size
from tmabench.kernels.pipeline.geometry import Geometry
from tmabench.ptx import Builder, Int, IntLike


@dataclass(frozen=True)
class Extents:
    """A product's sizes. `steps` is K in stages, and `batch` is None for a lone matrix."""

    m: Size
    n: Size
    steps: Size
    batch: Size | None = None


@dataclass(frozen=True)
class Tile:
    """Where a block's tile starts. It may lie wholly outside the result, in a cluster at the edge."""

    m: Int
    n: Int
    batch: tuple[Int, ...]  # The outermost coordinate, if there is one.


class Scheduler:
    """Clusters take tiles in turn. A block's rank is (part of K, place along n, place along m), the last fastest."""

    def __init__(self, k: Builder, geometry: Geometry, extents: Extents) -> None:
        self._k, self._geometry = k, geometry
        config, (along_m, along_n) = geometry.config, geometry.multicast
        down = sizes.ceil_div(extents.m, config.block_m * along_m)
        across = sizes.ceil_div(extents.n, config.block_n * along_n)
        count = down * across * (extents.batch or 1)
        # A split tile's exchange buffer is used once, so those clusters take one tile each, and the chip queues them.
        clusters = count if config.split_k > 1 else sizes.minimum(count, sizes.RESIDENT_CLUSTERS)
        self.blocks: Size = clusters * geometry.cluster_size

        self._across = k.integer("tiles_across", across)
        self._matrix_tiles = None if extents.batch is None else k.divisor("matrix_tiles", down * across)
        self._band_tiles = k.divisor("band_tiles", across * config.raster)
        last_band = (down + -1) // config.raster
        self._last_band = k.integer("last_band", last_band)
        self._last_height = k.divisor("last_band_height", down + last_band * -config.raster)
        self.count = k.integer("tiles", count)
        # Every part is as long as the longest. Past the end of K, loads bring zeros.
        self.steps = k.integer("steps", sizes.ceil_div(extents.steps, config.split_k))
        self.first = (k.block_index() // geometry.cluster_size).named("first_tile")
        self.stride = (k.block_count() // geometry.cluster_size).named("clusters")
        self.rank: IntLike = k.cluster_rank() if geometry.cluster_size > 1 else 0
        self.place_m = self.rank % along_m if along_m > 1 else 0
        self.place_n = self.rank // along_m % along_n if along_n > 1 else 0
        self.part = self.rank // geometry.peers if config.split_k > 1 else 0
        self.first_step = self.steps * self.part if config.split_k > 1 else 0

    def indices(self, turn: IntLike = 0, takers: int = 1) -> Iterator[Int]:
        """This block's tiles or, of `takers` who alternate, those of the one whose `turn` it is."""
        return self._k.range("tile", self.first + self.stride * turn, self.count, self.stride * takers)

    def tile(self, index: Int) -> Tile:
        """Down a band, then across it, and back across the next, so that its first tiles find B still in L2."""
        config, (along_m, along_n) = self._geometry.config, self._geometry.multicast
        batch: tuple[Int, ...] = ()
        if self._matrix_tiles is not None:
            matrix, index = divmod(index, self._matrix_tiles)
            batch = (matrix,)
        band, index = divmod(index, self._band_tiles)
        is_last = band.equals(self._last_band)
        column, row = map(is_last.select, divmod(index, self._last_height), divmod(index, config.raster))
        column = (band & 1).equals(0).select(column, self._across - 1 - column)
        m = ((band * config.raster + row) * along_m + self.place_m) * config.block_m
        n = (column * along_n + self.place_n) * config.block_n
        return Tile(m.named("tile_m"), n.named("tile_n"), batch)
