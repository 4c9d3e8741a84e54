"""The FLOPs of a model's matrix products, for the tokens that really pass through it. See docs/debugging.md."""

import functools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from rollwright.core.types import Pixels, Segment
from rollwright.models.config import LoraConfig, ModelConfig
from rollwright.models.kernels.matmul import PackedProduct, has_onednn
from rollwright.models.language_model import LanguageModel, PackedModel
from rollwright.models.loading import load_skeleton
from rollwright.models.packing import Context, pack
from rollwright.models.vision import Part, parts_of

_CHUNK = 64
"""Of the gated delta rule's chunked form."""


@dataclass(frozen=True)
class _Weights:
    """FLOPs for one token."""

    forward: int
    trained: int

    @classmethod
    def of(cls, modules: Iterable[nn.Module], experts_per_token: int = 1) -> "_Weights":
        forward = trained = 0
        for module in (each for each in modules if not isinstance(each, nn.Embedding)):
            for weight in (each for each in module.parameters(recurse=False) if each.ndim > 1):
                is_stack = weight.ndim == 3 and not isinstance(module, nn.Conv1d)
                met = 2 * (experts_per_token * math.prod(weight.shape[1:]) if is_stack else weight.numel())
                forward, trained = forward + met, trained + met * weight.requires_grad
        return cls(forward, trained)

    def cost(self, tokens: float, *, learns: bool) -> float:
        """The backward pass has a product for the input's gradient, and another for the weight's if that trains."""
        return tokens * (2 * self.forward + self.trained if learns else self.forward)


