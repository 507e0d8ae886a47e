"""The shape of a convolution: its sizes along each axis, and which of them TMA's im2col mode can express."""

import math
from dataclasses import dataclass, replace

from tmabench.hopper import Im2col, RuleError
from tmabench.hopper.limits import ELEMENT_STRIDE, IM2COL_BITS, require, round_up
from tmabench.kernels.dtypes import DType
from tmabench.kernels.keys import LARGEST_SIZE, InputError, Keys

CHANNEL_UNIT = 8  # 16-bit values in TMA's 16 bytes.


@dataclass(frozen=True)
class Axis:
    """One spatial axis. `pad` is added at both of its ends."""

    size: int
    window: int
    stride: int
    pad: int
    dilation: int

    @property
    def reach(self) -> int:
        """From the window's first tap to its last."""
        return (self.window - 1) * self.dilation

    @property
    def outputs(self) -> int:
        return (self.size + 2 * self.pad - self.reach - 1) // self.stride + 1

    @property
    def pixels_read(self) -> int:
        """Those that some tap sees. Taps a whole number of strides apart see the same run of pixels, shifted."""
        count, seen_up_to = 0, dict[int, int]()
        for first in range(-self.pad, self.reach - self.pad + 1, self.dilation):
            phase = first % self.stride
            start = max(first, seen_up_to.get(phase, phase))
            seen_up_to[phase] = max(start, first + self.outputs * self.stride)
            count += len(range(start, min(seen_up_to[phase], self.size), self.stride))
        return count

    def seen_by(self, tap: int) -> slice:
        """The places in the padded axis that one tap reads, one for each output."""
        first = tap * self.dilation
        return slice(first, first + (self.outputs - 1) * self.stride + 1, self.stride)

    def with_outputs(self, count: int) -> "Axis":
        """The longest axis that gives `count` outputs or, if the padding alone gives more, one of two pixels."""
        return replace(self, size=max(2, count * self.stride + self.reach - 2 * self.pad))


