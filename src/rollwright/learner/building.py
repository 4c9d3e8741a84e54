"""Load the models that a learner needs, for one device or for one rank of several."""

from rollwright.core.protocols import Progress
from rollwright.learner.config import LearnerSpec
from rollwright.learner.learner import LocalLearner
from rollwright.learner.parallel.learner import ShardedLearner
from rollwright.models.device import Device
from rollwright.models.loading import load_policy, load_teacher


def build_learner(plan: LearnerSpec, device: Device, progress: Progress) -> LocalLearner:
    """On the device's thread. With several ranks, their process group must be there."""
    learner = ShardedLearner(plan, device) if plan.sizes.ranks > 1 else _build_local(plan, device, progress)
    if plan.copied_from is not None and learner.policy.adapter is not None:
        learner.policy.adapter.name_base(plan.copied_from)
    return learner


def _build_local(plan: LearnerSpec, device: Device, progress: Progress) -> LocalLearner:
    policy = load_policy(plan.model, plan.lora, device, plan.seed, plan.with_image)
    name = plan.settings.algorithm.teacher
    teacher = None if name is None else load_teacher(name, plan.model, device, plan.with_image)
    return LocalLearner(plan.settings, policy, device, progress, teacher)
