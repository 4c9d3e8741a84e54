"""Start the learner's ranks and the engines as actors. Import this only once `connect` has imported Ray."""

import asyncio
from collections.abc import Callable
from typing import Any

from rollwright.cluster.actors import MEMORY
from rollwright.cluster.config import ClusterConfig
from rollwright.cluster.engines import ObjectStore, RemoteReplica
from rollwright.cluster.learners import ClusterLearner
from rollwright.cluster.placement import blaming_lost_nodes, reserve, run_at, this_node
from rollwright.cluster.scorers import SpreadScorer
from rollwright.core.protocols import Replica
from rollwright.deployment.local import Deployment
from rollwright.engines.config import EngineSpec
from rollwright.learner.config import LearnerSpec
from rollwright.memory.target import Target
from rollwright.models.device import compute_type
from rollwright.rewards.scorer import RewardScorer
from rollwright.runs.terminal import counted


class ClusterDeployment(Deployment):
    store: ObjectStore

    async def reserve(self, cluster: ClusterConfig, engines: int, *, cpu_bfloat16: bool) -> None:
        """Reserve devices for the learner's ranks and for so many engines."""
        config = self._config
        self._placement = placement = await reserve(cluster, engines, config.engine.gpus, config.model.device)
        await self._cleanup.enter_async_context(blaming_lost_nodes(placement.engines, cluster.timeout))
        nodes = {place.node for place in (*placement.learners, *placement.engines)}
        self._terminal.say(f"cluster  {self._describe()}, on {counted(len(nodes), 'node')}")
        on_gpu = placement.device == "cuda"
        has_bfloat16 = placement.has_bfloat16 and (on_gpu or cpu_bfloat16)
        dtype = compute_type(config.model, on_gpu=on_gpu, has_bfloat16=has_bfloat16)
        self._model = config.model.model_copy(update={"device": placement.device, "dtype": dtype})
        self._terminal.say(f"model    {self._model.name} on {placement.device} in {dtype}")
        self._target = Target.elsewhere(self._model, placement.memory)
        self._off_loop, self.store = asyncio.to_thread, ObjectStore(cluster.timeout)
        self._shared_folder = self._logs
        if cluster.scorers:
            assert isinstance(self.scorer, RewardScorer)
            self.scorer = SpreadScorer(config.reward, self.scorer, cluster.scorers, self._logs)
        self._cleanup.callback(MEMORY.clear)

    async def _start_learner(self, spec: LearnerSpec) -> ClusterLearner:
        self._terminal.begin("starting the learners", 0, "")
        places, config = self._placement.learners, self._config
        learner = ClusterLearner(spec, places, self._logs, self._terminal, config.cluster.timeout)
        self._cleanup.callback(learner.close)
        await learner.start(config.engine.timeout)
        self.profile = learner.profile
        return learner

    async def _beside_engines(self, work: Callable[[], Any]) -> Any:
        return await run_at(self._placement.engines[0], work)

    async def _memory(self) -> dict[str, float]:
        if isinstance(self.learner, ClusterLearner):
            return {"memory/peak_bytes": await self.learner.peak_bytes(), **MEMORY}
        return dict(MEMORY)

    def _replicas(self, spec: EngineSpec) -> list[Replica]:
        config = self._config.engine
        places = self._placement.engines or [this_node() for _ in config.urls]
        return [RemoteReplica(config, spec, n, place, self.store, self._terminal) for n, place in enumerate(places)]

    def _describe(self) -> str:
        config = self._config
        count = 1 if config.engine.is_own else len(config.engine.urls) or config.cluster.engines
        learners, engines = counted(config.cluster.sizes.ranks, "learner"), counted(count, "engine")
        if config.batches.sample_only:
            return f"0 learners and {engines}"
        if not config.has_engine:
            return f"{learners} and 0 engines"
        apart = "overlapping" if config.overlaps else "apart, taking turns"
        return f"{learners} and {engines}, {'colocated' if config.is_colocated else apart}"
