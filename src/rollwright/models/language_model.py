"""A transformers model as the engine and the learner use it, on the fast path or the plain one."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from rollwright.core.prompts import Pixels
from rollwright.core.requests import Truncation
from rollwright.core.types import Segment
from rollwright.models import rope, vision
from rollwright.models.attention import Attend, Kernel
from rollwright.models.image_cache import ImageCache
from rollwright.models.logprobs import LogitScaling, Scores, score_fused, score_in_chunks
from rollwright.models.lora import Adapter
from rollwright.models.packing import Context, Pack, pack, pack_rests, with_images
from rollwright.models.parts import decoder_of, head_of
from rollwright.models.recurrence import Recur, RowRecurrence
from rollwright.models.restriction import Restriction
from rollwright.models.routing import FREE, RouteShape, Routing


@dataclass(frozen=True)
class LanguageModel(ABC):
    """The policy, its reference or a teacher. `fast_path.wrap_model` chooses the subclass."""

    model: PreTrainedModel
    adapter: Adapter | None = field(default=None, kw_only=True)

    @abstractmethod
    def score(
        self,
        segments: Sequence[Segment],
        temperature: float,
        value_head: nn.Module | None = None,
        truncation: Truncation | None = None,
    ) -> Scores:
        """Return the logprob of every trained token, segment after segment. Each segment must have one.

        With a `truncation`, it also scores them among the tokens that this and their grammars left to be drawn.
        """

    @property
    def width(self) -> int:
        """The size of the hidden state that the output head reads."""
        return int(head_of(self.model).weight.shape[1])

    @property
    def rope_switch(self) -> int | None:
        """The length past which a sequence is read with other rotary frequencies, if the model has such a length."""
        return rope.switch_of(self.model.config.get_text_config())

    def _tensor(self, indices: Any) -> Tensor:
        return torch.as_tensor(indices, dtype=torch.int64, device=self.model.device)


@dataclass(frozen=True)
class KeyValueShape:
    """What one attention layer caches for each token, and how many heads of queries read it."""

    heads: int
    key_dim: int
    value_dim: int
    queries: int


@dataclass(frozen=True)
class PackedInputs:
    """The tokens of one forward pass. A decode step gives tensors that are on the device already."""

    ids: NDArray[Any] | Tensor
    positions: NDArray[np.int64] | Tensor
    """[tokens], or [axes, tokens]."""
    routes: NDArray[np.int16] | None = None
    """[tokens, routers, top_k], to be replayed."""
    images: Sequence[Pixels] = ()
    feature_rows: NDArray[np.int64] | None = None
    """[tokens]: -1, or the row of the images' features that stands in for the token."""
    is_long: NDArray[np.bool_] | Tensor | None = None
    """[tokens]: whether its sequence has passed RoPE's switch. None if none has."""


