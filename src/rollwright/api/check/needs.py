"""Estimate the memory and the disk that a run needs."""

import shutil
from dataclasses import dataclass

from rollwright.config import Config
from rollwright.models.config import LoraConfig
from rollwright.models.device import Device
from rollwright.models.footprint import measure
from rollwright.models.logprobs import CHUNK_BYTES, KEPT_CHUNKS

_RUNTIME_BYTES = 600_000_000
_LOGGED_BYTES_PER_TOKEN = 35


@dataclass(frozen=True)
class Need:
    place: str
    items: dict[str, int]
    """In bytes."""
    free: int

    @property
    def total(self) -> int:
        return sum(self.items.values())


def estimate(config: Config, steps: int, prompt_tokens: int) -> tuple[Need, Need]:
    """Memory and disk, for prompts of up to that length."""
    device, model, rollout = Device(config.model), measure(config.model, config.lora), config.rollout
    size, is_cpu = device.dtype.itemsize, device.torch.type == "cpu"
    is_lora = config.lora.rank is not None
    copies = (config.algorithm.kl_coef > 0 and not is_lora) + (rollout.sync_interval > 1)
    teacher = config.algorithm.teacher and measure(
        config.model.model_copy(update={"name": config.algorithm.teacher}), LoraConfig()
    )

    batch = rollout.prompts_per_step * (prompt_tokens + rollout.samples_per_prompt * rollout.max_new_tokens)
    tokens = min(batch, max(config.learner.tokens_on(device.torch.type), prompt_tokens + rollout.max_new_tokens))
    # A CPU keeps only the matrix products. Elsewhere norms and activations are kept too, which is twice as much again.
    per_token = model.activations * (1 if is_cpu else 3)
    if config.learner.recompute:
        per_token = model.layers * model.width + 3 * model.activations // model.layers
    logits = (KEPT_CHUNKS + 1) * CHUNK_BYTES["cpu" if is_cpu else "cuda"]
    learning = model.trained * 4 + tokens * per_token * size + logits
    running = min(config.engine.max_running, rollout.groups_in_flight * rollout.samples_per_prompt)
    cache = model.cached * size * (running * rollout.max_new_tokens + rollout.groups_in_flight * prompt_tokens)
    cache = min(cache, int(config.engine.cache_gb * 1e9 if config.engine.cache_gb else 0.3 * device.free_bytes()))
    sampling = cache + model.weights * size * is_cpu  # a CPU packs a copy of the weights

    memory = {
        "weights": model.weights * size,
        "optimizer": model.trained * (8 if device.is_float32 or is_lora else 12),
        "reference and copies": copies * model.trained * size,
        "teacher": teacher.weights * size if teacher else 0,
        # Learner and engine take turns.
        "gradients and activations" if learning >= sampling else "the engine's cache": max(learning, sampling),
        "runtime": _RUNTIME_BYTES,
    }
    rollouts = steps * rollout.prompts_per_step * rollout.samples_per_prompt // (config.log.rollouts_every or 10**9)
    saves = (
        1
        + (steps // config.checkpoint.every if config.checkpoint.every else 0)
        + (config.checkpoint.every_minutes > 0) * steps
    )
    disk = {
        "checkpoints": model.trained * 12 * min(saves, (config.checkpoint.keep or saves) + 1),
        "the model": (model.trained * 4 if is_lora and config.lora.export == "adapter" else model.weights * size),
        "rollout files": rollouts * (rollout.max_new_tokens * _LOGGED_BYTES_PER_TOKEN + 4 * prompt_tokens),
    }
    assert config.out is not None
    existing = next(folder for folder in (config.out, *config.out.parents) if folder.exists())
    return Need(str(device), memory, device.free_bytes()), Need(str(config.out), disk, shutil.disk_usage(existing).free)
