"""Picks the trials that a chart may show together, and words their figures."""

import json
import math
import re

import numpy as np
import pandas as pd

from tmabench.kernels import Config, InputError, spell
from tmabench.results import Origin
from tmabench.results.record import SCHEMA
from tmabench.results.table import of_case


def cases(trials: pd.DataFrame) -> list[str]:
    """The names of the cases, in the order in which they were first tried."""
    return list(trials.case.unique())


def with_rates(trials: pd.DataFrame) -> pd.DataFrame:
    """Adds `estimated`, `cost_ms` (the time or the estimate, and missing for a failure), `rate` and its `unit`."""
    estimated, computes = trials.device != "gpu", trials.flops > 100 * trials.bytes
    cost_ms = trials.time_ms.mask(estimated, trials.estimate_ms).where(trials.status == "ok")
    rate = (trials.flops / 1e9).where(computes, trials.bytes / 1e6) / cost_ms
    unit = np.where(computes, "TFLOP/s", "GB/s")
    names: list[str] = SCHEMA.names
    return trials[names].assign(estimated=estimated, cost_ms=cost_ms, rate=rate, unit=unit)


def searched(trials: pd.DataFrame, case: str | None) -> pd.DataFrame:
    """One case's search trials, all of one origin: the newest that was measured or, failing that, the newest.

    With no `case`, it takes the one with the most trials.
    """
    if case is not None:
        trials = of_case(trials, case)
        if len(names := cases(trials)) != 1:
            raise InputError(f"case={case} names {len(names)} cases: choose one of charts.cases(trials)")
    rows: pd.DataFrame = with_rates(trials[trials.phase == "search"])
    if rows.empty:
        return rows
    rows = rows[rows.estimated.eq(bool(rows.estimated.all()))]
    rows = rows[rows.case.eq(str(rows.case.value_counts().index[0]))]
    origins = rows[list(Origin._fields)].fillna("")
    newest: pd.Series[bool] = (origins == origins.iloc[-1]).all(axis="columns")
    return rows[newest]


def knobs_of(rows: pd.DataFrame) -> pd.DataFrame:
    """A column for each knob, spelt as users type it, and empty where a row's back end lacks the knob."""
    spelt = [{name: spell(value) for name, value in json.loads(config).items()} for config in rows.config]
    return pd.DataFrame(spelt, index=rows.index, dtype=object)


def in_order(values: "pd.Series[str]") -> list[str]:
    """Words first, `none` before the others, then numbers and boxes by size."""

    def key(value: str) -> tuple[bool, float, list[int], str]:
        sizes = [int(size) for size in value.split("x")] if re.fullmatch(r"[0-9]+(x[0-9]+)*", value) else []
        return value != "none", math.prod(sizes) if sizes else -1, sizes, value

    return sorted(values.dropna().unique(), key=key)


def config_text(config: str) -> str:
    return str(Config(json.loads(config)))


def subject(rows: pd.DataFrame) -> str:
    last = rows.iloc[-1]
    return f"{last.case}, " + ("by the model" if last.estimated else f"on {last.gpu}")


def time_text(time_ms: float) -> str:
    return f"{time_ms * 1e3:.4g} µs" if time_ms < 1 else f"{time_ms:.4g} ms"


def rate_text(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"
