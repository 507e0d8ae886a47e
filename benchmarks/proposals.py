"""Times a proposal in the whole gemm space, with 200 trials known and with 2,000.

    python benchmarks/proposals.py

The figures are CPU time, through Optuna and with 12 trials pending, as on a GPU. It exits 1 if a target is missed.
"""

import functools
import itertools
import os
import random
import sys
import time
from collections import deque
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.tuning.simulated import true_ms
from tmabench.devices.estimate import estimate_ms
from tmabench.hopper import H100_SXM
from tmabench.kernels import Config, Space, Variant, make_case
from tmabench.tuning.candidates import Guide
from tmabench.tuning.search import Search

TARGETS_MS = {200: 20, 2000: 100}
PENDING, TIMED = 12, 50
CASE = make_case("gemm", {"m": 4096, "n": 4096, "k": 4096})


def proposal_ms(trials: int) -> float:
    """The search carries on from stored trials, so nothing that it checks is cached yet."""

    def cost_ms(config: Config) -> float:
        return true_ms(Variant(CASE, config))

    space = Space(CASE)
    stored = [*space.starts, *itertools.islice(space.samples(random.Random(1)), trials - len(space.starts))]
    estimate = functools.cache(lambda config: estimate_ms(Variant(CASE, config), H100_SXM))
    guide = Guide(estimate, {"backend", *CASE.workload.modelled})
    search = Search(space, known={config: cost_ms(config) for config in stored}, guide=guide)
    pending = deque(search.ask() for _ in range(PENDING))
    started = time.process_time()
    for _ in range(TIMED):
        pending.append(search.ask())
        search.tell(config := pending.popleft(), cost_ms(config))
    return 1e3 * (time.process_time() - started) / TIMED


def main() -> int:
    print(f"{CASE.name}: {Space(CASE).size:.1e} combinations")
    missed = False
    for trials, target_ms in TARGETS_MS.items():
        time_ms = proposal_ms(trials)
        missed |= time_ms > target_ms
        print(f"{trials:5,} trials: {time_ms:5.1f} ms a proposal (target {target_ms})")
    return missed


if __name__ == "__main__":
    sys.exit(main())
