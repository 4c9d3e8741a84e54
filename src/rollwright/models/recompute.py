"""Trade time for activation memory: run a layer again in the backward pass, whole or all but its costly parts."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollwright.models.host_memory import Ceiling


@dataclass
class _Memo:
    """Carries costly results from a layer's first run to its second, which asks for them in the same order.

    PyTorch's selective checkpointing does the same, but passes every operator through Python to do it.
    """

    results: deque[tuple[Sequence[Tensor], int]] = field(default_factory=deque)
    is_second_run: bool = False


_memo: ContextVar[_Memo | None] = ContextVar("memo", default=None)


def recall(compute: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
    """Return what `compute` gives. In a layer's second run, that is the result kept from its first."""
    if (memo := _memo.get()) is None:
        tensors = compute()
    elif memo.is_second_run:
        tensors, version = memo.results.popleft()
        if tensors[0]._version != version:  # the layer went on to change it in place
            tensors = compute()
    else:
        tensors = compute()
        memo.results.append((tensors, tensors[0]._version))
    return [tensor.detach() for tensor in tensors]


def recomputed(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `forward` so that it keeps only its input for the backward pass."""

    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)

    return run


def partly_recomputed(forward: Callable[..., Any], ceiling: Ceiling) -> Callable[..., Any]:
    """Wrap `forward` so that it keeps only its input and what it gets from `recall`.

    Its first run builds no graph, whose small nodes would pin holes in the heap that no later tensor fits. That is
    right only if all gradients flow through its input, so any other layer takes another way.
    """

    def run(*args: Any, **kwargs: Any) -> Any:
        learns = torch.is_grad_enabled() and args and isinstance(args[0], Tensor) and args[0].requires_grad
        if not learns:
            return forward(*args, **kwargs)
        if _may_carry_gradient((*args[1:], *kwargs.values())):
            return recomputed(forward)(*args, **kwargs)
        memo = _Memo()

        def once(hidden: Tensor) -> Any:
            token = _memo.set(memo)
            try:
                return forward(hidden, *args[1:], **kwargs)
            finally:
                _memo.reset(token)
                memo.is_second_run = True
                ceiling.hold()

        return checkpoint(once, args[0], use_reentrant=True, preserve_rng_state=False)

    return run


def _may_carry_gradient(value: object) -> bool:
    if isinstance(value, tuple):
        return any(map(_may_carry_gradient, value))
    return value.requires_grad if isinstance(value, Tensor) else isinstance(value, Mapping | list)
