"""Tunes the GEMMs of LLM studies, then times ours in turns with cuBLAS and the best Triton variant.

    python benchmarks/versus.py [STUDY.toml ...] [--results DIR] [--trials N] [--seconds S] [--csv FILE]

Each study is searched three times into one folder: Triton's variants, ours without `early_start`, and the whole space.
`early_start` overlaps a kernel with the one ahead of it, which must allow that, so ours is reported both ways.
With no Hopper GPU, only our own estimates are printed. It exits 1 if the measured goal is missed.
"""

import argparse
import contextlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from tmabench.devices import GpuDevice, probe_gpu
from tmabench.kernels import Config, make_case

CONFIGS = Path(__file__).parents[1] / "configs"
# What narrows each search, and its shares of the trials and of the time. Trials already stored count toward the last.
SEARCHES = {
    "triton": (["--set", "backend=triton"], 0.4, 0.25),
    "plain": (["--set", "early_start=none"], 1.0, 0.45),
    "ours": ([], 2.0, 0.3),
}


def tuned(study: Path, search: str, arguments: argparse.Namespace) -> list[dict]:
    narrowing, trials, time = SEARCHES[search]
    command = [sys.executable, "-m", "tmabench", "tune", study, "--json", "--results", arguments.results, *narrowing]
    command += ["--trials", str(max(1, round(trials * arguments.trials)))]
    command += ["--time", f"{time * arguments.seconds:.0f}s"] if arguments.seconds else []
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if not done.stdout:
        sys.exit(done.returncode)
    return json.loads(done.stdout)["cases"]


def measured(study: Path, arguments: argparse.Namespace) -> list[dict]:
    found = {search: tuned(study, search, arguments) for search in SEARCHES}
    rows = []
    with contextlib.closing(GpuDevice()) as device:
        for winners in zip(*found.values(), strict=True):
            configs = {name: Config(won["config"]) for name, won in zip(found, winners, strict=True) if won["config"]}
            case = make_case("gemm", winners[0]["problem"])
            trials = dict(zip(configs, device.compare(case, list(configs.values())), strict=True))
            row = {"case": case.name, "gpu": device.identity.gpu}
            for name, trial in trials.items():
                row |= {f"{name}_ms": trial.time_ms, f"{name}_config": str(configs[name])}
                row["cublas_ms"] = trial.baseline_ms or row.get("cublas_ms")
            rows.append(row)
    return rows


def main(arguments: argparse.Namespace) -> bool:
    if not probe_gpu().gpu:
        rows = [case for study in arguments.studies for case in tuned(study, "plain", arguments)]
        print(pd.DataFrame(rows)[["case", "estimate_ms"]].to_string(index=False, float_format="{:.4f}".format))
        print("There is no Hopper GPU here. These are the model's estimates, and cuBLAS and Triton were not timed.")
        return True
    table = pd.DataFrame([row for study in arguments.studies for row in measured(study, arguments)]).set_index("case")
    if arguments.csv:
        table.to_csv(arguments.csv, float_format="%.5g")
    times_us = 1e3 * table[[f"{name}_ms" for name in ("cublas", *SEARCHES)]].rename(columns=lambda name: name[:-3])
    speedups = times_us[list(SEARCHES)].rdiv(times_us.cublas, axis="index")
    shown = pd.concat({"microseconds": times_us.round(1), "times cuBLAS's speed": speedups.round(3)}, axis="columns")
    print(f"Measured on {table.gpu.iloc[0]}. `plain` is ours without early_start.\n{shown.to_string()}")
    means, least = np.exp(np.log(speedups).mean(skipna=False)), speedups.min(skipna=False)
    print(pd.DataFrame({"geometric mean": means, "least": least}).T.round(3).to_string())
    print("The goal is a mean of 1.05, and none below 0.97.")
    return means.ours >= 1.05 and least.ours >= 0.97


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("studies", type=Path, nargs="*", default=sorted(CONFIGS.glob("llama-*.toml")))
    parser.add_argument("--results", type=Path, default=Path("results/local/versus"))
    parser.add_argument("--trials", type=int, default=60, help="for each case, without early_start")
    parser.add_argument("--seconds", type=float, help="for each study's three searches together")
    parser.add_argument("--csv", type=Path, help="also write the times and the configs here")
    sys.exit(not main(parser.parse_args()))
