"""The model as the built-in engine runs it: with its adapter merged in, and on a CPU with its weights packed."""

from dataclasses import replace
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from rollwright.models.compiling import compile_layers
from rollwright.models.kernels.experts import group_experts
from rollwright.models.kernels.four_bit import Weight4bit
from rollwright.models.kernels.matmul import PackedProduct, suits_onednn, weight_matrix
from rollwright.models.language_model import LanguageModel, PackedModel
from rollwright.models.lora import adapted_weights, remove_adapters
from rollwright.models.views import view_of
from rollwright.models.weights import for_engine

P = TypeVar("P", bound=LanguageModel)


class SamplingView(Generic[P]):
    """A view for use without gradients. It may hold copies of weights, which go stale when the weights change."""

    @torch.no_grad()
    def __init__(self, source: P, *, merge: bool = True, compiles: bool = False) -> None:
        model = view_of(source.model)
        self.policy, self._adapted = replace(source, model=model), adapted_weights(source.model) if merge else {}
        if any(isinstance(self._base(name), Weight4bit) for name in self._adapted):
            self._adapted = {}  # a merged copy would take all the memory that the 4 bits save
        if self._adapted:
            remove_adapters(model)
        self._merged: dict[str, Tensor] = {}
        for path, module in model.named_modules():
            for name in dict(module.named_parameters(path, recurse=False)).keys() & self._adapted.keys():
                self._merged[name] = nn.Parameter(self._merge(name), requires_grad=False)
                setattr(module, name.rpartition(".")[2], self._merged[name])
            if (weight := weight_matrix(module)) is not None and suits_onednn(weight) and not compiles:
                module.forward = PackedProduct(weight, module.bias)
                if self._merged.pop(name := f"{path}.weight", None) is not None:  # the packed copy is enough
                    module.weight = self._base(name)
        if compiles and isinstance(source, PackedModel):
            compile_layers(model)
        elif model.device.type == "cuda":
            group_experts(model)

    @property
    def nbytes(self) -> int:
        """The size of the merged weights."""
        return sum(each.nbytes for each in self._merged.values())

    @torch.no_grad()
    def refresh(self) -> bool:
        """Bring the copies up to date where they lie. Returns False on a CPU, where a new view must pack them again."""
        if self.policy.model.device.type == "cpu":
            return False
        for name, merged in self._merged.items():
            merged.copy_(self._merge(name))
        return True

    def _merge(self, name: str) -> Tensor:
        return for_engine(name, self._base(name), self._adapted[name])

    def _base(self, name: str) -> nn.Parameter:
        weight: nn.Parameter = getattr(self._adapted[name].get_base_layer(), name.rpartition(".")[2])
        return weight
