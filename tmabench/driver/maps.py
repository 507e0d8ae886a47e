"""Encodes tensor maps.

The driver wants a map on a 128-byte boundary, and the bindings' encoders write into a Python object that has no such
alignment. So the encoders are called through their addresses, on memory that the caller owns.
"""

from collections.abc import Sequence
from ctypes import c_int, c_uint32, c_uint64, c_void_p
from typing import Any

from tmabench.driver.calls import direct
from tmabench.hopper import TensorMap
from tmabench.hopper.tensormap import INTERLEAVES, L2_PROMOTIONS, SWIZZLES

MAP_BYTES = 128  # A map's size, and its alignment.

_TENSOR = (c_void_p, c_int, c_uint32, c_void_p, c_void_p, c_void_p)  # map, type, rank, address, dims, strides
_MODES = (c_void_p, c_int, c_int, c_int, c_int)  # element strides, interleave, swizzle, L2 promotion, fill
_BOXES = {"cuTensorMapEncodeTiled": (c_void_p,), "cuTensorMapEncodeIm2col": (c_void_p, c_void_p, c_uint32, c_uint32)}


def encode_map(tensor_map: TensorMap, destination: int) -> None:
    format = tensor_map.format
    box: tuple[object, ...]
    if corners := format.im2col:
        function = "cuTensorMapEncodeIm2col"
        box = (_array(c_int, corners.lower), _array(c_int, corners.upper), *format.box)
    else:
        function, box = "cuTensorMapEncodeTiled", (_array(c_uint32, format.box),)
    direct(function, *_TENSOR, *_BOXES[function], *_MODES)(
        destination,
        int(format.element),
        format.rank,
        tensor_map.address,
        _array(c_uint64, tensor_map.dims),
        _array(c_uint64, tensor_map.strides_bytes),
        *box,
        _array(c_uint32, format.element_strides),
        INTERLEAVES.index(format.interleave_bytes),
        SWIZZLES.index(format.swizzle_bytes),
        L2_PROMOTIONS.index(format.l2_promotion_bytes),
        int(format.nan_fill),
    )


def replace_address(encoded_map: int, address: int) -> None:
    direct("cuTensorMapReplaceAddress", c_void_p, c_void_p)(encoded_map, address)


def _array(kind: Any, values: Sequence[int]) -> Any:
    """Always of the highest rank: a map of rank 1 has no strides, yet the driver refuses a null pointer for them."""
    return (kind * 5)(*values)
