"""The store as a pandas table."""

import fnmatch
import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from tmabench.results.store import StoreError, read_table

if TYPE_CHECKING:
    import pandas as pd


def load_results(folder: str | os.PathLike[str] = "results/local") -> "pd.DataFrame":
    """A row for each trial stored directly in `folder`, oldest first, with a column for each knob.

    A knob that a row's back end lacks is missing there. One that shares its name with a stored column is `knob_NAME`.
    """
    import pandas as pd

    trials: pd.DataFrame = read_table(Path(folder)).to_pandas()
    trials["timestamp"] = pd.to_datetime(trials["timestamp"], unit="s", utc=True)
    codes, configs = pd.factorize(trials["config"])
    knobs = pd.DataFrame([json.loads(config) for config in configs], dtype=object).convert_dtypes()
    knobs = knobs.rename(columns=lambda name: f"knob_{name}" if name in trials else name)
    return pd.concat([trials, knobs.take(codes).reset_index(drop=True)], axis="columns")


def load_some(folder: Path, case: str | None = None) -> "pd.DataFrame":
    """As `load_results`, or only the cases that `case` names. Raises `StoreError` if there are no such trials."""
    trials = load_results(folder)
    if trials.empty:
        inner = sorted({path.parent for pattern in ("*/*.parquet", "*/*.jsonl") for path in folder.glob(pattern)})
        advice = f"did you mean {inner[0]}?" if inner else "run tmabench tune first, or give another folder"
        raise StoreError(f"{folder} holds no trials: {advice}")
    if case is not None and (trials := of_case(everything := trials, case)).empty:
        raise StoreError(f"--case {case} names no case of {folder}, such as {everything['case'].iloc[0]}")
    return trials


def of_case(trials: "pd.DataFrame", wanted: str) -> "pd.DataFrame":
    return trials[trials["case"].isin(cases_named(wanted, trials["case"].unique().tolist()))]


def cases_named(wanted: str, names: Collection[str]) -> list[str]:
    """The case of that name or, failing that, those that match it as a pattern or have all of its words."""
    if wanted in names:
        return [wanted]
    words = set(wanted.split())
    return [name for name in names if fnmatch.fnmatchcase(name, wanted) or (words and words <= set(name.split()))]
