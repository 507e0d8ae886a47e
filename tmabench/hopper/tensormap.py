"""Tensor maps: the arguments of `cuTensorMapEncodeTiled` and `cuTensorMapEncodeIm2col`, checked when made.

As in the driver, dimension 0 is the contiguous one. An interleaved tensor is N, C/8, (D, H,) W, 8 for 16-bit values at
16 bytes. Its map has no dimension for the 8: dimension 0 is W, and a box always holds just one slice of C.
"""

import math
from dataclasses import dataclass
from enum import IntEnum

from tmabench.hopper.limits import BOX_EXTENT, ELEMENT_STRIDE, IM2COL_BITS, TMA_UNIT_BYTES, ceil_div, require, round_up

# Widths in bytes, 0 for none. A width's position is its value in the driver's enum.
SWIZZLES = (0, 32, 64, 128)
L2_PROMOTIONS = (0, 64, 128, 256)
INTERLEAVES = (0, 16, 32)


class Element(IntEnum):
    """`CUtensorMapDataType`. It has no fp8: those travel as UINT8."""

    UINT8 = 0
    UINT16 = 1
    UINT32 = 2
    INT32 = 3
    UINT64 = 4
    INT64 = 5
    FLOAT16 = 6
    FLOAT32 = 7
    FLOAT64 = 8
    BFLOAT16 = 9

    @property
    def size_bytes(self) -> int:
        return (1, 2, 4, 4, 8, 8, 2, 4, 8, 2)[self]

    @property
    def is_float(self) -> bool:
        return self >= Element.FLOAT16


@dataclass(frozen=True)
class Im2col:
    """The corners of an im2col map's pixel box, one value a spatial axis, in the order W, H, D."""

    lower: tuple[int, ...]
    upper: tuple[int, ...]


@dataclass(frozen=True)
class MapFormat:
    """The part of a tensor map that a kernel is built for: all but the tensor's address, sizes and strides."""

    element: Element
    box: tuple[int, ...]  # Tiled: an extent a dimension. Im2col: (channels a pixel, pixels a column).
    swizzle_bytes: int = 0
    l2_promotion_bytes: int = 0
    interleave_bytes: int = 0
    nan_fill: bool = False  # What a load reads outside the tensor: NaN, or zero.
    element_strides: tuple[int, ...] = ()  # Left empty, they become all ones.
    im2col: Im2col | None = None

    def __post_init__(self) -> None:
        if not self.element_strides:
            object.__setattr__(self, "element_strides", (1,) * self.rank)
        self._check_modes()
        if self.im2col:
            self._check_im2col(self.im2col)
        else:
            self._check_tiled()
        self._check_rows()

    @property
    def rank(self) -> int:
        return len(self.im2col.lower) + 2 if self.im2col else len(self.box)

    @property
    def inner_bytes(self) -> int:
        """What one step along dimension 0 spans."""
        return self.interleave_bytes or self.element.size_bytes

    @property
    def row_bytes(self) -> int:
        return self.box[0] * self.inner_bytes

    @property
    def box_bytes(self) -> int:
        """What one copy moves, and so what its barrier must expect. Filled elements count."""
        if self.im2col:
            return (self.interleave_bytes or self.row_bytes) * self.box[1]
        counts = list(map(ceil_div, self.box, self.element_strides))
        if self.interleave_bytes:
            return self.interleave_bytes * math.prod(counts) // counts[-2]
        return self.row_bytes * math.prod(counts[1:])

    def _check_modes(self) -> None:
        for name, value, allowed in (
            ("a swizzle", self.swizzle_bytes, SWIZZLES),
            ("an L2 promotion", self.l2_promotion_bytes, L2_PROMOTIONS),
            ("an interleave", self.interleave_bytes, INTERLEAVES),
        ):
            require(value in allowed, f"{name} of {value} bytes does not exist: use one of {allowed}, 0 being none")
        require(
            self.interleave_bytes != 32 or self.swizzle_bytes == 32,
            f"a 32-byte interleave needs the 32-byte swizzle, not {self.swizzle_bytes or 'none'}",
        )
        require(
            not self.nan_fill or self.element.is_float,
            f"NaN fill needs a floating-point element, not {self.element.name}: fill with zero",
        )
        require(
            len(self.element_strides) == self.rank
            and all(1 <= step <= ELEMENT_STRIDE for step in self.element_strides),
            f"element strides are {self.element_strides}, and TMA needs {self.rank} of them, each from 1 to 8",
        )

    def _check_tiled(self) -> None:
        lowest = 3 if self.interleave_bytes else 1
        kind = "an interleaved" if self.interleave_bytes else "a tiled"
        require(lowest <= self.rank <= 5, f"{kind} tensor map has rank {lowest} to 5, not {self.rank}")
        require(
            all(1 <= extent <= BOX_EXTENT for extent in self.box),
            f"the box is {self.box}, and each extent must be from 1 to {BOX_EXTENT}: use several boxes",
        )

    def _check_im2col(self, corners: Im2col) -> None:
        require(3 <= self.rank <= 5, f"an im2col tensor map has rank 3 to 5, not {self.rank}")
        require(len(corners.upper) == len(corners.lower), f"the corners {corners} need one value each an axis")
        require(
            len(self.box) == 2 and 1 <= self.box[0] <= 256 and 1 <= self.box[1] <= 1024,
            f"the box is {self.box}, and im2col takes 1 to 256 channels by 1 to 1024 pixels",
        )
        reach = 1 << (IM2COL_BITS[self.rank] - 1)
        require(
            all(-reach <= corner < reach for corner in corners.lower + corners.upper),
            f"the corners are {corners.lower} and {corners.upper}, and at rank {self.rank} "
            f"each must be from {-reach} to {reach - 1}: use less padding or a smaller window",
        )

    def _check_rows(self) -> None:
        if self.interleave_bytes:
            return
        unit = TMA_UNIT_BYTES // self.element.size_bytes
        require(
            self.row_bytes % TMA_UNIT_BYTES == 0,
            f"a box row of {self.box[0]} values is {self.row_bytes} bytes, and TMA needs a multiple of 16: "
            f"use {round_up(self.box[0], unit)}",
        )
        require(
            self.row_bytes <= (self.swizzle_bytes or self.row_bytes),
            f"a box row of {self.row_bytes} bytes is wider than its {self.swizzle_bytes}-byte swizzle: "
            f"use boxes of {self.swizzle_bytes // self.element.size_bytes} values",
        )


