"""What is measured of a model when it is loaded: a few short sequences, forwards and backwards.

No weight gets a gradient, and no sequence is long: windows and RoPE's switch are shrunk until the probe passes them.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rollwright.core.prompts import Pixels
from rollwright.core.requests import Generation
from rollwright.core.types import Segment
from rollwright.models import rope
from rollwright.models.attention import BlockAttention, Kernel
from rollwright.models.blockwise import Scoring
from rollwright.models.packing import image_runs, pack, tree_order
from rollwright.models.parts import decoder_of, layer_types, layers_in
from rollwright.models.patching import replaced
from rollwright.models.recompute import recomputed

_LENGTH, _SHARED, _WINDOW, _SWITCH = 12, 5, 4, 8


class Tolerance(NamedTuple):
    """The differences that rounding explains."""

    logprobs: float
    """The mean gap, as `logprob_gap` takes it."""
    gradient: float
    """The mean relative error of the gradient at a token's embedding."""
    kernel: float
    """The relative error of one attention's output, and of its gradients."""

    @property
    def is_lax(self) -> bool:
        """Whether a gross fault could pass. A gradient that is missing altogether has a relative error of 1."""
        return self.logprobs > 0.5 or self.gradient > 0.75


TOLERANCES = {
    torch.float32: Tolerance(1e-4, 2e-3, 1e-3),
    torch.float16: Tolerance(0.05, 0.2, 5e-3),
    torch.bfloat16: Tolerance(0.15, 0.5, 3e-2),
}
_ROUNDING_LEAK = 1e-4
"""A token that the loss does not depend on has a gradient of 0 in any type. This share of the others' is let pass."""


class ProbeResult(NamedTuple):
    """What a model gives for the probe's text."""

    logprobs: Tensor
    gradient: Tensor
    """[the probe's distinct ids, width]: of the probe's loss, by their embeddings."""
    leaks: bool
    """Whether the loss depends on a later token, or on another sequence."""


@dataclass(frozen=True)
class Probe:
    """A short sequence and then two longer ones with a shared prefix, in flat order; and perhaps one with an image."""

    text: list[Segment]
    with_image: list[Segment]

    @classmethod
    def of(cls, model: PreTrainedModel, with_image: Segment | None, seed: int) -> Self:
        ids = _ordinary_ids(model, 3 * _LENGTH, () if with_image is None else with_image.ids, seed)
        rows = ids.reshape(3, _LENGTH)
        alone, first, second = rows[tree_order(list(rows.astype(np.uint64)))]
        second[:_SHARED] = first[:_SHARED]
        sequences = alone[: _SWITCH - 1], first, second
        text = [replace(Segment.of_context(each), mask=np.arange(len(each)) > 0) for each in sequences]
        response = Generation(first.tolist(), [0.0] * _LENGTH, [0] * _LENGTH, "length")
        return cls(text, [] if with_image is None else [with_image.extended(response)])

    @torch.inference_mode(False)
    @torch.enable_grad()
    def read(
        self, model: PreTrainedModel, score: Callable[[list[Segment]], Tensor], *, jitter: bool = False
    ) -> ProbeResult:
        """Score the probe's text with `score`, which gives the model's logprobs, and take a loss's gradient.

        The loss leaves out the short sequence and the end of the last. `jitter` changes the embeddings in their last
        bit, which shows how much the model magnifies rounding.
        """
        alone, first, second = (each.ids for each in self.text)
        start, cut = len(alone) - 1, _LENGTH - 3
        distinct = np.unique(np.concatenate([alone, first, second]))
        is_read = np.isin(distinct, np.concatenate([first[:-1], second[:cut]]))
        with _nudged(model, torch.as_tensor(distinct, device=model.device), jitter) as nudge, _recomputing(model):
            logprobs = score(self.text)
            loss = logprobs[start : start + _LENGTH - 1 + cut].mean()
            (gradient,) = torch.autograd.grad(loss, nudge)
        sizes = gradient.norm(dim=1).cpu().numpy()
        leaks = sizes[~is_read].max(initial=0) > _ROUNDING_LEAK * sizes[is_read].mean()
        return ProbeResult(logprobs.detach(), gradient, bool(leaks))

    def tolerance(
        self, model: PreTrainedModel, score: Callable[[list[Segment]], Tensor], plain: ProbeResult
    ) -> Tolerance:
        """Fit the type's tolerance to a model. A near-uniform one shows less of a fault, and so is allowed less.

        In half precision some models magnify rounding greatly, and those are allowed three times what a jitter does.
        """
        logprobs, gradient, kernel = TOLERANCES[model.dtype]
        logprobs *= float(plain.logprobs.std().clamp(0.05, 1))
        if model.dtype != torch.float32:
            jittered = self.read(model, score, jitter=True)
            logprobs = max(logprobs, 3 * logprob_gap(jittered.logprobs, plain.logprobs, model.dtype))
            gradient = max(gradient, 3 * gradient_gap(jittered.gradient, plain.gradient))
        return Tolerance(logprobs, gradient, kernel)


