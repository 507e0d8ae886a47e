"""What a large store costs: loading a million trials, and a report on 100,000. Each runs in a fresh process.

    python benchmarks/store.py

The trials are invented. Times include imports, and want an idle machine. It exits 1 if a target is missed.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tmabench.hopper import H100_SXM
from tmabench.kernels import Space, make_case
from tmabench.results import FORMAT
from tmabench.results.record import SCHEMA

TRIALS_A_CASE, CASES_A_RUN = 100, 100
CONFIGS = 200_000  # Distinct, among the million.


def fill(folder: Path, runs: range) -> None:
    """A run tunes 100 GEMMs, with every real knob, and rows as wide as real ones."""
    rng, count = np.random.default_rng(runs.start), TRIALS_A_CASE * CASES_A_RUN
    knobs = Space(make_case("gemm", {"m": 4096, "n": 4096, "k": 4096})).knobs
    drawn = zip(
        *([values[i] for i in rng.integers(len(values), size=CONFIGS)] for values in knobs.values()), strict=True
    )
    configs = pa.array(
        json.dumps(dict(zip(knobs, row, strict=True)), sort_keys=True, separators=(",", ":")) for row in drawn
    )
    for run in runs:
        m = 1 + run * CASES_A_RUN + np.arange(count) // TRIALS_A_CASE
        final = np.arange(1, count + 1) % TRIALS_A_CASE == 0
        flops, size = 2.0 * m * 4096**2, 2.0 * 4096 * (4096 + 2 * m)
        floor_ms = 1e3 * np.maximum(flops / H100_SXM.peak_flops(2), size / H100_SXM.dram_bytes_per_s)
        time_ms = floor_ms * rng.uniform(1.2, 3, count)
        samples_ms = (time_ms[:, None] * rng.normal(1, 0.01, (count, 5))).ravel()
        names = [f"gemm m={each} n=4096 k=4096 dtype=bf16" for each in m]
        columns = {
            **{
                name: [rng.bytes(size).hex() for _ in m]
                for name, size in [("id", 16), ("ptx_hash", 8), ("cubin_hash", 8)]
            },
            **{"case": names, "checked_problem": names, "config": configs.take(rng.integers(CONFIGS, size=count))},
            "problem": [
                json.dumps(dict(m=int(each), n=4096, k=4096, batch=1, dtype="bf16", a="mk", b="nk")) for each in m
            ],
            **{"timestamp": 1.7e9 + run * count + np.arange(count), "phase": np.where(final, "final", "search")},
            **{"flops": flops, "bytes": size, "floor_ms": floor_ms, "time_ms": time_ms, "winner": final},
            "samples_ms": pa.ListArray.from_arrays(5 * np.arange(count + 1), samples_ms),
            "baseline_ms": pa.array(floor_ms * 2, mask=~final),
        }
        same = {
            **{"format": FORMAT, "run": f"20250301T000000Z-{run:08}", "study": "large", "workload": "gemm"},
            **{"status": "ok", "reason": "", "checked": "gpu", "device": "gpu", "gpu": "an invented H100 80GB"},
            **{"registers": 168, "shared_bytes": 200_000, "threads": 384, "sm_clock_mhz": 1980, "power_w": 650.0},
            **{"peak_flops": H100_SXM.peak_flops(2), "peak_bytes_per_s": H100_SXM.dram_bytes_per_s},
            **{"protocol": "cold-graph-1", "source_hash": "0" * 16, "throttle_reasons": [], "warnings": []},
            **dict.fromkeys(["ptxas", "triton", "torch", "tmabench", "driver"], "12.8.93"),
        }
        table = {name: columns[name] if name in columns else [same.get(name)] * count for name in SCHEMA.names}
        pq.write_table(pa.table(table, SCHEMA), folder / f"{run}.parquet", compression="zstd", write_page_checksum=True)


def cost(*arguments: str) -> tuple[float, float, float]:
    """Seconds by the clock, seconds of CPU, and peak gigabytes."""
    started = time.monotonic()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return time.monotonic() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        folder, page = Path(name), Path(name, "report.html")
        fill(folder, range(10))
        report_s, cpu_s, _ = cost("-m", "tmabench", "report", name, "--out", str(page))
        page_mb = page.stat().st_size / 1e6
        print(f"a report on 100,000 trials: {report_s:.1f} s (CPU {cpu_s:.1f}) and {page_mb:.1f} MB  (targets: 20, 15)")
        fill(folder, range(10, 100))
        loads = [cost("-c", f"import tmabench; assert len(tmabench.load_results({name!r})) == 10**6") for _ in range(5)]
        for load_s, cpu_s, load_gb in loads:
            print(f"loading a million trials:   {load_s:.1f} s (CPU {cpu_s:.1f}) and {load_gb:.2f} GB")
        load_s, load_gb = statistics.median(load[0] for load in loads), max(load[2] for load in loads)
        print(f"the median time and the most memory: {load_s:.1f} s and {load_gb:.2f} GB  (targets: 5, 1.5)")
    return int(report_s > 20 or page_mb > 15 or load_s > 5 or load_gb > 1.5)


if __name__ == "__main__":
    sys.exit(main())
