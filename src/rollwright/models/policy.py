"""A transformers model as the engine and the learner use it, on the fast path or the plain one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from rollwright.models.attention import Attend, Kernel
from rollwright.models.logprobs import Scores, score_in_chunks
from rollwright.models.packing import pack
from rollwright.types import Ids, Segment


@dataclass(frozen=True)
class Policy(ABC):
    model: PreTrainedModel

    @abstractmethod
    def score(self, segments: Sequence[Segment], temperature: float) -> Scores:
        """The logprob of every trained token, segment after segment. Each segment must have one."""

    def _tensor(self, indices: Any) -> Tensor:
        return torch.as_tensor(indices, dtype=torch.int64, device=self.model.device)


@dataclass(frozen=True)
class KeyValueShape:
    """What one attention layer caches for each token."""

    heads: int
    key_dim: int
    value_dim: int


@dataclass(frozen=True)
class PackedPolicy(Policy):
    """Runs flat tokens, with the attention that the caller brings."""

    kernel: Kernel
    layers: Sequence[KeyValueShape] = ()

    def score(self, segments: Sequence[Segment], temperature: float) -> Scores:
        tokens = pack([inputs(segment) for segment in segments])
        hidden = self.hidden(tokens.ids, tokens.positions, self.kernel(tokens, self.model.device))
        rows = [path[_predictors(segment)] for path, segment in zip(tokens.paths, segments, strict=True)]
        targets = np.concatenate([segment.ids[segment.mask] for segment in segments])
        hidden = hidden.index_select(0, self._tensor(np.concatenate(rows)))
        vocabulary = self.model.config.get_text_config().vocab_size
        return score_in_chunks(self.logits, hidden, self._tensor(targets), temperature, vocabulary)

    def hidden(self, ids: Any, positions: Any, attend: Attend) -> Tensor:
        """The last hidden states [tokens, width] of flat `ids` at `positions`, both [tokens]."""
        output = self.model.base_model(
            input_ids=self._tensor(ids)[None],
            position_ids=self._tensor(positions)[None],
            use_cache=False,
            attend=attend,
        )
        hidden: Tensor = output.last_hidden_state.squeeze(0)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, width] to [tokens, vocabulary]. The check at load time shows that the model does no more."""
        config = self.model.config.get_text_config()
        logits: Tensor = self.model.get_output_embeddings()(hidden)
        if factor := getattr(config, "logit_scale", None):
            logits = logits * factor
        if divisor := getattr(config, "logits_scaling", None):
            logits = logits / divisor
        if cap := getattr(config, "final_logit_softcapping", None):
            logits = (logits / cap).tanh() * cap
        return logits


@dataclass(frozen=True)
class PlainPolicy(Policy):
    """Runs one sequence at a time through the model's own forward: slow, and right for any causal model."""

    def score(self, segments: Sequence[Segment], temperature: float) -> Scores:
        parts = []
        for segment in segments:
            logits = self.model(input_ids=self._tensor(inputs(segment))[None], use_cache=False).logits.squeeze(0)
            logits = logits.index_select(0, self._tensor(_predictors(segment)))
            targets = self._tensor(segment.ids[segment.mask])
            parts.append(score_in_chunks(lambda rows: rows, logits, targets, temperature, logits.shape[1]))
        return Scores.join(parts)

    def extend(self, ids: Ids | Sequence[int], cache: object) -> tuple[Tensor, object]:
        """Read `ids` after whatever `cache` holds (None at first). Returns the next logits [vocabulary] and a cache."""
        output = self.model(input_ids=self._tensor(ids)[None], cache=cache, use_cache=True)
        return output.logits[0, -1].clone(), output.cache


def inputs(segment: Segment) -> Ids:
    """The tokens that must be read to score a segment: those before its last trained one."""
    return segment.ids[: np.flatnonzero(segment.mask)[-1]]


def _predictors(segment: Segment) -> Any:
    """The positions whose outputs predict the trained tokens."""
    return np.flatnonzero(segment.mask) - 1
