"""The model: a time for a variant, from what it asks of the chip. Its figures are estimates, never measurements.

It is plain arithmetic, so `benchmarks/model.py` fits the rates by passing arrays through it.
"""

from dataclasses import dataclass

from tmabench.hopper import Chip
from tmabench.kernels.workload import Demand


@dataclass(frozen=True)
class Rates:
    """Fitted on an H100 SXM. Shares are of the chip's quoted figures, and so carry over to other Hopper GPUs."""

    launch_s: float = 2.19e-6  # Between two kernels of a graph, with the first load and the last store.
    clock_share: float = 0.981
    sustained_share: float = 0.99  # Of the tensor cores' peak, at the power limit.
    l2_power_share: float = 0.264  # Of that limit, taken by an L2 that is fully busy.
    dram_share: float = 0.828
    l2_bytes_per_clock: float = 79.1  # For each SM, with all of them loading.
    sm_bytes_per_clock: float = 67.5  # Into one SM.
    latency_clocks: float = 1640.0  # From freeing a slot to seeing it full.
    box_clocks: float = 37.3
    row_clocks: float = 1.1
    step_clocks: float = 18.5  # Of barriers, for each stage.
    epilogue_scale: float = 3.3
    sharpness: float = 8.47  # Limits that are nearly equal cost more than the largest alone. Higher is less so.


FITTED = Rates()


def estimate_s(demand: Demand, chip: Chip, rates: Rates = FITTED) -> float:
    def slowest(*times: float) -> float:
        norm: float = sum(time**rates.sharpness for time in times) ** (1 / rates.sharpness)
        return norm

    clock_hz = chip.tensor_clock_hz * rates.clock_share
    load = slowest(
        demand.stage_bytes / rates.sm_bytes_per_clock,
        demand.stage_boxes * rates.box_clocks + demand.stage_bytes / demand.row_bytes * rates.row_clocks,
    )
    step = slowest(demand.step_clocks + rates.step_clocks, load, (rates.latency_clocks + load) / (demand.stages - 1))
    tensor_clocks = demand.flops / chip.peak_flops(demand.element_bytes) * clock_hz
    l2_clocks = demand.l2_bytes / (chip.sms * rates.l2_bytes_per_clock)
    stream_clocks = slowest(
        demand.tiles * (demand.steps * step + demand.tile_clocks * rates.epilogue_scale),
        tensor_clocks / rates.sustained_share + l2_clocks * rates.l2_power_share,
        l2_clocks,
        demand.dram_bytes / (chip.dram_bytes_per_s * rates.dram_share) * clock_hz,
    )
    return rates.launch_s + (stream_clocks + demand.tail_clocks * rates.epilogue_scale) / clock_hz
