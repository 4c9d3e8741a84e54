"""Views of a model: the same parameters under other modules, so that engine and learner each run it their way."""

import copy
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rollwright.models.matmul import AccumulatingProduct, PackedProduct, can_pack, weight_matrix
from rollwright.models.policy import Policy

M = TypeVar("M", bound=nn.Module)
P = TypeVar("P", bound=Policy)


def view_of(model: M) -> M:
    shared = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}
    return copy.deepcopy(model, shared)


def for_sampling(policy: P) -> P:
    """A view for use without gradients. It may copy weights, so it must be dropped when they change."""
    model = view_of(policy.model)
    if can_pack(model.device, model.dtype):
        for module in model.modules():
            if (weight := weight_matrix(module)) is not None:
                module.forward = PackedProduct(weight, module.bias)
    return replace(policy, model=model)


def for_learning(policy: P, *, recompute: bool) -> P:
    """A view for forward and backward passes. It stays in eval mode: dropout would set it apart from the sampler."""
    model = view_of(policy.model)
    for module in model.modules():
        if type(module) is nn.Linear and model.dtype == torch.float32:
            module.forward = AccumulatingProduct(module)
        elif recompute and isinstance(module, GradientCheckpointingLayer):
            module.forward = _recomputed(module.forward)
    return replace(policy, model=model)


def frozen_copy(policy: P) -> P:
    """The policy as it is now, in weights of its own."""
    return replace(policy, model=copy.deepcopy(policy.model).requires_grad_(False))


def _recomputed(forward: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)

    return run
