import itertools
from collections import Counter

import pytest

from tmabench.devices import sampling
from tmabench.devices.sampling import Effort
from tmabench.hopper import H100_SXM
from tmabench.kernels import make_case


def samples_taken(times_ms, best_ms, launches=2):
    samples = []
    for time_ms in itertools.cycle(times_ms):
        if sampling.search_is_done(samples, best_ms, launches, Effort()):
            return len(samples)
        samples.append(time_ms)


@pytest.mark.parametrize(
    ("times_ms", "best_ms", "count"),
    [
        ([0.2], 0.1, 2),  # Far behind.
        ([0.11], 0.1, 3),  # Clearly behind.
        ([0.101], 0.1, 7),  # A steady contender.
        ([0.1], None, 7),
        ([0.098, 0.1, 0.104], 0.1, 15),  # A noisy one.
        ([0.5, *[0.1] * 9], 0.1, 7),  # One slow sample doesn't condemn it.
        ([5.0], 5.0, 4),  # Its samples cost 10 ms each.
    ],
)
def test_a_search_spends_its_samples_on_contenders(times_ms, best_ms, count):
    assert samples_taken(times_ms, best_ms) == count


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