@dataclass(frozen=True)
class TensorMap:
    format: MapFormat
    address: int
    dims: tuple[int, ...]
    strides_bytes: tuple[int, ...]  # For dimensions 1 and up.

    def __post_init__(self) -> None:
        rank = self.format.rank
        unit = max(TMA_UNIT_BYTES, self.format.interleave_bytes)
        require(
            len(self.dims) == rank and len(self.strides_bytes) == rank - 1,
            f"a map of rank {rank} takes {rank} sizes and {rank - 1} strides, not {self.dims} and {self.strides_bytes}",
        )
        require(
            self.address % unit == 0,
            f"the tensor starts {self.address % unit} bytes past a multiple of {unit}, and TMA needs it on one: "
            "clone the view, or start it at an aligned element",
        )
        require(all(1 <= size <= 2**32 for size in self.dims), f"sizes are {self.dims}, and TMA takes 1 to 2^32")
        for stride in self.strides_bytes:
            require(
                stride % unit == 0,
                f"a stride is {stride} bytes, and TMA needs a multiple of {unit}: pad it to {round_up(stride, unit)}",
            )
            require(0 <= stride < 2**40, f"a stride is {stride} bytes, and TMA takes less than 2^40")
        if corners := self.format.im2col:
            for size, lower, upper in zip(self.dims[1:-1], corners.lower, corners.upper, strict=True):
                require(
                    size + upper > lower,
                    f"corners {lower} and {upper} leave no pixel of an axis of {size}: use a smaller window",
                )

    def check_writable(self) -> None:
        row_bytes, unit = self.dims[0] * self.format.inner_bytes, ceil_div(TMA_UNIT_BYTES, self.format.inner_bytes)
        require(
            row_bytes % TMA_UNIT_BYTES == 0,
            f"a row of {self.dims[0]} values is {row_bytes} bytes, and TMA clips a store in units of 16, so it would "
            f"write past the row's end: use rows of {round_up(self.dims[0], unit)}",
        )
