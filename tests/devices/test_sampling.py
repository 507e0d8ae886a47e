import itertools
import random
from collections import Counter

import pytest

from tmabench.devices import sampling
from tmabench.devices.sampling import Effort
from tmabench.hopper import H100_SXM
from tmabench.kernels import make_case


def samples_taken(times_ms, best_ms, noise=None, launches=2):
    samples = []
    for time_ms in itertools.cycle(times_ms):
        if sampling.search_is_done(samples, best_ms, noise, launches, Effort()):
            return len(samples)
        samples.append(time_ms)


@pytest.mark.parametrize(
    ("times_ms", "best_ms", "noise", "count"),
    [
        ([0.2], 0.1, None, 2),  # Far behind.
        ([0.104], 0.1, 0.002, 2),  # Clearly behind, on a quiet GPU.
        ([0.101], 0.1, 0.002, 3),  # A contender there.
        ([0.1], None, None, 7),  # The first, when nothing is known of the noise.
        ([0.104], 0.1, 0.02, 3),  # On a noisy GPU, the nearer it is, the longer the intervals take to part.
        ([0.1025], 0.1, 0.02, 12),
        ([0.1], 0.1, 0.02, 25),
        ([0.5, *[0.1] * 9], 0.1, 0.002, 4),  # One slow sample doesn't condemn it.
        ([5.0], 5.0, None, 4),  # Its samples cost 10 ms each.
    ],
)
def test_a_search_spends_its_samples_on_contenders(times_ms, best_ms, noise, count):
    assert samples_taken(times_ms, best_ms, noise) == count


def turns_taken(times_ms, noise, turn_s=0.001):
    rng, samples = random.Random(0), [[] for _ in times_ms]
    while not sampling.round_is_done(samples, turn_s * len(samples[0]), Effort(round_s=0.2)):
        for each, time_ms in zip(samples, times_ms, strict=True):
            each.append(time_ms * rng.gauss(1, noise))
    return len(samples[0])


def test_a_round_goes_on_until_its_entrants_part_or_tie_or_its_time_is_up():
    assert turns_taken([1.0, 1.001], 0.001) == 52  # The first judgement after a quarter of its time.
    assert 52 < turns_taken([1.0, 1.2], 0.017) < turns_taken([1.0, 1.001], 0.017) < 200
    assert turns_taken([1.0, 1.001], 0.1) == 200
    assert turns_taken([1.0, 1.001], 0.1, turn_s=1.0) == 8


def test_noise_is_the_standard_deviation_whatever_the_drift_and_spikes():
    rng = random.Random(0)
    samples = [rng.gauss(1, 0.02) * (1 + step / 2000) * (3 if step % 100 == 0 else 1) for step in range(2000)]
    assert sampling.noise(samples) == pytest.approx(0.02, rel=0.1)


@pytest.mark.parametrize(("shape", "launches"), [("64x64", 64), ("4096x4096", 15), ("32768x16384", 2)])
def test_a_sample_has_enough_launches_for_the_timer_and_the_cache(shape, launches):
    assert sampling.launches_per_sample(make_case("copy", {"shape": shape}), H100_SXM, Effort()) == launches


def test_a_case_bound_by_arithmetic_still_rotates_through_twice_the_l2():
    case = make_case("gemm", {"m": 2048, "n": 2048, "k": 2048})  # 24 MiB a set.
    assert sampling.launches_per_sample(case, H100_SXM, Effort(sample_ms=0.001)) == 5


def test_every_entrant_takes_every_place_equally_often_and_follows_more_than_one_other():
    orders = [sampling.turn_order(5, turn) for turn in range(10)]
    assert set(Counter((entrant, place) for order in orders for place, entrant in enumerate(order)).values()) == {2}
    assert {before for order in orders for before, after in itertools.pairwise(order) if after == 2} == {1, 3}


def test_only_a_time_well_under_the_roofline_is_suspect():
    case = make_case("gemm", {"m": 4096, "n": 4096, "k": 4096})  # 0.139 ms at 989 TFLOP/s.
    assert sampling.above_peak(0.13, case, H100_SXM) is None
    assert "suspect" in sampling.above_peak(0.07, case, H100_SXM)
