"""Runs the search on a measured table, to judge a sampler with no GPU."""

import itertools
import statistics
from collections.abc import Mapping, Sequence

from tmabench.kernels import Config
from tmabench.tuning.measured import MeasuredSpace
from tmabench.tuning.search import Search


def evaluations(
    space: MeasuredSpace,
    times: Mapping[Config, float],
    sampler: str,
    trials: int,
    seed: int,
    starts: Sequence[Config] = (),
) -> list[Config]:
    """What one search asks for, which is all that it is told. It is cut short once nothing better is left to find."""
    optimum = min(times.values())
    search, asked = Search(space, sampler, seed, starts), []
    for config in itertools.islice(iter(search.ask, None), trials):
        search.tell(config, times[config])
        asked.append(config)
        if times[config] == optimum:
            break
    return asked


def replay(space: MeasuredSpace, times: Mapping[Config, float], sampler: str, trials: int, seeds: int) -> list[float]:
    """After each evaluation, the optimum's time over the best found, as a mean over seeds. A failure costs one."""
    optimum, trials = min(times.values()), min(trials, len(times))
    runs = []
    for seed in range(seeds):
        found = (optimum / times[config] for config in evaluations(space, times, sampler, trials, seed))
        scores = list(itertools.accumulate(found, max))
        runs.append(scores + scores[-1:] * (trials - len(scores)))
    return [statistics.fmean(scores) for scores in zip(*runs, strict=True)]
