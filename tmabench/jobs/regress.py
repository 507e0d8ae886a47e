"""Judges a history, stores what is accepted, and says what fails the job."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from tmabench.kernels import InputError
from tmabench.results.accepts import Accept, write_accept
from tmabench.results.damage import noting_damage
from tmabench.results.history import History, read_history
from tmabench.results.table import cases_named
from tmabench.results.verdicts import Event, Finding, Judgement, play

MACHINE = "machine"


def regress(path: Path, gpu: str | None = None) -> Judgement:
    """Raises `InputError`."""
    return minding_damage(lambda: play(_read(path, gpu)).judgement)


def minding_damage(work: Callable[[], Judgement]) -> Judgement:
    """A damaged file may have held the newest run, so it is a gap in the judgement."""
    judgement, gaps = noting_damage(work)
    return replace(judgement, gaps=[*gaps, *judgement.gaps])


def accept(path: Path, gpu: str | None, names: Sequence[str], reason: str) -> list[Accept]:
    """Stores all of them or, raising `InputError`, none. A case that is fine needs none, and is passed over."""
    history = _read(path, gpu)
    judgement = play(history).judgement
    chosen: list[Finding | Event] = []
    for name in names:
        if name == MACHINE and all(finding.case != name for finding in judgement.findings):
            chosen += judgement.events
            continue
        for finding in _named(name, judgement.findings):
            if finding.verdict == "wrong" or (
                finding.verdict == "missing" and finding.run == _newest(history, finding)
            ):
                raise InputError(f"{finding.case} can't be accepted ({finding.reason}): fix it, or tune it again")
            if finding.verdict in ("slower", "suspect", "missing"):
                chosen.append(finding)
    accepts = [
        Accept(each.case if isinstance(each, Finding) else None, each.gpu or "", str(_newest(history, each)), reason)
        for each in dict.fromkeys(chosen)
    ]
    for each in accepts:
        write_accept(path, each)
    return accepts


def failures(judgement: Judgement, only_new: bool) -> list[Finding | Event]:
    """A wrong result always fails."""
    bad: list[Finding | Event] = [f for f in judgement.findings if f.verdict in ("slower", "missing")]
    wrong = [finding for finding in judgement.findings if finding.verdict == "wrong"]
    return [*wrong, *(each for each in [*bad, *judgement.events] if each.new or not only_new)]


def _read(path: Path, gpu: str | None) -> History:
    history = read_history(path)
    if history.rows.empty:
        raise InputError(
            f"{path} holds no runs of tmabench bench, so there is nothing to judge. With a Hopper GPU, run tune and "
            "then bench; without one, regress --builds checks the winners' builds"
        )
    if gpu is None:
        return history
    rows = history.rows[history.rows.gpu.str.contains(gpu, case=False, regex=False)]
    if rows.empty:
        raise InputError(f"--gpu {gpu}: {path} has runs on {', '.join(history.rows.gpu.unique()) or 'no named GPU'}")
    return replace(history, rows=rows)


def _newest(history: History, found: Finding | Event) -> object:
    return history.rows.run[history.rows.gpu == (found.gpu or "")].iloc[-1]


def _named(name: str, findings: Sequence[Finding]) -> list[Finding]:
    """Only a pattern may name several cases, so that none is accepted by a slip."""
    names = set(cases_named(name, {finding.case for finding in findings}))
    found = [finding for finding in findings if finding.case in names]
    if len(names) == 1 or (names and "*" in name):
        return found
    flagged = found or [f for f in findings if f.verdict in ("slower", "suspect", "missing")] or findings
    choices = "; ".join(finding.case for finding in flagged[:5])
    raise InputError(f"--accept {name} names {'several cases' if found else 'no case'}: choose one, such as {choices}")
