"""The pure rules: sharing the time, and ending a search."""

import math

import pytest

from tmabench.tuning.budget import Budget
from tmabench.tuning.stopping import reason_to_stop


class Clock:
    now = 100.0

    def __call__(self):
        return self.now


def test_cases_share_the_time_less_a_last_round_and_pass_on_what_they_leave():
    budget = Budget(44, clock := Clock())
    assert budget.deadline(4)(1) == 110
    clock.now = 104
    assert budget.deadline(3)(1) == 116


def test_more_devices_give_each_case_longer():
    assert [Budget(44, Clock()).deadline(4)(devices) for devices in (2, 3, 4, 8)] == [120, 120, 140, 140]


def test_a_slow_final_round_keeps_more_back_but_never_over_half():
    budget = Budget(60, Clock())
    budget.note_final_round(10)
    assert budget.deadline(1)(1) == 150
    budget.note_final_round(500)
    assert budget.deadline(1)(1) == 130


def test_with_no_limit_the_time_never_runs_out():
    budget = Budget(None, clock := Clock())
    clock.now = 1e12
    assert (budget.spent, budget.deadline(7)(1)) == (False, math.inf)


@pytest.mark.parametrize(
    ("costs", "options", "expected"),
    [
        ([2.0] * 39, {}, None),
        ([2.0] * 43, {}, "stalled"),
        ([2.0] * 30 + [1.9] + [2.0] * 20, {}, None),
        ([2.0] * 30 + [1.99] + [2.0] * 20, {}, "stalled"),
        ([2.0] * 99, {"patience": 0}, None),
        ([2.0] * 100, {"patience": 0}, "trials"),
        ([math.inf] * 60, {}, None),
        ([1.01] * 10, {}, "roofline"),
        ([1.01] * 2, {}, None),
        ([1.01] * 10, {"patience": 0}, None),
    ],
)
def test_a_search_ends_at_its_trials_at_the_roofline_or_when_gains_stop(costs, options, expected):
    assert reason_to_stop(costs, 100, options.get("patience", 33), floor_ms=1.0) == expected
