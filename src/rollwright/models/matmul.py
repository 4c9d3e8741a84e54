"""Faster stand-ins for a linear layer's forward: one for sampling, one for learning."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

from rollwright.models.host_memory import Slabs
from rollwright.models.recompute import Memo

_BLOCK = 2048
"""Rows of a weight's gradient that are made at once, so that an output head's needs no copy of its size."""


def weight_matrix(module: nn.Module) -> Tensor | None:
    """The [out, in] weight of a module that is a plain affine map. Subclasses may do more, so they get None."""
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
    if device.type != "cpu" or dtype != torch.float32:
        return False
    x, weight, bias = torch.arange(6.0).view(1, 2, 3), torch.arange(12.0).view(4, 3), torch.arange(4.0)
    try:
        answers = PackedProduct(weight, bias)(x), _onednn_linear(x, weight.T.contiguous().T, bias)
        return all(torch.equal(answer, F.linear(x, weight, bias)) for answer in answers)
    except (AttributeError, RuntimeError, TypeError):
        return False


class Gradients:
    """Makes the dense gradients that the layers below add to."""

    def __init__(self) -> None:
        self._slabs = Slabs()

    def of(self, weight: Tensor) -> Tensor:
        if weight.grad is None:
            weight.grad = self._slabs.like(weight).zero_()
        return weight.grad


class LearningLookup:
    """An embedding whose backward pass adds to the rows that were used, and fills no table of the vocabulary's size."""

    def __init__(self, layer: nn.Embedding, gradients: Gradients) -> None:
        self._weight, self._padding, self._gradients = layer.weight, layer.padding_idx, gradients

    def __call__(self, ids: Tensor) -> Tensor:
        if torch.is_grad_enabled() and self._weight.requires_grad:
            self._gradients.of(self._weight)  # a sparse gradient added to a dense one is dense
        return F.embedding(ids, self._weight, self._padding, sparse=True)


class LearningProduct:
    """A float32 product whose backward pass adds straight into `weight.grad`.

    Autograd would make a tensor of the weight's size and then add it, for every micro-batch and every chunk of
    logits. Hooks on the weight's gradient do not fire, so this is not for sharded or mixed-precision weights.
    """

    def __init__(self, layer: nn.Linear, memo: Memo, gradients: Gradients) -> None:
        self._arguments = layer.weight, layer.bias, memo, gradients

    def __call__(self, x: Tensor) -> Tensor:
        y: Tensor = _Accumulate.apply(x, *self._arguments)  # type: ignore[no-untyped-call]
        return y


class _Accumulate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, memo: Memo, gradients: Gradients) -> Tensor:
        ctx.weight, ctx.gradients = weight, gradients
        ctx.save_for_backward(x)
        return memo.recall(x, (*x.shape[:-1], len(weight)), functools.partial(_linear, x, weight, bias))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (grad,), weight = ctx.saved_tensors, grads, ctx.weight
        for_x, for_weight, for_bias, *_ = ctx.needs_input_grad
        rows, grad_rows = x.reshape(-1, x.shape[-1]), grad.reshape(-1, grad.shape[-1])
        onednn = _onednn_is_wider(x)
        if for_weight and onednn:
            for block, part in zip(ctx.gradients.of(weight).split(_BLOCK), grad_rows.split(_BLOCK, 1), strict=True):
                block.add_(_onednn_linear(part.T, rows.T, None))
        elif for_weight:
            ctx.gradients.of(weight).addmm_(grad_rows.T, rows)
        x_grad = (_onednn_linear if onednn else F.linear)(grad, weight.T, None) if for_x else None
        return x_grad, None, grad_rows.sum(0) if for_bias else None, None, None


def _onednn_is_wider(x: Tensor) -> bool:
    """Unpacked, oneDNN copies operands and results, which pays only where it has wider vectors than the BLAS."""
    return has_onednn(x.device, x.dtype) and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    rows, out = x.reshape(-1, x.shape[-1]), out.view(-1, len(weight))
    if _onednn_is_wider(x):
        out.copy_(_onednn_linear(rows, weight, bias))
    elif bias is None:
        torch.mm(rows, weight.T, out=out)
    else:
        torch.addmm(bias, rows, weight.T, out=out)


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return y
