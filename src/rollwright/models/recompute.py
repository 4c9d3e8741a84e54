"""Trade time for activation memory: run a layer again in the backward pass, whole or all but its matrix products."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollwright.models.host_memory import Slabs, scratch, trim_heap

_RUNS_PER_TRIM = 15
"""Each run of a layer leaves holes in the heap that are never used again, of about half its products' size."""


class Memo:
    """Carries costly results from a layer's first run to its second, which asks for them in the same order.

    PyTorch's selective checkpointing does the same, but passes every operator through Python to do it.
    """

    def __init__(self) -> None:
        self._results: deque[tuple[Tensor, int]] | None = None
        self._second_run = False
        self._slabs, self._runs = Slabs(), 0

    def recall(self, like: Tensor, shape: Sequence[int], fill: Callable[[Tensor], object]) -> Tensor:
        """A tensor of `shape` that `fill` has written to, now or in the first run."""
        if self._results is not None and self._second_run:
            result, version = self._results.popleft()
            if result._version != version:  # the layer went on to change it in place
                fill(result)
        elif self._results is not None:
            fill(result := self._slabs.like(like, shape))
            self._results.append((result, result._version))
        else:
            fill(result := scratch(like, shape))
        return result.detach()

    def runs(self) -> tuple[Any, Any]:
        """A context for a layer's first run, and one for its second."""
        results: deque[tuple[Tensor, int]] = deque()
        return self._run(results, second=False), self._run(results, second=True)

    @contextmanager
    def _run(self, results: deque[tuple[Tensor, int]], *, second: bool) -> Iterator[None]:
        self._results, self._second_run = results, second
        try:
            yield
        finally:
            self._results = None
            self._runs += 1
            if self._runs % _RUNS_PER_TRIM == 0:
                trim_heap()


def recomputed(forward: Callable[..., Any], memo: Memo | None) -> Callable[..., Any]:
    """`forward`, keeping for the backward pass only its input and what it puts in `memo`."""
    options: dict[str, Any] = {} if memo is None else {"context_fn": memo.runs}

    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **options, **kwargs)

    return run
