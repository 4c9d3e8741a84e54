"""What a model costs: the FLOPs of the tokens that pass through it, and a device's best rate."""

import functools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from rollwright.core.prompts import Pixels
from rollwright.core.types import Segment
from rollwright.models.kernels.matmul import PackedProduct, has_onednn
from rollwright.models.language_model import LanguageModel, PackedModel
from rollwright.models.lora import lora_layers
from rollwright.models.packing import Context, pack
from rollwright.models.parts import DELTA_RULE_CHUNK, experts_per_token, head_size, layer_types, parts_of


class Flops:
    """Counts the FLOPs of a model's passes."""

    def __init__(self, policy: LanguageModel) -> None:
        model, text = policy.model, policy.model.config.get_text_config()
        self._text, self._vision = text, getattr(model.config, "vision_config", None)
        self._shares_prefixes, self._rope_switch = isinstance(policy, PackedModel), policy.rope_switch
        self._image_cache = policy.image_cache if isinstance(policy, PackedModel) else None
        # The FLOPs of each part's matrix products for one token: of all its weights, and of those that train.
        self._forward: Counter[str] = Counter()
        self._trained: Counter[str] = Counter()
        self._patch_size = 0
        shares = _shares_of_expert_adapters(model, text)
        for name, (module, part) in parts_of(model).items():
            kind = "mixers" if ".linear_attn" in name else part
            for weight in module.parameters(recurse=False):
                if weight.ndim > 1 and not isinstance(module, nn.Embedding):
                    flops = 2 * round(_met_by_a_token(module, weight, text) * shares.get(module, 1))
                    self._forward[kind] += flops
                    self._trained[kind] += flops if weight.requires_grad else 0
            if part == "tower" and isinstance(module, nn.Conv2d | nn.Conv3d) and not self._patch_size:
                self._patch_size = math.prod(module.weight.shape[1:])
        kinds = layer_types(text)
        # The FLOPs of one query meeting one key, in all the layers that have a window of that size.
        self._per_pair: Counter[float] = Counter()
        for index, layer_type in enumerate(kinds):
            if layer_type in ("full_attention", "sliding_attention"):
                layer = text.per_layer_config[index] if text.is_heterogeneous else text
                window = getattr(layer, "sliding_window", None) if layer_type == "sliding_attention" else None
                self._per_pair[window or math.inf] += _flops_per_pair(layer)
        self._mixers = kinds.count("linear_attention") if hasattr(text, "linear_key_head_dim") else 0

    def of_scoring(self, segments: Sequence[Segment], *, learns: bool) -> float:
        contexts = [Context.to_score(each) for each in segments]
        contexts = [each for context in contexts for each in context.readings(self._rope_switch)]
        sizes = lengths = [len(each.ids) for each in contexts]
        images = [each.pixels for each in contexts if each.pixels is not None]
        scored = sum(sizes)
        if self._shares_prefixes:
            spans = pack([each.keys for each in contexts]).spans
            scored = sum(each.trained_tokens for each in segments)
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
        """Count a pass over the last `sizes` tokens of sequences of these `lengths`.

        `scored` tokens get logits, and `mixed` tokens go through recurrent layers. Count a pass once it has run,
        since only then is it known which of its images were cached.
        """
        ends, tokens = np.asarray(lengths, np.float64), sum(sizes)
        mixed = tokens if mixed is None else mixed
        mixing = self._recurrence(mixed, is_stepping=max(sizes, default=0) == 1)
        for window, flops in self._per_pair.items():
            mixing += flops * (_pairs(ends, window) - _pairs(ends - sizes, window))
        counts = {"decoder": tokens, "mixers": mixed, "head": scored}
        products = sum(self._products(part, count, learns) for part, count in counts.items())
        return float(products + mixing * (3 if learns else 1) + self._of_vision(images, learns))

    def _of_vision(self, images: Iterable[Pixels], learns: bool) -> float:
        if (cache := self._image_cache) is None:
            return sum(self._of_images(each, learns) for each in images)
        projected = sum(len(each.places) for each in images) if cache.projector_trains else 0
        encoding = sum(self._of_images(each, learns=False) for each in cache.take_encoded())
        return encoding + self._products("projector", projected, learns)

    def _products(self, part: str, tokens: int, learns: bool) -> int:
        """The backward pass has a product for the input's gradient, and another for the weight's if that trains."""
        return tokens * (2 * self._forward[part] + self._trained[part] if learns else self._forward[part])

    def _recurrence(self, tokens: int, *, is_stepping: bool) -> float:
        """The gated delta rule reads its state twice and writes it once. Its chunked form adds more products."""
        if not self._mixers:
            return 0
        key, value = self._text.linear_key_head_dim, self._text.linear_value_head_dim
        per_head = 6 * key * value + (0 if is_stepping else 2 * DELTA_RULE_CHUNK * (2 * key + value))
        return float(tokens * self._mixers * self._text.linear_num_value_heads * per_head)

    def _of_images(self, pixels: Pixels, learns: bool) -> float:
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
        trains = learns and self._trained["tower"] > 0
        attention = 4 * vision.hidden_size * pairs * (3 if trains else 1)
        joining = self._products("projector", len(pixels.places), trains or (learns and self._trained["projector"] > 0))
        return float(self._products("tower", sum(frames), trains) + attention + joining)


def _pairs(lengths: Any, window: float) -> float:
    """Count the pairs of a query and a key that it may see, in causal sequences of these lengths."""
    inside = np.minimum(lengths, window)
    return float((inside * (inside + 1) / 2 + (lengths - inside) * inside).sum())


def _flops_per_pair(layer: Any) -> int:
    """Count a query's product with one key and its weight's with one value, in all the heads of a layer's config."""
    if not getattr(layer, "num_attention_heads", 0):
        return 0
    heads = head_size(layer)
    return 2 * heads.queries * (heads.key_dim + heads.value_dim)


def _met_by_a_token(module: nn.Module, weight: torch.Tensor, text: Any) -> int:
    """Count the entries of a weight that one token meets. In a stack of experts it meets only those that it chose."""
    if weight.ndim != 3 or isinstance(module, nn.Conv1d):
        return weight.numel()
    return (experts_per_token(text) or 1) * math.prod(weight.shape[1:])


def _shares_of_expert_adapters(model: nn.Module, text: Any) -> dict[nn.Module, float]:
    """peft joins all the experts' adapters in two matrices. Return the share of each that one token meets."""
    return {
        factor["default"]: (experts_per_token(text) or 1) / layer.num_experts
        for layer in lora_layers(model).values()
        if hasattr(layer, "num_experts")
        for factor in (layer.lora_A, layer.lora_B)
    }


@functools.cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the device's FLOPs per second in the fastest of a few large matrix products."""
    on_cpu = 128 if dtype == torch.float16 else 768  # most CPUs emulate float16, hundreds of times more slowly
    size = on_cpu if device.type == "cpu" else 8192
    line = torch.arange(size, device=device).sin().to(dtype)
    matrix, best = line.outer(line), float("inf")
    products: list[Callable[[torch.Tensor], torch.Tensor]] = [matrix.matmul]
    if has_onednn(device, dtype):
        products.append(PackedProduct(matrix, None))
    for product in products * 4:
        began = time.perf_counter()
        float(product(matrix)[0, 0])  # reading it waits for the device
        best = min(best, time.perf_counter() - began)
    return 2 * size**3 / best
