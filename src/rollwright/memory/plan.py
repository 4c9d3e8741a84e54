"""Choose the micro-batch, recomputation and the cache, so that each phase of a run fits its device."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product

from rollwright.config import Config
from rollwright.core.errors import InputError
from rollwright.engines.config import CacheSize
from rollwright.memory.estimate import Estimate, Items, Workload
from rollwright.memory.server import GRAPH_BYTES, PREFILL_CHOICES, ServerEstimate
from rollwright.memory.target import RUNTIME_BYTES, Target
from rollwright.models.config import LoraConfig, ModelConfig, Recompute
from rollwright.models.host_memory import available_bytes
from rollwright.models.size import ModelSize, measure

_CPU_CACHE_SHARE = 0.5
"""A CPU's memory is the whole machine's, so without a cap its cache takes only this share of what is spare."""
_ERROR = 0.05
"""The share of the memory by which an estimate may be too low."""
_MOST_UNTRIMMED = 1.25
"""However much memory there is, a heap that has grown to this multiple of the plan's peak is trimmed."""
_CACHE_STEP = 1 << 20

Measure = Callable[[ModelConfig, LoraConfig], ModelSize]


@dataclass(frozen=True)
class Need:
    """The memory that one phase takes in one place. `what` names both, for the user."""

    what: str
    items: Items
    free: int | None = None
    """The bytes that there is room for, or None where that is not known."""

    @property
    def total(self) -> int:
        return sum(self.items.values())

    @property
    def fits(self) -> bool:
        return self.free is None or self.total <= self.free


