"""With no GPU, Torch serves every call: the ops must then be `matmul` and `linear` in every respect."""

import pytest
import torch
from torch.nn import functional

import tmabench
from tests.deploy.exports import K, N, integers


@pytest.fixture(scope="module")
def winners(folder):
    return tmabench.load(folder)


def assert_same_with_gradients(found, expected, shapes):
    operands = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    results = [function(*operands) for function in (found, expected)]
    torch.testing.assert_close(*results)
    outer = torch.randn_like(results[1])
    torch.testing.assert_close(*(torch.autograd.grad(result, operands, outer) for result in results))


@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 4), (4, 5)],
        [(4,), (4,)],
        [(4,), (2, 4, 5)],
        [(2, 3, 4), (4,)],
        [(2, 3, 4), (4, 5), (5,)],
        [(2, 3, 4), (2, 4, 5), (5,)],
        [(3, 4), (2, 4, 5), (3, 1)],
        [(6, 1, 3, 4), (2, 4, 5)],
        [(0, 4), (4, 5)],
    ],
    ids=str,
)
def test_gemm_is_matmul(winners, shapes):
    assert_same_with_gradients(winners.gemm, lambda a, b, bias=0: a @ b + bias, shapes)


@pytest.mark.parametrize(
    "shapes", [[(3, 4), (5, 4)], [(2, 3, 4), (5, 4), (5,)], [(4,), (5, 4), (5,)], [(3, 4), (4,)]], ids=str
)
def test_linear_is_linear(winners, shapes):
    assert_same_with_gradients(winners.linear, functional.linear, shapes)


def test_cpu_tensors_of_a_tuned_case_are_counted_as_unsuitable(folder):
    winners = tmabench.load(folder)
    winners.linear(integers(16, K), integers(N, K))
    assert winners.counters == {"winner": 0, "baseline_won": 0, "untuned": 0, "unsuitable": 1}


def test_an_fp8_product_says_that_it_has_no_gradient(winners):
    x, w = (integers(*shape, dtype=torch.float8_e4m3fn) for shape in ((16, K), (N, K)))
    y = winners.linear(x, w, integers(N).requires_grad_(), torch.tensor(1.0), torch.tensor(1.0))
    with pytest.raises(NotImplementedError, match="no gradient"):
        y.sum().backward()
