"""AdamW on float32 master weights, with its schedule and its saved state."""

import math
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from rollwright.learner.config import OptimConfig

_MOMENTS = ("step", "exp_avg", "exp_avg_sq")
_VALUE_HEAD = "value_head"


def schedule(config: OptimConfig, step: int, total_steps: int) -> float:
    """The share of the full learning rate, for a step counted from 1. It is 0 in no step of the run."""
    if step <= config.warmup_steps:
        return step / config.warmup_steps
    done = (step - 1 - config.warmup_steps) / max(1, total_steps - config.warmup_steps)
    factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return factors[config.schedule]


class Optimizer:
    """A float32 weight is its own master. Any other gets a copy, because bfloat16 rounds an update of 1e-6 away."""

    def __init__(self, model: nn.Module, config: OptimConfig, value_head: nn.Module | None = None) -> None:
        self._config = config
        self._weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.masters: dict[str, Tensor] = {name: _master_of(weight) for name, weight in self._weights.items()}
        matrices = [master for master in self.masters.values() if master.ndim > 1]
        vectors = [master for master in self.masters.values() if master.ndim <= 1]
        head = {} if value_head is None else dict(value_head.named_parameters(_VALUE_HEAD))
        self.masters |= head
        groups = [
            {"params": matrices, "full_lr": config.lr, "weight_decay": config.weight_decay},
            {"params": vectors, "full_lr": config.lr, "weight_decay": 0.0},
            {"params": list(head.values()), "full_lr": config.value_lr, "weight_decay": 0.0},
        ]
        self._adam = torch.optim.AdamW(groups, betas=config.betas, eps=config.eps, fused=True)

    @torch.no_grad()
    def step(self, rate: float) -> float:
        """Apply the gradient at the schedule's `rate`, clear it, and return its norm. A non-finite one is dropped."""
        masters = list(self.masters.values())
        norm = torch.nn.utils.get_total_norm([master.grad for master in masters if master.grad is not None])
        if norm.isfinite():
            if 0 < self._config.max_grad_norm < norm:
                torch.nn.utils.clip_grads_with_norm_(masters, self._config.max_grad_norm, norm)
            for group in self._adam.param_groups:
                group["lr"] = group["full_lr"] * rate
            self._adam.step()
            self._copy_to_weights()
        self.discard_gradient()
        return float(norm)

    def discard_gradient(self) -> None:
        self._adam.zero_grad()

    def save(self, path: Path) -> None:
        tensors = {f"weight/{name}": master.detach().contiguous() for name, master in self.masters.items()}
        for name, master in self.masters.items():
            tensors |= {f"{kind}/{name}": moment for kind, moment in self._adam.state.get(master, {}).items()}
        save_file(tensors, path)

    @torch.no_grad()
    def load(self, path: Path) -> None:
        self._adam.state.clear()
        with safe_open(path, "pt") as file:
            stored = set(file.keys())
            for name, master in self.masters.items():
                if name.startswith(_VALUE_HEAD) and f"weight/{name}" not in stored:
                    continue  # the run has been changed to PPO
                master.copy_(file.get_tensor(f"weight/{name}"))
                if f"step/{name}" in stored:
                    # Copied, because the file is mapped, and a later checkpoint will delete it.
                    self._adam.state[master] = {
                        kind: file.get_tensor(f"{kind}/{name}").to(master.device, copy=True) for kind in _MOMENTS
                    }
        self._copy_to_weights()

    def _copy_to_weights(self) -> None:
        for name, weight in self._weights.items():
            if weight is not self.masters[name]:
                weight.copy_(self.masters[name])


def _master_of(weight: Tensor) -> Tensor:
    if weight.dtype == torch.float32:
        return weight
    master = weight.detach().float()
    weight.register_post_accumulate_grad_hook(partial(_move_gradient, master))
    return master


def _move_gradient(master: Tensor, weight: Tensor) -> None:
    """Sum micro-batches in float32, so that their number does not change the result."""
    assert weight.grad is not None
    master.grad = weight.grad.float() if master.grad is None else master.grad.add_(weight.grad)
    weight.grad = None
