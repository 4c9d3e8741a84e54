"""AdamW on float32 master weights, with its schedule and its saved state."""

import math
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from rollwright.core.errors import InputError
from rollwright.learner.config import OptimConfig
from rollwright.learner.loss_scale import LossScale
from rollwright.models.out_of_memory import is_out_of_memory
from rollwright.models.weights import StoredWeights, dither_of, grouped, local, round_with_dither, write_tensors

FILE_BYTES = 512 << 20
"""A checkpoint is written in files of this size, one at a time, so host memory never holds more of it."""
_ROUNDED_AT_ONCE = 1 << 22
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")
_VALUE_HEAD = "value_head"


def schedule(config: OptimConfig, step: int, total_steps: int) -> float:
    """Return the share of the full learning rate, for a step counted from 1. It is never 0 within the run."""
    if step <= config.warmup_steps:
        return step / config.warmup_steps
    done = (step - 1 - config.warmup_steps) / max(1, total_steps - config.warmup_steps)
    factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return factors[config.schedule]


class Optimizer:
    """A float32 weight is its own master. Any other gets a copy, because 16 bits round an update of 1e-6 away."""

    def __init__(self, model: nn.Module, config: OptimConfig, value_head: nn.Module | None = None) -> None:
        self._config = config
        head = {} if value_head is None else dict(value_head.named_parameters(_VALUE_HEAD))
        self._weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad} | head
        self.masters = {name: self._master_of(weight) for name, weight in self._weights.items()}
        own = [master for name, master in self.masters.items() if name not in head]
        groups = [
            {"params": [each for each in own if each.ndim > 1], "full_lr": config.lr},
            {"params": [each for each in own if each.ndim <= 1], "full_lr": config.lr, "weight_decay": 0.0},
            {"params": [self.masters[name] for name in head], "full_lr": config.value_lr, "weight_decay": 0.0},
        ]
        self._adam = torch.optim.AdamW(
            groups, betas=config.betas, eps=config.eps, weight_decay=config.weight_decay, fused=True
        )
        self.loss_scale = LossScale(enabled=any(weight.dtype == torch.float16 for weight in model.parameters()))

    @property
    def has_moments(self) -> bool:
        return bool(self._adam.state)

    def collect(self) -> None:
        """Move a backward pass's gradients to the masters. On one device they are there already."""

    @torch.no_grad()
    def step(self, rate: float) -> float:
        """Apply the gradient at the schedule's `rate`, clear it, and return its norm. A non-finite one is dropped."""
        if (factor := self.loss_scale.factor) != 1:
            for master in self.masters.values():
                if master.grad is not None:
                    master.grad.div_(factor)
        norm = self._norm()
        if norm.isfinite():
            self._make_moments()
            if 0 < self._config.max_grad_norm < norm:
                torch.nn.utils.clip_grads_with_norm_(self.masters.values(), self._config.max_grad_norm, norm)
            for group in self._adam.param_groups:
                group["lr"] = group["full_lr"] * rate
            self._adam.step()
        self.discard_gradient()
        if norm.isfinite():
            self._copy_to_weights()
        return float(norm)

    def discard_gradient(self) -> None:
        self._adam.zero_grad()
        for weight in self._weights.values():  # a pass that broke off may have left one here
            weight.grad = None

    def save(self, folder: Path) -> None:
        tensors = ({key: tensor} for key, tensor in self._state().items())
        for number, bucket in enumerate(grouped(tensors, FILE_BYTES)):
            write_tensors(folder / (f"state-0-{number}.safetensors" if number else "state.safetensors"), bucket)

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        """Read a checkpoint that any number of ranks has written."""
        self._adam.state.clear()
        try:
            stored = StoredWeights(folder)
            for name, master in self.masters.items():
                if name.startswith(_VALUE_HEAD) and f"weight/{name}" not in stored:
                    continue  # the run has been changed to PPO
                master.copy_(self._part_of(name, stored[f"weight/{name}"]))
                if any(f"{kind}/{name}" in stored for kind in _MOMENTS):
                    moments = {kind: self._part_of(name, stored[f"{kind}/{name}"]) for kind in _MOMENTS}
                    # They are copied, because the file is mapped, and a later checkpoint will delete it.
                    self._adam.state[master] = {
                        kind: each.to(master.device, copy=True).contiguous() for kind, each in moments.items()
                    }
            self.loss_scale.load({key: stored[key] for key in stored if key.startswith("loss_scale/")})
        except (SafetensorError, OSError, RuntimeError, KeyError) as error:
            if is_out_of_memory(error):
                raise
            raise InputError(f"{folder}/state*.safetensors is damaged, or is of another model: {error!r}") from error
        self._copy_to_weights()

    def _state(self) -> dict[str, Tensor]:
        """The counts of steps come first and apart from their moments, so that loading notices a missing file."""
        states = {name: self._adam.state[master] for name, master in self.masters.items() if master in self._adam.state}
        tensors = self.loss_scale.state() | {f"step/{name}": state["step"] for name, state in states.items()}
        tensors |= {f"weight/{name}": master.detach().contiguous() for name, master in self.masters.items()}
        return tensors | {f"{kind}/{name}": state[kind] for name, state in states.items() for kind in _MOMENTS}

    def _make_moments(self) -> None:
        """Adam would make them group by group, and could run out of memory with half of an update applied."""
        for master in self.masters.values():
            if master.grad is not None and master not in self._adam.state:
                zeros = master.new_zeros(()), torch.zeros_like(master), torch.zeros_like(master)
                self._adam.state[master] = dict(zip(_MOMENTS, zeros, strict=True))

    def _master_of(self, weight: Tensor) -> Tensor:
        if weight.dtype == torch.float32:
            return weight
        master = vars(weight)["master"] = weight.detach().float()
        weight.register_post_accumulate_grad_hook(partial(_move_gradient, master))
        return master

    def _part_of(self, name: str, tensor: Tensor) -> Tensor:
        return tensor

    def _norm(self) -> Tensor:
        return torch.nn.utils.get_total_norm([each.grad for each in self.masters.values() if each.grad is not None])

    def _copy_to_weights(self) -> None:
        for name, weight in self._weights.items():
            if weight.dtype != torch.float32:
                self._round_master(name, weight)
            elif weight is not self.masters[name]:
                local(weight).copy_(self.masters[name])

    def _round_master(self, name: str, weight: Tensor) -> None:
        """The nearest 16-bit number is mostly the untrained weight. Stochastic rounding keeps the mean change."""
        held, master = torch.atleast_1d(local(weight), self.masters[name])
        of_whole = dither_of(name, weight.shape or (1,), weight.device, weight.dtype)
        dither = [self._part_of(name, table) for table in of_whole]
        rows = max(1, _ROUNDED_AT_ONCE // max(1, math.prod(master.shape[1:])))
        for rounded, exact, *tables in zip(*(each.split(rows) for each in (held, master, *dither)), strict=True):
            rounded.copy_(round_with_dither(exact.to(weight.device), tables, weight.dtype))


def _move_gradient(master: Tensor, weight: Tensor) -> None:
    """Sum micro-batches in float32, so that their number does not change the result."""
    if weight.grad is None:  # a `LearningProduct` has added to the master's itself
        return
    master.grad = weight.grad.float() if master.grad is None else master.grad.add_(weight.grad)
    weight.grad = None
