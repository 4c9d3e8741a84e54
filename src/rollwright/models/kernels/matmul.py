"""Faster stand-ins for a linear layer's forward: one for sampling, one for learning."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

from rollwright.models.host_memory import scratch
from rollwright.models.kernels.four_bit import Weight4bit, dequantized
from rollwright.models.recompute import recall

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
        return _onednn_linear(x, self._weight, self._bias)


@functools.cache
def has_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    """The oneDNN operators are private to PyTorch, so they are used only after they have given a right answer.

    They are worth it: on AMD processors, the BLAS that PyTorch otherwise uses can run at half their speed.
    """
    if device.type != "cpu" or dtype not in (torch.float32, torch.bfloat16):
        return False
    numbers = torch.arange(12, dtype=dtype)  # so small that bfloat16 holds their products exactly
    x, weight, bias = numbers[:6].view(1, 2, 3), numbers.view(4, 3), numbers[:4]
    try:
        answers = PackedProduct(weight, bias)(x), _onednn_linear(x, weight.T.contiguous().T, bias)
        return all(torch.equal(answer, F.linear(x, weight, bias)) for answer in answers)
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
    """A float32 product whose backward pass adds straight into `weight.grad`.

    Autograd would make a tensor of the weight's size and then add it, for every micro-batch and every chunk of
    logits. Hooks on the weight's gradient do not fire, so this is not for sharded or mixed-precision weights.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(x)
        return recall(lambda: [_linear(x, dequantized(weight), bias)])[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (grad,), weight = ctx.saved_tensors, grads, ctx.weight
        for_weight, for_bias, for_x = ctx.needs_input_grad
        rows, grad_rows = x.reshape(-1, x.shape[-1]), grad.reshape(-1, grad.shape[-1])
        if for_weight and _onednn_is_wider(weight):
            for block, part in zip(_gradient_of(weight).split(_BLOCK), grad_rows.split(_BLOCK, 1), strict=True):
                turned = part.T[None].contiguous()[0]  # PyTorch would turn a 2-D tensor on one thread
                block.add_(_onednn_linear(turned, rows.T, None))
        elif for_weight:
            _gradient_of(weight).addmm_(grad_rows.T, rows)
        of_x = _product_for(weight)(grad, weight.T, None) if for_x else None
        return None, grad_rows.sum(0) if for_bias else None, of_x


def _gradient_of(weight: Tensor) -> Tensor:
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad


def _onednn_is_wider(weight: Tensor) -> bool:
    """Unpacked, oneDNN copies operands and results, which pays only where it has wider vectors than the BLAS."""
    return weight.dtype == torch.float32 and suits_onednn(weight) and _blas_forgoes_avx512()


@functools.cache
def _blas_forgoes_avx512() -> bool:
    """MKL uses AVX-512 only on Intel's processors."""
    about = Path("/proc/cpuinfo")
    is_intel = not about.exists() or b"GenuineIntel" in about.read_bytes()
    return not is_intel and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _product_for(weight: Tensor) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    return _onednn_linear if _onednn_is_wider(weight) else F.linear


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = _product_for(weight)
    if len(weight) <= 4 * _BLOCK or not x.is_cpu:
        return product(x, weight, bias)
    out = scratch(x, (*x.shape[:-1], len(weight)))
    for start in range(0, len(weight), _BLOCK):
        block = slice(start, start + _BLOCK)
        out[..., block] = product(x, weight[block], None if bias is None else bias[block])
    return out


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return y
