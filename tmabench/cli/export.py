"""`tmabench export`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tmabench.cli import options
from tmabench.cli.exits import Exit
from tmabench.cli.output import counted, print_json, print_table, print_text

if TYPE_CHECKING:
    from tmabench.jobs.export import Decision

_SPEEDUP_HELP = "A winner must be this many times as fast as its baseline."
_ESTIMATES_HELP = "Also export winners that the model chose, which were never timed."
_GPU_HELP = "Whose winners, if several models of GPU were measured."


def export(
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the manifest, PTX and cubins.")],
    results: Annotated[Path, typer.Argument(metavar="DIR", help="Where trials are stored.")] = options.RESULTS,
    min_speedup: Annotated[float, typer.Option(metavar="RATIO", help=_SPEEDUP_HELP)] = 1.02,
    allow_estimates: Annotated[bool, typer.Option("--allow-estimates", help=_ESTIMATES_HELP)] = False,
    gpu: Annotated[str | None, typer.Option(metavar="NAME", help=_GPU_HELP)] = None,
    as_json: options.Json = False,
) -> None:
    """Write the winners as files for tmabench.load."""
    from tmabench.jobs import export as job

    decisions = job.export(results, out, min_speedup, allow_estimates, gpu)
    if as_json:
        print_json({"out": str(out), "cases": list(map(_document, decisions))})
    else:
        _print(decisions, out)
    raise typer.Exit(Exit.NO_RESULT if any(decision.status == "failed" for decision in decisions) else Exit.FINE)


def _document(decision: "Decision") -> dict[str, object]:
    record = decision.record
    figures = {name: getattr(record, name) for name in ("gpu", "time_ms", "baseline_ms", "estimate_ms")}
    verdict = {"status": decision.status, "speedup": decision.speedup, "note": decision.note or None}
    return {"case": record.case, "config": dict(record.knobs), **figures, **verdict}


def _print(decisions: Sequence["Decision"], out: Path) -> None:
    rows = [[d.record.case, f"{d.speedup:.3f}x" if d.speedup else "-", d.status, d.note] for d in decisions]
    print_table([["case", "vs baseline", "status", "note"], *rows], right=[1])
    exported = [decision.record.workload for decision in decisions if decision.status == "exported"]
    print_text()
    print_text(f"Exported {len(exported)} of {counted(len(decisions), 'winner')} to {out}.")
    if "gemm" in exported:
        print_text(f"Serve its gemms with: winners = tmabench.load({str(out)!r})")