@dataclass(frozen=True)
class ConvProblem:
    """`stride`, `pad` and `dilation` hold a value for each spatial axis or, where those are equal, just one."""

    input: tuple[int, ...]  # N, the spatial sizes, C.
    filter: tuple[int, ...]  # K, the window.
    dtype: DType = DType.BF16
    stride: tuple[int, ...] = (1,)
    pad: tuple[int, ...] = (0,)
    dilation: tuple[int, ...] = (1,)

    @staticmethod
    def read(keys: Keys) -> "ConvProblem":
        input, filter = keys.sizes("input"), keys.sizes("filter")
        count = len(input) - 2
        if count < 1:
            raise InputError(f"input={_text(input)}: give N, 1 to 3 spatial sizes and C, as in input=32x56x56x64")
        if len(filter) != count + 1:
            raise InputError(
                f"filter={_text(filter)}: give K and a window size for each of the input's {count} spatial axes, "
                f"as in filter={_text((filter[0], *[3] * count))}"
            )

        def each_axis(key: str, default: int) -> tuple[int, ...]:
            values = keys.sizes(key, default, least=default)
            if len(values) not in (1, count):
                raise InputError(f"{key}={_text(values)}: give one number, or one for each of {count} spatial axes")
            return values[:1] if len(set(values)) == 1 else values

        dtype = keys.dtype((DType.BF16, DType.FP16))
        problem = ConvProblem(
            input, filter, dtype, each_axis("stride", 1), each_axis("pad", 0), each_axis("dilation", 1)
        )
        for axis in problem.axes:
            if axis.outputs < 1:
                raise InputError(
                    f"filter={_text(filter)}: a window that spans {axis.reach + 1} pixels doesn't fit the "
                    f"{axis.size + 2 * axis.pad} of input={_text(input)} with pad={_text(problem.pad)}"
                )
        return problem

    @property
    def axes(self) -> tuple[Axis, ...]:
        """Outermost first."""
        spatial = self.input[1:-1]
        options = (values * (len(spatial) // len(values)) for values in (self.stride, self.pad, self.dilation))
        return tuple(map(Axis, spatial, self.filter[1:], *options))

    @property
    def channels(self) -> int:
        return self.input[-1]

    @property
    def filters(self) -> int:
        return self.filter[0]

    @property
    def taps(self) -> int:
        return math.prod(self.filter[1:])

    @property
    def output(self) -> tuple[int, ...]:
        """N, the spatial sizes, K."""
        return (self.input[0], *(axis.outputs for axis in self.axes), self.filters)

    @property
    def pixels(self) -> int:
        """Of the output."""
        return math.prod(self.output[:-1])

    @property
    def corners(self) -> Im2col:
        """The window's first tap runs from `pad` before an axis to where the last tap is `pad` past its end."""
        axes = self.axes[::-1]
        return Im2col(tuple(-axis.pad for axis in axes), tuple(axis.pad - axis.reach for axis in axes))

    @property
    def window_text(self) -> str:
        """What a kernel is built for. The other sizes are its arguments."""
        values = {"window": self.filter[1:], "stride": self.stride, "pad": self.pad, "dilation": self.dilation}
        return " ".join(f"{name}={_text(value)}" for name, value in values.items())

    def check_addressable(self) -> None:
        channels, filters = (round_up(count, CHANNEL_UNIT) for count in (self.channels, self.filters))
        require(
            channels == self.channels,
            f"input={_text(self.input)}: a pixel of {self.channels} {self.dtype} channels is {2 * self.channels} "
            f"bytes, and TMA needs a multiple of 16: pad to input={_text((*self.input[:-1], channels))}",
        )
        require(
            filters == self.filters,
            f"filter={_text(self.filter)}: an output pixel of {self.filters} {self.dtype} channels is "
            f"{2 * self.filters} bytes, and TMA needs a multiple of 16: "
            f"pad to filter={_text((filters, *self.filter[1:]))}",
        )
        require(
            max(self.stride) <= ELEMENT_STRIDE,
            f"stride={_text(self.stride)}: TMA steps over at most {ELEMENT_STRIDE} pixels: "
            f"use stride={_text(tuple(min(step, ELEMENT_STRIDE) for step in self.stride))}",
        )
        self._check_corners()
        most = LARGEST_SIZE - 1024  # A cluster's last tile may start past the end.
        require(
            self.pixels <= most,
            f"input={_text(self.input)}: the output has {self.pixels} pixels, and TMA's coordinates have 31 bits: "
            f"convolve {most * self.input[0] // self.pixels} images at a time",
        )

    def _check_corners(self) -> None:
        count = len(self.axes)
        limit = 1 << (IM2COL_BITS[count + 2] - 1)
        pads = tuple(min(axis.pad, limit if axis.reach else limit - 1) for axis in self.axes)
        require(
            pads == tuple(axis.pad for axis in self.axes),
            f"pad={_text(self.pad)}: in {count}-D, im2col's corners are from {-limit} to {limit - 1}: "
            f"use pad={_text(pads)}, and pad the input itself by the rest",
        )
        for axis in self.axes:
            most = min(limit + axis.pad, 2 * limit - 1)  # The upper corner, and the last tap's offset.
            if axis.reach > most:
                window = min(axis.window, most + 1)
                fix = (
                    f"dilation={most // (window - 1)}" if window == axis.window else f"a window of {window}, undilated"
                )
                raise RuleError(
                    f"filter={_text(self.filter)} dilation={_text(self.dilation)}: a window spans {axis.reach + 1} "
                    f"pixels, and in {count}-D with a pad of {axis.pad}, im2col's corners and offsets allow "
                    f"{most + 1}: on that axis use {fix}",
                )


def _text(values: tuple[int, ...]) -> str:
    return "x".join(map(str, values))
