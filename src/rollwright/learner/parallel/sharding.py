"""One rank's part of a model, with transformers' own FSDP2, tensor and expert parallelism."""

import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers.distributed.configuration_utils import DistributedConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from rollwright.core.errors import InputError
from rollwright.core.types import Segment
from rollwright.learner.parallel.context_parallel import TokenShare
from rollwright.models.config import LoraConfig, ModelConfig, Parallelism
from rollwright.models.device import Device
from rollwright.models.fast_path import kernels_for, packed_in_place, probe_segments
from rollwright.models.language_model import PackedModel, PlainModel
from rollwright.models.loading import load_model, load_skeleton, model_class
from rollwright.models.logprobs import Scores
from rollwright.models.packing import Context
from rollwright.models.recompute import recomputed
from rollwright.models.vision import decoder_of

T = TypeVar("T")


@dataclass(frozen=True)
class ShardedModel(PackedModel):
    """Every rank must call `score` as often as the others. Those of a tensor or context group give it the same."""

    context_group: dist.ProcessGroup | None = field(default=None, kw_only=True)
    adapted: bool = field(default=True, kw_only=True)
    """False gives the base model under any adapter."""

    def score(self, segments: Sequence[Segment], temperature: float, value_head: nn.Module | None = None) -> Scores:
        score = super().score if self.context_group is None else self._score_a_share
        with nullcontext() if self.adapted or self.adapter is None else self.adapter.wrapped.disable_adapter():
            return _as_forward(self.model, lambda: score(segments, temperature, value_head))

    def _score_a_share(self, segments: Sequence[Segment], temperature: float, value_head: nn.Module | None) -> Scores:
        assert self.context_group is not None
        tokens, flat = self.lay_out([Context.to_score(segment) for segment in segments])
        share = TokenShare(self.context_group, tokens.size)
        hidden, routing = self.hidden(share.of(flat), share.spread(self.kernel(tokens, self.model.device)))
        rows, targets = self.predictions(tokens, segments)
        own = np.flatnonzero((rows >= share.start) & (rows < share.start + share.size))
        # One row more, which is then dropped, so that a rank with only prompt tokens still has a backward pass.
        own_rows, own_targets = np.append(rows[own] - share.start, 0), np.append(targets[own], 0)
        scores = self.read_out(hidden, own_rows, own_targets, temperature, value_head)

        def joined(values: Any) -> Any:
            return None if values is None else share.joined(values[:-1], self._tensor(own), len(rows))

        rerouted = None if routing is None or flat.routes is None else routing.differed()
        return Scores(joined(scores.logprobs), joined(scores.entropy), rerouted, joined(scores.values))


def check_parallelism(config: ModelConfig, lora: LoraConfig, sizes: Parallelism) -> None:
    """Refuse, from the model's config alone, what it cannot be split into."""
    model = load_skeleton(config, LoraConfig())
    text, name = model.config.get_text_config(), model.config.model_type
    heads, key_heads = text.num_attention_heads, getattr(text, "num_key_value_heads", None) or text.num_attention_heads
    experts = {len(weight) for key, weight in model.named_parameters() if ".experts." in key and weight.ndim == 3}
    is_hybrid = bool(set(getattr(text, "layer_types", None) or ()) - {"full_attention", "sliding_attention"})
    problems = {
        f"Several cluster.learners need PyTorch 2.13 or later, and this is {torch.__version__}": sizes.ranks > 1
        and torch.__version__ < "2.13",
        f"cluster.tp is {sizes.tp}, but transformers has no tensor parallelism for {name}": sizes.tp > 1
        and not model.tp_plan,
        f"cluster.tp is {sizes.tp}, which does not divide the model's {key_heads} key heads": key_heads % sizes.tp,
        "cluster.tp cannot be used with [lora]": sizes.tp > 1 and lora.rank is not None,
        f"cluster.ep is {sizes.ep}, but {name} has no experts that transformers can split": sizes.ep > 1
        and not (experts and model.ep_plan),
        f"cluster.ep is {sizes.ep}, which does not divide the model's {max(experts, default=0)} experts": any(
            count % sizes.ep for count in experts
        ),
        f"cluster.cp needs full attention in every layer, and {name} has other kinds": sizes.cp > 1 and is_hybrid,
        f"cluster.tp x cluster.cp is {sizes.tp * sizes.cp}, which does not divide the model's {heads} heads": heads
        % (sizes.tp * sizes.cp),
    }
    if found := [problem for problem, holds in problems.items() if holds]:
        raise InputError(f"{found[0]}.")


