"""The product of 16-bit activations with a frozen weight and a float32 adapter, which keeps no float32 copy of them."""

from typing import Any

import torch
from torch import Tensor

CHUNK_BYTES = 32 << 20
"""The size of the float32 rows that are worked on at once."""


def adapted_product(rows: Tensor, weight: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """Return `rows` [tokens, in] times the sum of `weight` [in, out] and the adapter, `down` [rank, in] then `up`."""
    change: Tensor = _LowRankProduct.apply(rows, down, up, scale)  # type: ignore[no-untyped-call]
    return change.addmm_(rows, weight)


class _LowRankProduct(torch.autograd.Function):
    """It computes in float32, and saves only its input as it came and the rank-sized product."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
        lows, change = [], rows.new_empty(len(rows), len(up))
        size = _chunk_rows(down, up)
        for part, out in zip(rows.split(size), change.split(size), strict=True):
            lows.append((part.float() @ down.T).mul_(scale))
            out.copy_(lows[-1] @ up.T)
        ctx.scale = scale
        ctx.save_for_backward(rows, down, up, *lows)
        return change

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (rows, down, up, *lows), (grad,) = ctx.saved_tensors, grads
        of_rows = rows.new_empty(rows.shape) if ctx.needs_input_grad[0] else None
        of_down, of_up, size = torch.zeros_like(down), torch.zeros_like(up), _chunk_rows(down, up)
        for index, low in enumerate(lows):
            chunk = slice(index * size, (index + 1) * size)
            of_change = grad[chunk].float()
            of_up.addmm_(of_change.T, low)
            of_low = (of_change @ up).mul_(ctx.scale)
            of_down.addmm_(of_low.T, rows[chunk].float())
            if of_rows is not None:
                of_rows[chunk] = of_low @ down
        return of_rows, of_down, of_up, None


def _chunk_rows(down: Tensor, up: Tensor) -> int:
    return max(1, CHUNK_BYTES // (4 * max(down.shape[1], len(up))))
