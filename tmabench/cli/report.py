"""`tmabench report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tmabench.cli import options
from tmabench.cli.output import print_json, print_text

Folder = Annotated[Path, Argument(metavar="[DIR]", help="A results folder.")]
CaseName = Annotated[
    str | None, Option("--case", metavar="CASE", help="Only these cases: a name, a pattern with *, or some words.")
]


def report(
    folder: Folder = options.RESULTS,
    out: Annotated[Path, Option(metavar="FILE.html", help="Where to write the page.")] = Path("report.html"),
    case: CaseName = None,
    as_json: options.Json = False,
) -> None:
    """Write one HTML page of what is stored. It works offline."""
    from tmabench.jobs import report as job
    from tmabench.results.output import write_output

    page = job.report(folder, case).encode()
    write_output(out, page, folder)
    if as_json:
        print_json({"out": str(out), "bytes": len(page)})
    else:
        print_text(f"Wrote {out} ({len(page) / 1e6:.1f} MB). Open it in a browser.")
