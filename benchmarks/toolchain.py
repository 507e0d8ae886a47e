"""What a GEMM variant costs with no GPU, beside Triton's kernel for the same tile: build, check and main loop.

    python benchmarks/toolchain.py

Times are CPU seconds, child processes included, with empty caches. It exits 1 if a target is missed.
"""

import functools
import os
import re
import statistics
import sys
import tempfile
from collections.abc import Callable

from tmabench.devices import check_in_emulator
from tmabench.kernels import Space, Variant, make_case
from tmabench.toolchain import disassemble

CASE = make_case("gemm", {"m": 4096, "n": 4096, "k": 4096})
KNOBS = ("block_m", "block_n", "block_k", "consumers", "stages")
WARM_UP = (64, 32, 64, 1, 2)
TILES = [(64, 64, 64, 1, 4), (64, 128, 64, 1, 4), (128, 128, 64, 2, 4), (128, 256, 64, 2, 3), (256, 128, 64, 2, 3)]


def variant(backend: str, tile: tuple[int, ...]) -> Variant:
    return Variant(CASE, Space(CASE).complete({"backend": backend, **dict(zip(KNOBS, tile, strict=True))}))


def cpu_s(work: Callable[[], object]) -> float:
    before = sum(os.times()[:4])
    work()
    return sum(os.times()[:4]) - before


def check(variant: Variant) -> None:
    trial = check_in_emulator(variant)
    assert trial.status == "ok", trial.reason


def main_loop(sass: str) -> list[str]:
    """One trip through the shortest loop that holds a wgmma. What a branch can skip, and holds none, is left out."""
    code: list[str] = []
    labels = {}
    for label, instruction in re.findall(r"^(\.L_x_\d+):|^\s+/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", sass, re.MULTILINE):
        if label:
            labels[label] = len(code)
        else:
            code.append(instruction)
    branches = {at: labels[to[1]] for at, line in enumerate(code) if (to := re.search(r"BRA.*(\.L_x_\d+)", line))}

    def multiplies(first: int, end: int) -> bool:
        return any("GMMA" in line and "gdesc[URZ]" not in line for line in code[first:end])

    loops = [(to, at) for at, to in branches.items() if code[at].startswith("@") and multiplies(to, at)]
    at, last = min(loops or [(to, at) for at, to in branches.items() if multiplies(to, at)], key=lambda r: r[1] - r[0])
    trip = []
    while at <= last:
        trip.append(code[at])
        to = branches.get(at, 0)
        at = to if at < to <= last and not multiplies(at, to) else at + 1
    return trip


def instructions_per_stage(variant: Variant) -> float:
    """ptxas may have unrolled the loop. Each warpgroup multiplies 64 rows by 16 of K at a time."""
    loop, config = main_loop(disassemble(variant.build().binary.cubin)), variant.config
    wgmmas = int(config["block_m"]) // 64 // int(config["consumers"]) * int(config["block_k"]) // 16
    return len(loop) * wgmmas / sum("GMMA" in line and "gdesc[URZ]" not in line for line in loop)


def main() -> bool:
    for backend in ("ptx", "triton"):  # Imports are paid once in a search, and so not counted.
        check(variant(backend, WARM_UP))
    print(f"{'tile':<12}{'build s':>9}{'Triton s':>10}{'ratio':>7}{'check s':>9}{'loop SASS':>11}{'Triton':>8}")
    ratios, checks, leaner = [], [], []
    for tile in TILES:
        ours, theirs = variant("ptx", tile), variant("triton", tile)
        ours_s, theirs_s = cpu_s(ours.build), cpu_s(lambda theirs=theirs: theirs.program().compiled)
        ratios.append(theirs_s / ours_s)
        checks.append(cpu_s(functools.partial(check, ours)))
        counts = [instructions_per_stage(each) for each in (ours, theirs)]
        leaner.append(counts[0] <= counts[1])
        name = "x".join(map(str, tile[:3]))
        times = f"{ours_s:>9.2f}{theirs_s:>10.2f}{ratios[-1]:>7.1f}{checks[-1]:>9.2f}"
        print(f"{name:<12}{times}{counts[0]:>11.0f}{counts[1]:>8.0f}")
    ratio = statistics.geometric_mean(ratios)
    print(f"Builds are {ratio:.1f} times as fast as Triton's (geometric mean; the target is 2).")
    print(f"The slowest check in the emulator took {max(checks):.2f} s (the target is 2).")
    print(f"Our main loop is no longer than Triton's for {sum(leaner)} of {len(TILES)} tiles.")
    return ratio >= 2 and max(checks) <= 2 and all(leaner)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TMABENCH_CACHE=f"{folder}/ours", TRITON_CACHE_DIR=f"{folder}/triton")
        sys.exit(not main())