@dataclass(frozen=True)
class PackedModel(LanguageModel):
    """The fast path: it runs packed tokens, with the attention and the recurrence that the caller brings."""

    kernel: Kernel
    hybrid: bool = False
    """Some layers are recurrent."""
    routers: RouteShape | None = None
    """Set if routes are recorded and replayed."""
    layers: Sequence[KeyValueShape] = ()
    states: Sequence[Tensor] = ()
    """Meta tensors like those that the recurrent layers keep for each sequence."""
    copies_prefixes: bool = True
    """Attention may copy a shared prefix's keys and values for each sequence."""
    fuses_head: bool = False
    """Compiled kernels make logprobs of the logits."""
    image_cache: ImageCache | None = None

    def score(
        self,
        segments: Sequence[Segment],
        temperature: float,
        value_head: nn.Module | None = None,
        truncation: Truncation | None = None,
    ) -> Scores:
        tokens, inputs = self.lay_out([Context.to_score(segment) for segment in segments])
        attend = self.kernel(tokens, self.model.device)
        recur = RowRecurrence(tokens, self.model.device) if self.hybrid else None
        hidden, routing = self.hidden(inputs, attend, recur)
        rows, targets = self.predictions(tokens, segments)
        scores = self.read_out(hidden, rows, targets, temperature, value_head, Restriction.of(segments, truncation))
        return scores if routing is None else scores._replace(rerouted=routing.differed())

    def predictions(self, tokens: Pack, segments: Sequence[Segment]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return for each trained token the flat token that predicts it, and its id."""
        rows = [path[_predictors(segment)] for path, segment in zip(tokens.paths, segments, strict=True)]
        return np.concatenate(rows), np.concatenate([segment.ids[segment.mask] for segment in segments])

    def read_out(
        self,
        hidden: Tensor,
        rows: NDArray[Any],
        targets: NDArray[Any],
        temperature: float,
        head: nn.Module | None,
        restriction: Restriction | None,
    ) -> Scores:
        """Score `targets` by those `rows` of the hidden states, with values if there is a value `head`."""
        hidden = hidden.index_select(0, self._tensor(rows))
        config, ids = self.model.config.get_text_config(), self._tensor(targets)
        if self.fuses_head and restriction is None:
            scaling = LogitScaling.of(config)
            scores = score_fused(head_of(self.model), scaling, hidden, ids, temperature, config.vocab_size)
        else:
            scores = score_in_chunks(self.logits, hidden, ids, temperature, config.vocab_size, restriction)
        return scores._replace(values=_values(head, hidden))

    def lay_out(self, contexts: Sequence[Context]) -> tuple[Pack, PackedInputs]:
        """Pack whole sequences for one forward pass. One that is read twice has a path that changes at the switch."""
        readings = [context.readings(self.rope_switch) for context in contexts]
        contexts = [context for each in readings for context in each]
        tokens = with_images(pack([context.keys for context in contexts]), contexts)
        inputs, paths = self._inputs(tokens, contexts, contexts), iter(tokens.paths)
        return replace(tokens, paths=[_spliced([next(paths) for _ in each]) for each in readings]), inputs

    def lay_out_chunks(self, chunks: Sequence[tuple[Context, int, int]]) -> tuple[Pack, PackedInputs]:
        """Pack each context's tokens from a start to an end, neither inside an image. Those before are cached."""
        contexts = [context for context, *_ in chunks]
        tokens = pack_rests([context.keys[:end] for context, _, end in chunks], [start for _, start, _ in chunks])
        seen = [each if each.has_image_in(start, end) else replace(each, pixels=None) for each, start, end in chunks]
        return with_images(tokens, contexts), self._inputs(tokens, contexts, seen)

    def hidden(self, flat: PackedInputs, attend: Attend, recur: Recur | None = None) -> tuple[Tensor, Routing | None]:
        """Return the last hidden states [tokens, width], and the routes that led to them."""
        ids, positions = self._tensor(flat.ids), self._tensor(flat.positions).view(-1, len(flat.ids))
        if flat.feature_rows is None:
            inputs: dict[str, Any] = {"input_ids": ids[None]}
        else:
            encode = vision.encode if self.image_cache is None else self.image_cache.encode
            inputs = vision.embed(self.model, ids, flat.images, flat.feature_rows, encode)
        if self.hybrid:
            inputs["recur"] = recur
        if self.routers is not None:
            forced = None if flat.routes is None else torch.from_numpy(flat.routes).to(ids.device)
            inputs["routing"] = Routing(self.routers, forced)
        axes = vision.position_axes(self.model)
        if axes > 1:
            positions = positions[:, None].expand(axes, 1, -1)
        with rope.marking_long_tokens(None if flat.is_long is None else self._tensor(flat.is_long).bool()):
            output = decoder_of(self.model)(**inputs, position_ids=positions, use_cache=False, attend=attend)
        return output.last_hidden_state.squeeze(0), inputs.get("routing")

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, width] to [tokens, vocabulary]. The check at load time shows that the model does no more."""
        return LogitScaling.of(self.model.config.get_text_config()).apply(head_of(self.model)(hidden))

    def _inputs(self, tokens: Pack, contexts: Sequence[Context], seen: Sequence[Context]) -> PackedInputs:
        """Flatten the contexts. `seen` has the same ones, without the images whose features are not needed."""
        ids = tokens.flatten([context.ids for context in contexts])
        positions = tokens.flatten([vision.positions_of(self.model, context).T for context in contexts]).T
        is_long = tokens.flatten([np.full(len(context.ids), context.is_long) for context in contexts])
        routes, (images, rows) = self._routes(tokens, contexts), _feature_rows(seen)
        feature_rows = tokens.flatten(rows) if images else None
        return PackedInputs(ids, positions, routes, images, feature_rows, is_long if is_long.any() else None)

    def _routes(self, tokens: Pack, contexts: Sequence[Context]) -> NDArray[np.int16] | None:
        if self.routers is None or all(context.routes is None for context in contexts):
            return None
        routes = np.full((tokens.size, self.routers.routers, self.routers.top_k), FREE, np.int16)
        for context, path in zip(contexts, tokens.paths, strict=True):
            if context.routes is not None:
                places = path[: len(context.routes)]
                routes[places[places < tokens.size]] = context.routes[: len(places)][places < tokens.size]
        return routes


@dataclass(frozen=True)
class PlainModel(LanguageModel):
    """The slow path, which is right for any causal model: one sequence at a time through its own forward."""

    caches: bool = True
    """The model's own cache works. Without it, the whole context is read for each new token."""

    def score(
        self,
        segments: Sequence[Segment],
        temperature: float,
        value_head: nn.Module | None = None,
        truncation: Truncation | None = None,
    ) -> Scores:
        parts, has_head = [], value_head is not None
        restriction, done = Restriction.of(segments, truncation), 0
        for segment in segments:
            waiting = _predictors(segment)
            for context in reversed(Context.to_score(segment).readings(self.rope_switch)):
                places, waiting = np.split(waiting, [np.searchsorted(waiting, len(context.ids))])
                inputs, from_end = vision.plain_inputs(self.model, context), places - len(context.ids)
                output = self._forward(inputs, -from_end[0], use_cache=False, output_hidden_states=has_head)
                logits, targets = output.logits[0, self._tensor(from_end)], self._tensor(segment.ids[places + 1])
                own = restriction and restriction[done : done + len(places)]
                scores = score_in_chunks(torch.clone, logits, targets, temperature, logits.shape[1], own)
                done += len(places)
                if has_head:
                    hidden = output.hidden_states[-1][0, self._tensor(from_end)]
                    scores = scores._replace(values=_values(value_head, hidden))
                parts.append(scores)
        return Scores.join(parts)

    def extend(self, context: Context, cache: object) -> tuple[Tensor, object]:
        """Return the next logits [vocabulary] and a cache. `cache` is None, or holds all but the last token."""
        if not self.caches:
            output = self._forward(vision.plain_inputs(self.model, context), 1, use_cache=False)
            return output.logits[0, -1].clone(), None
        if len(context.ids) - 1 == self.rope_switch:
            cache = None
        inputs = vision.plain_inputs(self.model, context, last_only=cache is not None)
        output = self._forward(inputs, 1, cache=cache, use_cache=True)
        return output.logits[0, -1].clone(), output.cache

    def _forward(self, inputs: dict[str, Any], wanted: int, **options: Any) -> Any:
        """Call the model for the logits of the last `wanted` tokens. Some give those of all tokens."""
        if "logits_to_keep" in inspect.signature(type(self.model).forward).parameters:
            options["logits_to_keep"] = int(wanted)
        return self.model(**inputs, **options)


def _spliced(paths: Sequence[NDArray[np.int64]]) -> NDArray[np.int64]:
    """Join the paths of a context's readings: the last one's as far as it goes, and then the first one's."""
    return np.concatenate([paths[-1], paths[0][len(paths[-1]) :]])


def _feature_rows(contexts: Sequence[Context]) -> tuple[list[Pixels], list[NDArray[np.int64]]]:
    """Return the distinct images, so that each passes the vision tower once, and each context's feature rows."""
    images: list[Pixels] = []
    starts: dict[str, int] = {}
    rows = [np.full(len(context.ids), -1) for context in contexts]
    for context, own in zip(contexts, rows, strict=True):
        if (pixels := context.pixels) is not None:
            if pixels.digest not in starts:
                starts[pixels.digest] = sum(len(each.places) for each in images)
                images.append(pixels)
            own[pixels.places] = starts[pixels.digest] + np.arange(len(pixels.places))
    return images, rows


def _values(head: nn.Module | None, hidden: Tensor) -> Tensor | None:
    return None if head is None else head(hidden.float()).squeeze(1)


def _predictors(segment: Segment) -> Any:
    """Return the positions whose outputs predict the trained tokens."""
    return np.flatnonzero(segment.mask) - 1
