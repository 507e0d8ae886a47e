"""Runs the search on a measured table, to judge a sampler with no GPU."""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence

from tmabench.kernels import Config
from tmabench.tuning.measured import MeasuredSpace
from tmabench.tuning.search import Search


def replay(
    space: MeasuredSpace,
    times: Mapping[Config, float],
    sampler: str,
    trials: int,
    seeds: int,
    starts: Sequence[Config] = (),
) -> list[float]:
    """After each evaluation, the optimum's time over the best found, as a mean over seeds. A failure costs one."""
    optimum = min(times.values())
    runs = []
    for seed in range(seeds):
        search = Search(space, sampler, seed, starts)
        best, scores = math.inf, []
        for config in itertools.islice(iter(search.ask, None), trials):
            search.tell(config, times[config])
            best = min(best, times[config])
            scores.append(optimum / best)
            if best == optimum:
                break  # The score can change no more.
        runs.append(scores + scores[-1:] * (min(trials, len(times)) - len(scores)))
    return [statistics.fmean(scores) for scores in zip(*runs, strict=True)]
