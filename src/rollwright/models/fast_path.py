"""Decide, by trying it, whether a model runs on packed tokens, runs one sequence at a time, or cannot be trained."""

import logging
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rollwright.core.errors import InputError
from rollwright.core.types import Segment
from rollwright.models.attention import (
    IMPLEMENTATION,
    BlockAttention,
    ImageAttention,
    Kernel,
    SpanAttention,
    VarlenAttention,
)
from rollwright.models.blockwise import Scoring
from rollwright.models.comparison import (
    Probe,
    ProbeResult,
    Tolerance,
    gradient_gap,
    kernel_gap,
    logprob_gap,
    shrunk,
    watching_masks,
)
from rollwright.models.kernels.cpu_attention import TreeAttention, has_tree_attention
from rollwright.models.language_model import KeyValueShape, LanguageModel, PackedModel, PlainModel
from rollwright.models.out_of_memory import is_out_of_memory
from rollwright.models.packing import Context
from rollwright.models.parts import decoder_of, layer_types
from rollwright.models.pretrained import quiet
from rollwright.models.recurrence import RememberingRecurrence, intercept_mixers
from rollwright.models.rope import intercept_rope, pin_dynamic_rope
from rollwright.models.routing import intercept_routers
from rollwright.models.views import view_of

log = logging.getLogger(__name__)

Run = Callable[[Callable[[], Any]], Any]
"""Calls a function that uses the model's parts without calling the model."""

_PROBE_DRAWS = 3
"""A model may magnify rounding so much on some tokens that they would hide any fault. Others are drawn then."""
_FALLBACKS: dict[Kernel, str] = {
    SpanAttention: "FlashAttention cannot serve this model (%s), so SDPA runs span by span.",
    BlockAttention: "No fused attention kernel can serve this model (%s), so plain operators do.",
}


class NoFastPath(Exception):
    """Its text says why the model cannot run on packed tokens."""


class _Failed(Exception):
    """One way of running the model has failed. Its text says how."""


@dataclass(frozen=True)
class _Expected:
    """What the plain forward gives for the probe."""

    probe: Probe
    text: ProbeResult
    with_image: Tensor | None
    looks_ahead: dict[str, bool]
    """The kinds of layer in which a prompt's tokens see later ones, and whether they do so only within an image."""
    tolerance: Tolerance


def wrap_model(model: PreTrainedModel, *, replay: bool = True, with_image: Segment | None = None) -> LanguageModel:
    """Return the model on the fastest path that is right. `with_image` is a sample prompt, if the run has images."""
    pin_dynamic_rope(model)
    view = view_of(model)  # before a backward pass can leave a part of its graph in a module's state
    expected = _read_plainly(model, with_image)
    try:
        return _fastest(view, replay, expected, operator.call)
    except NoFastPath as reason:
        policy = _slow_path(model, expected)
        lost = [] if policy.caches else ["a cache"]
        lost += ["routing replay"] if replay and _has_experts(model) else []
        without = f" and without {' or '.join(lost)}" if lost else ""
        log.warning("This model takes the slow path, one sequence at a time%s, because %s.", without, reason)
        return policy


def to_fast_path(
    model: PreTrainedModel, replay: bool, with_image: Segment | None, run: Run = operator.call
) -> PackedModel:
    """Switch the model itself to the fastest kernel that keeps its logprobs and their gradient."""
    pin_dynamic_rope(model)
    return _fastest(model, replay, _read_plainly(model, with_image), run)