def load_sharded(
    config: ModelConfig,
    lora: LoraConfig,
    device: Device,
    sizes: Parallelism,
    *,
    context_group: dist.ProcessGroup | None,
    seed: int,
    with_image: Segment | None,
    frozen: bool = False,
) -> ShardedModel:
    """A collective. Each rank reads only its own part of each weight."""
    distributed = DistributedConfig(
        fsdp_size=sizes.ranks // sizes.tp,
        tp_size=sizes.tp,
        ep_size=sizes.ep,
        fsdp_mixed_precision=not device.is_float32,
    )
    kind = _sharded_by_layer(model_class(config.name))
    model, adapter = load_model(config, lora, device, seed, kind, distributed_config=distributed)
    model.to(device.torch).eval()
    if frozen:
        model.requires_grad_(False)
    if isinstance(model, FSDPModule) and (config.train_vision_tower or config.train_projector):
        model.set_reduce_scatter_unused_params(True, recurse=False)  # a rank's micro-batch may have no image
    packed = _checked(model, config, with_image)
    return ShardedModel(**vars(replace(packed, adapter=adapter)), context_group=context_group)


def recompute_layers(policy: ShardedModel) -> None:
    for layer in decoder_of(policy.model).modules():
        if isinstance(layer, GradientCheckpointingLayer):
            layer.forward = recomputed(layer.forward)


@torch.no_grad()
def _checked(model: Any, config: ModelConfig, with_image: Segment | None) -> PackedModel:
    """The slow path makes a pass for each sequence, so ranks would fall out of step on it."""
    segments = probe_segments(model.config.get_text_config().vocab_size, with_image)
    expected, reason = PlainModel(model).score(segments, 1.0).logprobs, ""
    for kernel in kernels_for(model):
        try:
            return _as_forward(
                model, partial(packed_in_place, model, kernel, config.routing_replay, segments, expected)
            )
        except (NotImplementedError, ImportError, RuntimeError, TypeError) as error:
            reason = str(error).partition("\n")[0]
    raise InputError(f"The model {config.name!r} cannot run on several learners, because {reason}. Use one.")


def _sharded_by_layer(base: Any) -> Any:
    """Only the decoder's layers are gathered one by one. All else is gathered once for a micro-batch, because the
    output head and the vision tower run a different number of times on each rank."""

    def init_parallel_plans(model: Any) -> None:
        base.init_parallel_plans(model)
        layers = {each for each in decoder_of(model).modules() if isinstance(each, GradientCheckpointingLayer)}
        names = [re.sub(r"\.\d+$", ".*", name) for name, module in model.named_modules() if module in layers]
        model.fsdp_plan = dict.fromkeys(names, "free_full_weight")

    return type(base.__name__, (base,), {"init_parallel_plans": init_parallel_plans, "__module__": base.__module__})


def _as_forward(model: Any, work: Callable[[], T]) -> T:
    """Run `work` where the model's forward would run: between FSDP's hooks, which gather the outer weights."""
    model.forward = work
    try:
        result: T = model()
    finally:
        del model.forward
    if isinstance(model, FSDPModule) and not torch.is_grad_enabled():
        model.reshard()  # it keeps them for a backward pass, and they would outlive the next update
    return result
