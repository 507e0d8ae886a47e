"""A history is each case's time in each run: the `bench` rows of a results folder, or a user's own table."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pyarrow.compute as pc

from tmabench.kernels import InputError
from tmabench.results.accepts import Accept, read_accepts
from tmabench.results.sheet import Sheet, column_key, read_numbers, read_sheet
from tmabench.results.store import read_table
from tmabench.results.table import as_column

# What may explain a change, and what people call it.
CONTEXT = {
    "commit": "commit",
    "config": "config",
    "driver": "driver",
    "ptxas": "ptxas",
    "triton": "Triton",
    "torch": "Torch",
    "tmabench": "tmabench",
    "ptx_hash": "PTX",
    "sass_hash": "SASS",
    "registers": "registers",
    "shared_bytes": "shared bytes",
    "sm_clock_mhz": "SM clock (MHz)",
    "memory_clock_mhz": "memory clock (MHz)",
    "throttle_reasons": "throttling",
}
FAULTS = ("wrong", "fault", "timeout")

_TEXTS = ["case", "gpu", "protocol", "study", "status", "reason", "disturbed"]
_MOST_BYTES = 64 << 20
_MOST_CELLS = 10_000_000  # Cases times runs.
_MOST_RUNS = 20_000


@dataclass(frozen=True)
class History:
    """`rows` has one for each GPU, protocol, case and run, oldest first. `order` numbers the runs."""

    rows: pd.DataFrame
    accepts: Sequence[Accept] = ()


def read_history(path: Path) -> History:
    """Raises `InputError`. A folder with no `bench` run gives an empty history."""
    if not path.exists():
        raise InputError(f"{path} doesn't exist: give a results folder, or a table with case, run and time_ms")
    if path.suffix in (".parquet", ".jsonl"):
        raise InputError(f"{path} is one file of a store: give its folder, {path.parent}")
    return History(_stored_rows(path) if path.is_dir() else _table_rows(path), read_accepts(path))


def _stored_rows(folder: Path) -> pd.DataFrame:
    table = read_table(folder, ["run", "timestamp", "phase", "device", "time_ms", "baseline_ms", *_TEXTS, *CONTEXT])
    timed = pc.and_(pc.equal(table["phase"], "bench"), pc.equal(table["device"], "gpu"))
    rows = pd.DataFrame({name: as_column(table[name].filter(timed)) for name in table.column_names})
    rows[_TEXTS] = rows[_TEXTS].fillna("")
    rows["throttle_reasons"] = ["+".join(names) or "none" for names in rows.throttle_reasons]
    rows["order"] = pd.factorize(rows.run)[0]
    rows["date"] = pd.to_datetime(rows.timestamp, unit="s", utc=True)
    # Of a case that was timed twice in a run, a failure counts, or else the faster time.
    same = ["gpu", "protocol", "case", "run"]
    rows["retimed"] = rows.assign(calm=rows.disturbed == "").groupby(same).calm.transform("sum") > 1
    rows = rows.sort_values("time_ms", na_position="first", kind="stable").drop_duplicates(same)
    return rows.sort_values(["order", "timestamp"], ignore_index=True)


def _table_rows(path: Path) -> pd.DataFrame:
    sheet = read_sheet(path, _MOST_BYTES, lambda keys: {"case", "run", "timems"} <= set(keys), "case, run and time_ms")
    if not sheet.rows:
        raise InputError(f"{path} has a header, but no rows")
    cells = pd.DataFrame([row for _, row in sheet.rows], index=[line for line, _ in sheet.rows])
    rows = pd.DataFrame({name: cells.get(column_key(name), "") for name in ["run", "date", *_TEXTS, *CONTEXT]})
    for name in "case", "run":
        if len(blank := rows.index[rows[name] == ""]):
            raise InputError(f"{path}, line {blank[0]}: the {name} is empty")
    rows["case"] = [" ".join(name.split()) for name in rows.case]
    rows["status"] = rows.status.str.lower().replace("", "ok")
    rows["time_ms"] = _times(path, sheet, "timems").reindex(rows.index).where(~rows.status.isin(FAULTS))
    rows["baseline_ms"] = _times(path, sheet, "baselinems")
    rows["run"], rows["order"] = _runs(path, rows)
    rows["date"], rows["config"], rows["retimed"] = None, "", False
    runs, cases = rows.order.nunique(), rows.case.nunique()
    if runs > _MOST_RUNS or runs * cases > _MOST_CELLS:
        raise InputError(
            f"{path} has {cases:,} cases and {runs:,} runs, and the limits are {_MOST_RUNS:,} runs and "
            f"{_MOST_CELLS:,} for cases times runs: leave out the oldest, or check that a run's rows share its name"
        )
    same = ["gpu", "protocol", "case", "order"]
    rows[["time_ms", "baseline_ms"]] = rows.groupby(same)[["time_ms", "baseline_ms"]].transform("median")
    rows = rows.sort_values("status", key=lambda status: ~status.isin(FAULTS), kind="stable").drop_duplicates(same)
    return rows.sort_index().sort_values("order", kind="stable", ignore_index=True)


def _times(path: Path, sheet: Sheet, key: str) -> "pd.Series[float]":
    cells = [(line, row[key]) for line, row in sheet.rows] if key in sheet.titles else []
    times = read_numbers(path, sheet.titles.get(key, key), cells)
    for line, text in cells:
        if not 0 < times.get(line, 1) < math.inf:
            raise InputError(f"{path}, line {line}: {sheet.titles[key]}={text}: a time must be above zero, or empty")
    return pd.Series(times, dtype=float)


def _runs(path: Path, rows: pd.DataFrame) -> tuple["pd.Series[str]", "pd.Series[int]"]:
    """Each row's run, and its place: by the runs' names if those have an order, else by `date`, else by line."""
    names = rows.run.str.replace(r"^(\d+)[.,]0+$", r"\1", regex=True)
    distinct = pd.Series(names.unique(), index=names.unique())
    keys = _sort_keys(path, distinct)
    if keys is None and (rows.date != "").all():
        keys = _sort_keys(path, rows.date.groupby(names, sort=False).first())
        if keys is None:
            raise InputError(f"{path}: date={rows.date.iloc[0]} can't put the runs in order: write dates as 2025-03-01")
    ordered = distinct.index if keys is None else keys.sort_values(kind="stable").index
    places = names.map({name: place for place, name in enumerate(ordered)})
    return (names.map(int) if distinct.str.fullmatch(r"0|[1-9][0-9]{0,14}").all() else names), places


def _sort_keys(path: Path, texts: "pd.Series[str]") -> "pd.Series[float] | None":
    def all_are(alike: "pd.Series[bool]") -> bool:
        """One stray name, such as Total, mustn't cost the others their order."""
        if 0.75 < alike.mean() < 1:
            raise InputError(f"{path}: {texts[~alike].iloc[0]} can't be put in order with {texts[alike].iloc[0]}")
        return bool(alike.all())

    if all_are((numbers := pd.to_numeric(texts, errors="coerce")).notna()):
        return numbers
    if all_are(texts.str.match(r"\d\d?[/.-]\d\d?[/.-]\d\d(\d\d)?\b")):
        return _day_or_month_first(path, texts)
    if all_are((dates := _dates(texts, day_first=False)).notna() & texts.str.contains(r"\d{4}")):
        return dates.rank()
    if texts.str.replace(r"\d+", "0", regex=True).nunique() == 1:  # As night-9 and night-10.
        return texts.str.replace(r"\d+", lambda digits: digits[0].zfill(20), regex=True).rank()
    return None


def _day_or_month_first(path: Path, texts: "pd.Series[str]") -> "pd.Series[float]":
    parts = [re.findall(r"\d+", text) for text in texts]
    possible = [day_first for day_first in (False, True) if all(int(part[day_first]) <= 12 for part in parts)]
    orders = [_dates(texts, day_first).rank() for day_first in possible]
    if not orders or orders[0].isna().any() or not orders[0].equals(orders[-1]):
        raise InputError(f"{path}: dates like {texts.iloc[-1]} may have the day or the month first: write 2025-03-01")
    return orders[0]


def _dates(texts: "pd.Series[str]", day_first: bool) -> "pd.Series[pd.Timestamp]":
    return pd.to_datetime(texts, format="mixed", dayfirst=day_first, utc=True, errors="coerce")
