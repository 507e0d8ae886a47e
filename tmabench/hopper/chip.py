"""What differs between Hopper GPUs: the figures that rooflines and estimates rest on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Chip:
    name: str
    sms: int
    l2_bytes: int
    dram_bytes_per_s: float
    tensor_clock_hz: float = 1.83e9  # The clock at which NVIDIA quotes the tensor cores' peak.

    def peak_flops(self, element_bytes: int) -> float:
        """Dense tensor-core operations a second: 4096 a clock in each SM on 16-bit inputs, and twice that on 8-bit."""
        return self.sms * self.tensor_clock_hz * 8192 / element_bytes

    def floor_ms(self, work: "Work") -> float:
        """The roofline: the least time that this work can take, with its tensors in DRAM."""
        return 1e3 * max(work.flops / self.peak_flops(work.element_bytes), work.bytes / self.dram_bytes_per_s)


@dataclass(frozen=True)
class Work:
    """What a problem needs of any kernel: each input read once, and each output written once."""

    bytes: int
    flops: int = 0
    element_bytes: int = 2  # Of the tensor cores' inputs.


H100_SXM = Chip("H100 SXM", sms=132, l2_bytes=50 << 20, dram_bytes_per_s=3.35e12)
