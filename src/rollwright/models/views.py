"""Views of a model: the same parameters under other modules, so that engine and learner each run it their way."""

import copy
from collections import OrderedDict
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import nn

from rollwright.models.compiling import compile_layers
from rollwright.models.config import Recompute
from rollwright.models.host_memory import Ceiling
from rollwright.models.kernels.matmul import (
    LearningProduct,
    learning_lookup,
)
from rollwright.models.language_model import LanguageModel, PackedModel
from rollwright.models.lora import remove_adapters
from rollwright.models.parts import head_of, layers_in, matrix_holders
from rollwright.models.recompute import partly_recomputed, recomputed

M = TypeVar("M", bound=nn.Module)
P = TypeVar("P", bound=LanguageModel)


def view_of(model: M) -> M:
    copies: dict[int, object] = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}
    for module in model.modules():  # deepcopy would spend most of its time on each one's empty tables of hooks
        copies |= {id(each): OrderedDict() for each in vars(module).values() if type(each) is OrderedDict and not each}
    return copy.deepcopy(model, copies)


def compiled(policy: P, *, recompute: bool = False) -> P:
    """Return a view for the learner whose layers and logprobs are compiled. The slow path is left as it is."""
    if not isinstance(policy, PackedModel):
        return policy
    model = view_of(policy.model)
    compile_layers(model)
    for layer in layers_in(model) if recompute else ():
        layer.forward = recomputed(layer.forward)
    return replace(policy, model=model, fuses_head=True)


def for_learning(policy: P, *, recompute: Recompute, compiles: bool = False) -> P:
    """Return a view for training. It stays in eval mode, since dropout would set it apart from the sampler."""
    if compiles and isinstance(policy, PackedModel):
        return compiled(policy, recompute=recompute is True)
    model, ceiling = view_of(policy.model), Ceiling()
    products, head = _replaceable(model, nn.Linear), head_of(model)
    for module in products:
        dtype = torch.float32 if module is head else module.weight.dtype
        module.forward = partial(LearningProduct.apply, module.weight, module.bias, dtype)
    for module in _replaceable(model, nn.Embedding):
        if module.weight.is_cpu:
            module.forward = partial(learning_lookup, module.weight, module.padding_idx)
    # An adapter in 16 bits makes the product with its base weight by itself, so that none would be kept.
    keeps_products = model.device.type == "cpu" and (policy.adapter is None or model.dtype == torch.float32)
    for layer in layers_in(model):
        if recompute is True:
            layer.forward = recomputed(layer.forward)
        elif recompute == "partly" and keeps_products and matrix_holders(layer) <= products:
            layer.forward = partly_recomputed(layer.forward, ceiling)
    return replace(policy, model=model)


def frozen_copy(policy: P) -> P:
    """Return a policy that keeps the present values of the weights that train, and shares the others."""
    shared = {id(weight): weight for weight in policy.model.parameters() if not weight.requires_grad}
    return replace(policy, model=copy.deepcopy(policy.model, shared).requires_grad_(False))


def as_reference(policy: P) -> P:
    """Return the model as it is before any training. With a new adapter that is the base model, uncopied."""
    if policy.adapter is None or not policy.adapter.is_new:
        return frozen_copy(policy)
    remove_adapters(model := view_of(policy.model))
    return replace(policy, model=model)


@torch.no_grad()
def copy_weights(source: LanguageModel, target: LanguageModel) -> None:
    """Bring a `frozen_copy` up to date."""
    for new, old in zip(source.model.parameters(), target.model.parameters(), strict=True):
        if new is not old:
            old.copy_(new)


def _replaceable(model: Any, kind: Any) -> set[Any]:
    """Return the modules of a kind that the learner's own kernels serve."""
    dtypes = (torch.float32, torch.bfloat16) if model.device.type == "cpu" else (torch.float32,)
    return {each for each in model.modules() if type(each) is kind and each.weight.dtype in dtypes}
