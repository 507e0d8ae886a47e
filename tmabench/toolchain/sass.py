"""Disassembles a cubin, and checks that ptxas kept what the PTX asked for. It costs most of a second."""

import re
import subprocess
import tempfile
from dataclasses import dataclass

from tmabench.toolchain.cache import cached, content_hash
from tmabench.toolchain.ptxas import BuildError
from tmabench.toolchain.tools import tool_path, versions

# What each kind of PTX instruction must have become.
_LOWERED = {
    r"cp\.async\.bulk\.tensor\.\dd\.shared": "UTMALDG",
    r"cp\.async\.bulk\.tensor\.\dd\.global": "UTMASTG",
    r"cp\.async\.bulk\.prefetch\.tensor": "UTMAPF",
    r"wgmma\.mma_async": "GMMA",
    r"setmaxnreg": "USETMAXREG",
}


@dataclass(frozen=True)
class Loop:
    """The instructions from a backward branch's target to the branch."""

    instructions: tuple[str, ...]

    def count(self, opcode: str) -> int:
        return sum(opcode in instruction for instruction in self.instructions)


def disassemble(cubin: bytes) -> str:
    return cached("sass", (versions().ptxas, content_hash(cubin)), lambda: _run_nvdisasm(cubin)).decode()


def check_sass(ptx: str, cubin: bytes) -> None:
    """Raises `BuildError` if wgmmas were serialised, or an instruction that the kernel rests on is missing."""
    sass = disassemble(cubin)
    for instruction, opcode in _LOWERED.items():
        if re.search(instruction, ptx) and opcode not in sass:
            raise BuildError(f"the SASS has no {opcode}, though the PTX asks for it")
    # `gsb0` closes a group. A healthy kernel has it on the last wgmma of each; a serialised one, on them all.
    wgmmas = [line for line in sass.splitlines() if "GMMA" in line and "gdesc[URZ]" not in line]
    chained = any(group.count("wgmma.mma_async") > 1 for group in ptx.split("wgmma.commit_group"))
    if chained and all("gsb0" in line for line in wgmmas):
        raise BuildError(f"ptxas serialised the wgmmas: each of the {len(wgmmas)} waits for the one before")


def innermost_loop(sass: str, opcode: str) -> Loop | None:
    """The shortest loop that holds `opcode`: with GMMA, a GEMM's main loop."""
    instructions: list[str] = []
    labels: dict[str, int] = {}
    loops = []
    for line in sass.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(instructions)
        elif instruction := re.match(r"\s+/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", line):
            instructions.append(instruction[1])
            if (target := re.search(r"BRA.*(\.L_x_\d+)", line)) and target[1] in labels:
                loops.append(Loop(tuple(instructions[labels[target[1]] :])))
    return min((loop for loop in loops if loop.count(opcode)), key=lambda loop: len(loop.instructions), default=None)


def _run_nvdisasm(cubin: bytes) -> bytes:
    with tempfile.NamedTemporaryFile(prefix="tmabench-", suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        done = subprocess.run([tool_path("nvdisasm"), "--print-code", file.name], capture_output=True, check=False)
    if done.returncode:
        raise BuildError(f"nvdisasm failed: {done.stderr.decode().strip()}")
    return done.stdout
