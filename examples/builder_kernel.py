"""A workload on tmabench's PTX builder: `x * factor`, through a ring of TMA loads and stores.

tmabench tune examples/builder_kernel.py:scale rows=8192 columns=8192
"""

import functools

import torch

import tmabench
from tmabench.hopper import Element, MapFormat, MapPlan, sizes
from tmabench.ptx import BARRIER_BYTES, Builder, Float

THREADS = 128
WIDTH = 128  # Of a tile, in fp32 values.
CHUNK_BYTES = 16  # What a thread handles at once.


@functools.cache  # Building takes milliseconds, and the function is called for every launch.
def scale_kernel(height, stages):
    k = Builder("scale", f"scale height={height} stages={stages}")
    format = MapFormat(Element.FLOAT32, box=(WIDTH, height))
    source, target = (k.tensor_map(name, MapPlan.over(name, (1, 0), format)) for name in ("x", "out"))
    columns = sizes.ceil_div(sizes.size("x", 1), WIDTH)
    count = columns * sizes.ceil_div(sizes.size("x", 0), height)
    across, tiles = k.integer("across", columns), k.integer("tiles", count)
    factor = k.load_global(Float, k.pointer("factor"))
    ring, staging = k.shared("ring", stages * format.box_bytes, 128), k.shared("staging", format.box_bytes, 128)
    full = k.mbarriers("full barriers", stages)
    thread, blocks = k.thread_index(), k.block_count()
    leader = thread.equals(0)

    def corner(tile):
        row, column = divmod(tile, across)
        return column * WIDTH, row * height

    def load(tile, slot):
        with k.when(tile < tiles):
            k.expect_bytes(full.at(slot, BARRIER_BYTES), format.box_bytes)
            k.tma_load(ring.at(slot, format.box_bytes), source, corner(tile), full.at(slot, BARRIER_BYTES))

    with k.when(leader, uniform=False):
        for slot in range(stages):
            k.mbarrier_init(full.at(slot, BARRIER_BYTES), 1)
            load(k.block_index() + blocks * slot, slot)
    k.sync_block()

    step = k.variable("step", 0)
    for tile in k.range("tile", k.block_index(), tiles, blocks):
        lap, slot = divmod(step, stages)
        k.wait(full.at(slot, BARRIER_BYTES), lap & 1)
        with k.when(leader, uniform=False):
            k.wait_stores(pending=0)  # The last store must have read the staging buffer before anyone refills it.
        k.sync_block()
        loaded, scaled = ring.at(slot, format.box_bytes).at(thread, CHUNK_BYTES), staging.at(thread, CHUNK_BYTES)
        for offset in range(0, format.box_bytes, THREADS * CHUNK_BYTES):
            values = [Float(k) for _ in range(4)]
            k.load_shared(values, loaded.at(offset))
            k.store_shared(scaled.at(offset), [value * factor for value in values])
        k.fence_proxy()  # Without this, TMA may not see those stores. Remove it, and the emulator says so.
        k.sync_block()
        with k.when(leader, uniform=False):
            k.tma_store(target, corner(tile), staging)
            k.commit_stores()
            load(tile + blocks * stages, slot)
        step.increment(1)
    with k.when(leader, uniform=False):
        k.wait_stores(pending=0)
    return k.finish(THREADS, sizes.minimum(count, sizes.RESIDENT_CLUSTERS))


@tmabench.workload(
    inputs=lambda rows, columns: (torch.randn(rows, columns), torch.tensor([1.5])),
    reference=lambda x, factor: x * factor,
    knobs={"height": [8, 16, 32, 64], "stages": [2, 3, 4]},
    small={"rows": 1000, "columns": 260},  # Ragged, and with enough tiles for each block to go round its ring.
)
def scale(x, factor, height=32, stages=3):
    out = torch.empty_like(x)
    tmabench.launch(scale_kernel(height, stages), x=x, factor=factor, out=out)
    return out
