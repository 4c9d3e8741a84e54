"""Faster stand-ins for a linear layer's forward: one for sampling, one for learning."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D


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
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, "none", [], "")
        return y


@functools.cache
def can_pack(device: torch.device, dtype: torch.dtype) -> bool:
    """The oneDNN operators are private to PyTorch, so they are used only after they have given a right answer."""
    if device.type != "cpu" or dtype != torch.float32:
        return False
    x, weight, bias = torch.arange(6.0).view(1, 2, 3), torch.arange(12.0).view(4, 3), torch.arange(4.0)
    try:
        return torch.equal(PackedProduct(weight, bias)(x), F.linear(x, weight, bias))
    except (AttributeError, RuntimeError, TypeError):
        return False


class AccumulatingProduct:
    """A product whose backward pass adds straight into `weight.grad`.

    Autograd would make a tensor of the weight's size and then add it, for every micro-batch and every chunk of
    logits. Hooks on the weight's gradient do not fire, so this is not for sharded or mixed-precision weights.
    """

    def __init__(self, layer: nn.Linear) -> None:
        self._weight, self._bias = layer.weight, layer.bias

    def __call__(self, x: Tensor) -> Tensor:
        y: Tensor = _Accumulate.apply(x, self._weight, self._bias)
        return y


class _Accumulate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(x)
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        (x,), (grad,), weight = ctx.saved_tensors, grads, ctx.weight
        for_x, for_weight, for_bias = ctx.needs_input_grad
        rows, grad_rows = x.reshape(-1, x.shape[-1]), grad.reshape(-1, grad.shape[-1])
        if for_weight and weight.grad is None:
            weight.grad = grad_rows.T @ rows
        elif for_weight:
            weight.grad.addmm_(grad_rows.T, rows)
        return grad @ weight if for_x else None, None, grad_rows.sum(0) if for_bias else None
