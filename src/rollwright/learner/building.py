"""Load the models that a learner needs, for one device or for one rank of several."""

from dataclasses import replace

import torch

from rollwright.core.protocols import Progress
from rollwright.learner.config import LearnerSettings, LearnerSpec
from rollwright.learner.learner import LocalLearner
from rollwright.learner.objective import Objective
from rollwright.learner.optimizer import Optimizer
from rollwright.learner.parallel.optimizer import ShardedOptimizer
from rollwright.learner.parallel.ranks import Ranks
from rollwright.learner.parallel.sharding import load_sharded
from rollwright.models.config import LoraConfig
from rollwright.models.device import Device
from rollwright.models.language_model import LanguageModel
from rollwright.models.loading import load_policy
from rollwright.models.views import as_reference, compiled, for_learning


def build_learner(spec: LearnerSpec, device: Device, progress: Progress) -> LocalLearner:
    """Load the models, and return a learner or this rank of one.

    Call it on the device's thread. With several ranks, their process group must exist already.
    """
    if spec.sizes.ranks > 1:
        learner = _sharded_learner(spec, device, progress)
    else:
        policy = load_policy(spec.model, spec.lora, device, spec.seed, spec.with_image)
        teacher = None if spec.teacher is None else load_policy(spec.teacher, LoraConfig(), device, 0, spec.with_image)
        learner = single_learner(spec.settings, policy, device, progress, teacher)
    if spec.copied_from is not None and learner.policy.adapter is not None:
        learner.policy.adapter.name_base(spec.copied_from)
    return learner


def single_learner(
    settings: LearnerSettings,
    policy: LanguageModel,
    device: Device,
    progress: Progress,
    teacher: LanguageModel | None = None,
) -> LocalLearner:
    # Made before any checkpoint is loaded, so that a resumed run keeps the initial model as its reference.
    reference = as_reference(policy) if settings.algorithm.kl_coef else None
    if device.compiles:
        reference, teacher = (None if each is None else compiled(each) for each in (reference, teacher))
    view = for_learning(policy, recompute=settings.memory.recompute or False, compiles=device.compiles)
    objective = Objective(settings, view, reference, teacher)
    optimizer = Optimizer(policy.model, settings.optim, objective.value_head)
    return LocalLearner(settings, policy, objective, optimizer, device, progress, Ranks())


def _sharded_learner(spec: LearnerSpec, device: Device, progress: Progress) -> LocalLearner:
    settings, ranks = spec.settings, Ranks.form(spec.sizes)
    policy = load_sharded(spec, device, ranks)
    reference = teacher = None
    if settings.algorithm.kl_coef and policy.adapter is not None and policy.adapter.is_new:
        reference = replace(policy, adapted=False)
    elif settings.algorithm.kl_coef:
        reference = load_sharded(spec, device, ranks, frozen=True)
    if spec.teacher is not None:  # it may have no experts, or another number of them
        of_teacher = replace(spec, model=spec.teacher, lora=LoraConfig(), sizes=replace(spec.sizes, ep=1))
        teacher = load_sharded(of_teacher, device, ranks, frozen=True)
    objective = Objective(settings, policy, reference, teacher)
    home = torch.device("cpu") if spec.offload else device.torch
    optimizer = ShardedOptimizer(policy.model, settings.optim, objective.value_head, ranks, home)
    return LocalLearner(settings, policy, objective, optimizer, device, progress, ranks)
