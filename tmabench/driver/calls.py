"""Calls into `cuda.bindings`, with status codes turned into exceptions."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

# After one of these, every call in the process fails: only a new process can use the GPU again.
_STICKY = frozenset({214, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 911})
_SIGNATURES_VERSION = 12000  # The CUDA release whose signatures `direct` is given.
_NOT_FOUND = 500


class NoDriver(RuntimeError):
    """This machine has no NVIDIA driver, or no bindings for it."""


class DriverError(RuntimeError):
    """`code` is the `CUresult` that `function` returned."""

    def __init__(self, function: str, code: int) -> None:
        super().__init__(function, code)
        self.function = function
        self.code = code

    @property
    def sticky(self) -> bool:
        return self.code in _STICKY

    def __str__(self) -> str:
        names = {int(result): result.name for result in bindings().CUresult}
        return f"{self.function} failed with {names.get(self.code, 'an unknown error')} ({self.code})"


@functools.cache
def bindings() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise NoDriver(f"cuda-bindings, which needs Linux, is not installed ({error})") from None
    return driver


def call(function: str, *arguments: object) -> Any:
    """The function's first result after its status, if it has one."""
    status, *results = getattr(bindings(), function)(*arguments)
    if int(status):
        raise DriverError(function, int(status))
    return results[0] if results else None


@functools.cache
def direct(function: str, *types: Any) -> Callable[..., None]:
    """A driver function with these C argument types, for what the bindings can't pass or pass slowly."""
    address = int(call("cuGetProcAddress", function.encode(), _SIGNATURES_VERSION, 0) or 0)
    if not address:
        raise DriverError(f"cuGetProcAddress({function})", _NOT_FOUND)
    entry = ctypes.CFUNCTYPE(ctypes.c_int, *types)(address)

    def checked(*arguments: object) -> None:
        if status := entry(*arguments):
            raise DriverError(function, status)

    return checked
