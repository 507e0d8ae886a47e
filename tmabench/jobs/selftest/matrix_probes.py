"""Probes of the instructions that move matrices through shared memory: ldmatrix, stmatrix, and wgmma's descriptors."""

import functools
import itertools
import random
import struct
from collections.abc import Iterator, Sequence

from tmabench.hopper import Kernel
from tmabench.hopper.limits import WARP, WARPGROUP
from tmabench.hopper.tensormap import SWIZZLES
from tmabench.jobs.selftest.image import IMAGE, shared_image
from tmabench.jobs.selftest.raw import Buffer, Probe
from tmabench.kernels import DType
from tmabench.ptx import WGMMA_M, Builder, Float, GlobalPointer, Int, Major, OperandTile, TileLayout

_REGISTERS = "registers"  # The buffer that holds each thread's registers, one thread's after another's.
_ROWS_BYTES = 1024
_EXTENT = 128  # Of a wgmma's tiles, along M or N and along K: at least two panels at every swizzle.
_TILE_BYTES = _EXTENT * _EXTENT * 2


def _places(k: Builder, count: int) -> list[GlobalPointer]:
    registers, first = k.pointer(_REGISTERS), k.thread_index() * count
    return [registers.at(first + index, 4) for index in range(count)]


def _dump(k: Builder, values: Sequence[Int | Float]) -> None:
    for place, value in zip(_places(k, len(values)), values, strict=True):
        k.store_global(place, value)


def _move_kernel(instruction: str, count: int, transpose: bool) -> Kernel:
    k = Builder(f"probe_{instruction}")
    with shared_image(k, _ROWS_BYTES, WARP) as image:
        rows = image.at((k.lane_index() * 11 + 5) % (_ROWS_BYTES // 16), 16)  # Scattered, and all different.
        if instruction == "stmatrix":
            k.stmatrix(rows, [k.load_global(Int, place) for place in _places(k, count)], count, transpose)
        else:
            values = [Int(k, "value") for _ in range(count)]
            k.ldmatrix(values, rows, count, transpose)
            _dump(k, values)
    return k.finish(WARP, 1)


def _wgmma_kernel(major: Major, swizzle_bytes: int) -> Kernel:
    """The lower half of one tile times the whole of another, over every other step of K."""
    k = Builder("probe_wgmma")
    layout = TileLayout(_EXTENT, 2 * _EXTENT, swizzle_bytes)
    with shared_image(k, 2 * _TILE_BYTES, WARPGROUP) as image:
        a, b = (OperandTile.at(image.at(place, _TILE_BYTES), layout, major) for place in range(2))
        total = k.accumulator("sum", _EXTENT)
        k.wgmma_fence()
        for step in range(1, _EXTENT // 16, 2):
            k.wgmma(total, a.part(WGMMA_M, WGMMA_M, step), b.part(0, _EXTENT, step), "f16", add=step > 1)
        k.wgmma_commit()
        k.wgmma_wait(0)
        _dump(k, total)
    return k.finish(WARPGROUP, 1)


def matrix_probes() -> Iterator[Probe]:
    for instruction, count, transpose in itertools.product(("ldmatrix", "stmatrix"), (1, 2, 4), (False, True)):
        buffers = {
            IMAGE: Buffer.random(DType.UINT8, (_ROWS_BYTES,)),
            _REGISTERS: Buffer.random(DType.INT32, (WARP, count), 1),
        }
        name = f"{instruction}.x{count}{'.trans' if transpose else ''}"
        yield Probe(name, functools.partial(_move_kernel, instruction, count, transpose), buffers)

    # Small positive integers: every sum is exact in any order, and none is a zero, whose sign could differ.
    values = random.Random(0).choices(range(1, 33), k=_TILE_BYTES)
    buffers = {
        IMAGE: Buffer(DType.FP16, (len(values),), struct.pack(f"<{len(values)}e", *values)),
        _REGISTERS: Buffer.random(DType.INT32, (WARPGROUP, _EXTENT // 2)),
    }
    for major, swizzle in itertools.product(Major, SWIZZLES):
        name = f"matrix descriptor, {major.name}-major, swizzle {swizzle or 'none'}"
        yield Probe(name, functools.partial(_wgmma_kernel, major, swizzle), buffers)
