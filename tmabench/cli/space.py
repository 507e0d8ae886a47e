"""`tmabench space`."""

from tmabench.cli import options
from tmabench.cli.output import print_json, print_table, print_text


def space(case: options.CaseWords, sets: options.Sets = None, as_json: options.Json = False) -> None:
    """List a case's knobs, and why configs are rejected."""
    from tmabench.jobs.survey import DRAWS, survey
    from tmabench.kernels import spell
    from tmabench.tuning.spaces import read_space

    found = read_space(case, sets or ())
    rejections = survey(found)
    valid = 1 - sum(rejection.share for rejection in rejections)
    if as_json:
        print_json(
            {
                "case": found.case.name,
                "knobs": found.knobs,
                "backends": found.backends,
                "default": dict(found.default),
                "combinations": found.size,
                "valid_share": round(valid, 6),
                "rejections": [vars(rejection) for rejection in rejections],
            }
        )
        return
    print_text(f"{found.case.name}: {found.size:,} combinations. Of {DRAWS:,} drawn at random, {valid:.1%} are valid.")
    for backend, knobs in found.backends.items():
        print_text()
        print_text(f"backend={backend}")
        rows = [[name, ", ".join(map(spell, values))] for name, values in knobs.items() if name != "backend"]
        print_table(rows, indent=2)
    print_text()
    print_text(f"default: {found.default}", hang=2)
    if rejections:
        print_text()
        print_table([["rejected", "for example"], *([f"{r.share:.1%}", r.example] for r in rejections)], right=(0,))
