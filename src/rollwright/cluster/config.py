"""The [cluster] section."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from rollwright.core.section import MayChange, Section
from rollwright.models.config import Parallelism


class ClusterConfig(Section):
    """Run on Ray. Without this section, the learner is in the run's own process and Ray is not needed."""

    learners: Annotated[int | None, MayChange] = Field(default=None, ge=1)
    """Ranks of the learner, each with a GPU where there are any. 1 if the section is there and this is not. 0 turns
    the whole section off."""
    engines: Annotated[int, MayChange] = Field(default=1, ge=1)
    """Engines in the pool."""
    colocate: Annotated[bool, MayChange] = True
    """Engines and learner take turns on the same GPUs. If not, each has its own, and generation overlaps learning."""
    address: Annotated[str | None, MayChange] = Field(default=None, min_length=1)
    """Of a running Ray cluster, as `host:port`. Unset: the run starts a private one on this machine."""
    tp: Annotated[int, MayChange] = Field(default=1, ge=1)
    """Ranks that the learner splits each layer's matrices over."""
    ep: Annotated[int, MayChange] = Field(default=1, ge=1)
    """Ranks that it spreads the experts over: 1, or a multiple of `tp`."""
    cp: Annotated[int, MayChange] = Field(default=1, ge=1)
    """Ranks that it splits each micro-batch's tokens over, for long sequences."""
    offload: Annotated[bool | None, MayChange] = None
    """With several learners, keep master weights, gradients and the optimizer in the CPU's memory. Unset: if
    colocated."""
    scorers: Annotated[int, MayChange] = Field(default=0, ge=0)
    """Processes that run the reward, spread over the nodes, each with `reward.workers`. 0 runs it on the driver."""
    agents: Annotated[int, MayChange] = Field(default=0, ge=0)
    """Processes that run the agent and its tools, spread over the nodes. 0 runs them on the driver."""
    max_restarts: Annotated[int, MayChange] = Field(default=2, ge=0)
    """How often the run goes back to its last checkpoint because a rank of the learner or a node has died."""
    timeout: Annotated[float, MayChange] = Field(default=600.0, gt=0)
    """Seconds to wait for the cluster to have the GPUs, or for a process to answer at all."""

    @property
    def sizes(self) -> Parallelism:
        return Parallelism(self.learners or 1, self.tp, self.ep, self.cp)

    @property
    def offloads(self) -> bool:
        return self.sizes.ranks > 1 and (self.colocate if self.offload is None else self.offload)

    def gpus(self, for_engines: int) -> int:
        """The GPUs of the whole run, given those of its engines."""
        return max(self.sizes.ranks, for_engines) if self.colocate else self.sizes.ranks + for_engines

    @model_validator(mode="after")
    def _divides(self) -> Self:
        ranks = self.sizes.ranks
        for name, size in (("cluster.tp x cluster.cp", self.tp * self.cp), ("cluster.ep", self.ep)):
            if ranks % size:
                raise ValueError(f"{name} is {size}, which does not divide cluster.learners, {ranks}")
        if self.ep > 1 and self.ep % self.tp:
            raise ValueError(f"cluster.ep is {self.ep}, but must be 1 or a multiple of cluster.tp, which is {self.tp}")
        if self.offload and ranks == 1:
            raise ValueError("cluster.offload needs at least 2 of cluster.learners")
        return self
