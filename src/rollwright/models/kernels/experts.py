"""Routed experts as grouped products, which a CUDA graph can capture, with an adapter on each or without."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.integrations.moe import _grouped_mm

Factors = tuple[Tensor, Tensor]
"""An adapter's float32 matrices, [experts, rank, in] and [experts, out, rank], the second with its scale."""

_has_fixed_shapes: ContextVar[bool] = ContextVar("has_fixed_shapes", default=False)


@contextmanager
def with_fixed_shapes() -> Iterator[None]:
    """Have the products wait for nothing, as a CUDA graph needs. A step's first run must round as its replays do."""
    token = _has_fixed_shapes.set(True)
    try:
        yield
    finally:
        _has_fixed_shapes.reset(token)


def stack_names(experts: Any) -> tuple[str, str]:
    """Return the names of the experts' first and second weights."""
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def group_experts(view: nn.Module) -> None:
    """Give a view's experts one way for all numbers of tokens.

    transformers chooses by that number, and in a capture it may copy an expert's weights for each of its tokens.
    """
    for module in view.modules():
        if hasattr(module, "has_gate"):
            module.forward = MethodType(grouped_experts, module)


def grouped_experts(
    experts: Any, hidden: Tensor, chosen: Tensor, gates: Tensor, adapters: Mapping[str, Factors] | None = None
) -> Tensor:
    """Return the experts' sum for `hidden` [tokens, width], by the router's `chosen` and `gates` [tokens, top_k].

    Adapters are never added to the weights. Each product stays float32 from its adapter's sum until the activation or
    the gates have changed it. Rounding it at once would give back the unadapted product wherever the adapter's output
    is small.
    """
    ids, order = chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(ids, torch.arange(experts.num_experts, device=ids.device), right=True, out_int32=True)

    def times(rows: Tensor, weights: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            product: Tensor = _capturable_product(rows, weights, ends, hidden.shape[0])
            return product
        if torch.compiler.is_dynamo_compiling() and rows.dtype == torch.bfloat16:
            return F.grouped_mm(rows, weights, offs=ends)  # transformers would first ask CUDA which card it has
        return _grouped_mm(rows, weights, ends)

    def project(name: str, rows: Tensor) -> Tensor:
        weight = getattr(experts, name)
        product = times(rows.to(weight.dtype), weight if experts.is_transposed else weight.mT)
        if experts.has_bias:
            product = product + getattr(experts, f"{name}_bias")[ids]
        if adapters is None:
            return product
        down, up = adapters[name]
        spare = -down.shape[1] % 4  # a grouped product needs rows of a multiple of 16 bytes
        low = times(rows.float(), F.pad(down, (0, 0, 0, spare)).mT)
        return product + times(low, F.pad(up, (0, spare)).contiguous().mT)

    first, second = stack_names(experts)
    inner = project(first, hidden[order // chosen.shape[1]])
    out = project(second, experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner))
    if experts.has_post_expert_norm:
        out = experts._apply_post_expert_norm(out, ids)
    by_token = out[order.argsort()].view(*chosen.shape, -1)
    return (by_token * gates[..., None]).sum(1).to(hidden.dtype)


@torch.library.custom_op("rollwright::grouped_product", mutates_args=())
def _capturable_product(rows: Tensor, weights: Tensor, ends: Tensor, tokens: int) -> Tensor:
    """Multiply `rows`, which are sorted by expert and stop at `ends`, by `weights` [experts, in, out].

    PyTorch has one kernel for that only in bfloat16 on Hopper and Blackwell. Elsewhere it reads `ends` from the device.
    """
    if rows.is_cuda and _has_fixed_shapes.get():
        major, _ = torch.cuda.get_device_capability(rows.device)
        if rows.dtype != torch.bfloat16 or major not in (9, 10):
            return padded_product(rows, weights, ends, tokens)
    return _grouped_mm(rows, weights, ends).contiguous()


_capturable_product.register_fake(lambda rows, weights, *_: rows.new_empty(rows.shape[0], weights.shape[2]))


def padded_product(rows: Tensor, weights: Tensor, ends: Tensor, tokens: int) -> Tensor:
    """A grouped product of fixed shapes, for a decode step, in which the time goes into reading the weights.

    No expert has more rows than there are `tokens`, so each is given that many, and the surplus is dropped.
    """
    places = torch.arange(len(rows), device=rows.device)
    ids = torch.searchsorted(ends, places, right=True)
    if 3 * len(rows) < len(weights):  # reading, writing and reading again a few experts is less than reading all
        chosen = weights[ids] if weights.is_contiguous() else weights.mT[ids].mT
        return torch.bmm(rows[:, None], chosen)[:, 0]
    starts = F.pad(ends[:-1], (1, 0))
    padded = rows[(starts[:, None] + places[:tokens]).clamp(max=len(rows) - 1)]
    return torch.bmm(padded, weights)[ids, places - starts[ids]]
