"""Builds the stored winners again, and writes those that beat their baselines as an export."""

import dataclasses
import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tmabench import __version__
from tmabench.deploy import Entry, Export, ExportError, Program, write_export
from tmabench.devices.offline import build_variant, inspect_variant
from tmabench.kernels import WORKLOADS, InputError, Space, Variant, make_case
from tmabench.results import Record, newest_winners, read_records
from tmabench.toolchain import versions


@dataclass(frozen=True)
class Decision:
    """What became of a case. One that is `skipped` or `failed` is not in the export at all."""

    record: Record  # Its winner's newest figures.
    status: Literal["exported", "baseline", "skipped", "failed"]
    note: str = ""
    program: Program | None = None

    @property
    def speedup(self) -> float | None:
        return _speedup(self.record)


def export(
    results: Path, out: Path, min_speedup: float, allow_estimates: bool = False, gpu: str | None = None
) -> list[Decision]:
    """Raises `InputError`, and leaves `out` as it was, if there is nothing to export."""
    if not (math.isfinite(min_speedup) and min_speedup >= 0):
        raise InputError(f"--min-speedup {min_speedup}: give a ratio of zero or more, such as 1.05")
    decisions = [_decide(record, min_speedup, allow_estimates) for record in _winners(results, gpu)]
    if not (kept := [decision for decision in decisions if decision.status in ("exported", "baseline")]):
        first = decisions[0]
        raise InputError(f"no winner in {results} can be exported; the first is {first.record.case}: {first.note}")
    try:
        write_export(Export(tuple(map(_entry, kept)), versions().ptxas, __version__), out)
    except ExportError as error:
        raise InputError(str(error)) from None
    return decisions


def _winners(results: Path, wanted_gpu: str | None) -> list[Record]:
    """For each case, the newest final or bench round of its winner."""
    won = [record for record in read_records(results) if record.winner]
    if not won:
        raise InputError(f"{results} holds no winners: run tmabench tune first, or give another folder")
    gpu = _choose_gpu(sorted({record.gpu for record in won if record.gpu}), wanted_gpu)
    winners = newest_winners((record for record in won if record.gpu in (gpu, None)), gpu)
    rounds = defaultdict(list)
    for record in read_records(results, list(winners)):
        if record.phase != "search":
            rounds[record.case, record.gpu].append(record)
    return [
        next(record for record in reversed(rounds[case, winner.gpu]) if winner.knobs.items() <= record.knobs.items())
        for case, winner in winners.items()
    ]


def _choose_gpu(names: Sequence[str], wanted: str | None) -> str | None:
    if wanted is None and len(names) <= 1:
        return next(iter(names), None)
    exact = [name for name in names if wanted and wanted.lower() == name.lower()]
    matches = exact or [name for name in names if wanted and wanted.lower() in name.lower()]
    if len(matches) != 1:
        asked = "an export is for one model of GPU" if wanted is None else f"--gpu {wanted} doesn't name one GPU"
        raise InputError(f"{asked}: give --gpu one of those measured here ({', '.join(names) or 'none'})")
    return matches[0]


def _decide(record: Record, min_speedup: float, allow_estimates: bool) -> Decision:
    if record.workload not in WORKLOADS:
        return Decision(record, "skipped", "only built-in workloads are exported: pass this config to your own kernel")
    if record.status != "ok":
        return Decision(record, "failed", f"its last run was {record.status}: {record.reason}")
    if record.device != "gpu":
        if not allow_estimates:
            return Decision(record, "skipped", "it was only estimated: tune on a Hopper GPU, or pass --allow-estimates")
    elif (speedup := _speedup(record) or 0.0) < min_speedup:
        baseline = WORKLOADS[record.workload].baseline_name
        return Decision(
            record, "baseline", f"under {min_speedup:g}x {baseline}" if speedup else f"{baseline} wasn't timed"
        )
    return _rebuild(record)


def _rebuild(record: Record) -> Decision:
    """A build that is not the very one which was checked is checked now."""
    try:
        case = make_case(record.workload, json.loads(record.problem))
        config = Space(case, {name: (value,) for name, value in record.knobs.items()}).complete(record.knobs)
    except InputError as error:
        return Decision(record, "failed", f"its config is no longer valid: {error}")
    built, note = build_variant(Variant(case, config)), "" if record.device == "gpu" else "estimated, never timed"
    made = built.trial.resources
    if made and (made.ptx_hash, made.cubin_hash) != (record.ptx_hash, record.cubin_hash):
        built = inspect_variant(built.trial.variant)
        note = note or "today's build differs from the one that was timed: run tmabench bench to confirm its speed"
    if not built.build:
        return Decision(record, "failed", f"{built.trial.status}: {built.trial.reason}")
    kernel = dataclasses.replace(built.build.kernel, buffers=())
    return Decision(record, "exported", note, Program(kernel, built.build.binary.cubin))


def _speedup(record: Record) -> float | None:
    return record.baseline_ms / record.time_ms if record.baseline_ms and record.time_ms else None


def _entry(decision: Decision) -> Entry:
    record = decision.record
    return Entry(
        record.case,
        record.workload,
        json.loads(record.problem),
        dict(record.knobs),
        record.gpu,
        record.time_ms,
        record.baseline_ms,
        record.estimate_ms,
        decision.note,
        decision.program,
    )
