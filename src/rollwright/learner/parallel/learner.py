"""One rank of a learner that has several. Every method is a collective."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from rollwright.core.protocols import Progress
from rollwright.learner.batching import TokenBudget
from rollwright.learner.config import LearnerSpec
from rollwright.learner.learner import LocalLearner
from rollwright.learner.objective import Objective
from rollwright.learner.parallel.optimizer import ShardedOptimizer
from rollwright.learner.parallel.ranks import Ranks
from rollwright.learner.parallel.sharding import load_sharded, recompute_layers
from rollwright.learner.stepper import Stepper
from rollwright.models import weights
from rollwright.models.config import LoraConfig
from rollwright.models.device import Device
from rollwright.models.export import export_description, exported_dtype


class ShardedLearner(LocalLearner):
    def __init__(self, plan: LearnerSpec, device: Device) -> None:
        settings, algorithm, sizes = plan.settings, plan.settings.algorithm, plan.sizes
        self._plan, self._ranks = plan, Ranks.form(sizes)
        load = partial(
            load_sharded, device=device, context_group=self._ranks.context, seed=plan.seed, with_image=plan.with_image
        )
        policy = load(plan.model, plan.lora, sizes=sizes)
        reference = teacher = None
        if algorithm.kl_coef and policy.adapter is not None:
            reference = replace(policy, adapted=False)
        elif algorithm.kl_coef:
            reference = load(plan.model, plan.lora, sizes=sizes, frozen=True)
        if algorithm.teacher is not None:  # it may have no experts, or another number
            model = plan.model.model_copy(update={"name": algorithm.teacher})
            teacher = load(model, LoraConfig(), sizes=replace(sizes, ep=1), frozen=True)
        if settings.memory.recompute:
            recompute_layers(policy)

        objective = Objective(settings, policy, reference, teacher)
        home = torch.device("cpu") if plan.offload else device.torch
        optimizer = ShardedOptimizer(policy.model, settings.optim, objective.value_head, self._ranks, home)
        layout = TokenBudget.of(policy, settings.memory.tokens_on(device.torch.type) * sizes.cp)
        stepper = Stepper(settings, objective, optimizer, layout, device, Progress(), self._ranks.gather, sizes.ranks)
        self._take_up(stepper, policy, self._ranks.rank, f"learner-{self._ranks.rank}")

    def _export_whole(self, folder: Path) -> None:
        weights.export_weights(self.policy.model, folder, self._rank)
        if self._rank == 0:
            export_description(self._plan.model.name, exported_dtype(self.policy), folder)
        dist.barrier()