class Flops:
    def __init__(self, policy: LanguageModel) -> None:
        model, self._shares_prefixes = policy.model, isinstance(policy, PackedModel)
        self._text, self._vision = text, _ = (
            model.config.get_text_config(),
            getattr(model.config, "vision_config", None),
        )
        found: dict[Part | str, list[nn.Module]] = {
            "decoder": [],
            "mixers": [],
            "head": [],
            "projector": [],
            "tower": [],
        }
        for name, (module, part) in parts_of(model).items():
            found["mixers" if ".linear_attn" in name else part].append(module)
        top_k = getattr(text, "num_experts_per_tok", None) or 1
        self._weights = {part: _Weights.of(modules, top_k) for part, modules in found.items()}
        patchers = (each for each in found["tower"] if isinstance(each, nn.Conv2d | nn.Conv3d))
        self._patch_size = next((math.prod(each.weight.shape[1:]) for each in patchers), None)

        heads, window = getattr(text, "num_attention_heads", 0), getattr(text, "sliding_window", None)
        key = getattr(text, "qk_head_dim", None) or getattr(text, "head_dim", None) or text.hidden_size // (heads or 1)
        self._pair = 2 * heads * (key + (getattr(text, "v_head_dim", None) or key))
        kinds = (
            getattr(text, "layer_types", None)
            or ["sliding_attention" if window else "full_attention"] * text.num_hidden_layers
        )
        self._windows = {math.inf: kinds.count("full_attention"), window or 0: kinds.count("sliding_attention")}
        self._mixers = kinds.count("linear_attention") if hasattr(text, "linear_key_head_dim") else 0

    def of_scoring(self, segments: Sequence[Segment], *, learns: bool) -> float:
        contexts = [Context.to_score(each) for each in segments]
        sizes = lengths = [len(each.ids) for each in contexts]
        images = [each.pixels for each in contexts if each.pixels is not None]
        scored = sum(sizes)
        if self._shares_prefixes:
            spans, scored = pack([each.keys for each in contexts]).spans, sum(each.trained_tokens for each in segments)
            sizes, lengths = [span.size for span in spans], [len(span.path) for span in spans]
            images = list({each.digest: each for each in images}.values())
        # A recurrent layer reads a shared prefix again for each sequence.
        return self.of_pass(sizes, lengths, scored, images, mixed=sum(lengths), learns=learns)

    def of_pass(
        self,
        sizes: Sequence[int],
        lengths: Sequence[int],
        scored: int,
        images: Iterable[Pixels] = (),
        *,
        mixed: int | None = None,
        learns: bool = False,
    ) -> float:
        """Sequences of these `lengths`, of which the last `sizes` tokens are read. `scored` tokens get logits."""
        ends, tokens = np.asarray(lengths, np.float64), sum(sizes)
        mixed = tokens if mixed is None else mixed
        pairs = sum(
            layers * (_pairs(ends, window) - _pairs(ends - sizes, window)) for window, layers in self._windows.items()
        )
        mixing = pairs * self._pair + self._recurrence(mixed, is_stepping=max(sizes, default=0) == 1)
        counts = {"decoder": tokens, "mixers": mixed, "head": scored}
        products = sum(self._weights[part].cost(count, learns=learns) for part, count in counts.items())
        return float(products + mixing * (3 if learns else 1) + sum(self._seeing(each, learns) for each in images))

    def _recurrence(self, tokens: int, *, is_stepping: bool) -> float:
        """The gated delta rule reads its state twice and writes it once. Its chunked form adds more products."""
        if not self._mixers:
            return 0
        key, value = self._text.linear_key_head_dim, self._text.linear_value_head_dim
        per_head = 6 * key * value + (0 if is_stepping else 2 * _CHUNK * (2 * key + value))
        return float(tokens * self._mixers * self._text.linear_num_value_heads * per_head)

    def _seeing(self, pixels: Pixels, learns: bool) -> float:
        vision: Any = self._vision
        if (grids := pixels.inputs.get("image_grid_thw")) is not None:
            frames = [int(rows * columns) for count, rows, columns in grids for _ in range(count)]
        elif self._patch_size and (values := pixels.inputs.get("pixel_values")) is not None and values.ndim > 3:
            tiles = values.reshape(-1, math.prod(values.shape[-3:]))
            frames = [tiles.shape[1] // self._patch_size] * len(tiles)
        else:
            return 0
        layers = getattr(vision, "depth", None) or vision.num_hidden_layers
        whole = len(getattr(vision, "fullatt_block_indexes", range(layers)))
        window = (getattr(vision, "window_size", 0) // vision.patch_size) ** 2
        pairs = sum(size * (whole * size + (layers - whole) * min(size, window)) for size in frames)
        tower, projector = self._weights["tower"], self._weights["projector"]
        trains = learns and tower.trained > 0
        attention = 4 * vision.hidden_size * pairs * (3 if trains else 1)
        joining = projector.cost(len(pixels.places), learns=trains or (learns and projector.trained > 0))
        return float(tower.cost(sum(frames), learns=trains) + attention + joining)


def _pairs(lengths: Any, window: float) -> float:
    """Of a query and a key that it may see, in causal sequences of these lengths."""
    inside = np.minimum(lengths, window)
    return float((inside * (inside + 1) / 2 + (lengths - inside) * inside).sum())


@dataclass(frozen=True)
class ModelSize:
    """Each is a count of numbers, not of bytes."""

    weights: int
    trained: int
    outer: int
    """The weights outside the decoder's layers: embeddings, output head and vision."""
    activations: int
    """What the layers' matrix products give for one token."""
    layers: int
    width: int
    cached: int
    """Keys and values for one token."""
    routes: int
    """The experts that one token goes through, in all layers."""


def measure(config: ModelConfig, lora: LoraConfig) -> ModelSize:
    model = load_skeleton(config, lora)
    text = model.config.get_text_config()
    heads = text.num_attention_heads
    key_dim = getattr(text, "qk_head_dim", None) or getattr(text, "head_dim", None) or text.hidden_size // heads
    per_layer = (getattr(text, "num_key_value_heads", None) or heads) * (key_dim + getattr(text, "v_head_dim", key_dim))
    kinds = getattr(text, "layer_types", None) or ["attention"] * text.num_hidden_layers
    decoder = [module for module, part in parts_of(model).values() if part == "decoder"]
    matrices = [
        weight
        for module in decoder
        if not isinstance(module, torch.nn.Embedding)
        for weight in module.parameters(recurse=False)
    ]
    # A token meets only its chosen ones of a stack of experts.
    met = sum(
        each[0].numel() * getattr(text, "num_experts_per_tok", 1) if each.ndim == 3 else each.numel()
        for each in matrices
    )
    weights = sum(weight.numel() for weight in model.parameters())
    return ModelSize(
        weights=weights,
        outer=weights - sum(each.numel() for each in matrices),
        trained=sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
        activations=met // text.hidden_size,
        layers=text.num_hidden_layers,
        width=text.hidden_size,
        cached=per_layer * sum("attention" in kind and "linear" not in kind for kind in kinds),
        routes=text.num_hidden_layers * (getattr(text, "num_experts_per_tok", None) or 0),
    )


@functools.cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """A second's worth, at the rate of the fastest of a few large products."""
    size = 768 if device.type == "cpu" else 8192
    line = torch.arange(size, device=device).sin().to(dtype)
    matrix, best = line.outer(line), float("inf")
    products: list[Callable[[torch.Tensor], torch.Tensor]] = [
        matrix.matmul,
        *([PackedProduct(matrix, None)] if has_onednn(device, dtype) else []),
    ]
    for product in products * 4:
        began = time.perf_counter()
        float(product(matrix)[0, 0])  # reading it waits for the device
        best = min(best, time.perf_counter() - began)
    return 2 * size**3 / best
