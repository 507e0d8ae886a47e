"""The model: a time for a variant, from what it asks of the chip. Its figures are estimates, never measurements."""

from tmabench.hopper import Chip
from tmabench.kernels import Variant

PROTOCOL = "model-1"


def estimate_ms(variant: Variant, chip: Chip) -> float:
    demand = variant.case.workload.demand(variant.case.problem, variant.config, chip)
    step = max(demand.step_clocks, demand.stage_bytes / 60, 1500 / (demand.stages - 1))
    sm_s = (demand.tiles * (demand.steps * step + demand.tile_clocks) + demand.tail_clocks) / 1.6e9
    return 1e3 * (3e-6 + max(sm_s, demand.dram_bytes / (0.9 * chip.dram_bytes_per_s)))
