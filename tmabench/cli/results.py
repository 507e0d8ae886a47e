"""`tmabench results`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tmabench.cli import options
from tmabench.cli.output import counted, duration, print_json, print_table, print_text, say
from tmabench.cli.report import CaseName, Folder

if TYPE_CHECKING:
    import pandas as pd


def results(
    folder: Folder = options.RESULTS,
    case: CaseName = None,
    where: Annotated[
        list[str] | None,
        Option(metavar="COLUMN=A,B", help="Only such trials: status=ok, stages!=2, 'time_ms<0.5'. May be repeated."),
    ] = None,
    winners: Annotated[bool, Option("--winners", help="Only each case's newest winner on each GPU model.")] = False,
    top: Annotated[int | None, Option(min=1, metavar="N", help="Only each case's N fastest trials.")] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Write the trials to a .csv or .parquet file.")] = None,
    as_json: options.Json = False,
) -> None:
    """List, filter and convert what is stored.

    It sums up each case or, given a filter, lists the trials. Folders merge by copying their files.
    """
    from tmabench.jobs import results as job
    from tmabench.results.output import write_output
    from tmabench.results.table import load_some

    stored = load_some(folder, case)
    trials = job.filtered(stored, where or ())
    if winners:
        trials = trials[trials.winner.eq(True)].drop_duplicates(["case", "gpu"], keep="last")
    if top:
        trials = job.fastest(trials, top)
    if out:
        write_output(out, job.converted(trials, out), folder)
        say(f"Wrote {counted(len(trials), 'trial')} to {out}.")
    listing = bool(where or winners or top) and not out
    if as_json:
        print_json({"cases": job.records(job.summary(trials))} | ({"trials": job.records(trials)} if listing else {}))
    elif trials.empty:
        print_text(f"None of the {counted(len(stored), 'trial')} in {folder} matches.")
    elif listing:
        _print_trials(trials)
    elif not out:
        _print_summary(job.summary(trials))


def _time(time_ms: float, estimate_ms: float) -> str:
    return (
        duration(time_ms)
        if not math.isnan(time_ms)
        else "-"
        if math.isnan(estimate_ms)
        else f"est. {duration(estimate_ms)}"
    )


def _print_summary(summary: "pd.DataFrame") -> None:
    rows = [["case", "GPU", "runs", "trials", "failed", "best", "newest (UTC)"]]
    for row in summary.fillna({"gpu": "none"}).to_dict("records"):
        counts = [f"{row[name]:,}" for name in ("runs", "trials", "failed")]
        best = _time(row["best_time_ms"], row["best_estimate_ms"])
        rows.append([row["case"], row["gpu"], *counts, best, f"{row['newest']:%Y-%m-%d %H:%M}"])
    print_table(rows, right=range(2, 6), wrap=0)


def _print_trials(trials: "pd.DataFrame") -> None:
    from tmabench.charts.trials import config_text

    for _, own in trials.fillna({"gpu": "no GPU", "reason": ""}).groupby(["case", "gpu"], sort=False):
        rows = [["phase", "status", "time", "config"]]
        for row in own.to_dict("records"):
            config = config_text(row["config"]) + f" ({row['reason']})" * bool(row["reason"])
            rows.append([row["phase"], row["status"], _time(row["time_ms"], row["estimate_ms"]), config])
        print_text(f"{own.case.iloc[0]}, on {own.gpu.iloc[0]}")
        print_table(rows, right=[2], indent=2)
