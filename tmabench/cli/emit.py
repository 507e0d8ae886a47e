"""`tmabench emit`."""

from enum import StrEnum
from typing import Annotated

import typer

from tmabench.cli import options
from tmabench.cli.output import say


class Format(StrEnum):
    PTX = "ptx"
    SASS = "sass"
    LAUNCH = "launch"


def emit(
    case: options.CaseWords,
    sets: options.Sets = None,
    form: Annotated[
        Format, typer.Option("--format", case_sensitive=False, help="launch is the grid, shared bytes and tensor maps.")
    ] = Format.PTX,
) -> None:
    """Print one variant's PTX, SASS or launch.

    Knobs left unset take sensible values that are valid with those set.
    """
    from tmabench.jobs.emit import emit_launch, emit_ptx, emit_sass
    from tmabench.kernels import InputError, Variant, spell
    from tmabench.tuning.spaces import read_space

    space = read_space(case, sets or ())
    for name, values in space.settings.items():
        if values[1:]:
            raise InputError(f"{name}={','.join(map(spell, values))}: emit prints one variant, so set one value")
    write = {Format.PTX: emit_ptx, Format.SASS: emit_sass, Format.LAUNCH: emit_launch}[form]
    say(f"{space.case.name}: {space.default}")
    print(write(Variant(space.case, space.default)).rstrip("\n"))
