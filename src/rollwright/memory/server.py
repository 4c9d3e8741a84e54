"""Count what a server holds on each of its GPUs, and size its cache to the room that the learner leaves."""

import math
from dataclasses import dataclass

from rollwright.engines.backends import SERVERS
from rollwright.engines.config import CacheSize, EngineConfig
from rollwright.engines.servers.backend import ServerBackend
from rollwright.memory.estimate import Estimate, Items
from rollwright.models.weights import BUCKET_BYTES

GRAPH_BYTES = 1_000_000_000
"""An allowance for its CUDA graphs and its buffers for collectives, which may stay while it sleeps."""
_STATES_SHARE = 0.5
"""Recurrent states take at most so much of a cache."""
_SPARE_TOKENS = 1024
"""Servers keep some blocks back, and round each request up to whole ones."""
PREFILL_CHOICES = (8192, 2048)
"""The tokens of a prefill pass, in the order that is tried. A shorter pass leaves more room for the cache."""


@dataclass(frozen=True)
class ServerEstimate:
    """What a server holds. Bytes are for one GPU, and requests and tokens for one data-parallel rank."""

    estimate: Estimate
    prefill_tokens: int = PREFILL_CHOICES[0]

    @property
    def backend(self) -> type[ServerBackend]:
        return SERVERS[self._config.name]

    @property
    def weights(self) -> int:
        """The bytes of the weights on one GPU. Only the routed experts are split over data-parallel ranks."""
        model, config = self.estimate.model, self._config
        held = model.experts // config.server_gpus + (model.weights - model.experts) // config.tp
        itemsize = self.estimate.target.itemsize
        wider_head = ((self.backend.head_itemsize or itemsize) - itemsize) * model.vocabulary * model.width
        return held * itemsize + wider_head // config.tp

    @property
    def share(self) -> float | None:
        """The share of the GPU that engine.options gives it."""
        share = self._config.flags.get(self.backend.share_option)
        return float(share) if isinstance(share, int | float) else None

    @property
    def least_bytes(self) -> int:
        """The cache that one rollout needs."""
        return self._bytes_for(1, self.backend.states_per_request[-1])

    @property
    def useful_bytes(self) -> int:
        """The cache beyond which no more rollouts would run at once."""
        return self._bytes_for(self._in_flight, self.backend.states_per_request[0])

    def cache_of(self, nbytes: int) -> CacheSize:
        """Divide a cache between states and tokens. A server preempts requests when it runs out of the latter."""
        running, states = math.ceil(self._config.max_running / self._config.dp), 0
        if self._state_bytes:
            for_states = max(_STATES_SHARE * nbytes, nbytes - self._tokens_for(self._in_flight) * self._token_bytes)
            for slots in self.backend.states_per_request:  # a prefix cache is not worth more than half of the batch
                running = max(1, min(self._in_flight, int(for_states / (slots * self._state_bytes))))
                states = running * slots
                if 2 * running >= self._in_flight:
                    break
        tokens = max(_SPARE_TOKENS, (nbytes - states * self._state_bytes) // self._token_bytes)
        return CacheSize(nbytes, tokens, states, running, self.prefill_tokens)

    def cache_of_share(self, share: float, memory: int) -> CacheSize:
        """Return the cache that the server would take by itself, given this share of the GPU.

        When the server starts, the learner has no gradients and no moments yet.
        """
        estimate = self.estimate
        held = estimate.resident()["weights"] if estimate.config.is_colocated else 0
        working = self.working(self.cache_of(self.useful_bytes))
        return self.cache_of(
            max(0, int(self.backend.cache_of_share(share, memory, memory - held, self.weights, working)))
        )

    def working(self, cache: CacheSize) -> int:
        model, estimate = self.estimate.model, self.estimate
        activations = estimate.pass_bytes(cache.prefill_tokens)
        if estimate.target.device == "cpu":
            return activations
        own = self.backend.working_bytes(self._config, cache, model.vocabulary, activations)
        return GRAPH_BYTES + self.backend.spare_states * self._state_bytes + own

    def sampling(self, cache: CacheSize) -> Items:
        items = {"the server's weights": self.weights, "cache": cache.nbytes, "its working memory": self.working(cache)}
        if self.estimate.config.is_colocated:
            items["probes and transfers"] = max(self._probe(), self._transfer())
        return items

    def _probe(self) -> int:
        """Count the bytes that the learner takes to score a prompt while the server is awake."""
        estimate = self.estimate
        return estimate.gathered_weights() * estimate.target.itemsize + estimate.pass_bytes(estimate.prompt_tokens)

    def _transfer(self) -> int:
        """Count the bytes of one bucket of weights on its way to the server.

        A bucket ends with a whole layer. The server copies it, and the learner gathers, converts or merges it.
        """
        model, itemsize = self.estimate.model, self.estimate.target.itemsize
        bucket = min(model.weights * itemsize, BUCKET_BYTES + model.largest_part * itemsize)
        return bucket * (3 if self.estimate.config.cluster.sizes.ranks > 1 else 2 if model.adapter else 1)

    @property
    def _config(self) -> EngineConfig:
        return self.estimate.config.engine

    @property
    def _in_flight(self) -> int:
        estimate = self.estimate
        evaluated = min(self._config.max_running, estimate.workload.evaluated // estimate.config.cluster.engines)
        return math.ceil(max(estimate.in_flight, evaluated) / self._config.dp)

    @property
    def _token_bytes(self) -> int:
        """The cache of one token. Tensor parallelism splits the key heads, as long as there are enough."""
        heads = self.estimate.model.attention
        numbers = sum(math.ceil(each.keys / self._config.tp) * (each.key_dim + each.value_dim) for each in heads)
        return max(1, numbers) * self.estimate.target.itemsize

    @property
    def _state_bytes(self) -> int:
        return 4 * self.estimate.model.state // self._config.tp

    def _tokens_for(self, running: int) -> int:
        return running * self.estimate.longest_tokens + _SPARE_TOKENS

    def _bytes_for(self, running: int, slots: int) -> int:
        return running * slots * self._state_bytes + self._tokens_for(running) * self._token_bytes
