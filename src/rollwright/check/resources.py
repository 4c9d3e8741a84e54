"""Estimate the memory and the disk that a run needs."""

import math
import shutil
from dataclasses import dataclass, replace

import psutil

from rollwright.config import Config
from rollwright.models.config import LoraConfig
from rollwright.models.device import Device
from rollwright.models.logprobs import CHUNK_BYTES, KEPT_CHUNKS
from rollwright.models.size import ModelSize, measure

_RUNTIME_BYTES = {"cpu": 600_000_000, "cuda": 2_000_000_000}
_LOGGED_BYTES_PER_TOKEN = 35

# Measured as the growth of the driver's peak resident memory over one step, with up to 32,000 rollouts.
_BYTES_PER_ROLLOUT = 10_000
"""A rollout holds its task, request and spans, and then its reward and its example."""
_BYTES_PER_PROMPT_TOKEN = 14
"""Each rollout's segment has its own id, mask, logprob and version for every token."""
_BYTES_PER_RESPONSE_TOKEN = 40
"""A response's token has those, its text, and what the learner and the rollout log make of it."""


@dataclass(frozen=True)
class Need:
    what: str
    items: dict[str, int]
    """The bytes that each part takes."""
    free: int | None = None
    """The bytes that are free, or None where they are on other machines."""
    remedy: str = "Add [lora] or [cluster], set learner.recompute, or lower learner.micro_batch_tokens."

    @property
    def total(self) -> int:
        return sum(self.items.values())


