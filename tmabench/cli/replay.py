"""`tmabench replay`."""

import math
from pathlib import Path
from typing import Annotated

import typer

from tmabench.cli import options
from tmabench.cli.output import counted, listed, print_json, print_table, print_text


def replay(
    table: Annotated[Path, typer.Argument(metavar="TABLE.csv", help="A column for each knob, time_ms and status.")],
    trials: Annotated[int, typer.Option(min=1, metavar="N", help="Evaluations in each search.")] = 100,
    seeds: Annotated[int, typer.Option(min=1, metavar="N", help="How many searches.")] = 10,
    sampler: options.Sampler = "gp",
    as_json: options.Json = False,
) -> None:
    """Run the search on a measured table, and score it.

    The score is the optimum's time over the best found, as a mean over the seeds. It needs no GPU.
    """
    from tmabench.jobs import replay as job
    from tmabench.tuning.measured import read_measured
    from tmabench.tuning.search import check_sampler

    check_sampler(sampler)
    space, times = read_measured(table)
    scores = job.replay(space, times, sampler, trials, seeds)
    failed = sum(map(math.isinf, times.values()))
    if as_json:
        run = {"sampler": sampler, "trials": len(scores), "seeds": seeds, "configs": len(times), "failed": failed}
        print_json({"score": scores[-1], **run, "curve": scores})
        return
    print_text(f"{table}: {counted(len(times), 'config')} of {listed(space.knobs)}; {failed:,} failed")
    print_text(f"the {sampler} sampler, {counted(seeds, 'seed')}")
    marks = [mark for mark in (10, 25, 50, 100, 200, 500, 1000) if mark < len(scores)] + [len(scores)]
    rows = [[str(mark), f"{scores[mark - 1]:.3f}"] for mark in marks]
    print_table([["evaluations", "optimum / best found"], *rows], right=(0, 1))