@dataclass(frozen=True)
class MemoryPlan:
    """The settings chosen for a run. Where nothing fits, they are those that come nearest."""

    estimate: Estimate
    micro_batch_tokens: int
    recompute: Recompute
    cache_tokens: int
    """The budget of a built-in engine."""
    merges: bool = False
    """Whether the built-in engine samples from a copy of the adapted weights, with the adapter merged in."""
    server_cache: CacheSize | None = None
    """What a server that the run launches has room for, or takes by the config."""

    @property
    def fits(self) -> bool:
        holds_a_rollout = self.cache_tokens >= self.estimate.least_cache or not self.estimate.sizes_cache
        return holds_a_rollout and all(need.fits for need in self.on_device())

    @property
    def peak(self) -> int:
        return max((need.total for need in self.on_device()), default=0)

    @property
    def running(self) -> int:
        """How many training rollouts the cache holds at their full length."""
        counts = range(1, self.estimate.in_flight + 1)
        return bisect.bisect_right(counts, self.cache_tokens, key=self.estimate.footprint)

    @property
    def sizes_server(self) -> bool:
        """Whether the server is told its cache. One on GPUs of its own can measure what is free, and is left to."""
        config, target = self.estimate.config, self.estimate.target
        if self.server_cache is None or target.device != "cuda":
            return False
        shares_known_gpu = config.is_colocated and target.memory is not None
        return config.engine.cache_gb is not None or (shares_known_gpu and ServerEstimate(self.estimate).share is None)

    @property
    def spare_while_learning(self) -> float:
        """The bytes that the built-in engine may keep while the learner works."""
        memory = self.estimate.target.memory
        if memory is None or self.estimate.config.batches.sample_only:
            return math.inf
        return (1 - _ERROR) * memory - self.learning().total

    @property
    def untrimmed_bytes(self) -> int:
        """How large the process may stay between phases on a CPU. Even if the next reuses none of that, it fits."""
        if not self._shares_with_driver or self.estimate.target.memory is None:
            return 0
        passing = self.peak - sum(self._need("", self.estimate.resident()).items.values())
        return min(self.estimate.target.memory - passing, int(_MOST_UNTRIMMED * self.peak))

    def applied(self) -> Config:
        """Return the config with the plan's choices in place of what it left unset."""
        config = self.estimate.config
        learner = {"micro_batch_tokens": self.micro_batch_tokens, "recompute": self.recompute}
        updates: dict[str, object] = {"learner": config.learner.model_copy(update=learner)}
        if self.estimate.sizes_cache and config.engine.cache_gb is None:
            cache_gb = (self.cache_tokens + 0.5) * self.estimate.token_bytes / 1e9
            updates["engine"] = config.engine.model_copy(update={"cache_gb": cache_gb})
        return config.model_copy(update=updates)

    def on_device(self) -> list[Need]:
        """Return a need for each phase. Learning and sampling take turns, or have devices of their own."""
        config, needs = self.estimate.config, []
        if not config.batches.sample_only:
            needs.append(self.learning())
        if self.server_cache is not None:
            needs.append(self.serving(self.server_cache))
        elif config.has_engine and not config.engine.is_external:
            needs.append(self.sampling(min(self.cache_tokens, self.estimate.useful_cache)))
        return needs

    def on_host(self) -> list[Need]:
        """Return what lies in the CPU's memory beside a device or a cluster."""
        estimate, cluster, needs = self.estimate, self.estimate.config.cluster, []
        if cluster.offloads:
            optimizer = 16 * estimate.model.trained // cluster.sizes.ranks
            needs.append(Need("CPU memory for each learner", {"optimizer": optimizer}))
        if self._has_sleeping_server:
            needs.append(
                Need("CPU memory for each GPU of a sleeping server", {"weights": ServerEstimate(estimate).weights})
            )
        if not self._shares_with_driver:
            driver = {"rollouts": estimate.rollouts(), "runtime": RUNTIME_BYTES["cpu"]}
            driver |= estimate.image_caches() if cluster.learners is None else {}
            needs.append(Need("CPU memory for the driver", driver, available_bytes()))
        return needs

    def learning(self) -> Need:
        estimate = self.estimate
        items = estimate.resident() | estimate.learning(self.micro_batch_tokens, recompute=self.recompute)
        items |= {"the sleeping server": GRAPH_BYTES} if self._has_sleeping_server else {}
        on_one = estimate.config.cluster.learners is None
        return self._need(f"{self._memory} while learning" if on_one else f"each {self._unit} of the learner", items)

    def sampling(self, cache_tokens: int) -> Need:
        estimate = self.estimate
        builtin = estimate.sampling(cache_tokens, merges=self.merges)
        if estimate.is_embedded:
            return self._need(f"{self._memory} while sampling", estimate.resident() | builtin)
        weights = {"the engine's weights": estimate.model.weights * estimate.target.itemsize}
        return self._of_engine(weights | builtin)

    def serving(self, cache: CacheSize) -> Need:
        return self._of_engine(ServerEstimate(self.estimate).sampling(cache))

    def _of_engine(self, items: Items) -> Need:
        """Return the need of an engine in a process of its own.

        A colocated learner keeps its optimizer's state, which does not exist yet when the engine starts.
        """
        shared = self.estimate.resident() if self.estimate.config.is_colocated else {}
        return self._need(f"each {self._unit} of an engine", shared | items)

    def _need(self, what: str, items: Items) -> Need:
        rollouts = {"rollouts": self.estimate.rollouts()} if self._shares_with_driver else {}
        images = self.estimate.image_caches() if self.estimate.target.device == "cpu" else {}
        return Need(what, self.estimate.with_runtime(items | rollouts | images), self.estimate.target.memory)

    @property
    def _has_sleeping_server(self) -> bool:
        config = self.estimate.config
        return config.engine.is_server and config.is_colocated and self.estimate.target.device == "cuda"

    @property
    def _shares_with_driver(self) -> bool:
        return self.estimate.target.device == "cpu" and self.estimate.is_embedded

    @property
    def _memory(self) -> str:
        return "GPU memory" if self.estimate.target.device == "cuda" else "memory"

    @property
    def _unit(self) -> str:
        return "GPU" if self.estimate.target.device == "cuda" else "process"


