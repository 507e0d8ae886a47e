"""`tmabench tune`."""

from typing import Annotated

import typer

from tmabench.cli import options
from tmabench.cli.output import print_json, say

_TRIALS_HELP = "The most distinct configs for a case, stored ones included.  [default: the study's, or 100]"


def tune(
    target: options.Target,
    shapes: options.Shapes = None,
    sets: options.Sets = None,
    trials: Annotated[int | None, typer.Option(min=1, metavar="N", help=_TRIALS_HELP)] = None,
    time: options.Time = None,
    seed: options.Seed = 0,
    sampler: options.Sampler = "gp",
    device: options.Device = options.DeviceChoice.AUTO,
    results: options.Results = options.RESULTS,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the cases and their cost, and run none.")] = False,
    as_json: options.Json = False,
) -> None:
    """Search for each case's fastest correct kernel.

    Every trial is stored as it ends, so the same command carries on from where it stopped.
    """
    from tmabench.cli.target import print_plan, read_checked
    from tmabench.cli.watch import Watch, opened
    from tmabench.cli.winners import exit_status, print_winners, winners_document
    from tmabench.jobs import tune as job
    from tmabench.tuning.budget import Budget
    from tmabench.tuning.journal import Journal
    from tmabench.tuning.loop import Strategy
    from tmabench.tuning.study import read_duration

    study = read_checked(target, sets, shapes)
    time_s = study.time_s if time is None else read_duration(time)
    budget = Budget(time_s)
    strategy = Strategy(trials or study.trials or Strategy.trials, sampler, seed)
    if dry_run:
        raise typer.Exit(print_plan(study, strategy.trials, time_s, as_json))
    with Journal(results, study) as journal, opened(device) as running, Watch(len(study.entries)) as watch:
        say(f"Trials are stored in {results}. If this run is stopped, the same command carries on.")
        outcomes = job.tune(study, running, journal, strategy, budget, watch)
    if as_json:
        print_json(winners_document(running.identity, outcomes))
    else:
        print_winners(running.identity, outcomes)
    raise typer.Exit(exit_status(outcomes))