def logprob_gap(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> float:
    """Return the mean gap. Half precision leaves out the largest eighth: rounding can move a few tokens by nats."""
    gaps = (actual - expected).abs().sort().values
    if not gaps.isfinite().all():
        return math.nan
    strays = 0 if dtype == torch.float32 else len(gaps) // 8
    return float(gaps[: len(gaps) - strays].mean())


def gradient_gap(actual: Tensor, expected: Tensor) -> float:
    """Return the mean relative error of the tokens' gradients."""
    sizes = expected.norm(dim=1)
    telling = sizes.isfinite() & (sizes > _ROUNDING_LEAK * sizes.nan_to_num(0, 0).mean())  # float16 may overflow
    return float(((actual - expected).norm(dim=1) / sizes)[telling].sum() / telling.sum().clamp(min=1))


@torch.inference_mode(False)
@torch.enable_grad()
def kernel_gap(kernel: Kernel, like: tuple[Tensor, Tensor, Tensor], scoring: Scoring) -> float:
    """Return a kernel's largest relative error against plain operators, in its output or a gradient.

    The inputs have the heads and the type of a layer's query, key and value. They are random, with sharp scores and
    more tokens than a kernel's tile, so this holds a kernel far tighter than a whole model's rounding would allow.
    """
    device, generator = like[0].device, np.random.default_rng(0)
    tokens = pack([np.arange(150, dtype=np.uint64), np.r_[:70, 200:290].astype(np.uint64)])

    def random(shape: torch.Size) -> Tensor:
        return torch.from_numpy(generator.standard_normal((tokens.size, *shape[1:]), np.float32)).to(like[0])

    query, key, value = inputs = [random(each.shape).requires_grad_() for each in like]
    scoring = replace(scoring, scale=2 * like[0].shape[2] ** -0.5)
    outputs = [kind(tokens, device)(query, key, value, scoring) for kind in (kernel, BlockAttention)]
    direction = random(outputs[1].shape)
    ours, plain = ([each.detach(), *torch.autograd.grad(each, inputs, direction)] for each in outputs)
    errors = [(a.float() - b.float()).norm() / b.float().norm() for a, b in zip(ours, plain, strict=True)]
    return float(torch.stack(errors).max())


@contextmanager
def shrunk(model: PreTrainedModel) -> Iterator[None]:
    """Bring the decoder's sliding windows and RoPE's switch within the probe's length, for a while."""
    text, modules = model.config.get_text_config(), list(decoder_of(model).modules())
    configs = [text, *(module.config for module in modules if hasattr(getattr(module, "config", None), "to_dict"))]
    with ExitStack() as changes:
        for holder in {id(each): each for each in (*configs, *modules)}.values():
            if type(window := vars(holder).get("sliding_window")) is int and window > _WINDOW:
                changes.enter_context(replaced(vars(holder), "sliding_window", _WINDOW))
            if longrope := rope.longrope_settings(holder):
                for settings in (*longrope, vars(holder)):  # transformers copies a config's own value into the others
                    changes.enter_context(replaced(settings, rope.SWITCH, _SWITCH))
        yield


@contextmanager
def watching_masks(model: PreTrainedModel, pixels: Pixels | None) -> Iterator[dict[str, bool]]:
    """Note each kind of layer whose mask lets tokens see later ones, and whether those are just their own image's."""
    looks_ahead: dict[str, bool] = {}

    def watch(layer_type: str, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        mask = kwargs.get("attention_mask")
        if isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[2] == mask.shape[3]:
            ahead = (mask if mask.dtype == torch.bool else mask == 0)[0, 0].triu(1).cpu().numpy()
            within = np.zeros_like(ahead)
            for run in image_runs(pixels):
                within[np.ix_(run, run)] = True
            if ahead.any():
                looks_ahead[layer_type] = np.array_equal(ahead, np.triu(within, 1))

    with ExitStack() as hooks:
        for layer, kind in zip(layers_in(decoder_of(model)), layer_types(model.config.get_text_config()), strict=False):
            hooks.enter_context(layer.register_forward_pre_hook(partial(watch, kind), with_kwargs=True))
        yield looks_ahead


def _ordinary_ids(model: PreTrainedModel, count: int, taken: Any, seed: int) -> Any:
    """Draw ids, distinct if there are enough, and none that the model may take for padding or a placeholder."""
    text = model.config.get_text_config()
    settings = [*vars(model.config).items(), *vars(text).items()]
    special = [each for name, each in settings if name.endswith(("_token_id", "_token_index")) and type(each) is int]
    ordinary = np.setdiff1d(np.arange(min(text.vocab_size, 20_000)), [*special, *taken])
    return np.resize(np.random.default_rng(seed).permutation(ordinary), count).astype(np.int32)


@contextmanager
def _nudged(model: PreTrainedModel, ids: Tensor, jitter: bool) -> Iterator[Tensor]:
    """Add zeros [ids, width] to these ids' embeddings. They have a gradient in any layout, on a frozen model too."""
    embedding: Any = model.get_input_embeddings()
    nudge = torch.zeros(len(ids), embedding.weight.shape[1], device=ids.device, requires_grad=True)

    def add(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        if jitter:
            signs = torch.arange(output.shape[-1], device=output.device) % 3 - 1
            output = output + output * signs * torch.finfo(output.dtype).eps
        chosen: Tensor = args[0][..., None] == ids
        return output + (chosen.float() @ nudge).to(output.dtype)

    with embedding.register_forward_hook(add):
        yield nudge


@contextmanager
def _recomputing(model: PreTrainedModel) -> Iterator[None]:
    """On an accelerator, whose memory is planned for, only one layer's activations are held at a time."""
    with ExitStack() as changes:
        for layer in layers_in(decoder_of(model)) if model.device.type != "cpu" else ():
            changes.enter_context(replaced(vars(layer), "forward", recomputed(layer.forward)))
        yield
