"""Linear-attention layers on flat tokens. Run as they are, they would carry one sequence's state into the next."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollwright.models.packing import Pack, TokenSpan


@dataclass
class RecurrentState:
    """One layer's state for some rows. Its methods are the part of transformers' cache that such a layer calls."""

    conv: Tensor | None = None
    """[rows, channels, kernel size]."""
    recurrent: Tensor | None = None
    """[rows, heads, key dim, value dim]."""

    @property
    def tensors(self) -> tuple[Tensor, Tensor]:
        assert self.conv is not None and self.recurrent is not None
        return self.conv, self.recurrent

    def get_conv_state(self, *args: Any, **kwargs: Any) -> None:
        """None makes the layer pass its input through `update_conv_state`, whatever its length."""

    def update_conv_state(self, new: Tensor, *args: Any, conv_kernel_size: int, **kwargs: Any) -> Tensor:
        earlier = new.new_zeros(*new.shape[:2], conv_kernel_size) if self.conv is None else self.conv
        whole = torch.cat([earlier, new], dim=-1)
        self.conv = whole[..., -conv_kernel_size:].clone()
        return whole

    def get_recurrent_state(self, *args: Any, **kwargs: Any) -> Tensor | None:
        return self.recurrent

    def get_recurrent_states_to_keep(self, layer: int) -> int:
        return 0

    def update_recurrent_state(self, state: Tensor, layer: int) -> None:
        self.recurrent = state


Mixer = Callable[[Tensor, RecurrentState | None], Tensor]
"""A layer's own forward, on [rows, length, width]. It goes on from a state, and updates it."""
Recur = Callable[[Mixer, Tensor], Tensor]
"""Runs one such layer over flat tokens, [tokens, width]. It is to recurrence what `Attend` is to attention."""


class RowRecurrence:
    """Runs a pack's sequences from their first tokens, as rows of like length. Padding comes last, so none sees it."""

    def __init__(self, pack: Pack, device: torch.device) -> None:
        self._buckets: list[tuple[Tensor, Tensor]] = []
        produced = []
        for spans in _buckets(pack):
            rows = np.zeros((len(spans), len(spans[0].path)), np.int64)
            own = np.zeros(rows.shape, np.bool_)
            for row, span in enumerate(spans):
                rows[row, : len(span.path)] = span.path
                own[row, len(span.path) - span.size : len(span.path)] = True
            produced.append(rows[own])
            self._buckets.append((torch.from_numpy(rows).to(device), torch.from_numpy(np.flatnonzero(own)).to(device)))
        self._order = torch.from_numpy(np.argsort(np.concatenate(produced))).to(device)

    def __call__(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        outputs = [
            mixer(hidden.index_select(0, rows.flatten()).unflatten(0, rows.shape), None).flatten(0, 1)[own]
            for rows, own in self._buckets
        ]
        return torch.cat(outputs).index_select(0, self._order)


class RememberingRecurrence:
    """Runs each sequence of a pack by itself, and keeps the states that it ends in, for prefill."""

    def __init__(self, pack: Pack, device: torch.device, earlier: Sequence[Sequence[Tensor]] = ()) -> None:
        """`earlier` has each sequence's `states` after the tokens that were read before, if there were any."""
        self._paths = [torch.from_numpy(path[path < pack.size]).to(device) for path in pack.paths]
        self._earlier = earlier or [()] * len(pack.paths)
        self.states: list[list[Tensor]] = [[] for _ in pack.paths]
        """For each sequence, both tensors of every layer so far, without the dimension of rows."""

    def __call__(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        output = torch.empty_like(hidden)
        for path, earlier, states in zip(self._paths, self._earlier, self.states, strict=True):
            state = RecurrentState(*(tensor[None].clone() for tensor in earlier[len(states) : len(states) + 2]))
            output[path] = mixer(hidden[path][None], state)[0]
            states += [tensor[0] for tensor in state.tensors]
        return output


class SteppingRecurrence:
    """Decodes one token for each of the first rows of `states`, two tensors for each layer, and updates them."""

    def __init__(self, states: list[Tensor]) -> None:
        self._states = iter(states)

    def __call__(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        return step(*self.next_layer(len(hidden)), mixer, hidden)

    def next_layer(self, rows: int) -> tuple[Tensor, Tensor]:
        """Return the next layer's two tensors. They are detached, so that compiled code cannot see the other rows."""
        return next(self._states)[:rows].detach(), next(self._states)[:rows].detach()


def step(conv: Tensor, recurrent: Tensor, mixer: Mixer, hidden: Tensor) -> Tensor:
    """Run one layer for one token of each row, and update its state in place."""
    state = RecurrentState(conv, recurrent)
    output = mixer(hidden[:, None], state)
    for stored, new in zip((conv, recurrent), state.tensors, strict=True):
        stored.copy_(new)
    return output[:, 0]


def intercept_mixers(decoder: nn.Module) -> bool:
    """Make a view's linear-attention layers run through the `recur` argument. Returns whether it has any."""
    mixers: list[Any] = [module for name, module in decoder.named_modules() if name.endswith(".linear_attn")]
    for mixer in mixers:
        mixer.forward = MethodType(_mixer_forward, mixer)
    return bool(mixers)


def _mixer_forward(module: nn.Module, /, hidden_states: Tensor, *, recur: Recur, **_: Any) -> Tensor:
    def mix(rows: Tensor, state: RecurrentState | None) -> Any:
        return type(module).forward(module, rows, cache=state)

    return recur(mix, hidden_states.squeeze(0))[None]


def _buckets(pack: Pack) -> list[list[TokenSpan]]:
    """Group the spans, longest first, with at most a quarter of a row, or one short chunk, as padding."""
    buckets: list[list[TokenSpan]] = []
    for span in sorted(pack.spans, key=lambda span: -len(span.path)):
        if not buckets or len(span.path) + 16 < 0.75 * len(buckets[-1][0].path):
            buckets.append([])
        buckets[-1].append(span)
    return buckets
