"""What a search or a sweep found. `case` is a name, or enough of one; with none, it is the case with most trials."""

import math

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from tmabench.charts import style
from tmabench.charts.style import Part, axis, chart, empty, note, text
from tmabench.charts.trials import config_text, in_order, knobs_of, rate_text, searched, subject
from tmabench.kernels import WORKLOADS, InputError, nearest
from tmabench.results.table import of_case

_MOST_DOTS = 300
_MOST_REASONS = 12
_PANELS_ACROSS = 4
_NO_KNOB = "all trials"
_NO_TRIALS = "No search trial of this case has a time or an estimate."
_STATUS_COLOURS = {"build-failed": style.GREY, "wrong": style.RED, "fault": "#d9622b", "timeout": "#8a4fbf"}


def progress(trials: pd.DataFrame, case: str | None = None) -> Figure:
    """Each trial in the order tried, and the best so far."""
    rows = searched(trials, case)
    if rows.rate.isna().all():
        return empty("The search's progress", _NO_TRIALS)
    rows = rows.set_axis(range(1, len(rows) + 1))
    estimated, best = bool(rows.estimated.iloc[0]), rows.rate.cummax().ffill()
    steps = best[(best.diff() != 0) | (best.index == len(rows))].dropna()
    dots, failed = _thinned(rows.dropna(subset="rate")), _thinned(rows[rows.status != "ok"])
    line = {"color": style.colour(estimated), "shape": "hv", "dash": "dash" if estimated else "solid"}
    traces = [
        _dots(dots.index.tolist(), dots.rate, estimated)
        | {"name": "trial", "hovertext": [text(config_text(config), 70) for config in dots.config]},
        {"x": steps.index.tolist(), "y": steps.tolist(), "mode": "lines", "line": line, "name": "best so far"},
        {"x": failed.index.tolist(), "y": [0] * len(failed), "mode": "markers", "name": "failed", "cliponaxis": False}
        | {"marker": {"symbol": "x", "color": style.RED}, "hoverinfo": "text"}
        | {"hovertext": [text(reason[:300], 70) for reason in failed.status + ": " + failed.reason]},
    ]
    close = (best >= 0.99 * best.max()).idxmax()
    return chart(
        "The search's progress",
        f"{subject(rows)}. Within 1% of its best after {close:,} of {len(rows):,} trials.",
        traces,
        280,
        estimated,
        xaxis=axis("trial", tickformat=",d", **{"dtick": 1} if len(rows) < 12 else {}),
        yaxis=axis(_rate_title(rows), range=[0, best.max() * 1.08], tickformat=",~r"),
        showlegend=True,
    )


def knob_effects(trials: pd.DataFrame, case: str | None = None) -> Figure:
    """A panel for each knob that was varied, with the best that each of its values reached."""
    rows = searched(trials, case).dropna(subset="rate")
    if rows.empty:
        return empty("Each knob's effect", _NO_TRIALS)
    knobs, shares, estimated = _ranked_knobs(rows), rows.rate / rows.rate.max(), bool(rows.estimated.iloc[0])
    if knobs.columns.empty:
        return empty("Each knob's effect", f"{subject(rows)}: no knob{' that it can see' * estimated} was varied.")
    dots = _thinned(rows).index
    jitter = pd.Series(np.random.default_rng(0).uniform(-0.2, 0.2, len(dots)), dots)
    across = min(_PANELS_ACROSS, len(knobs.columns))
    down = math.ceil(len(knobs.columns) / across)
    traces: list[Part] = []
    layout: Part = {"annotations": []}
    for panel, knob in enumerate(knobs.columns):
        number, (row, column) = str(panel + 1) if panel else "", divmod(panel, across)
        values = in_order(knobs[knob])
        grouped = shares.groupby(knobs[knob])
        x = (knobs[knob][dots].map({value: place for place, value in enumerate(values)}) + jitter).astype(float)
        best = {
            "y": grouped.max()[values].round(4).tolist(),
            "mode": "lines+markers",
            "line": {"color": style.colour(estimated), "dash": "dash" if estimated else "solid", "width": 1.5},
            "hovertext": [text(f"{knob}={value}: the best of {grouped.size()[value]:,}") for value in values],
            "hoverinfo": "text+y",
        }
        on = {"xaxis": f"x{number}", "yaxis": f"y{number}"}
        traces += [_dots(x.round(2).tolist(), shares[dots], estimated, 4) | on | {"hoverinfo": "skip"}, best | on]
        left, top, every = column / across, 1 - (row + 0.12) / down, math.ceil(len(values) / 10)
        labels = [text(value).replace("_", "_<br>", 1) for value in values[::every]]
        ticks = {"tickvals": list(range(0, len(values), every)), "ticktext": labels}
        ticks |= {"tickfont": {"size": 10}, "range": [-0.5, len(values) - 0.5], "showgrid": False}
        layout[f"xaxis{number}"] = axis(domain=[left, left + 0.92 / across], anchor=f"y{number}", **ticks)
        scale = {"range": [max(0, shares.min() - 0.05), 1.04], "tickformat": ".0%", "showticklabels": not column}
        layout[f"yaxis{number}"] = axis(domain=[top - 0.64 / down, top], anchor=f"x{number}", **scale)
        place = {"xref": "paper", "yref": "paper", "xanchor": "left", "yanchor": "bottom"}
        layout["annotations"].append(note(f"<b>{text(knob)}</b>", left, top, **place))
    subtitle = f"{subject(rows)}. A dot is a trial's share of the best speed. A value with few says little."
    return chart(
        "Each knob's effect", subtitle, traces, 190 * down, estimated, **layout, margin=style.MARGIN | {"b": 10}
    )


