"""`tmabench doctor`."""

import typer

from tmabench.cli import options
from tmabench.cli.exits import Exit
from tmabench.cli.output import print_json, print_table


def doctor(as_json: options.Json = False) -> None:
    """Show versions, the toolchain, the GPU, and what is missing."""
    from tmabench.jobs.doctor import examine

    findings = examine()
    broken = [finding.name for finding in findings if finding.broken]
    if as_json:
        print_json({"found": {finding.name: finding.text for finding in findings}, "broken": broken})
    else:
        print_table([[finding.name, finding.text] for finding in findings])
    raise typer.Exit(Exit.NO_DEVICE if broken else Exit.FINE)
