"""Assembles PTX, and reads what `ptxas -v` says about it."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tmabench.toolchain.cache import cached
from tmabench.toolchain.tools import tool_path, versions

_OPTIONS = ("--gpu-name=sm_90a", "--verbose")


class BuildError(RuntimeError):
    """A variant doesn't compile, or compiles to code that we refuse to time."""


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    registers: int  # For each thread, at entry.
    flaws: tuple[str, ...]  # Spills, and C75xx warnings: ptxas gives exit status 0 for both.


def assemble(ptx: str) -> Binary:
    entry = cached("cubin", (versions().ptxas, *_OPTIONS, ptx), lambda: _run_ptxas(ptx))
    text, _, cubin = entry.partition(b"\0")
    log = text.decode()
    flaws = re.findall(r"\(C75\d\d\).*", log)
    spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
    if spilled:
        flaws.append(f"{spilled} bytes of registers spill to local memory")
    return Binary(cubin, max(map(int, re.findall(r"Used (\d+) registers", log)), default=0), tuple(flaws))


def _run_ptxas(ptx: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="tmabench-") as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [tool_path("ptxas"), *_OPTIONS, "kernel.ptx", "-o", "kernel.cubin"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise BuildError(f"ptxas failed: {done.stderr.strip()}")
        return done.stderr.encode() + b"\0" + Path(folder, "kernel.cubin").read_bytes()