def heat_map(trials: pd.DataFrame, case: str | None = None, x: str = "stages", y: str = "box") -> Figure:
    """The best rate for each pair of two knobs' values. Where there is no `box` knob, it is the `block_*` tile."""
    rows, best, x, y = _best_by(trials, case, x, y)
    if best.empty:
        return empty("Heat map", _NO_TRIALS)
    estimated = bool(rows.estimated.iloc[0])
    mark, best = "≈" * estimated, best.loc[best.max(axis="columns").rank(ascending=False, method="first") <= 32]
    cells = {
        "type": "heatmap",
        "z": best.to_numpy().tolist(),
        "text": [["" if math.isnan(rate) else mark + rate_text(rate) for rate in row] for row in best.to_numpy()],
        "texttemplate": "%{text}",
        "colorscale": [[0, "#fbeccb"], [1, "#8a5200"]] if estimated else [[0, "#e3edfa"], [1, "#123f80"]],
        "colorbar": style.COLOUR_BAR | {"title": {"text": _rate_title(rows), "side": "right"}},
        "hoverinfo": "skip",
        "xgap": 2,
        "ygap": 2,
    }
    ticks = {"tickvals": list(range(len(best.columns))), "ticktext": list(map(text, best.columns)), "showgrid": False}
    return chart(
        f"Speed by {x}" if y == _NO_KNOB else f"Speed by {y} and {x}",
        f"{subject(rows)}. The best trial in each cell; a blank has none.",
        [cells],
        max(150, 26 * len(best)),
        estimated,
        xaxis=axis(text(x), **ticks),
        yaxis=style.rows_axis(best.index.tolist()),
    )


def sweep(trials: pd.DataFrame, case: str | None = None, x: str = "stages", by: str = "box") -> Figure:
    """The best rate along one knob, as a line for each of the eight best values of another."""
    rows, best, x, by = _best_by(trials, case, x, by)
    if best.empty:
        return empty("Sweep", _NO_TRIALS)
    estimated = bool(rows.estimated.iloc[0])
    best = best.loc[best.max(axis="columns").rank(ascending=False, method="first") <= len(style.SERIES)]
    lines = [
        {"x": list(map(text, best.columns)), "y": rates.tolist(), "name": text(value), "connectgaps": True}
        | {"mode": "lines+markers", "line": {"color": colour, "dash": "dash" if estimated else "solid"}}
        for (value, rates), colour in zip(best.iterrows(), style.SERIES, strict=False)
    ]
    return chart(
        f"Speed along {x}",
        f"{subject(rows)}. Each point is the best over the other knobs.",
        lines,
        300,
        estimated,
        xaxis=axis(text(x), type="category"),
        yaxis=axis(_rate_title(rows), rangemode="tozero", tickformat=",~r"),
        showlegend=True,
        legend={"title": {"text": text(by)}},
    )