def plan_memory(config: Config, workload: Workload, target: Target, size_of: Measure = measure) -> MemoryPlan:
    """Return the fastest plan that fits. What the config sets is kept."""
    learns, teacher = not config.batches.sample_only, None
    if learns and config.algorithm.teacher is not None:
        teacher = size_of(config.model.without_adapter(config.algorithm.teacher), LoraConfig())
    model = size_of(config.model, config.lora if learns else LoraConfig())
    estimate = Estimate(config, workload, target, model, teacher)
    plans = [MemoryPlan(estimate, *choice, estimate.useful_cache) for choice in _learner_choices(estimate)]
    plan = next((each for each in plans if each.learning().fits), plans[-1])
    if config.engine.is_server and not config.engine.is_external and config.has_engine:
        if config.engine.ep > 1 and not (model.experts or model.routes):
            raise InputError(f"engine.ep is {config.engine.ep}, but {config.model.name} has no experts.")
        servers = [ServerEstimate(estimate, tokens) for tokens in PREFILL_CHOICES]
        served = [replace(plan, server_cache=_server_cache(plan, server)) for server in servers]
        return next((each for each in served if _is_ample(each)), served[-1])
    if target.memory is None:
        return replace(plan, merges=True)
    apart, merged = (_with_cache(replace(plan, merges=each), target.memory) for each in (False, True))
    # Merging about halves the launches of a decode step, which is not worth more than half of the batch.
    return merged if merged.fits and 2 * merged.running >= apart.running else apart


def _learner_choices(estimate: Estimate) -> list[tuple[int, Recompute]]:
    """List micro-batch sizes with or without recomputation, fastest first.

    Recomputation costs a third more time, which a micro-batch does only when it is very small, and partial
    recomputation costs less than halving one. The sizes are few, so that a little more or less free memory seldom
    changes the layout, and with it the last bits of a rerun.
    """
    learner = estimate.config.learner
    usual = learner.tokens_on(estimate.target.device)
    # Each micro-batch reads a shared prefix again. With short prompts, a CPU gains nothing by larger ones.
    doubles = estimate.target.device == "cpu" and estimate.prompt_tokens > usual // 4
    light: list[Recompute] = [False, "partly"] if estimate.can_recompute_partly else [False]
    whole: list[Recompute] = [True]
    if learner.recompute is not None:
        light, whole = ([], whole) if learner.recompute is True else ([learner.recompute], [])
    if learner.micro_batch_tokens:
        return [(usual, each) for each in light + whole]
    sizes = [2 * usual] * doubles + [usual >> halved for halved in range(5)]
    return [*product(sizes[:-2], light), *product(sizes, whole)]


def _is_ample(plan: MemoryPlan) -> bool:
    """Whether the server's cache fits, and holds every rollout at its full length."""
    cache = plan.server_cache
    assert cache is not None
    return plan.serving(cache).fits and cache.nbytes + _CACHE_STEP > ServerEstimate(plan.estimate).useful_bytes


def _server_cache(plan: MemoryPlan, server: ServerEstimate) -> CacheSize:
    """Size a server's cache.

    Beside a learner it gets all the room that is left, less a margin. Elsewhere the plan shows what it can use.
    """
    config, target = plan.estimate.config, plan.estimate.target
    if config.engine.cache_gb is not None:
        return server.cache_of(int(config.engine.cache_gb * 1e9))
    if (memory := target.memory) is None:
        return server.cache_of(server.useful_bytes)
    if server.share is not None and target.device == "cuda":
        return server.cache_of_share(server.share, memory)
    most = memory if config.is_colocated and target.device == "cuda" else server.useful_bytes
    sizes = range(server.least_bytes, max(most, server.least_bytes) + 1, _CACHE_STEP)
    count = bisect.bisect_right(
        sizes, (1 - _ERROR) * memory, key=lambda each: plan.serving(server.cache_of(each)).total
    )
    return server.cache_of(sizes[max(0, count - 1)])


def _with_cache(plan: MemoryPlan, memory: int) -> MemoryPlan:
    return replace(plan, cache_tokens=_cache_tokens(plan, memory))


def _cache_tokens(plan: MemoryPlan, memory: int) -> int:
    """Give the cache all the room that is left, which conversations between their turns can use too."""
    estimate, config = plan.estimate, plan.estimate.config
    if config.engine.cache_gb is not None:
        return int(config.engine.cache_gb * 1e9 // estimate.token_bytes)
    sizes = range(1, memory // estimate.token_bytes)
    tokens = bisect.bisect_right(sizes, memory, key=lambda each: plan.sampling(each).total)
    if estimate.target.device == "cpu" and config.model.memory_gb is None:
        tokens = int(_CPU_CACHE_SHARE * tokens)
    return max(tokens, estimate.least_cache)
