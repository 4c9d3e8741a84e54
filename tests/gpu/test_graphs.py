"""A step runs once for each call, whether it is warmed up, replayed or cannot be captured."""

import gc

import pytest
import torch

from rollwright.engines.builtin.graphs import StepGraphs

pytestmark = pytest.mark.usefixtures("cuda")


class Counter:
    """A step that adds 1 to its state, and returns a product of some rows of it."""

    def __init__(self):
        self.graphs, self.calls = StepGraphs(), 0
        self.state, self.weight = torch.zeros(4, 8, device="cuda"), torch.eye(8, device="cuda")

    def run(self, rows, also=lambda: None):
        def step():
            self.calls += 1
            self.state.add_(1)
            also()
            return self.state[:rows] @ self.weight

        with torch.inference_mode():
            return self.graphs.run(rows, step).mean().item()


def test_graphs_of_several_sizes_replay_in_any_order_and_see_new_weights(cuda):
    counter = Counter()
    assert [counter.run(rows) for rows in (4, 4, 2, 4, 2, 2)] == [1, 2, 3, 4, 5, 6]
    counter.weight.mul_(10)
    assert (counter.run(4), counter.run(2), counter.calls) == (70, 80, 4)
    assert cuda == "simulated" or counter.graphs.nbytes > 0


def test_cleared_graphs_are_captured_again_on_new_tensors():
    counter = Counter()
    counter.run(4)
    counter.graphs.clear()
    assert counter.graphs.nbytes == 0
    counter.weight = counter.weight * 10
    assert ([counter.run(4), counter.run(4)], counter.calls) == ([20, 30], 4)


def test_a_lack_of_memory_in_a_capture_is_raised_and_the_next_is_tried():
    def allocate():
        if torch.cuda.is_current_stream_capturing():
            raise torch.OutOfMemoryError("CUDA out of memory.")

    counter = Counter()
    with pytest.raises(torch.OutOfMemoryError):
        counter.run(4, allocate)
    assert ([counter.run(4) for _ in range(3)], counter.calls) == ([2, 3, 4], 4)


@pytest.mark.parametrize("is_first", [True, False], ids=["PyTorch refuses it", "CUDA refuses it"])
def test_a_step_that_waits_goes_on_without_graphs_and_leaves_the_device_usable(is_first, cuda, caplog):
    counter = Counter()
    done = 0 if is_first else counter.run(2)
    results = [counter.run(rows, counter.state.tolist) for rows in (4, 4, 2)]
    assert results == [done + 1, done + 2, done + 3]
    assert caplog.text.count("without CUDA graphs") == 1
    assert ("synchronizing" in caplog.text) == is_first
    assert gc.isenabled() and not torch.cuda.get_sync_debug_mode()

    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    assert torch.rand(1 << 23 if cuda == "real" else 1, device="cuda").max() < 1
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved
    other = Counter()
    assert ([other.run(4) for _ in range(3)], other.calls) == ([1, 2, 3], 2)
