"""The rules that cuda.h gives for tensor maps, written apart from `tmabench.hopper` so that each checks the other."""

ELEMENT_BYTES = [1, 2, 4, 4, 8, 8, 2, 4, 8, 2]
INTERLEAVE_BYTES = [0, 16, 32]
SWIZZLE_BYTES = [0, 32, 64, 128]
PROMOTION_BYTES = [0, 64, 128, 256]


class Refused(Exception):
    """A call that the driver would refuse, with its CUresult."""

    def __init__(self, why, code=1):
        super().__init__(why)
        self.code = code


def need(holds, why, code=1):
    if not holds:
        raise Refused(why, code)


def check_tensor(destination, element, address, dims, strides, steps, interleave, swizzle, promotion, fill):
    need(destination % 128 == 0, "the map is not on a 128-byte boundary")
    need(0 <= element < 10 and 0 <= interleave < 3 and 0 <= swizzle < 4 and 0 <= promotion < 4, "a bad enum")
    unit = 32 if interleave == 2 else 16
    need(address and address % unit == 0, "globalAddress")
    need(all(0 < size <= 2**32 for size in dims), "globalDim")
    need(all(stride % unit == 0 and stride < 2**40 for stride in strides), "globalStrides")
    need(all(0 < step <= 8 for step in steps), "elementStrides")
    need(not interleave or len(dims) >= 3, "an interleaved map has rank 3 or more")
    need(interleave != 2 or swizzle == 1, "INTERLEAVE_32B needs SWIZZLE_32B")
    need(fill == 0 or (fill == 1 and element >= 6), "oobFill")


def check_row(element, extent, interleave, swizzle):
    row_bytes = extent * ELEMENT_BYTES[element]
    need(interleave or row_bytes % 16 == 0, "the inner box is not a multiple of 16 bytes")
    need(interleave or not swizzle or row_bytes <= SWIZZLE_BYTES[swizzle], "the inner box is wider than the swizzle")


def check_pixel_box(dims, lower, upper, channels, pixels):
    reach = {3: 32768, 4: 128, 5: 16}[len(dims)]
    need(all(-reach <= corner < reach for corner in lower + upper), "a corner")
    need(all(size + high - low > 0 for size, low, high in zip(dims[1:-1], lower, upper, strict=True)), "an empty box")
    need(0 < channels <= 256 and 0 < pixels <= 1024, "channelsPerPixel or pixelsPerColumn")
