"""Trade time for activation memory: run a layer again in the backward pass, whole or all but its matrix products."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollwright.models.host_memory import Slabs


class Memo:
    """Carries costly results from a layer's first run to its second, which asks for them in the same order.

    PyTorch's selective checkpointing does the same, but passes every operator through Python to do it.
    """

    def __init__(self) -> None:
        self._results: deque[Tensor] | None = None
        self._second_run = False
        self._slabs = Slabs()

    def recall(self, compute: Callable[[], Tensor]) -> Tensor:
        if self._results is None:
            return compute()
        if self._second_run:
            return self._results.popleft()
        result = compute()
        self._results.append(self._slabs.like(result).copy_(result))
        return result

    def runs(self) -> tuple[Any, Any]:
        """A context for a layer's first run, and one for its second."""
        results: deque[Tensor] = deque()
        return self._run(results, second=False), self._run(results, second=True)

    @contextmanager
    def _run(self, results: deque[Tensor], *, second: bool) -> Iterator[None]:
        self._results, self._second_run = results, second
        try:
            yield
        finally:
            self._results = None


def recomputed(forward: Callable[..., Any], memo: Memo | None) -> Callable[..., Any]:
    """`forward`, keeping for the backward pass only its input and what it puts in `memo`."""
    options: dict[str, Any] = {} if memo is None else {"context_fn": memo.runs}

    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **options, **kwargs)

    return run
