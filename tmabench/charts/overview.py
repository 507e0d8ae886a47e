"""The winners: against their baselines, against the roofline, and as a table."""

import json
import shlex
import statistics

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from tmabench.charts import style
from tmabench.charts.style import Part, axis, chart, empty, note, text
from tmabench.charts.trials import config_text, rate_text, time_text, with_rates
from tmabench.kernels import WORKLOADS, spell
from tmabench.results import TIE

_MOST_BARS = 48
_MOST_CONFIGS = 300  # In hover labels. More would swell the report.
_NO_WINNERS = "There are none yet: tmabench tune finds them."


def winner_table(trials: pd.DataFrame) -> pd.DataFrame:
    """Each case's winner on each GPU model, as last timed. `speedup` is the baseline's time over the winner's."""
    rows = _winners(trials)
    rows["command"] = [_command(row) for row in rows.to_dict("records")]
    figures = ["time_ms", "estimate_ms", "baseline_ms", "speedup", "rate", "unit", "roofline"]
    return rows[["case", "gpu", "estimated", "status", *figures, "checked", "config", "command"]]


def winners(trials: pd.DataFrame) -> Figure:
    """Measured winners against their baselines. With no baseline's time, it shows their shares of the roofline."""
    rows = _one_kind(trials)
    if rows.empty:
        return empty("Winners", _NO_WINNERS)
    if rows.speedup.isna().all():
        return _shares(rows)
    rows = rows.dropna(subset="speedup")
    names = {WORKLOADS[name].baseline_name if name in WORKLOADS else "their baselines" for name in rows.workload}
    baseline = names.pop() if len(names) == 1 else "their baselines"
    faster, slower = (rows.speedup > 1 + TIE).sum(), (1 / rows.speedup > 1 + TIE).sum()
    summary = (
        f"{_where(rows)} {faster} faster, {len(rows) - faster - slower} within {TIE:.0%}, {slower} slower; "
        f"geometric mean {statistics.geometric_mean(rows.speedup):.3f}x."
    )
    rows, cut = _extremes(rows, "speedup")
    colours = np.select([rows.speedup > 1 + TIE, 1 / rows.speedup > 1 + TIE], [style.GREEN, style.RED], style.GREY)
    bars = _bars(rows, rows.speedup - 1, [f"{ratio:.2f}x" for ratio in rows.speedup]) | {"base": 1}
    low, high = min(rows.speedup.min(), 0.97), max(rows.speedup.max(), 1.03)
    room = (high - low) * 0.12
    return chart(
        f"Winners against {baseline}",
        summary + cut,
        [bars | {"marker": {"color": colours.tolist()}}],
        style.rows_height(_labels(rows), 26),
        xaxis=axis("the baseline's time over the winner's: right is faster", range=[low - room, high + room]),
        shapes=[{"type": "line", "x0": 1, "x1": 1, "y0": 0, "y1": 1, "yref": "paper", "line": {"width": 1}}],
        **_row_labels(rows),
    )


def roofline(trials: pd.DataFrame) -> Figure:
    """Winners that compute, by operations a byte, and winners that only move data, by size."""
    rows = _one_kind(trials)
    if rows.empty:
        return empty("Roofline", _NO_WINNERS)
    estimated = bool(rows.estimated.iloc[0])
    panels = [own for own in (rows[rows.flops > 0], rows[~(rows.flops > 0)]) if len(own)]
    traces: list[Part] = []
    layout: Part = {"annotations": []}
    for own, number, domain in zip(panels, ["", "2"], [(0, 0.58), (0.68, 1)] if panels[1:] else [(0, 1)], strict=False):
        computes = own.flops.iloc[0] > 0
        x, work = (own.flops / own.bytes, own.flops / 1e9) if computes else (own.bytes / 2**20, own.bytes / 1e6)
        on = {"xaxis": f"x{number}", "yaxis": f"y{number}"}
        roofs = _roofs(own, x.min() / 3, x.max() * 3)
        traces += [roof | on for roof in roofs]
        baselines = {"symbol": "x-thin", "size": 8, "line": {"width": 1.5, "color": style.MUTED}}
        ours = {"symbol": "circle-open" if estimated else "circle", "size": 10, "color": style.colour(estimated)}
        if len(own) > 100:
            ours["size"] = baselines["size"] = 4
        for name, time_ms, marker in ("winner", own.cost_ms, ours), ("baseline", own.baseline_ms, baselines):
            if time_ms.notna().any():
                points = {"x": x.tolist(), "y": (work / time_ms).tolist(), "mode": "markers", "marker": marker}
                labels = {"name": "estimate" if estimated else name, "legendgroup": name, "showlegend": not number}
                traces.append(points | on | labels | _hover(own))
        x_title, unit = ("operations a byte", "TFLOP/s") if computes else ("MiB moved", "GB/s")
        scale = {"type": "log", "dtick": "D2", "tickformat": ",~r"}
        wide = {"dtick": 1} if x.max() > 30 * x.min() else {}
        layout[f"xaxis{number}"] = axis(x_title, domain=domain, anchor=f"y{number}", **scale | wide)
        scale = scale if computes else {"rangemode": "tozero", "tickformat": ",~r"}
        layout[f"yaxis{number}"] = axis("estimated " * estimated + unit, anchor=f"x{number}", **scale)
        for roof in roofs:
            y = np.log10(roof["y"][-1]) if computes else roof["y"][-1]
            place = {"xref": f"x{number}", "yref": f"y{number}", "xanchor": "right", "yanchor": "bottom"}
            layout["annotations"].append(note(roof["name"], np.log10(roof["x"][-1]) - 0.02, y, **place))
    subtitle = f"{_where(rows)} The line is the chip's quoted peak, with every tensor in DRAM."
    return chart("Roofline", subtitle, traces, 340, estimated, showlegend=True, **layout)


