"""What a matrix-multiply pipeline asks of the chip, for the model."""

from tmabench.hopper import Chip
from tmabench.hopper.limits import ceil_div
from tmabench.kernels.pipeline.geometry import Geometry
from tmabench.kernels.workload import Demand
from tmabench.ptx import WGMMA_K_BYTES, WGMMA_M

MODELLED = frozenset(
    {"block_m", "block_n", "block_k", "consumers", "stages", "swizzle", "cluster", "schedule", "epilogue"}
    | {"raster", "split_k", "swap_ab", "a_from", "early_start"}
)


def matmul_demand(geometry: Geometry, m: int, n: int, k: int, batch: int, chip: Chip) -> Demand:
    config, (along_m, along_n) = geometry.config, geometry.multicast
    down, across = ceil_div(m, config.block_m * along_m), ceil_div(n, config.block_n * along_n)
    blocks = down * across * batch * geometry.cluster_size
    steps = ceil_div(ceil_div(k, config.block_k), config.split_k)
    wgmmas = geometry.rows // WGMMA_M * geometry.k_steps
    size = geometry.dtype.size_bytes
    return Demand(
        blocks=min(blocks, chip.sms),
        tiles=ceil_div(blocks, chip.sms),
        steps=steps,
        stages=config.stages,
        stage_bytes=geometry.stage_bytes,
        stage_boxes=geometry.a_layout.panels + geometry.b_layout.panels,
        row_bytes=geometry.a_layout.panel_row_bytes,
        l2_bytes=blocks * steps * (geometry.a_layout.size_bytes // along_n + geometry.b_layout.size_bytes // along_m),
        dram_bytes=batch * ((m + n) * k * size + 2 * m * n),
        step_clocks=wgmmas * max(geometry.columns / 2, (WGMMA_M + geometry.columns) * WGMMA_K_BYTES / 128),
    )
