"""Routed experts with an adapter on each, computed without ever adding the adapters to the experts' weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers.integrations.moe import _grouped_linear

Factors = tuple[Tensor, Tensor]
"""An adapter's float32 matrices, [experts, rank, in] and [experts, out, rank], the second with its scale."""


def stack_names(experts: Any) -> tuple[str, str]:
    """Return the names of the experts' first and second weights."""
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def adapted_experts(
    experts: Any, adapters: Mapping[str, Factors], hidden: Tensor, chosen: Tensor, gates: Tensor
) -> Tensor:
    """Return the experts' sum for `hidden` [tokens, width], by the router's `chosen` and `gates` [tokens, top_k].

    Each product stays float32 from its adapter's sum until the activation or the gates have changed it. Rounding it
    at once would give back the unadapted product wherever the adapter's output is small.
    """
    ids, order = chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(ids, torch.arange(experts.num_experts, device=ids.device), right=True, out_int32=True)

    def project(name: str, rows: Tensor) -> Tensor:
        weight, (down, up) = getattr(experts, name), adapters[name]
        bias = getattr(experts, f"{name}_bias")[ids] if experts.has_bias else None
        product = _grouped_linear(rows.to(weight.dtype), weight, ends, bias, experts.is_transposed)
        spare = -down.shape[1] % 4  # a grouped product needs rows of a multiple of 16 bytes
        low = _grouped_linear(rows.float(), F.pad(down, (0, 0, 0, spare)), ends)
        return product + _grouped_linear(low, F.pad(up, (0, spare)).contiguous(), ends)

    first, second = stack_names(experts)
    inner = project(first, hidden[order // chosen.shape[1]])
    out = project(second, experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner))
    if experts.has_post_expert_norm:
        out = experts._apply_post_expert_norm(out, ids)
    by_token = out[order.argsort()].view(*chosen.shape, -1)
    return (by_token * gates[..., None]).sum(1).to(hidden.dtype)