def failures(trials: pd.DataFrame, case: str | None = None) -> Figure:
    """Why variants failed, in one case or in all. Reasons that differ only in their numbers are counted together."""
    rows = trials if case is None else of_case(trials, case)
    failed = rows.loc[rows.status != "ok", ["status", "reason"]].fillna("")
    if failed.empty:
        return empty("Why variants failed", f"None of the {len(rows):,} trials failed.")
    kinds = failed.reason.str.replace(r"^in the emulator, on [^:]*:", "in the emulator:", regex=True).str[:400]
    kinds = kinds.str.replace(r"\b(0x[0-9a-f]+|\d[\d.,]*\d|\d)(e[-+]?\d+)?\b", "N", regex=True).str[:110]
    counts = failed.groupby(["status", kinds.rename("kind")]).reason.agg(["size", "last"]).reset_index()
    counts = counts.sort_values("size", ascending=False, kind="stable")
    shown = counts[:_MOST_REASONS]
    bars = {
        "type": "bar",
        "orientation": "h",
        "x": shown["size"].tolist(),
        "text": [f"{count:,}" for count in shown["size"]],
        "textposition": "outside",
        "cliponaxis": False,
        "width": 0.55,
        "marker": {"color": [_STATUS_COLOURS.get(status, style.GREY) for status in shown.status]},
        "hovertext": [text(f"For example: {reason[:400]}", 70) for reason in shown["last"]],
        "hoverinfo": "text",
    }
    cut = f" Shown: the commonest {_MOST_REASONS} of {len(counts):,} reasons." * (len(counts) > _MOST_REASONS)
    return chart(
        "Why variants failed",
        f"{len(failed):,} of {len(rows):,} trials. None of them is ranked.{cut}",
        [bars],
        40 * len(shown) + 10,
        xaxis=axis(range=[0, shown["size"].max() * 1.1], showticklabels=False, showgrid=False),
        yaxis=style.rows_axis((shown.status + ": " + shown.kind).tolist()),
    )


def _best_by(trials: pd.DataFrame, case: str | None, x: str, y: str) -> tuple[pd.DataFrame, pd.DataFrame, str, str]:
    """The trials, their best rates by `y` and `x`, and the names of those two."""
    rows = searched(trials, case).dropna(subset="rate")
    if rows.empty:
        return rows, rows, x, y
    knobs = knobs_of(rows)
    if y == "box" and y not in knobs and {"block_m", "block_n", "block_k"} <= set(knobs):
        y = "tile (m x n x k)"
        knobs[y] = knobs.block_m + "x" + knobs.block_n + "x" + knobs.block_k
    # A user's own workload may have neither default, and then its knobs with the most values stand in.
    spare = [name for name in knobs.nunique().sort_values(ascending=False).index if name not in (x, y)]
    knobs[_NO_KNOB], spare = "", [*spare, _NO_KNOB, _NO_KNOB]
    x, y = (spare.pop(0) if name in ("stages", "box") and name not in knobs else name for name in (x, y))
    for name in x, y:
        if name not in knobs:
            raise InputError(f"{rows.case.iloc[0]} has no knob {name}; {nearest(name, knobs.columns[:-1])}")
    best = rows.rate.groupby([knobs[y].rename("y"), knobs[x].rename("x")]).max().unstack()
    return rows, best.reindex(index=in_order(knobs[y]), columns=in_order(knobs[x])).dropna(how="all"), x, y


def _ranked_knobs(rows: pd.DataFrame) -> pd.DataFrame:
    """Those that were varied, the strongest first. Estimates say nothing of a knob that the model can't see."""
    knobs, first = knobs_of(rows), rows.iloc[0]
    varied = [str(knob) for knob in knobs if knobs[knob].nunique() > 1]
    if first.estimated and first.workload in WORKLOADS:
        varied = [knob for knob in varied if knob in WORKLOADS[first.workload].modelled]
    worst_best = {knob: rows.rate.groupby(knobs[knob]).max().min() for knob in varied}
    return knobs[sorted(varied, key=worst_best.__getitem__)]


def _thinned(rows: pd.DataFrame) -> pd.DataFrame:
    return rows if len(rows) <= _MOST_DOTS else rows.sample(_MOST_DOTS, random_state=0).sort_index()


def _dots(x: list[float], y: "pd.Series[float]", estimated: bool, size: int = 6) -> Part:
    marker = {"color": style.colour(estimated), "size": size, "opacity": 0.7 if estimated else 0.35}
    marker["symbol"] = "circle-open" if estimated else "circle"
    return {"x": x, "y": y.round(3).tolist(), "mode": "markers", "marker": marker, "hoverinfo": "text+y"}


def _rate_title(rows: pd.DataFrame) -> str:
    return f"{'estimated ' if rows.estimated.iloc[0] else ''}{rows.unit.iloc[0]}"
