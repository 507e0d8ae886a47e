"""The machine's GPUs, and their primary contexts, which are the ones that Torch uses."""

import contextlib
import ctypes
import functools
import uuid
from dataclasses import dataclass
from typing import Any

from tmabench.driver.calls import DriverError, NoDriver, bindings, call
from tmabench.hopper import H100_SXM, Chip

_STUB_LIBRARY, _NO_DEVICE = 34, 100
_UNSUPPORTED_LIMIT, _NOT_SUPPORTED = 215, 801


@dataclass(frozen=True)
class Gpu:
    ordinal: int  # As Torch counts them, after CUDA_VISIBLE_DEVICES.
    uuid: str  # As NVML spells it.
    capability: tuple[int, int]
    cuda_version: str  # The newest that the driver supports.
    chip: Chip

    @property
    def is_hopper(self) -> bool:
        return self.capability == (9, 0)


def list_gpus() -> list[Gpu]:
    """Initialises the driver. Raises `NoDriver` if there is none, and `DriverError` if it is broken."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise NoDriver("no NVIDIA driver is installed (libcuda.so.1 was not found)") from None
    try:
        call("cuInit", 0)
    except DriverError as error:
        if error.code in (_STUB_LIBRARY, _NO_DEVICE):
            return []
        raise
    return [_describe(ordinal) for ordinal in range(call("cuDeviceGetCount"))]


def use_gpu(ordinal: int) -> None:
    """Makes this GPU's primary context the calling thread's."""
    call("cuCtxSetCurrent", _primary_context(ordinal))


def reset_persisting_l2() -> None:
    """Makes lines loaded with `evict_last` ordinary again, so that a flush can evict them."""
    try:
        call("cuCtxResetPersistingL2Cache")
    except DriverError as error:
        if error.code not in (_UNSUPPORTED_LIMIT, _NOT_SUPPORTED):  # Under MIG, no line persists.
            raise


def attribute(device: Any, name: str) -> int:
    key = getattr(bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call("cuDeviceGetAttribute", key, device))


@functools.cache
def _primary_context(ordinal: int) -> Any:
    call("cuInit", 0)
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", ordinal))


def _describe(ordinal: int) -> Gpu:
    device = call("cuDeviceGet", ordinal)
    read = functools.partial(attribute, device)
    name = call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode().strip()
    bandwidth = 0.0
    with contextlib.suppress(DriverError):  # The clock is in kHz, and the memory moves data on both of its edges.
        bandwidth = 2e3 * read("MEMORY_CLOCK_RATE") * read("GLOBAL_MEMORY_BUS_WIDTH") / 8
    identifier = uuid.UUID(bytes=bytes(call("cuDeviceGetUuid", device).bytes))
    version = call("cuDriverGetVersion")
    return Gpu(
        ordinal,
        f"GPU-{identifier}",
        (read("COMPUTE_CAPABILITY_MAJOR"), read("COMPUTE_CAPABILITY_MINOR")),
        f"{version // 1000}.{version % 1000 // 10}",
        Chip(name, read("MULTIPROCESSOR_COUNT"), read("L2_CACHE_SIZE"), bandwidth or H100_SXM.dram_bytes_per_s),
    )
