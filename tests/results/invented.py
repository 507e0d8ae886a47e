"""Stored results made up for tests and benchmarks. Nothing here was measured."""

import json
import math
import random
import uuid
from dataclasses import replace

from tmabench.results import Record, Writer

GPU = "invented GPU"
DAY_S = 86400
START = 1_740_787_200.0  # 2025-03-01.
KNOBS = {
    "block_m": (64, 128, 256),
    "block_n": (64, 128, 256),
    "block_k": (64, 128),
    "stages": (2, 3, 4, 5, 6),
    "swizzle": ("none", 32, 64, 128),
    "hint_a": ("none", "evict_first", "evict_normal", "evict_last"),
    "swap_ab": (False, True),
}
FAILURES = (
    ("build-failed", "{} bytes of registers spill to local memory"),
    ("build-failed", "{} bytes of registers spill to local memory"),
    ("wrong", "{} elements differ from the reference"),
    ("timeout", "no answer in {} s"),
)


def record(**fields):
    knobs = {
        "config": json.dumps(
            fields.pop("knobs", {"backend": "ptx", "stages": 4}), sort_keys=True, separators=(",", ":")
        )
    }
    defaults = {
        **dict(id=uuid.uuid4().hex, run="run", study="study", timestamp=START, phase="search", status="ok"),
        **dict(workload="gemm", case="gemm m=1", problem="{}", flops=2e9, bytes=1e6, floor_ms=0.5, time_ms=1.0),
        **dict(peak_flops=1e15, peak_bytes_per_s=3e12, device="gpu", gpu=GPU, protocol="p", source_hash="s"),
        **dict(ptxas="12.8", triton="3.6.0", torch="2.11", tmabench="0.1.0", driver="570", checked="gpu"),
    }
    return Record(**defaults | knobs | fields)


def estimate(estimate_ms=1.0, **fields):
    return record(**dict(device="model", gpu=None, time_ms=None, estimate_ms=estimate_ms, checked="emulator") | fields)


def store(folder, records):
    """As one run."""
    with Writer(folder) as writer:
        writer.append([replace(each, run=writer.run) for each in records])
    return writer.run


def tuned(m, trials, study="study", workload="gemm"):
    """One case's search, which learns as it goes, and its winner."""
    rng = random.Random(m)
    flops, size = 2.0 * m * 4096**2 * (workload == "gemm"), 2.0 * 4096 * (4096 + 2 * m)
    floor_ms = 1e3 * max(flops / 1e15, size / 3e12)
    case = dict(case=f"{workload} m={m} n=4096 k=4096", workload=workload, flops=flops, bytes=size, floor_ms=floor_ms)
    records = []
    for trial in range(trials):
        knobs = {
            name: rng.choice(values[-2:] if rng.random() < trial / trials else values) for name, values in KNOBS.items()
        }
        cost = 1.2 + 1 / knobs["stages"] ** 2 + 20 / knobs["block_m"] + 0.5 * (knobs["swizzle"] == "none")
        time_ms = floor_ms * cost * rng.uniform(1, 1.05)
        outcome = dict(time_ms=time_ms, samples_ms=tuple(round(rng.gauss(time_ms, time_ms / 99), 6) for _ in range(7)))
        if trial % 13 == 5:
            status, reason = rng.choice(FAILURES)
            outcome = dict(time_ms=None, status=status, reason=reason.format(rng.randint(8, 400)))
        when = START + m + trial / trials
        records.append(
            record(**case, **outcome, knobs=knobs, study=study, timestamp=when, ptx_hash=uuid.uuid4().hex[:16])
        )
    best = min(records, key=lambda each: each.cost_ms)
    baseline_ms = best.time_ms * rng.uniform(0.9, 1.25)
    return [
        *records,
        replace(best, id=uuid.uuid4().hex, phase="final", winner=True, baseline_ms=baseline_ms, timestamp=when),
    ]


def night(winners, number, slower=None, machine=1.0, **fields):
    """A bench run, with 0.5% noise. `slower` gives factors by case."""
    rng = random.Random(number)
    return [
        replace(
            winner,
            **dict(id=uuid.uuid4().hex, phase="bench", winner=False, timestamp=START + DAY_S * (number + 1)) | fields,
            time_ms=winner.time_ms * machine * (slower or {}).get(winner.case, 1) * math.exp(rng.gauss(0, 0.005)),
            baseline_ms=winner.baseline_ms * machine * math.exp(rng.gauss(0, 0.005)),
        )
        for winner in winners
    ]


def eventful(folder, study="study"):
    """Seven tuned cases and 30 nights: a slow machine on night 14, a wrong result on 18, and a step from 24."""
    records = [each for m in (1, 16, 256, 1024, 4096) for each in tuned(m, 60, study)]
    records += [each for m in (512, 8192) for each in tuned(m, 30, study, "copy")]
    store(folder, records)
    winners = [each for each in records if each.winner]
    for number in range(30):
        late = number >= 24
        rows = night(
            winners, number, {winners[2].case: 1 + 0.08 * late}, 1 + 0.2 * (number == 14), ptxas=f"12.{8 + late}"
        )
        if number == 18:
            rows[1] = replace(rows[1], status="wrong", reason="3 elements differ", time_ms=None, baseline_ms=None)
        store(folder, rows)
    return winners
