"""Faster stand-ins for a linear layer's forward: one for sampling, one for learning."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

from rollwright.models.host_memory import scratch
from rollwright.models.kernels.four_bit import Weight4bit, dequantized
from rollwright.models.recompute import recall
from rollwright.runtime import cpu

_BLOCK = 2048
"""Rows of a large weight, such as an output head's, that are worked on at once, so that no temporary is large."""
ONEDNN_MIN_SIZE = 1 << 13
"""oneDNN takes a millisecond to compile for each shape, which a weight with fewer entries never wins back."""


def weight_matrix(module: nn.Module) -> Tensor | None:
    """Return the [out, in] weight of a plain linear layer. A subclass may do more, so it gets None."""
    if type(module) is nn.Linear:
        return module.weight
    return module.weight.T if type(module) is Conv1D else None


class PackedProduct:
    """A product with weights laid out once for oneDNN. Otherwise each call, of however few rows, lays them out anew."""

    def __init__(self, weight: Tensor, bias: Any) -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), 64)
        self._bias = None if bias is None else bias.detach()

    def __call__(self, x: Tensor) -> Tensor:
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, "none", [], "")
        return y


@functools.cache
def has_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether oneDNN's operators give a right answer here. They are private to PyTorch.

    They are worth it: on AMD processors, the BLAS that PyTorch otherwise uses can run at half their speed.
    """
    if device.type != "cpu" or dtype not in (torch.float32, torch.bfloat16):
        return False
    numbers = torch.arange(12, dtype=dtype)  # so small that bfloat16 holds their products exactly
    x, weight, bias = numbers[:6].view(1, 2, 3), numbers.view(4, 3), numbers[:4]
    try:
        return torch.equal(PackedProduct(weight, bias)(x), F.linear(x, weight, bias))
    except (AttributeError, RuntimeError, TypeError):
        return False


def suits_onednn(weight: Tensor) -> bool:
    is_large = weight.numel() >= ONEDNN_MIN_SIZE
    return is_large and not isinstance(weight, Weight4bit) and has_onednn(weight.device, weight.dtype)


def learning_lookup(weight: Tensor, padding: int | None, ids: Tensor) -> Tensor:
    """An embedding whose backward pass adds to the rows that were used, and fills no table of the vocabulary's size."""
    if torch.is_grad_enabled() and weight.requires_grad:
        _gradient_of(weight)  # a sparse gradient added to a dense one is dense
    return F.embedding(ids, weight, padding, sparse=True)


class LearningProduct(torch.autograd.Function):
    """A product whose backward pass adds straight into the gradient of the weight, or of its float32 master.

    Autograd would make a tensor of the weight's size and then add it, for every micro-batch and every chunk of
    logits. Hooks on the weight's gradient do not fire, so this is not for sharded weights.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, x: Tensor) -> Tensor:
        """The result has the type `dtype`, though it is rounded to the weight's first."""
        ctx.weight = weight
        ctx.save_for_backward(x)
        return recall(lambda: [_linear(x, dequantized(weight), bias, dtype)])[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (grad,), weight = ctx.saved_tensors, grads, dequantized(ctx.weight)
        for_weight, for_bias, _, for_x = ctx.needs_input_grad
        rows, grad_rows = x.reshape(-1, x.shape[-1]), grad.reshape(-1, grad.shape[-1])
        of_rows = None
        with _fastest_library(weight):
            for block in _blocks(weight):
                part = grad_rows[:, block].to(weight.dtype)
                if for_weight:
                    _add_product(_gradient_of(weight)[block], part.T, rows)
                if for_x and of_rows is None:
                    of_rows = part @ weight[block]
                elif of_rows is not None:
                    _add_product(of_rows := of_rows.float(), part, weight[block])
        of_x = None if of_rows is None else of_rows.view(x.shape)
        return None, grad_rows.sum(0) if for_bias else None, None, of_x


def _gradient_of(weight: Tensor) -> Tensor:
    """Return the tensor in which a weight's gradient is summed. The optimizer gives 16-bit weights a `master`."""
    master: Tensor = getattr(weight, "master", weight)
    if master.grad is None:
        master.grad = torch.zeros_like(master)
    return master.grad


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    with _fastest_library(weight):
        if dtype == x.dtype and (len(weight) <= 4 * _BLOCK or not x.is_cpu):
            return F.linear(x, weight, bias)
        rows = x.reshape(-1, x.shape[-1])
        out = scratch(x.new_empty(0, dtype=dtype), (len(rows), len(weight)))
        if dtype == x.dtype and bias is None:
            torch.mm(rows, weight.T, out=out)
        else:
            for start in range(0, len(weight), _BLOCK):
                block = slice(start, start + _BLOCK)
                out[:, block] = F.linear(rows, weight[block], None if bias is None else bias[block])
    return out.view(*x.shape[:-1], len(weight))


def _blocks(weight: Tensor) -> list[slice]:
    """A float32 product adds in place. Any other makes a temporary, and so takes a large weight's rows in blocks."""
    size = len(weight) if weight.dtype == torch.float32 or len(weight) <= 4 * _BLOCK else _BLOCK
    return [slice(start, start + size) for start in range(0, len(weight), size)]


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total.add_(left @ right)


def _fastest_library(weight: Tensor) -> AbstractContextManager[None]:
    """Send float32 products to oneDNN where the BLAS is slower. PyTorch sends bfloat16 ones there by itself."""
    is_slow = weight.is_cpu and weight.dtype == torch.float32 and cpu.blas_forgoes_avx512()
    return _through_onednn() if is_slow and weight.numel() >= ONEDNN_MIN_SIZE and _onednn_is_exact() else nullcontext()


@contextmanager
def _through_onednn() -> Iterator[None]:
    """PyTorch gives a float32 product to oneDNN only if that may round it to bfloat16, which it does only with AMX.

    No other way to oneDNN takes a transposed left operand or adds in place, and a weight's gradient needs both.
    """
    setting: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, setting.fp32_precision = setting.fp32_precision, "bf16"
    try:
        yield
    finally:
        setting.fp32_precision = before


@functools.cache
def _onednn_is_exact() -> bool:
    """Whether `_through_onednn` keeps every bit of float32."""
    numbers = torch.arange(256.0 * 256).view(256, 256) + 0.5
    with _through_onednn():
        return not cpu.has_amx() and torch.equal(numbers @ torch.eye(256), numbers)
