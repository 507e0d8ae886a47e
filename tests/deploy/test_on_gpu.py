"""What only real streams, graphs and Inductor can show."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tmabench
from tests.deploy.exports import K, N, integers

pytestmark = pytest.mark.gpu


@pytest.fixture
def call(folder):
    winners = tmabench.load(folder)
    yield winners, integers(40, K, device="cuda"), integers(N, K, device="cuda")
    assert [by for by, count in winners.counters.items() if count] == ["winner"]


def test_the_first_call_may_be_inside_a_capture(call):
    (winners, x, w), graph = call, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = winners.linear(x + 1, w)
    x.neg_()
    graph.replay()
    assert torch.equal(y, (x + 1) @ w.t())


def test_it_waits_for_the_work_ahead_of_it_on_the_current_stream(call):
    winners, x, w = call
    winners.linear(x, w)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        y = winners.linear(x.neg_(), w)
        assert torch.equal(y, x @ w.t())


def test_a_new_thread_may_call_it(call):
    winners, x, w = call
    with ThreadPoolExecutor(1) as threads:
        assert torch.equal(threads.submit(winners.linear, x, w).result(), x @ w.t())


def test_it_passes_opcheck(call):
    winners, x, w = call
    torch.library.opcheck(winners.linear, (x.requires_grad_(), w))


def test_it_runs_in_inductors_cuda_graphs(call):
    winners, x, w = call
    layer = torch.compile(lambda x: winners.linear(x, w).relu(), mode="reduce-overhead", dynamic=True, fullgraph=True)
    for m in (9, 40, 9, 9, 40, 40):
        assert torch.equal(layer(x.neg_()[:m]), (x[:m] @ w.t()).relu())
