"""Judges a history: a verdict for each case's newest run, and why."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from tmabench.kernels import spell
from tmabench.results.accepts import Accept
from tmabench.results.history import CONTEXT, FAULTS, History
from tmabench.results.levels import ENOUGH_RUNS
from tmabench.results.nights import Night, Nights

VERDICTS = ("wrong", "slower", "missing", "suspect", "noisy", "too-few-runs", "faster", "ok")  # The worst first.

_NOISY = 0.10
_CLOCK_NOISE = 0.02

Run = int | str
Row = dict[Any, Any]


@dataclass(frozen=True)
class Finding:
    """Changes are shares: 0.1 is 10% slower."""

    case: str
    verdict: str
    change: float | None = None
    since_run: Run | None = None
    detectable: float | None = None
    reason: str = ""
    changed: tuple[str, ...] = ()  # Since the last good run.
    new: bool = False  # The newest run brought this verdict, or made the case slower still.
    with_machine: bool = False
    gpu: str | None = None
    run: Run | None = None
    runs: int = 0
    time_ms: float | None = None
    control_change: float | None = None


@dataclass(frozen=True)
class Event:
    """The machine is slow."""

    gpu: str | None
    since_run: Run
    new: bool
    cases: int
    text: str


@dataclass(frozen=True)
class Judgement:
    findings: Sequence[Finding]
    events: Sequence[Event] = ()
    notes: Sequence[str] = ()
    gaps: Sequence[str] = ()  # Why a clean list of findings would prove nothing.

    @property
    def counts(self) -> dict[str, int]:
        found = Counter(finding.verdict for finding in self.findings)
        return {verdict: found[verdict] for verdict in VERDICTS if found[verdict]}


@dataclass(frozen=True)
class Played:
    rows: pd.DataFrame  # The history's, each with the verdict that it had at the time, and the figures behind that.
    judgement: Judgement


def play(history: History) -> Played:
    if history.rows.empty:
        return Played(history.rows, Judgement([]))
    rows = replay(history)
    return Played(rows, _judge(rows, history.accepts))


def replay(history: History) -> pd.DataFrame:
    """The rows of `Played`, for a history that has any."""
    groups = history.rows.groupby(["gpu", "protocol"], sort=False)
    return pd.concat([_replay(own, history.accepts) for _, own in groups]).sort_index()


def _judge(rows: pd.DataFrame, accepts: Sequence[Accept]) -> Judgement:
    """Covers the GPU model and protocol of the newest run, and any other that has run since their run before."""
    groups = sorted((own for _, own in rows.groupby(["gpu", "protocol"])), key=lambda own: -own.order.iloc[-1])
    horizon = groups[0].order.unique()[-2:][0]
    findings, events, notes = [], [], []
    for own in groups:
        last = own.iloc[-1]
        if last.order < horizon:
            label = " ".join(filter(None, [last.gpu or "an unnamed GPU", last.protocol and f"by {last.protocol}"]))
            notes.append(f"Runs on {label} ended with run {last.run}, and are not compared with those after.")
            continue
        found = list(_findings(own, [accept for accept in accepts if accept.gpu == last.gpu]))
        findings += found
        events += _events(own, found)
        together = [f for f in found if f.verdict in ("slower", "suspect") and not f.with_machine]
        if len(together) > 3 and 2 * sum(f.control_change is not None for f in together) > len(found):
            notes.append(f"{len(together)} cases slowed together while their controls held: look for one cause.")
    gaps = []
    if all(finding.runs < 2 for finding in findings):
        gaps.append("There is only one run on this GPU model and protocol, so nothing could be compared.")
    return Judgement(findings, events, notes, gaps)


def _replay(rows: pd.DataFrame, accepts: Sequence[Accept]) -> pd.DataFrame:
    case_of, cases = pd.factorize(rows.case)
    run_of, runs = pd.factorize(rows.run)
    values = np.full((3, len(runs), len(cases)), np.nan)
    values[:, run_of, case_of] = np.log(rows.time_ms), np.log(rows.baseline_ms), rows.retimed
    accepts = [accept for accept in accepts if accept.gpu == rows.gpu.iloc[0]]
    nights, columns = Nights(len(cases)), []
    for place, cases_run in enumerate(np.split(case_of, np.flatnonzero(np.diff(run_of)) + 1)):
        night = nights.read(place, values[0, place], values[1, place], values[2, place] == 1)
        accepted, machine_since = np.zeros(len(cases), bool), night.machine_since
        for accept in (accept for accept in accepts if accept.run == str(runs[place])):
            accepted |= night.with_machine if accept.case is None else np.asarray(cases == accept.case)
            if accept.case is None:
                nights.accept_machine(night)
                machine_since = None
        nights.accept(accepted)
        found = _columns(night, accepted) | {"machine_since": np.full(len(cases), machine_since, float)}
        columns.append({name: column[cases_run] for name, column in found.items()})
    played = rows.assign(**{name: np.concatenate([each[name] for each in columns]) for name in columns[0]})
    played["place"] = run_of
    played["verdict"] = played.verdict.mask(played.time_ms.isna(), "missing").mask(played.status.isin(FAULTS), "wrong")
    return played


def _columns(night: Night, accepted: Any) -> dict[str, Any]:
    detectable = np.expm1(night.detectable)
    verdicts = {
        "slower": night.slower & ~accepted,
        "suspect": night.suspect & ~accepted,
        "faster": night.time.faster,
        "too-few-runs": night.runs < ENOUGH_RUNS,
        "noisy": detectable > _NOISY,
    }
    return {
        "verdict": np.select(list(verdicts.values()), list(verdicts), "ok"),
        "change": np.expm1(night.time.change),
        "control_change": np.expm1(night.control.change),
        "control_up": night.control.up,
        "detectable": detectable,
        "new": night.new & ~accepted,
        "drifted": night.time.drifted,
        "with_machine": night.with_machine & ~accepted,
        "since": night.since,
        "runs": night.runs,
    }


def _findings(rows: pd.DataFrame, accepts: Sequence[Accept]) -> Iterator[Finding]:
    runs = rows.run.drop_duplicates().tolist()
    place_of = {str(run): place for place, run in enumerate(runs)}
    studies = rows.groupby("study").place.unique().to_dict()
    places, timed = rows.place.to_numpy(), rows.time_ms.notna().to_numpy()
    own_rows = rows.groupby("case").indices
    for row in rows.drop_duplicates("case", keep="last").to_dict("records"):
        own = own_rows[row["case"]]
        accepted = [(place_of.get(a.run, -1), a) for a in accepts if a.case == row["case"]]
        accepted_at, accept = max(accepted, key=lambda pair: pair[0], default=(-1, None))
        if missed := [place for place in studies[row["study"]] if place > row["place"]]:
            if accepted_at < missed[0]:
                reason = f"it has not been run since run {row['run']}: if it is gone for good, accept that"
                gone = Finding(row["case"], "missing", since_run=runs[missed[0]], reason=reason, new=len(missed) == 1)
                yield replace(gone, gpu=row["gpu"] or None, run=row["run"], runs=row["runs"])
            continue
        if accepted_at >= row["place"] and row["verdict"] in ("slower", "suspect"):
            row["verdict"] = "ok"  # It was accepted after a run of another study.
        failed = row["verdict"] in ("wrong", "missing")
        finding = _finding(row)
        if failed or row["verdict"] in ("slower", "suspect", "faster"):
            good = own[timed[own] & (places[own] < (row["place"] if failed else row["since"]))][-1:]
            first = own[own > good[0]][0] if len(good) else own[0]
            finding = replace(
                finding,
                since_run=runs[places[first]],
                new=bool(first == own[-1]) if failed else finding.new,
                changed=what_changed(rows.iloc[good[0]].to_dict(), row) if len(good) else (),
            )
        elif accept and len(runs) - accepted_at <= ENOUGH_RUNS:
            finding = replace(finding, reason=f"accepted on {accept.date}: {accept.reason}")
        yield finding


def _finding(row: Row) -> Finding:
    figures: Row = {name: row[name] for name in ("change", "control_change", "detectable", "time_ms")}
    figures = {name: None if math.isnan(value) else value for name, value in figures.items()}
    return Finding(
        **figures,
        **{name: row[name] for name in ("case", "verdict", "new", "with_machine", "run", "runs")},
        gpu=row["gpu"] or None,
        reason="; ".join(filter(None, [_reason(row), row["disturbed"]])),
    )


def _reason(row: Row) -> str:
    match row["verdict"]:
        case "wrong" | "missing":
            return ": ".join(
                filter(None, ["it has no time" if row["status"] == "ok" else row["status"], row["reason"]])
            )
        case "slower" if row["drifted"]:
            return "it has drifted, a little with each run"
        case "slower":
            return "confirmed in a fresh process" if row["retimed"] and row["since"] == row["place"] else ""
        case "suspect" if row["with_machine"]:
            return "it slowed with " + ("other cases" if math.isnan(row["baseline_ms"]) else "its control")
        case "suspect":
            return "the next run will confirm or clear it"
        case "noisy":
            return f"it varies too much between runs to show {_NOISY:.0%}"
        case "too-few-runs":
            return f"with {row['runs']} of {ENOUGH_RUNS} runs, only large changes are judged"
    return ""


def _events(rows: pd.DataFrame, findings: Sequence[Finding]) -> list[Event]:
    night = rows[rows.place == rows.place.iloc[-1]]
    if math.isnan(since := night.machine_since.iloc[0]):
        return []
    moved, controls = night[night.with_machine], night[night.control_up]
    parts = [
        f"{len(part)} of {len(night)} {noun} by a median of {part[column].median():.0%}"
        for part, noun, column in ((moved, "cases", "change"), (controls, "controls", "control_change"))
        if len(part)
    ]
    run = rows.run[rows.place == since].tolist()[0]
    text = f"The machine has slowed down since run {run}: {', and '.join(parts)}."
    shared = Counter(change for finding in findings if finding.with_machine for change in finding.changed)
    if causes := [change for change, count in shared.items() if 2 * count > len(moved)]:
        text += f" What changed: {'; '.join(causes)}."
    return [Event(night.gpu.iloc[0] or None, run, bool(since == night.place.iloc[0]), len(moved), text)]


def what_changed(before: Row, after: Row) -> tuple[str, ...]:
    """Between two rows of one case. What either doesn't record is not a change."""
    changes: list[str] = []
    for name, label in CONTEXT.items():
        old, new = (None if pd.isna(row[name]) or row[name] == "" else row[name] for row in (before, after))
        if old is None or new is None or old == new:
            continue
        if name == "config":
            old, new = json.loads(old), json.loads(new)
            knobs = [knob for knob in old | new if old.get(knob) != new.get(knob)]
            changes += [f"{knob} {spell(old.get(knob, 'unset'))} -> {spell(new.get(knob, 'unset'))}" for knob in knobs]
        elif name.endswith("_hash"):
            changes.append(f"the {label}")
        elif isinstance(old, str):
            changes.append(f"{label} {old} -> {new}")
        elif not name.endswith("_mhz") or abs(new - old) > _CLOCK_NOISE * old:
            changes.append(f"{label} {old:.0f} -> {new:.0f}")
    return tuple(changes)
