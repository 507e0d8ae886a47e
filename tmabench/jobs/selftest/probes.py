"""Raw probes: a tiny kernel for an instruction form, whose bytes on the GPU must be the emulator's.

To add one, write its kernel here and list a `Probe` of it in `PROBES`.
"""

import functools
from collections.abc import Iterator

from tmabench.devices import GpuDevice
from tmabench.hopper import Element, Kernel, MapFormat, MapPlan
from tmabench.hopper.limits import WARP
from tmabench.hopper.tensormap import SWIZZLES
from tmabench.jobs.selftest import raw
from tmabench.jobs.selftest.checks import Check, Scope
from tmabench.jobs.selftest.raw import Buffer, Probe
from tmabench.kernels import DType
from tmabench.ptx import Builder

_BOX_ROWS = 16


def _tma_load(row_bytes: int, swizzle_bytes: int) -> Kernel:
    """Loads a box that hangs over the tensor's last row. A store with no swizzle then shows shared memory as it is."""
    k = Builder("probe_tma_load")
    box = (row_bytes, _BOX_ROWS)
    source = k.tensor_map("a", MapPlan.over("a", (1, 0), MapFormat(Element.UINT8, box, swizzle_bytes)))
    image = k.tensor_map("out", MapPlan.over("out", (1, 0), MapFormat(Element.UINT8, box)))
    tile = k.shared("tile", source.format.box_bytes, alignment=1024)
    full = k.mbarriers("full", 1)
    with k.one_lane():
        k.mbarrier_init(full, 1)
        k.fence_proxy()
        k.expect_bytes(full, source.format.box_bytes)
        k.tma_load(tile, source, (48, 11), full)
        k.wait(full, 0)
        k.tma_store(image, (0, 0), tile)
        k.commit_stores()
        k.wait_stores(0, written=True)
    return k.finish(WARP, 1)


def tma_load_probe(swizzle_bytes: int) -> Probe:
    row_bytes = swizzle_bytes or 48
    buffers = {"a": Buffer.random(DType.UINT8, (24, 256)), "out": Buffer.random(DType.UINT8, (_BOX_ROWS, row_bytes), 1)}
    kernel = functools.partial(_tma_load, row_bytes, swizzle_bytes)
    return Probe(f"TMA load, swizzle {swizzle_bytes or 'none'}", kernel, buffers)


PROBES: list[Probe] = [*map(tma_load_probe, SWIZZLES)]


def probes(device: GpuDevice, scope: Scope) -> Iterator[Check]:
    yield from [raw.start(device, probe) for probe in PROBES]
