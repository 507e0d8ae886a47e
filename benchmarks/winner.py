"""Tunes on a simulated GPU with noisy samples and a drifting clock, and holds each winner against the truth.

    python benchmarks/winner.py [--runs 200] [--noise 0.02] [--drift 0.03]

The search, the sampling rules and the final round are the real ones. The simulation leaves out the real device's
correction for drift during a search, so it is the harder test. It exits 1 if a target is missed.
"""

import argparse
import math
import os
import statistics
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.tuning.simulated import DRIFT_PERIOD_S, SimulatedGpu, gemms, outcomes_of, true_ms, tune_simulated
from tmabench.kernels import Variant
from tmabench.results import read_records

TRIALS = 60
MS = (16, 256, 1024, 4096)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--noise", type=float, default=0.02, help="a sample's standard deviation, as a share")
    parser.add_argument("--drift", type=float, default=0.03, help="how far the clock swings either way, as a share")
    arguments = parser.parse_args()
    behind, reported, searched = [], [], []
    for seed in range(arguments.runs):
        gpu = SimulatedGpu(noise=arguments.noise, drift=arguments.drift, seed=seed)
        with tempfile.TemporaryDirectory() as folder:
            tuning = tune_simulated(gemms(MS[seed % len(MS)]), Path(folder), gpu, trials=TRIALS, seed=seed)
            (outcome,) = outcomes_of(tuning)
            records = read_records(Path(folder), [outcome.case.name])
        leader = min((record for record in records if record.phase == "search"), key=lambda record: record.cost_ms)
        winner_ms = true_ms(Variant(outcome.case, outcome.config))
        behind.append(winner_ms / min(map(true_ms, gpu.attempted)) - 1)
        reported.append(outcome.winner.time_ms / winner_ms - 1)
        searched.append(leader.time_ms / true_ms(Variant(outcome.case, leader.knobs)) - 1)

    within = statistics.fmean(gap <= 0.01 for gap in behind)
    print(
        f"{arguments.runs} runs of up to {TRIALS} trials; noise {arguments.noise:.0%}, "
        f"and a clock that swings by {arguments.drift:.0%} every {DRIFT_PERIOD_S:.0f} s"
    )
    print(f"winner within 1% of the best tried: {within:.1%} of runs (target 95%); the worst is {max(behind):.1%} off")
    biased = []
    for name, errors in (("the winner's reported time", reported), ("the search's best time", searched)):
        bias, reach = statistics.fmean(errors), 2 * statistics.stdev(errors) / math.sqrt(len(errors))
        biased.append(abs(bias) > reach)
        print(f"bias of {name}: {bias:+.2%} +- {reach:.2%}")
    return within < 0.95 or biased[0]


if __name__ == "__main__":
    sys.exit(main())
