"""How the tensor cores see memory and registers: matrix descriptors, fragments, and element types."""

from functools import lru_cache

import ml_dtypes
import numpy as np

from tmabench.emulator.lanes import Array
from tmabench.emulator.layout import DTYPES
from tmabench.emulator.shared_memory import CHUNK, swizzled

ELEMENT_BYTES = {"f16": 2, "bf16": 2, "tf32": 4, "e4m3": 1, "e5m2": 1, "s8": 1, "u8": 1}

_BYTES = np.arange(256, dtype=np.uint8)
_BYTE_VALUES: dict[str, Array] = {
    "e4m3": _BYTES.view(ml_dtypes.float8_e4m3fn).astype(np.float32),
    "e5m2": _BYTES.view(ml_dtypes.float8_e5m2).astype(np.float32),
    "s8": _BYTES.view(np.int8).astype(np.float64),  # Doubles hold every sum exactly.
    "u8": _BYTES.astype(np.float64),
}


def numbers(data: Array, type: str) -> Array:
    """Rows of bytes as rows of numbers."""
    if type in ("f16", "bf16"):
        return data.view(DTYPES[type]).astype(np.float32)
    if type == "tf32":
        return (data.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
    values: Array = _BYTE_VALUES[type].take(data)
    return values


def base_offset(descriptor: int) -> int:
    """It places a swizzle's pattern, so without a swizzle it means nothing."""
    return descriptor >> 49 & 7 if descriptor >> 62 else 0


@lru_cache(maxsize=4096)
def operand_chunks(descriptor: int, rows: int, *, mn_major: bool) -> tuple[Array, int, int]:
    """The chunks of a wgmma operand with `rows` along M or N, and the offsets of its first and past its last byte.

    K-major, they come by row and then K. MN-major, by K and then eight rows at a time.
    """
    start, leading, stride = ((descriptor >> shift & 0x3FFF) * CHUNK for shift in (0, 16, 32))
    width = (0, 128, 64, 32)[descriptor >> 62]
    if mn_major:
        k, byte = np.arange(16)[:, None], np.arange(0, 2 * rows, CHUNK)
        if width:
            offsets = byte % width + byte // width * leading + k % 8 * width + k // 8 * stride
        else:
            offsets = byte // CHUNK * stride + k % 8 * CHUNK + k // 8 * leading
    else:
        row, half = np.arange(rows)[:, None], np.arange(2)
        offsets = row % 8 * (width or CHUNK) + row // 8 * stride + half * (CHUNK if width else leading)
    chunks = swizzled(start + offsets, width)
    return chunks, int(chunks.min()) * CHUNK, (int(chunks.max()) + 1) * CHUNK


def a_rows(words: Array) -> Array:
    """A's registers, by warp, register and lane, as 16 rows of bytes a warp."""
    warps = len(words)
    tiles = words.reshape(warps, -1, 2, 8, 4)  # Half of K, half of the rows, row, word.
    return np.ascontiguousarray(tiles.transpose(0, 2, 3, 1, 4)).reshape(16 * warps, -1).view(np.uint8)


def b_rows(words: Array) -> Array:
    """The registers of `mma`'s B, by register and lane, as a row of bytes for each of its 8 columns."""
    return np.ascontiguousarray(words.reshape(-1, 8, 4).transpose(1, 0, 2)).reshape(8, -1).view(np.uint8)


def accumulator_values(matrix: Array) -> Array:
    """A matrix of 16 rows a warp, by warp, accumulator value and lane."""
    warps = matrix.size // matrix.shape[-1] // 16
    tiles = matrix.reshape(warps, 2, 8, -1, 4, 2)  # Half of the rows, row, 8 columns, pair, column.
    return tiles.transpose(0, 3, 1, 5, 2, 4).reshape(warps, -1, 32)


def accumulate(words: Array | None, product: Array, type: str) -> Array:
    """Accumulator registers, by warp, register and lane, after adding a matrix. None starts from zero."""
    values = accumulator_values(product)
    if type == "s32":
        total: Array = values.astype(np.int64).astype(np.uint32)
        return total if words is None else total + words
    if type == "f32":
        return (values if words is None else values + words.view(np.float32)).view(np.uint32)
    pairs = np.ascontiguousarray(values.reshape(len(values), -1, 2, 32).swapaxes(2, 3)).reshape(len(values), -1, 64)
    if words is not None:
        pairs += np.ascontiguousarray(words).view(np.float16)
    return pairs.astype(np.float16).view(np.uint32)
