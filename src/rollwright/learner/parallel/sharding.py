"""One rank's part of a model under FSDP2, tensor, expert and context parallelism, and which splits are possible."""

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

from rollwright.core.errors import InputError
from rollwright.core.requests import Truncation
from rollwright.core.types import Segment
from rollwright.learner.config import LearnerSpec
from rollwright.learner.parallel.context_parallel import TokenShare
from rollwright.learner.parallel.ranks import Ranks
from rollwright.models.config import EXPERTS, LoraConfig, ModelConfig, Parallelism
from rollwright.models.device import Device
from rollwright.models.fast_path import NoFastPath, to_fast_path
from rollwright.models.image_cache import ImageCache
from rollwright.models.language_model import PackedModel
from rollwright.models.loading import load_model, load_skeleton
from rollwright.models.logprobs import Scores
from rollwright.models.packing import Context
from rollwright.models.parts import decoder_of, expert_stacks, layer_types, layers_in
from rollwright.models.quantization import require_plain_checkpoint
from rollwright.models.recompute import recomputed
from rollwright.models.restriction import Restriction

T = TypeVar("T")


@dataclass(frozen=True)
class ShardedModel(PackedModel):
    """Every rank must call `score` as often as the others. A tensor or context group passes the same segments."""

    context_group: dist.ProcessGroup | None = field(default=None, kw_only=True)
    adapted: bool = field(default=True, kw_only=True)
    """If this is false, it scores with the base model under the adapter."""

    def score(
        self,
        segments: Sequence[Segment],
        temperature: float,
        value_head: nn.Module | None = None,
        truncation: Truncation | None = None,
    ) -> Scores:
        score = super().score if self.context_group is None else self._score_a_share
        with nullcontext() if self.adapted or self.adapter is None else self.adapter.wrapped.disable_adapter():
            return _as_forward(self.model, partial(score, segments, temperature, value_head, truncation))

    def _score_a_share(
        self,
        segments: Sequence[Segment],
        temperature: float,
        value_head: nn.Module | None,
        truncation: Truncation | None,
    ) -> Scores:
        assert self.context_group is not None
        tokens, inputs = self.lay_out([Context.to_score(segment) for segment in segments])
        share = TokenShare(self.context_group, tokens.size)
        hidden, routing = self.hidden(share.of(inputs), share.spread(self.kernel(tokens, self.model.device)))
        rows, targets = self.predictions(tokens, segments)
        own = np.flatnonzero((rows >= share.start) & (rows < share.start + share.size))
        # One row more, which is then dropped, so that a rank with only prompt tokens still has a backward pass.
        own_rows, own_targets = np.append(rows[own] - share.start, 0), np.append(targets[own], 0)
        restriction = Restriction.of(segments, truncation)
        restriction = restriction and restriction[np.append(own, 0)]
        scores = self.read_out(hidden, own_rows, own_targets, temperature, value_head, restriction)

        def joined(values: Any) -> Any:
            return None if values is None else share.joined(values[:-1], self._tensor(own), len(rows))

        return Scores(*map(joined, scores))._replace(rerouted=None if routing is None else routing.differed())


def check_parallelism(config: ModelConfig, lora: LoraConfig, sizes: Parallelism) -> None:
    """Refuse, from the model's config alone, a split that the model does not allow."""
    model = load_skeleton(config, LoraConfig())
    text, name, tp, ep, cp = model.config.get_text_config(), model.config.model_type, sizes.tp, sizes.ep, sizes.cp
    heads = text.num_attention_heads
    key_heads = getattr(text, "num_key_value_heads", None) or heads
    experts = {len(weight) for weight in expert_stacks(model).values()}
    if sizes.ranks > 1:
        require_plain_checkpoint(config.name, "several cluster.learners")
    if sizes.ranks > 1 and torch.__version__ < "2.13":
        raise InputError(f"Several cluster.learners need PyTorch 2.13 or later, and this is {torch.__version__}.")
    if tp > 1 and not model.tp_plan:
        raise InputError(f"cluster.tp is {tp}, but transformers has no tensor parallelism for {name}.")
    if key_heads % tp:
        raise InputError(f"cluster.tp is {tp}, which does not divide the model's {key_heads} key heads.")
    if tp > 1 and lora.rank is not None:
        raise InputError("cluster.tp cannot be used with [lora].")
    if ep > 1 and EXPERTS in lora.targets:
        raise InputError(f"cluster.ep cannot be used with {EXPERTS!r} in lora.targets.")
    if ep > 1 and not (experts and model.ep_plan):
        raise InputError(f"cluster.ep is {ep}, but {name} has no experts that transformers can split.")
    if any(count % ep for count in experts):
        raise InputError(f"cluster.ep is {ep}, which does not divide the model's {max(experts)} experts.")
    if cp > 1 and set(layer_types(text)) - {"full_attention", "sliding_attention"}:
        raise InputError(f"cluster.cp needs full attention in every layer, and {name} has other kinds.")
    if heads % (tp * cp):
        raise InputError(f"cluster.tp x cluster.cp is {tp * cp}, which does not divide the model's {heads} heads.")


def load_sharded(spec: LearnerSpec, device: Device, ranks: Ranks, *, frozen: bool = False) -> ShardedModel:
    """Each rank reads only its own part of each weight. It is a collective."""
    require_plain_checkpoint(spec.model.name, "several cluster.learners")  # it may be the teacher
    model, adapter = load_model(spec.model, spec.lora, device, spec.seed, spec.sizes)
    model.to(device.torch).eval()
    if frozen:
        model.requires_grad_(False)
    if isinstance(model, FSDPModule) and (spec.model.train_vision_tower or spec.model.train_projector):
        model.set_reduce_scatter_unused_params(True, recurse=False)  # a rank's micro-batch may have no image
    try:
        packed = to_fast_path(model, spec.model.routing_replay, spec.with_image, partial(_as_forward, model))
    except NoFastPath as reason:  # the slow path makes a pass for each sequence, so ranks would fall out of step
        name = spec.model.name
        raise InputError(f"The model {name!r} cannot run on several learners, because {reason}. Use one.") from None
    if spec.with_image is not None and spec.with_image.pixels is not None:
        make = partial(ImageCache.of, model, spec.model.image_cache_bytes, spec.with_image.pixels)
        with torch.no_grad():
            packed = replace(packed, image_cache=_as_forward(model, make))
    if spec.settings.memory.recompute is True and not frozen:
        for layer in layers_in(decoder_of(model)):
            layer.forward = recomputed(layer.forward)
    return ShardedModel(**vars(replace(packed, adapter=adapter)), context_group=ranks.context)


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