def _read_plainly(model: PreTrainedModel, with_image: Segment | None) -> _Expected:
    """Run the model's own forward, and refuse a model that no path could train."""

    def score(segments: list[Segment]) -> Tensor:
        return PlainModel(model).score(segments, 1.0).logprobs

    name = _name(model)
    try:
        with _attempt(model):
            for seed in range(_PROBE_DRAWS):
                probe = Probe.of(model, with_image, seed)
                text = probe.read(model, score)
                tolerance = probe.tolerance(model, score, text)
                if not tolerance.is_lax:
                    break
            with watching_masks(model, None if with_image is None else with_image.pixels) as looks_ahead:
                of_image = score(probe.with_image) if probe.with_image else None
    except _Failed as failure:
        given = "text" if with_image is None else "text and images"
        raise InputError(f"{name} cannot be trained: its own forward fails on {given}, with: {failure}") from failure
    if not all(each.isfinite().all() for each in (text.logprobs, of_image) if each is not None):
        if model.dtype == torch.float16:
            raise InputError(f'{name} overflows in float16: its logprobs are not finite. Set model.dtype = "float32".')
        raise InputError(f"{name} gives logprobs that are not finite. Its weights may be damaged.")
    if text.leaks:
        raise InputError(f"{name} is not a causal language model: its predictions depend on later tokens.")
    return _Expected(probe, text, of_image, looks_ahead, tolerance)


def _fastest(model: PreTrainedModel, replay: bool, expected: _Expected, run: Run) -> PackedModel:
    if not all(expected.looks_ahead.values()):
        raise NoFastPath("the tokens of a prompt with images see later ones, and not just within an image")
    reason = ""
    for kernel in _kernels_for(model):
        try:
            with _attempt(model):
                policy = _try_kernel(model, kernel, replay, expected, run)
        except _Failed as failure:  # whatever the cause, the next path is slower and no less right
            reason = str(failure)
            continue
        if reason:
            log.warning(_FALLBACKS[kernel], reason)
        if replay and policy.routers is None and _has_experts(model):
            log.warning("This model's routers are of an unknown kind, so their routes are not replayed.")
        return policy
    raise NoFastPath(reason)


def _kernels_for(model: PreTrainedModel) -> list[Kernel]:
    if model.device.type != "cuda":
        return [TreeAttention if has_tree_attention(model.device, model.dtype) else BlockAttention]
    if model.dtype != torch.float32 and torch.cuda.get_device_capability(model.device) >= (8, 0):
        return [VarlenAttention, SpanAttention, BlockAttention]
    return [SpanAttention, BlockAttention]


def _try_kernel(model: PreTrainedModel, kernel: Kernel, replay: bool, expected: _Expected, run: Run) -> PackedModel:
    decoder, probe, limit = decoder_of(model), expected.probe, expected.tolerance
    decoder.set_attn_implementation(IMPLEMENTATION)  # a vision tower keeps its own attention
    intercept_rope(decoder, model.config.get_text_config())
    hybrid, routers = intercept_mixers(decoder), intercept_routers(decoder) if replay else None
    if expected.looks_ahead:
        kernel = partial(ImageAttention, kernel, set(expected.looks_ahead))
    policy: PackedModel = run(partial(_inspected, PackedModel(model, kernel, hybrid, routers), expected))

    def score(segments: list[Segment]) -> Any:
        return run(lambda: policy.score(segments, 1.0).logprobs)

    text = probe.read(model, score)
    gap = logprob_gap(text.logprobs, expected.text.logprobs, model.dtype)
    _require(gap, limit.logprobs, "packing changes its logprobs")
    if text.leaks:
        raise _Failed("packing lets its sequences see each other")
    _require(gradient_gap(text.gradient, expected.text.gradient), limit.gradient, "packing changes its gradient")
    if expected.with_image is not None:
        gap = logprob_gap(score(probe.with_image), expected.with_image, model.dtype)
        _require(gap, limit.logprobs, "packing changes its logprobs after an image")
    return policy


