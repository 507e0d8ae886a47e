"""`tmabench tune`."""

from typing import Annotated

import typer

from tmabench.cli import options
from tmabench.cli.output import print_json, say

_TRIALS_HELP = "The most distinct configs for a case, stored ones included.  [default: the study's, or 100]"
_PATIENCE_HELP = "End a search after N trials with no gain of 1%; 0 never ends one early.  [default: from --trials]"
_GPUS_HELP = "Use several GPUs, counted within CUDA_VISIBLE_DEVICES."
_CLUSTER_HELP = "Run on the workers of this Dask scheduler, one a GPU."


def tune(
    target: options.Target,
    shapes: options.Shapes = None,
    sets: options.Sets = None,
    trials: Annotated[int | None, typer.Option(min=1, metavar="N", help=_TRIALS_HELP)] = None,
    time: options.Time = None,
    patience: Annotated[int | None, typer.Option(min=0, metavar="N", help=_PATIENCE_HELP)] = None,
    seed: options.Seed = 0,
    sampler: options.Sampler = "gp",
    device: options.Device = options.DeviceChoice.AUTO,
    gpus: Annotated[str | None, typer.Option(metavar="all|0,2", help=_GPUS_HELP)] = None,
    cluster: Annotated[str | None, typer.Option(metavar="ADDRESS", help=_CLUSTER_HELP)] = None,
    results: options.Results = options.RESULTS,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the cases and their cost, and run none.")] = False,
    as_json: options.Json = False,
) -> None:
    """Search for each case's fastest correct kernel.

    Every trial is stored as it ends, so the same command carries on from where it stopped.
    """
    from tmabench.cli.target import print_plan, read_checked
    from tmabench.cli.watch import Watch, opened_fleet
    from tmabench.cli.winners import exit_status, print_tuning, tuning_document
    from tmabench.jobs import tune as job
    from tmabench.tuning.budget import Budget
    from tmabench.tuning.journal import Journal
    from tmabench.tuning.loop import Strategy
    from tmabench.tuning.study import read_duration

    study = read_checked(target, sets, shapes)
    time_s = study.time_s if time is None else read_duration(time)
    budget = Budget(time_s)
    strategy = Strategy(trials or study.trials or Strategy.trials, sampler, seed, patience)
    if dry_run:
        raise typer.Exit(print_plan(study, strategy.trials, time_s, as_json))
    with (
        opened_fleet(device, gpus, cluster) as fleet,
        Journal(results, study) as journal,
        Watch(len(study.addressable), device) as watch,
    ):
        say(f"Trials are stored in {results}. If this run is stopped, the same command carries on.")
        tuning = job.tune_on(study, fleet, journal, strategy, budget, watch)
    if as_json:
        print_json(tuning_document(tuning))
    else:
        print_tuning(tuning)
    raise typer.Exit(exit_status([outcome for outcomes in tuning.outcomes.values() for outcome in outcomes]))
