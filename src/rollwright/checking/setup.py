"""Find how much of a run can be tried on this machine."""

from pathlib import Path

import torch

from rollwright.config import Config
from rollwright.core.errors import InputError
from rollwright.deployment.specs import engine_spec
from rollwright.engines.backends import SERVERS
from rollwright.engines.servers.preflight import require_environment
from rollwright.inputs.reading import Inputs
from rollwright.memory.estimate import Workload
from rollwright.memory.plan import MemoryPlan, plan_memory
from rollwright.memory.target import Target
from rollwright.rollout.config import BatchesConfig


def server_problem(inputs: Inputs, plan: MemoryPlan) -> str | None:
    """Say why the config's server could not be launched, after trying its imports in `engine.python`."""
    config, target = inputs.config, plan.estimate.target
    if plan.server_cache is None or config.cluster.address is not None:  # a running cluster is asked on its nodes
        return None
    model = config.model.model_copy(update={"device": target.device, "dtype": target.dtype})
    try:
        spec = engine_spec(config, model, inputs.chat, plan, Path())
        require_environment(SERVERS[config.engine.name](config.engine, spec), imports=True)
    except InputError as error:
        return str(error)
    return None


def missing_gpus(config: Config) -> str | None:
    """Say so if the run's own Ray would lack GPUs. A cluster that is running is asked when the run is started."""
    cluster = config.cluster
    if cluster.learners is None or cluster.address is not None or config.model.device == "cpu":
        return None
    for_engines = 0 if config.engine.is_external else cluster.engines * config.engine.gpus
    needed, present = cluster.gpus(for_engines), torch.cuda.device_count()
    return f"The run needs {needed} GPUs, and this machine has {present}." if needed > present else None


def can_sample_here(config: Config, workload: Workload) -> bool:
    """Whether the built-in engine could stand in for the run's own."""
    config = config.in_one_process().model_copy(update={"batches": BatchesConfig(sample_only=True)})
    return plan_memory(config, workload, Target.to_check(config)).fits
