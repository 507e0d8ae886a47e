"""Replays each sampler on exhaustively measured tuning spaces.

    python benchmarks/search.py TABLE.csv... [--seeds 30] [--samplers gp tpe random]

A score is the optimum's time over the best found, as a mean over the seeds. docs/search.md says where the tables come
from. It exits 1 if the default sampler misses a target.
"""

import argparse
import os
import statistics
import sys
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from tmabench.jobs.replay import replay
from tmabench.tuning.measured import read_measured
from tmabench.tuning.search import SAMPLERS

TARGETS = {25: 0.80, 50: 0.93, 100: 0.985}


def show(table: str, sampler: str, scores: list[float]) -> None:
    print(f"{table:24}{sampler:8}" + "".join(f"{score:8.3f}" for score in scores), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="+", type=Path)
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=SAMPLERS)
    arguments = parser.parse_args()
    tables = {path.name.split(".")[0]: read_measured(path) for path in arguments.tables}
    print(f"{'evaluations':32}" + "".join(f"{count:8}" for count in TARGETS))
    means = {}
    for sampler in arguments.samplers:
        rows = []
        for name, (space, times) in tables.items():
            curve = replay(space, times, sampler, max(TARGETS), arguments.seeds)
            rows.append([curve[min(count, len(curve)) - 1] for count in TARGETS])
            show(name, sampler, rows[-1])
        means[sampler] = list(map(statistics.fmean, zip(*rows, strict=True)))
    print()
    for sampler, scores in means.items():
        show("mean", sampler, scores)
    show("target", "", list(TARGETS.values()))
    return any(score < target for score, target in zip(means.get("gp", ()), TARGETS.values(), strict=False))


if __name__ == "__main__":
    sys.exit(main())
