"""Where a search of a matrix-multiply pipeline starts, and the small problem on which a variant is checked."""

from collections.abc import Callable, Iterator, Mapping

from tmabench.hopper.limits import ceil_div
from tmabench.kernels.config import Config, Value
from tmabench.kernels.pipeline.geometry import Geometry, MatmulConfig


def matmul_starts(
    geometry_of: Callable[[MatmulConfig], Geometry], m: int, n: int, k: int, batch: int
) -> Iterator[Mapping[str, Value]]:
    block_k = 128 // geometry_of(MatmulConfig()).dtype.size_bytes
    for block_m, block_n in ((128, 256), (128, 128), (128, 64)):
        yield {"block_m": block_m, "block_n": block_n, "block_k": block_k}


def small_extents(config: Config, batched: bool = False) -> tuple[int, int, int]:
    """m, n and the steps of K, for the emulator's four SMs.

    Both edges are ragged, and a cluster's last blocks have no tile there. A block takes several tiles (one, if K is
    split), and its ring wraps twice, at a place that moves from tile to tile.
    """
    along_m, along_n = map(int, str(config.get("cluster", "1x1")).split("x"))
    parts, stages = int(config.get("split_k", 1)), int(config["stages"])
    down, across = {1: (3, 3), 2: (3, 2)}.get(along_m * along_n, (2, 2))
    if parts > 1:
        down, across = (2, 2) if along_m * along_n * parts == 2 else (1, 2)
    if batched:
        down = ceil_div(down, 2)
    block_m, block_n = int(config["block_m"]), int(config["block_n"])
    m = (down - 1) * along_m * block_m + block_m * 5 // 8 - 2
    n = (across - 1) * along_n * block_n + block_n // 32 * 16 + 8
    return m, n, stages + 1 if parts == 1 else parts * (2 * stages + 1) - 1