def _winners(trials: pd.DataFrame) -> pd.DataFrame:
    rows = with_rates(trials[trials.winner.eq(True) | (trials.phase == "bench")])
    rows = rows[~rows.estimated | ~rows.case.isin(rows.case[~rows.estimated])]
    first = rows.groupby(["case", "gpu"], dropna=False, sort=False).ngroup()
    rows = rows.assign(first=first).drop_duplicates("first", keep="last").sort_values("first", ignore_index=True)
    config = pd.Series(map(config_text, rows.config), dtype=object)
    return rows.assign(
        knobs=rows.config, config=config, speedup=rows.baseline_ms / rows.cost_ms, roofline=rows.floor_ms / rows.cost_ms
    )


def _command(row: Part) -> str:
    workload, *problem = row["case"].split()
    if not pd.isna(row["workload_file"]):
        workload = f"{row['workload_file']}:{workload.rpartition(':')[2]}"
    sets = [word for knob, value in json.loads(row["knobs"]).items() for word in ("--set", f"{knob}={spell(value)}")]
    return shlex.join(["tmabench", "tune", workload, *problem, *sets])


def _one_kind(trials: pd.DataFrame) -> pd.DataFrame:
    """Estimates never share a chart with measurements."""
    rows = _winners(trials).dropna(subset="cost_ms")
    return rows[rows.estimated == rows.estimated.all()]


def _where(rows: pd.DataFrame) -> str:
    return "From the model." if rows.estimated.all() else f"Measured on {', '.join(rows.gpu.unique())}."


def _shares(rows: pd.DataFrame) -> Figure:
    estimated, where = bool(rows.estimated.iloc[0]), _where(rows)
    rows, cut = _extremes(rows, "roofline")
    pattern = {"shape": "/" * estimated, "fgcolor": "white", "bgcolor": style.colour(estimated), "solidity": 0.35}
    bars = _bars(rows, rows.roofline, [f"{'≈' * estimated}{share:.0%}" for share in rows.roofline])
    scale = {"tickformat": ".0%", "range": [0, max(1, rows.roofline.max()) + 0.07]}
    return chart(
        "Winners against the roofline",
        f"{where} {'Only a Hopper GPU can time the baselines' if estimated else 'No baseline was timed'}.{cut}",
        [bars | {"marker": {"color": style.colour(estimated), "pattern": pattern}}],
        style.rows_height(_labels(rows), 26),
        estimated,
        xaxis=axis("estimated " * estimated + "share of the chip's peak", **scale),
        **_row_labels(rows),
    )


def _extremes(rows: pd.DataFrame, column: str) -> tuple[pd.DataFrame, str]:
    rows, half = rows.sort_values(column, ascending=False, kind="stable"), _MOST_BARS // 2
    if len(rows) <= _MOST_BARS:
        return rows, ""
    return pd.concat([rows[:half], rows[-half:]]), f" Shown: the best and worst {half}."


def _bars(rows: pd.DataFrame, lengths: "pd.Series[float]", labels: list[str]) -> Part:
    shape = {"type": "bar", "orientation": "h", "width": 0.62, "textposition": "outside", "cliponaxis": False}
    return shape | {"x": lengths.tolist(), "y": list(range(len(rows))), "text": labels} | _hover(rows)


def _labels(rows: pd.DataFrame) -> list[str]:
    return list(rows.case + " on " + rows.gpu if rows.gpu.nunique() > 1 else rows.case)


def _row_labels(rows: pd.DataFrame) -> Part:
    """The cases on the left, and their rates on the right."""
    rates = [
        note(f"{'≈' * bool(row['estimated'])}{rate_text(row['rate'])} {row['unit']}", 1, place, xref="paper")
        | {"xanchor": "right", "xshift": 112}
        for place, row in enumerate(rows.to_dict("records"))
    ]
    return {"yaxis": style.rows_axis(_labels(rows)), "annotations": rates, "margin": style.MARGIN | {"r": 130}}


def _hover(rows: pd.DataFrame) -> Part:
    def lines(row: Part) -> str:
        figures = f"{'estimated ' * row['estimated']}{time_text(row['cost_ms'])}, {row['roofline']:.0%} of the roofline"
        baseline: str = "" if pd.isna(row["baseline_ms"]) else f"; baseline {time_text(row['baseline_ms'])}"
        config = f"<br>{text(row['config'], 70)}" * (len(rows) <= _MOST_CONFIGS)
        return f"<b>{text(row['case'])}</b><br>{figures}{baseline}{config}"

    return {"hovertext": [lines(row) for row in rows.to_dict("records")], "hoverinfo": "text"}


def _roofs(rows: pd.DataFrame, left: float, right: float) -> list[Part]:
    """One for each chip and element size."""
    computes, roofs = rows.flops.iloc[0] > 0, {}
    for flops, bytes_per_s in rows[["peak_flops", "peak_bytes_per_s"]].dropna().drop_duplicates().to_numpy():
        if computes:
            ridge = flops / bytes_per_s
            x = [min(left, ridge / 3), ridge, max(right, ridge * 5)]
            y, name = [min(flops, each * bytes_per_s) / 1e12 for each in x], f"{flops / 1e12:,.0f} TFLOP/s"
        else:
            x, y, name = [left, right], [bytes_per_s / 1e9] * 2, f"{bytes_per_s / 1e9:,.0f} GB/s"
        roofs[name, bytes_per_s] = {"x": x, "y": y, "name": name, "showlegend": False, "hoverinfo": "skip"}
    return [roof | {"mode": "lines", "line": {"color": style.INK, "width": 1.5}} for roof in roofs.values()]
