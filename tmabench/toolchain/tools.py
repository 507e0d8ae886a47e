"""Finds `ptxas` and `nvdisasm` in Triton's wheel, so that users need no CUDA toolkit."""

import functools
import re
import subprocess
from dataclasses import dataclass


class ToolchainError(RuntimeError):
    """A tool, or the build cache, can't be used. The message says what to install or change."""


@dataclass(frozen=True)
class Versions:
    triton: str
    ptxas: str


@functools.cache
def tool_path(name: str) -> str:
    """Triton carries two releases of ptxas. Only the one that it picks for Hopper is sure to take its PTX."""
    try:
        from triton import knobs
        from triton.backends.nvidia.compiler import get_ptxas

        return str((get_ptxas(90) if name == "ptxas" else getattr(knobs.nvidia, name)).path)
    except (ImportError, RuntimeError) as error:
        raise ToolchainError(
            f"{name} comes with Triton, which needs Linux: pip install 'triton>=3.6' ({error})"
        ) from None


@functools.cache
def versions() -> Versions:
    banner = subprocess.run([tool_path("ptxas"), "--version"], capture_output=True, text=True, check=False).stdout
    found = re.search(r"\bV(\d[\d.]*)", banner)
    if not found:
        raise ToolchainError(f"{tool_path('ptxas')} gives no version: install Triton again")
    import triton

    return Versions(triton.__version__, found[1])
