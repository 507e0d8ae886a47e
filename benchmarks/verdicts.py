"""How often `regress` is right: on seeded noise, and on real histories with steps planted in them.

    python benchmarks/verdicts.py [HISTORY.csv ...]

It exits 1 if a target is missed.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from tmabench.results.history import History, read_history
from tmabench.results.levels import ENOUGH_RUNS
from tmabench.results.verdicts import replay

CASES, NOISE = 300, 0.01
PLANTED_SHARE = 0.05  # Of a run's cases. Many more would be a slow machine.
PLANTED_RUNS = 18


def simulated(times: np.ndarray, controls: np.ndarray | None) -> pd.DataFrame:
    """Plays a table of times, a row for each night."""
    night, case = np.indices(times.shape).reshape(2, -1)
    rows = pd.DataFrame({"case": case.astype(str), "run": night, "order": night, "time_ms": times.ravel()})
    rows = rows.assign(baseline_ms=np.nan if controls is None else controls.ravel(), status="ok", retimed=False)
    return replay(History(rows.assign(gpu="", protocol="")))


def on_noise(controlled: bool) -> dict[str, float]:
    rng = np.random.default_rng(0)

    def noise(nights: int) -> np.ndarray:
        return rng.normal(1, NOISE, (nights, CASES))

    caught, red, drifts = [], [], []
    planted = np.arange(CASES) % 10 == 0
    for nights in range(12, 72):
        times = noise(nights)
        times[-2:, planted] *= 1.05
        verdicts = simulated(times, noise(nights) if controlled else None).verdict.to_numpy().reshape(times.shape)
        caught += list(np.isin(verdicts[-2, planted], ["suspect", "slower"]) & (verdicts[-1, planted] == "slower"))
    for _ in range(15):
        rows = simulated(noise(90), noise(90) if controlled else None)
        red += list(((rows.verdict == "slower") | rows.machine_since.notna()).groupby(rows.run).any()[ENOUGH_RUNS:])
    for nights in 10, 20, 40, 80:
        times = noise(20 + nights)
        times[20:, planted] *= np.linspace(1, 1.1, nights + 1)[1:, None]
        verdicts = simulated(times, noise(20 + nights) if controlled else None).verdict.to_numpy()
        drifts += list(verdicts[-CASES:][planted] == "slower")
    return {"caught": float(np.mean(caught)), "red": float(np.mean(red)), "drifts": float(np.mean(drifts))}


def on_history(history: History) -> dict[str, float]:
    """A planted step counts only if it brings a new `slower`, so a case that was slower anyway earns nothing."""
    rows, rng, confirmed = history.rows, np.random.default_rng(0), []
    for first in np.linspace(ENOUGH_RUNS, rows.order.max() - 1, PLANTED_RUNS).round():
        in_both = np.intersect1d(rows.case[rows.order == first], rows.case[rows.order == first + 1])
        for _ in range(2 if len(in_both) > 500 else 6):
            chosen = rng.choice(in_both, max(1, round(PLANTED_SHARE * len(in_both))), replace=False)
            own = rows[rows.order <= first + 1]
            planted = own.case.isin(chosen) & (own.order >= first)
            played = replay(History(own.assign(time_ms=own.time_ms * np.where(planted, 1.1, 1))))[planted]
            cases = played.groupby("case")
            confirmed += list(cases.new.any() & (cases.verdict.last() == "slower"))
    return {"new": float(replay(history).new.mean()), "confirmed": float(np.mean(confirmed)), "planted": len(confirmed)}


def main() -> int:
    met = []
    for controlled in False, True:
        found = on_noise(controlled)
        print(f"{CASES} cases at {NOISE:.0%} noise, {'with' if controlled else 'without'} controls")
        print(f"  5% steps suspect at once and slower next  {found['caught']:.1%}  (target: 90% or more)")
        print(f"  nights falsely red                        {found['red']:.1%}  (target: 5% or fewer)")
        print(f"  drifts caught by the time they reach 10%  {found['drifts']:.1%}")
        met += [found["caught"] >= 0.9, found["red"] <= 0.05]
    for path in map(Path, sys.argv[1:]):
        found = on_history(read_history(path))
        print(path.name)
        print(f"  case-runs with a new slower               {found['new']:.2%}  (target: under 0.5%)")
        print(f"  10% steps confirmed by their second run   {found['confirmed']:.1%}  (target: over 50%)", end="")
        print(f", of {found['planted']:,}")
        met += [found["new"] < 0.005, found["confirmed"] > 0.5]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
