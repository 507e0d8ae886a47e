import csv
from pathlib import Path

import pandas as pd
import pytest

from tests.results.invented import START, estimate, record, store


@pytest.fixture(autouse=True)
def _stored(cli):
    def knobs(stages, swizzle):
        return {"stages": stages, "swizzle": swizzle, "swap_ab": stages == 3}

    trials = [
        record(id="a", knobs=knobs(2, "none"), time_ms=2.0, study="=1+1", samples_ms=(2.0, 2.5), registers=40),
        record(id="b", knobs=knobs(3, 128), time_ms=1.0, winner=True, phase="final"),
        record(id="c", knobs=knobs(4, 128), time_ms=None, status="wrong", reason='-2, "3"\n@4'),
        estimate(0.5, id="d", case="copy shape=8x8", knobs={"stages": 2}, timestamp=START + 2e5),
    ]
    store(Path("r"), trials)


def test_the_summary_counts_each_case_and_marks_estimates(cli):
    _, gemm, copy = (" ".join(line.split()) for line in cli("results r").out.splitlines())
    assert gemm.startswith("gemm m=1 invented GPU 1 3 1 1.00 ms")
    assert copy.startswith("copy shape=8x8 none 1 1 0 est. 500.0 us")


@pytest.mark.parametrize(
    ("options", "ids"),
    [
        ("--where status=OK", "abd"),
        ("--where swizzle=128", "bc"),
        ("--where swizzle!=128", "ad"),
        ("--where stages=2,4 --case gemm", "ac"),
        ("--where swap_ab=true", "b"),
        ("--where registers=40", "a"),
        ("--where time_ms<1.5", "b"),
        ("--where swizzle>=64", "bc"),
        ("--where timestamp>2025-03-02", "d"),
        ("--where stages=9 --where status=ok", ""),
        ("--winners", "b"),
        ("--top 1", "db"),
        ("--top 9 --case gem*", "ba"),
    ],
)
def test_filters_choose_the_trials(cli, options, ids):
    assert [trial["id"] for trial in cli(f"results r --json {options}").json["trials"]] == list(ids)
    assert cli(f"results r {options}").status == 0


def test_csv_keeps_text_from_being_run_by_a_spreadsheet(cli):
    assert cli("results r --out t.csv").status == 0
    with Path("t.csv").open(newline="") as file:
        a, b, c, d = csv.DictReader(file)
    assert (a["study"], c["reason"]) == ("'=1+1", '\'-2, "3"\n@4')
    assert (a["samples_ms"], a["registers"], b["swap_ab"], b["swizzle"]) == ("2.0 2.5", "40", "true", "128")
    assert (d["time_ms"], d["estimate_ms"], d["swizzle"]) == ("", "0.5", "")


def test_parquet_holds_a_knob_of_words_and_numbers(cli):
    assert cli("results r --case gemm --out t.parquet").status == 0
    assert pd.read_parquet("t.parquet")[["stages", "swizzle"]].to_numpy().tolist() == [
        [2, "none"],
        [3, "128"],
        [4, "128"],
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("results r --where stage=2", "did you mean stages"),
        ("results r --where stages", "write COLUMN=VALUE"),
        ("results r --where stages<few", "few is not a number"),
        ("results r --case conv", "names no case"),
        ("results r --out t.xlsx", ".csv or .parquet"),
        ("results r --out r/all.parquet", "somewhere else"),
        ("results .", "did you mean r?"),
        ("results absent", "can't be read"),
        ("report . --out page.html", "holds no trials"),
        ("report r --out r", "somewhere else"),
    ],
)
def test_bad_input_is_refused_with_the_fix(cli, line, message):
    ran = cli(line)
    assert (ran.status, message in ran.err) == (2, True)
