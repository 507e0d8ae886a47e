"""Makes the report: one HTML page that holds its charts, their data and Plotly itself."""

from pathlib import Path

import jinja2
import pandas as pd
import plotly.io
from plotly.graph_objects import Figure
from plotly.offline import get_plotlyjs

from tmabench import __version__, charts
from tmabench.charts.trials import rate_text, time_text
from tmabench.results import summaries
from tmabench.results.damage import noting_damage
from tmabench.results.history import read_history
from tmabench.results.table import load_some, of_case
from tmabench.results.verdicts import play

MOST_DETAILED = 40  # Cases with charts of their own.
_MOST_ROWS = 1000  # Of a table.


def report(folder: Path, case: str | None = None) -> str:
    """Raises `InputError`. With `case`, it covers only the cases of that name, pattern or words."""
    (trials, history), damage = noting_damage(lambda: (load_some(folder, case), read_history(folder)))
    played = play(history)
    measured = trials[trials.device == "gpu"]
    kinds = [own for own in (measured, trials[~trials.case.isin(measured.case.unique())]) if len(own)]
    with_winners = [own for own in kinds if own.winner.any()] or kinds[:1]
    table = charts.winner_table(trials)
    searches = trials[trials.phase == "search"].groupby(["case", "gpu"], dropna=False, sort=False)
    detailed = sorted(searches.size().items(), key=lambda pair: -pair[1])[:MOST_DETAILED]
    verdicts = charts.verdicts(played)
    benched = (verdicts if case is None else of_case(verdicts, case)).case.unique()
    flagged, _ = summaries.split_findings(played.judgement)
    return _template().render(
        title=", ".join(name for name in trials.study[trials.phase != "bench"].unique()[:4]) or folder.resolve().name,
        trials=len(trials),
        cases=trials.case.nunique(),
        runs=trials.run.nunique(),
        newest=trials.timestamp.max().strftime("%Y-%m-%d %H:%M UTC"),
        origins=trials[["gpu", "driver", "ptxas", "triton", "torch"]].fillna("").drop_duplicates()[-8:].to_numpy(),
        measured=len(measured),
        estimated=len(trials) - len(measured),
        damage=damage,
        unsettled=sorted(set(trials.case.unique()) - set(table.case)),
        winners=[
            {k: None if pd.isna(v) else v for k, v in row.items()} for row in table[:_MOST_ROWS].to_dict("records")
        ],
        winner_count=len(table),
        answer=[_json(charts.winners(own)) for own in with_winners],
        rooflines=[_json(charts.roofline(own)) for own in with_winners],
        searches=dict(_search(searches.get_group(key), trials.gpu.nunique() > 1) for key, _ in detailed),
        search_count=searches.ngroups,
        failures=_json(charts.failures(trials)),
        judgement=played.judgement,
        headline=summaries.headline(played.judgement),
        flagged=summaries.columns(played.judgement, flagged[:_MOST_ROWS]) if flagged else [],
        nights=_json(charts.nights(played)),
        histories={name: [_json(charts.history(played, name))] for name in benched[:MOST_DETAILED]},
        history_count=len(benched),
        plotly=get_plotlyjs(),
        version=__version__,
    )


def _search(trials: pd.DataFrame, several_gpus: bool) -> tuple[str, list[str]]:
    first = trials.iloc[0]
    where = " (estimated)" if first.device != "gpu" else f" on {first.gpu}" * several_gpus
    return first.case + where, [_json(draw(trials)) for draw in (charts.progress, charts.knob_effects, charts.heat_map)]


def _json(figure: Figure) -> str:
    """Safe inside a script element."""
    return str(plotly.io.to_json(figure, validate=False)).replace("<", "\\u003c")


def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader("tmabench.jobs", "")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"time": time_text, "rate": rate_text, "count": "{:,}".format}
    return environment.get_template("report.html")
