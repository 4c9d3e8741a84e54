"""Change a model's weights and restore them exactly, to test whether changes reach an engine."""

import math
from typing import Any

import torch
from torch import Tensor

from rollwright.core.protocols import Perturbed
from rollwright.core.types import derive_seed
from rollwright.models.lora import lora_layers
from rollwright.models.parts import parts_of
from rollwright.models.weights import local

_STRIDE = 31
_GATES = ("A_log", "dt_bias")
"""Of linear attention. They have one entry for each head, and a change to a few would not show."""
_ADAPTER_GAIN = 0.3
"""An adapted layer's output changes by about this share of its input's size."""


class Perturbation:
    """Holds one part of a model changed at a time. Setting another part, or None, restores the last."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._part: Perturbed = None
        self._saved: dict[Tensor, Tensor] = {}

    @torch.no_grad()
    def set(self, part: Perturbed) -> None:
        if part == self._part:
            return
        if "weights" in (part, self._part):
            self._turn_signs()
        while self._saved:
            weight, before = self._saved.popitem()
            weight.copy_(before)
        if part == "adapter":
            self._add_noise_to_adapter()
        for layer in lora_layers(self._model).values() if part == "no adapter" else ():
            weight = layer.lora_B["default"].weight
            self._saved[weight] = weight.clone()
            weight.zero_()
        self._part = part

    def _turn_signs(self) -> None:
        """Negate some entries of each weight but the frozen vision part's. That is exact, and its own inverse."""
        strides = {
            weight: 1 if name in _GATES else _STRIDE
            for module, part in parts_of(self._model).values()
            for name, weight in module.named_parameters(recurse=False)
            if part in ("decoder", "head") or weight.requires_grad
        }
        for weight, stride in strides.items():
            local(weight).view(-1)[::stride].neg_()

    def _add_noise_to_adapter(self) -> None:
        """A new adapter's second matrices are 0, and have no sign to turn. Its first have a variance of 1 / (3 in)."""
        for name, layer in lora_layers(self._model).items():
            weight = layer.lora_B["default"].weight
            self._saved[weight] = weight.clone()
            spread = _ADAPTER_GAIN * math.sqrt(3 / layer.r["default"]) / layer.scaling["default"]
            generator = torch.Generator().manual_seed(derive_seed("perturbation", name))
            weight.add_(torch.randn(weight.shape, generator=generator, device="cpu").to(weight), alpha=spread)
