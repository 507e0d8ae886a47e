"""The store as a pandas table."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from tmabench.results.store import read_table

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
