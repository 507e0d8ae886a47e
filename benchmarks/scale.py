"""Tunes one study on one simulated GPU and on four, both in this machine's threads and on a local Dask cluster.

    python benchmarks/scale.py [--trial-s 0.2]

A simulated trial only sleeps, so this shows what the scheduling costs, not what a GPU does. The cases don't divide
evenly among four. It exits 1 if four workers are less than 3.2 times as fast as one.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.tuning.simulated import SimulatedGpu, gemms, local_cluster, outcomes_of, simulate_gpu, tune_simulated
from tmabench.jobs.tune import Tuning, tune_on
from tmabench.toolchain import versions
from tmabench.tuning.budget import Budget
from tmabench.tuning.cluster import cluster_fleet
from tmabench.tuning.journal import Journal
from tmabench.tuning.loop import Strategy
from tmabench.tuning.progress import Progress

STUDY = gemms(1, 16, 64, 256, 1024, 4096)
TRIALS = 40
TARGET = 3.2


def on_gpus(workers: int, trial_s: float, folder: Path) -> Tuning:
    gpus = [SimulatedGpu(trial_s=trial_s) for _ in range(workers)]
    return tune_simulated(STUDY, folder, *gpus, trials=TRIALS, patience=0)


def on_cluster(workers: int, trial_s: float, folder: Path) -> Tuning:
    with local_cluster(workers) as client, Journal(folder, STUDY) as journal:
        client.run(simulate_gpu, trial_s=trial_s)
        client.run(versions)  # A worker's first use imports Triton.
        with cluster_fleet(client.scheduler.address, "gpu", print) as fleet:
            return tune_on(STUDY, fleet, journal, Strategy(TRIALS, patience=0), Budget(), Progress())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trial-s", type=float, default=0.2, help="how long a trial takes")
    trial_s = parser.parse_args().trial_s
    print(f"{len(STUDY.entries)} cases of {TRIALS} trials, each of {trial_s} s")
    with tempfile.TemporaryDirectory() as folder:
        on_gpus(1, 0.0, Path(folder))  # Fills this process's caches.
    missed = False
    for name, tune in (("--gpus", on_gpus), ("--cluster", on_cluster)):
        walls_s = []
        for workers in (1, 4):
            with tempfile.TemporaryDirectory() as folder:
                tuning = tune(workers, trial_s, Path(folder))
            assert len(tuning.spent) == workers
            assert all(outcome.winner and outcome.trials == TRIALS for outcome in outcomes_of(tuning))
            walls_s.append(tuning.wall_s)
        one_s, four_s = walls_s
        missed |= one_s / four_s < TARGET
        print(f"{name:10} one: {one_s:.1f} s   four: {four_s:.1f} s   {one_s / four_s:.2f}x (target {TARGET})")
    return missed


if __name__ == "__main__":
    sys.exit(main())