@dataclass(frozen=True)
class Estimate:
    config: Config
    model: ModelSize
    prompt_tokens: int
    device: str
    itemsize: int
    """The bytes of one weight or activation."""
    evaluated: int = 0
    """The rollouts of one evaluation, which are all kept until it ends."""

    @classmethod
    def of(cls, config: Config, prompt_tokens: int, evaluated: int = 0) -> "Estimate":
        """A cluster is taken to have GPUs with bfloat16, whatever this machine has, unless the config differs."""
        if config.cluster.learners is not None and config.model.device != "cpu":
            device, itemsize = "cuda", 4 if config.model.dtype == "float32" else 2
        else:
            local = Device(config.model)
            device = "cuda" if local.torch.type == "cuda" else "cpu"
            itemsize = local.dtype.itemsize
        return cls(config, measure(config.model, config.lora), prompt_tokens, device, itemsize, evaluated)

    @property
    def _is_embedded(self) -> bool:
        """Whether the built-in engine runs in the learner's process."""
        return self.config.cluster.learners is None and self.config.engine.kind == "builtin"

    def memory(self) -> list[Need]:
        """Rollouts lie in the driver's main memory, which a run in one process on a CPU shares with the model."""
        rollouts, needs = {"rollouts": self._rollouts()}, self._model_memory()
        if self.device == "cpu" and self._is_embedded:
            return [replace(need, items=need.items | rollouts) for need in needs]
        driver = rollouts | {"runtime": _RUNTIME_BYTES["cpu"]}
        return [*needs, Need("CPU memory for the driver", driver, psutil.virtual_memory().available)]

    def disk(self, steps: int) -> Need:
        config, model, rollout, saving = self.config, self.model, self.config.rollout, self.config.checkpoint
        by_steps = steps // saving.every if saving.every else 0
        saves = steps if saving.every_minutes else 1 + by_steps
        logged = steps // config.log.rollouts_every if config.log.rollouts_every else 0
        row = rollout.max_new_tokens * _LOGGED_BYTES_PER_TOKEN + 4 * self.prompt_tokens
        is_adapter = config.lora.rank is not None and config.lora.export == "adapter"
        items = {
            "checkpoints": model.trained * 12 * min(saves, saving.keep + 1),
            "the model": model.trained * 4 if is_adapter else model.weights * self.itemsize,
            "published weights": 0 if self._is_embedded else model.weights * self.itemsize,
            "rollout files": logged * rollout.prompts_per_step * rollout.samples_per_prompt * row,
        }
        assert config.out is not None
        existing = next(folder for folder in (config.out, *config.out.parents) if folder.exists())
        remedy = "Lower checkpoint.keep, raise log.rollouts_every, or choose another out."
        return Need(f"disk at {config.out}", items, shutil.disk_usage(existing).free, remedy)

    def can_sample_here(self) -> bool:
        device = Device(self.config.model)
        copies = 2.2 if device.torch.type == "cpu" else 1.1  # a CPU packs the weights
        return copies * self.model.weights * device.dtype.itemsize < device.free_bytes()

    def _rollouts(self) -> int:
        """Count the rollouts' bytes. Where generation overlaps learning, a batch is held while the next is made."""
        config, rollout = self.config, self.config.rollout
        groups = rollout.groups_in_flight + rollout.prompts_per_step * config.overlaps
        evaluations = (config.eval, *config.eval.sets)
        longest_evaluated = max(each.max_new_tokens or rollout.max_new_tokens for each in evaluations)
        routes = self.model.routes * config.model.routing_replay
        if config.cluster.learners is not None:
            routes = 8 * bool(routes)  # they lie in Ray's store, and the driver has a digest of each token's

        def rollout_bytes(response_tokens: int, routes: int) -> int:
            prompt = self.prompt_tokens * (_BYTES_PER_PROMPT_TOKEN + routes)
            return _BYTES_PER_ROLLOUT + prompt + response_tokens * (_BYTES_PER_RESPONSE_TOKEN + routes)

        training = groups * rollout.samples_per_prompt * rollout_bytes(rollout.max_new_tokens, routes)
        return training + self.evaluated * rollout_bytes(longest_evaluated, 0)

    def _model_memory(self) -> list[Need]:
        config, model, runtime = self.config, self.model, {"runtime": _RUNTIME_BYTES[self.device]}
        resident, learning = self._resident(), self._learning()
        if self._is_embedded:
            device = Device(config.model)
            cache_limit = config.engine.cache_gb * 1e9 if config.engine.cache_gb else 0.3 * device.free_bytes()
            cache = min(self._cache(1), int(cache_limit))
            packed = model.weights * self.itemsize if self.device == "cpu" else 0
            sampling = {"the engine's cache": cache + packed}
            copy = {"the engine's copy": model.trained * self.itemsize * (config.rollout.sync_interval > 1)}
            larger = max(learning, sampling, key=lambda items: sum(items.values()))  # they take turns
            return [Need(f"memory on {device}", resident | copy | larger | runtime, device.free_bytes())]

        unit, gpus = "GPU" if self.device == "cuda" else "process", config.engine.server_gpus
        engine = {
            "the engine's weights": model.weights * self.itemsize // gpus,
            "its cache": self._cache(config.cluster.engines) // gpus,
        }
        needs = [Need(f"each {unit} of the learner", resident | learning | runtime)]
        if not config.engine.urls:
            shared = resident if config.is_colocated else {}
            needs.append(Need(f"each {unit} of an engine", shared | engine | runtime))
        if config.cluster.offloads:
            optimizer = 16 * model.trained // config.cluster.sizes.ranks
            needs.append(Need("CPU memory for each learner", {"optimizer": optimizer}))
        return needs

    def _resident(self) -> dict[str, int]:
        """Count what a rank of the learner keeps for the whole run."""
        config, model, ranks = self.config, self.model, self.config.cluster.sizes.ranks
        is_own_master = ranks == 1 and (self.itemsize == 4 or config.lora.rank is not None)
        reference = (model.trained if ranks == 1 else model.weights) * (config.lora.rank is None)
        optimizer = model.trained * (8 if is_own_master else 12)
        teacher = 0
        if config.algorithm.teacher is not None:
            teacher = measure(config.model.model_copy(update={"name": config.algorithm.teacher}), LoraConfig()).weights
        items = {
            "weights": model.weights * self.itemsize,
            "optimizer": 0 if config.cluster.offloads else optimizer,
            "reference": reference * self.itemsize * (config.algorithm.kl_coef > 0),
            "teacher": teacher * self.itemsize,
        }
        return {name: size // ranks for name, size in items.items()}

    def _learning(self) -> dict[str, int]:
        """Count what a rank of the learner needs only during an update."""
        config, model, rollout, sizes = self.config, self.model, self.config.rollout, self.config.cluster.sizes
        batch = rollout.prompts_per_step * (self.prompt_tokens + rollout.samples_per_prompt * rollout.max_new_tokens)
        longest = (self.prompt_tokens + rollout.max_new_tokens) // sizes.cp
        tokens = min(batch, max(config.learner.tokens_on(self.device), longest))
        # One CPU keeps only the matrix products. Otherwise norms and activations are kept too: twice as much again.
        per_token = model.activations * (1 if self.device == "cpu" and sizes.ranks == 1 else 3)
        if config.learner.recompute:
            per_token = model.layers * model.width + 3 * model.activations // model.layers
        gradient = 4 * (not config.cluster.offloads) + self.itemsize * (sizes.ranks > 1)
        # The outer weights and two layers, each with its gradient, and that again in float32 as it is summed.
        gathered = (model.outer + 2 * (model.weights - model.outer) // model.layers) * (2 * self.itemsize + 4)
        return {
            "gradients": model.trained * gradient // sizes.ranks,
            "gathered weights": gathered * (sizes.ranks > sizes.tp) // sizes.tp,
            "activations": tokens * per_token * self.itemsize
            + (KEPT_CHUNKS[self.device] + 1) * CHUNK_BYTES[self.device],
        }

    def _cache(self, engines: int) -> int:
        rollout = self.config.rollout
        groups = math.ceil(rollout.groups_in_flight / engines)
        running = min(self.config.engine.max_running, groups * rollout.samples_per_prompt)
        return self.model.cached * self.itemsize * (running * rollout.max_new_tokens + groups * self.prompt_tokens)
