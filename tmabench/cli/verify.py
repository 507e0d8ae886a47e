"""`tmabench verify`."""

from collections import Counter
from typing import Annotated

import typer

from tmabench.cli import options
from tmabench.cli.exits import Exit
from tmabench.cli.output import counted, print_json, print_text


def verify(
    target: options.Target,
    shapes: options.Shapes = None,
    sets: options.Sets = None,
    sample: Annotated[int, typer.Option(min=1, metavar="N", help="Variants for each case.")] = 20,
    seed: options.Seed = 0,
    device: options.Device = options.DeviceChoice.AUTO,
    as_json: options.Json = False,
) -> None:
    """Build random variants and check them.

    Each gets the SASS check and the emulator's, with hazards. On a GPU its result is checked there too.
    """
    from tmabench.cli.target import read_checked, report_unaddressable
    from tmabench.cli.watch import Watch, opened
    from tmabench.jobs import verify as job

    study = read_checked(target, sets, shapes)
    entries = study.addressable
    with opened(device) as running, Watch(len(entries)) as watch:
        trials = list(job.verify(entries, running, sample, seed, watch))
    failed = [trial for trial in trials if trial.status != "ok"]
    warnings = Counter(warning for trial in trials for warning in trial.warnings)
    if as_json:
        failures = [
            {"case": t.variant.case.name, "config": dict(t.variant.config), "status": t.status, "reason": t.reason}
            for t in failed
        ]
        counts = {"checked": len(trials), "hazard_checked": sum(trial.hazard_checked for trial in trials)}
        print_json({"device": running.identity.device, **counts, "failed": failures, "warnings": list(warnings)})
    else:
        for trial in failed:
            print_text(f"{trial.status}: {trial.variant.case.name} --set '{trial.variant.config}'", hang=2)
            for line in trial.reason.splitlines():
                print_text(line, indent=4)
        for warning, count in warnings.items():
            print_text(f"warning, for {counted(count, 'variant')}: {warning}", hang=2)
        where = f"in the emulator and on {running.identity.gpu}" if running.identity.gpu else "in the emulator"
        print_text(f"Checked {counted(len(trials), 'variant')} {where}: {len(failed) or 'none'} failed.")
    left_out = report_unaddressable(study)
    raise typer.Exit(Exit.WRONG if failed else Exit.NO_RESULT if left_out else Exit.FINE)