def _inspected(policy: PackedModel, expected: _Expected) -> PackedModel:
    """Note what each layer caches, and refuse what a comparison of the whole model over a few tokens could miss."""
    config, device = policy.model.config.get_text_config(), policy.model.device
    kinds = set(layer_types(config))
    others = kinds - {"full_attention", "sliding_attention"} - ({"linear_attention"} if policy.hybrid else set())
    if others:
        raise _Failed(f"it has layers of the type {', '.join(sorted(others))}")

    tokens, flat = policy.lay_out([Context(expected.probe.text[0].ids)])
    attend, recur = policy.kernel(tokens, device), RememberingRecurrence(tokens, device)
    layers, windows, tried = [], [], set()

    def watch(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        layers.append(KeyValueShape(key.shape[1], key.shape[2], value.shape[2], query.shape[1]))
        windows.append(scoring.window)
        for window in (scoring.window, None):  # a sequence that is shorter than the window may take another kernel
            if query.is_cuda and (kind := (query.shape, layers[-1], window)) not in tried:
                tried.add(kind)
                gap = kernel_gap(policy.kernel, (query, key, value), replace(scoring, window=window))
                _require(gap, expected.tolerance.kernel, "the kernel differs from plain operators")
        return attend(query, key, value, scoring)

    _, routing = policy.hidden(flat, watch, recur)
    states = [state.to("meta") for state in recur.states[0]]
    if not layers or len(layers) + len(states) // 2 < len(layer_types(config)):
        raise _Failed("not all of its layers use transformers' attention interface")
    if "sliding_attention" in kinds and not any(windows):
        raise _Failed("its sliding window is known only to its attention mask")
    routers = policy.routers if routing is not None and routing.is_complete else None
    return replace(policy, layers=layers, states=states, routers=routers, copies_prefixes=device.type == "cuda")


def _slow_path(model: PreTrainedModel, expected: _Expected) -> PlainModel:
    """Return the model with its own cache if sampling then agrees with scoring, and otherwise without one."""
    short, _, long = expected.probe.text
    segments = [replace(each, mask=each.mask.cumsum() > 4) for each in (short, long, *expected.probe.with_image)]
    for policy in (PlainModel(model), PlainModel(model, caches=False)):
        try:
            with _attempt(model):
                gap = logprob_gap(_as_sampled(policy, segments), policy.score(segments, 1.0).logprobs, model.dtype)
                _require(gap, expected.tolerance.logprobs, "later tokens change the logprobs of earlier ones")
            return policy
        except _Failed as failure:
            reason = failure
    raise InputError(f"{_name(model)} cannot be sampled from a token at a time: {reason}.") from reason


def _as_sampled(policy: PlainModel, segments: list[Segment]) -> Tensor:
    """Return the logprobs of the segments' last tokens as the engine would get them: a token of each in turn."""
    caches: list[object] = [None] * len(segments)
    logprobs: list[list[Tensor]] = [[] for _ in segments]
    for left in range(max(each.trained_tokens for each in segments), 0, -1):
        for index, segment in enumerate(segments):
            if left <= segment.trained_tokens:
                logits, caches[index] = policy.extend(Context(segment.ids[:-left], segment.pixels), caches[index])
                logprobs[index].append(logits.float().log_softmax(-1)[int(segment.ids[-left])])
    return torch.stack([each for row in logprobs for each in row])


@contextmanager
def _attempt(model: PreTrainedModel) -> Iterator[None]:
    """Run the probe, and turn any error into `_Failed`, except a lack of memory, which says nothing of the model."""
    try:
        with torch.no_grad(), quiet(), shrunk(model):
            yield
    except Exception as error:
        if isinstance(error, _Failed) or is_out_of_memory(error):
            raise
        raise _Failed(str(error).strip().partition("\n")[0][:200] or type(error).__name__) from error


def _require(gap: float, limit: float, fault: str) -> None:
    if not gap <= limit:
        raise _Failed(f"{fault} by {gap:.2g}")


def _name(model: PreTrainedModel) -> str:
    return f"The model {model.name_or_path or model.config.model_type!r}"


def _has_experts(model: PreTrainedModel) -> bool:
    return any(name.endswith(".experts") for name, _ in model.named_modules())
