"""Gather from the config, the chat and the memory plan what an engine in another process must know."""

import os
from dataclasses import replace
from pathlib import Path

from rollwright.chat.chat import Chat
from rollwright.config import Config
from rollwright.engines.backends import SERVERS
from rollwright.engines.config import AdapterShape, EngineSpec
from rollwright.memory.plan import MemoryPlan
from rollwright.models.config import ModelConfig

_MUST_AGREE = ("NCCL_CUMEM_ENABLE", "NCCL_NVLS_ENABLE")


def engine_spec(config: Config, model: ModelConfig, chat: Chat, plan: MemoryPlan | None, logs: Path) -> EngineSpec:
    """`model` has the device and the type that were chosen. A run that only calls running engines has no plan."""
    spec = EngineSpec(
        model.without_adapter(),  # the learner sends that
        config.rollout.sampling(chat.stop_ids),
        logs,
        colocated=config.is_colocated,
        seed=config.seed,
        image_options=dict(chat.images.options) if chat.images else None,
        nccl_variables=nccl_variables(config),
    )
    if plan is None:
        return spec
    size, rank = plan.estimate.model, config.lora.rank
    return replace(
        spec,
        family=size.family,
        is_hybrid=size.state > 0,
        adapter=AdapterShape(rank, size.targets) if rank and size.adapter else None,
        cache=plan.server_cache if plan.sizes_server else None,
    )


def nccl_variables(config: Config) -> dict[str, str]:
    """Return what both ends of a broadcast are given: this process's settings, or else the server's defaults."""
    if config.is_colocated or not config.engine.is_server:
        return {}
    own = {name: os.environ[name] for name in _MUST_AGREE if name in os.environ}
    return {**SERVERS[config.engine.name].nccl_defaults, **own}
