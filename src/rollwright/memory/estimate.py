"""Count the bytes that a run holds in each phase, if every response runs to its limit."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from rollwright.chat.chat import Chat
from rollwright.config import Config
from rollwright.core.errors import InputError
from rollwright.core.prompts import Prompt
from rollwright.data.prompts import PromptSet
from rollwright.engines.builtin.cache import BLOCK_SIZE, STATES_SHARE, blocks_for, stored_itemsize
from rollwright.engines.builtin.scheduler import CACHED_PER_TOKEN, PREFILL_TOKENS
from rollwright.inputs.reading import Inputs
from rollwright.inputs.sources import evaluated_rollouts
from rollwright.memory.target import RUNTIME_BYTES, Target
from rollwright.models.config import Recompute
from rollwright.models.logprobs import CHUNK_BYTES, KEPT_CHUNKS
from rollwright.models.size import ModelSize

FRAGMENTATION = {"cpu": 0.0, "cuda": 0.04}
"""An allowance for the gaps between tensors in the allocator's blocks, as a share of the tensors."""
_HEAP_HOLES = 0.3
"""What a CPU's heap takes beyond the activations, as a share of them, where it is not trimmed between layers."""
_PROMPTS_MEASURED = 8

# Measured as the growth of the driver's peak resident memory over one step, with up to 32,000 rollouts.
_BYTES_PER_ROLLOUT = 10_000
"""A rollout holds its task, request and spans, and then its reward and its example."""
_BYTES_PER_PROMPT_TOKEN = 14
"""Each rollout's segment has its own id, mask, logprob and version for every token."""
_BYTES_PER_RESPONSE_TOKEN = 40
"""A response's token has those, its text, and what the learner and the rollout log make of it."""

Items = dict[str, int]
"""The bytes that each part takes, by its name."""


@dataclass(frozen=True)
class Workload:
    """What the data adds to the config."""

    prompt_tokens: int
    """Of the longest prompt."""
    evaluated: int = 0
    """The rollouts of one evaluation, which are all kept until it ends."""
    context: int | None = None
    """The most tokens that the model can read, which may cut a response shorter than its limit."""
    median_prompt_tokens: int = 0
    has_images: bool = False

    @classmethod
    def of_run(cls, inputs: Inputs) -> Self:
        return cls.of(inputs.config, inputs.chat, inputs.train, inputs.held_out, inputs.count_tokens)

    @classmethod
    def of(
        cls,
        config: Config,
        chat: Chat,
        train: Sequence[PromptSet],
        held_out: Sequence[PromptSet],
        count_tokens: Callable[[Prompt], int] | None = None,
    ) -> Self:
        """Measure the data. Only a few prompts of each set are tokenized, picked by their size in characters."""

        def count(prompt: Prompt) -> int:
            try:
                return count_tokens(prompt) if count_tokens else len(chat.read(prompt).ids)
            except InputError:  # such a row is skipped when it is drawn
                return 0

        longest = median = 1
        for prompts in (*train, *held_out):
            middle, *largest = map(count, middle_and_largest(prompts))
            median, longest = max(median, middle), max(longest, middle, *largest)
        has_images = any(each.has_images for each in (*train, *held_out))
        evaluated = evaluated_rollouts(config.eval, held_out) if config.has_engine else 0
        return cls(longest, evaluated, chat.context, median, has_images)


@dataclass(frozen=True)
class Estimate:
    """The bytes that each part of a run takes on one device, for any micro-batch and any size of cache."""

    config: Config
    workload: Workload
    target: Target
    model: ModelSize
    teacher: ModelSize | None = None

    @property
    def is_embedded(self) -> bool:
        """Whether the built-in engine runs in the learner's process."""
        return self.config.cluster.learners is None and self.config.engine.kind == "builtin"

    @property
    def sizes_cache(self) -> bool:
        """Whether the plan sets the engine's cache: that of a built-in one, on a device whose memory is known."""
        return self.config.engine.kind == "builtin" and self.target.memory is not None and self.config.has_engine

    @property
    def prompt_tokens(self) -> int:
        limits = self.workload.prompt_tokens, self.config.data.max_prompt_tokens, self.workload.context
        return min(each for each in limits if each is not None)

    def response_tokens(self, limit: int | None = None) -> int:
        return min(limit or self.config.rollout.max_new_tokens, self.workload.context or 1 << 62)

    @property
    def longest_tokens(self) -> int:
        """The most tokens in a prompt and its response, in training or in an evaluation."""
        response = max(self.response_tokens(), self._evaluated_tokens if self.workload.evaluated else 0)
        return min(self.prompt_tokens + response, self.workload.context or 1 << 62)

    def pass_bytes(self, tokens: int) -> int:
        """Count the working tensors of a pass that keeps nothing for a gradient."""
        model = self.model
        return tokens * (max(layer.products for layer in model.layers) + 4 * model.width) * self.target.itemsize

    def with_runtime(self, items: Items) -> Items:
        gaps = int(FRAGMENTATION[self.target.device] * sum(items.values()))
        processes = 2 if self.config.is_colocated and not self.is_embedded else 1
        return items | {"runtime": processes * RUNTIME_BYTES[self.target.device] + gaps}

    # What stays for the whole run

    def resident(self) -> Items:
        """Count what one rank of the learner keeps, with the built-in engine's weights if it shares the process."""
        config, model, itemsize = self.config, self.model, self.target.itemsize
        if config.batches.sample_only:
            return {"weights": model.weight_bytes(itemsize)}
        ranks, is_adapted = config.cluster.sizes.ranks, model.adapter > 0
        trained_bytes = 4 * model.adapter if is_adapted else model.trained * itemsize
        items = {"weights": model.weight_bytes(itemsize)}
        if not config.cluster.offloads:  # two moments, and a master unless the weight is its own
            is_own_master = ranks == 1 and (itemsize == 4 or is_adapted)
            items["optimizer"] = model.trained * (8 if is_own_master else 12)
        if config.algorithm.kl_coef and (config.model.adapter or not is_adapted):
            items["reference"] = trained_bytes if ranks == 1 else items["weights"]
        if self.teacher is not None:
            items["teacher"] = self.teacher.weight_bytes(itemsize)
        if self.is_embedded and config.rollout.sync_interval > 1:
            items["the engine's copy"] = trained_bytes
        return {name: size // ranks for name, size in items.items()}

    @property
    def image_cache_bytes(self) -> int:
        """The size of one model's image cache, in the host's memory."""
        model, memory = self.config.model, self.target.memory
        if model.image_cache_gb is None and self.target.device == "cpu" and memory is not None:
            return min(model.image_cache_bytes, memory // 20)
        return model.image_cache_bytes

    def image_caches(self) -> Items:
        models = (not self.config.model.train_vision_tower) + (self.teacher is not None)
        return {"image cache": models * self.image_cache_bytes} if self.workload.has_images and models else {}

    def rollouts(self) -> int:
        """Count what the driver holds. Where generation overlaps learning, a batch is held while the next is made."""
        config, rollout = self.config, self.config.rollout
        groups = rollout.groups_in_flight + rollout.prompts_per_step * config.overlaps
        routes = self.model.routes * config.model.routing_replay
        if config.cluster.learners is not None:
            routes = 8 * bool(routes)  # they lie in Ray's store, and the driver has a digest of each token's

        def rollout_bytes(response_tokens: int, routes: int) -> int:
            prompt = self.prompt_tokens * (_BYTES_PER_PROMPT_TOKEN + routes)
            return _BYTES_PER_ROLLOUT + prompt + response_tokens * (_BYTES_PER_RESPONSE_TOKEN + routes)

        training = groups * rollout.samples_per_prompt * rollout_bytes(self.response_tokens(), routes)
        return training + self.workload.evaluated * rollout_bytes(self._evaluated_tokens, 0)

    # Learning

    def learning(self, micro_batch_tokens: int, *, recompute: Recompute) -> Items:
        """Count what one rank needs only during an update."""
        config, model, itemsize, sizes = self.config, self.model, self.target.itemsize, self.config.cluster.sizes
        rollout, response = config.rollout, 0 if config.is_supervised else self.response_tokens()
        batch = rollout.prompts_per_step * (self.prompt_tokens + rollout.samples_per_prompt * response)
        longest = min(self.prompt_tokens + response, self.workload.context or 1 << 62) // sizes.cp
        tokens = min(batch, max(micro_batch_tokens, longest))
        gradient = 0 if config.cluster.offloads else 4
        if sizes.ranks > 1:  # each pass makes one in the compute type first
            gradient += itemsize
        items = {"gradients": model.trained * gradient // sizes.ranks}
        if gathered := self.gathered_weights():  # those that train have a gradient, and that again as it is summed
            items["gathered weights"] = gathered * (itemsize if model.adapter else 2 * itemsize + 4)
        return items | {"activations": self._activations(tokens, recompute)}

    def gathered_weights(self) -> int:
        """Count the weights that a rank of a sharded learner holds whole in a pass: the outer ones and two layers."""
        model, sizes = self.model, self.config.cluster.sizes
        gathered = model.outer + 2 * (model.weights - model.outer) // len(model.layers)
        return gathered // sizes.tp if sizes.ranks > sizes.tp else 0

    @property
    def can_recompute_partly(self) -> bool:
        keeps_products = self._has_cpu_kernels and (self.target.itemsize == 4 or not self.model.adapter)
        return keeps_products and all(layer.is_dense for layer in self.model.layers)

    @property
    def _has_cpu_kernels(self) -> bool:
        is_plain = self.config.cluster.sizes.ranks == 1 and not self.config.model.compile
        return self.target.device == "cpu" and self.target.dtype != "float16" and is_plain

    def _activations(self, tokens: int, recompute: Recompute) -> int:
        """Count the peak bytes of a micro-batch's activations.

        The peak is at the output head, or else in the backward pass of the last layer, when the logits are gone.
        """
        model, itemsize, device = self.model, self.target.itemsize, self.target.device
        saved, hidden = [layer.saved_bytes(itemsize) for layer in model.layers], model.width * itemsize
        working = max(layer.products for layer in model.layers) * itemsize
        if recompute is True:
            kept, working = len(saved) * hidden, working + max(saved)
        elif recompute == "partly" and self.can_recompute_partly:
            kept, working = sum(layer.products * itemsize + 2 * hidden for layer in model.layers), working + max(saved)
        else:
            kept = int(sum(saved) * (1 + _HEAP_HOLES if device == "cpu" else 1))
        # Autograd holds a 16-bit head's gradient until the pass ends, and makes one more for each chunk of logits.
        head = model.vocabulary * hidden if itemsize < 4 and not (model.adapter or self._has_cpu_kernels) else 0
        logits = tokens * model.vocabulary * 4
        chunks = min(logits, KEPT_CHUNKS[device] * CHUNK_BYTES[device]) + min(logits, CHUNK_BYTES[device])
        return tokens * kept + head + max(chunks + head + tokens * 5 * hidden, tokens * working)

    # Sampling

    def footprint(self, running: int, *, evaluating: bool = False) -> int:
        """Count the tokens of cache that so many rollouts take at their full length, with their recurrent states."""
        samples = self.config.eval.samples or 1 if evaluating else self.config.rollout.samples_per_prompt
        response = self._evaluated_tokens if evaluating else self.response_tokens()
        shared, rest = divmod(self.prompt_tokens, BLOCK_SIZE)
        own = max(2, blocks_for(rest + response))  # a rollout is admitted only with a block to spare
        tokens = BLOCK_SIZE * (1 + math.ceil(running / samples) * shared + running * own)
        state = math.ceil(4 * self.model.state / self.token_bytes)
        with_states = min(tokens / (1 - STATES_SHARE), tokens + self.config.engine.max_running * state)
        return math.ceil(max(with_states, running * state / STATES_SHARE))

    @property
    def in_flight(self) -> int:
        """The training rollouts that one engine would run at once if it had the room."""
        rollout = self.config.rollout
        groups = math.ceil(rollout.groups_in_flight / self.config.cluster.engines)
        return min(self.config.engine.max_running, groups * rollout.samples_per_prompt)

    @property
    def least_cache(self) -> int:
        """The tokens of cache that one rollout needs."""
        return max(self.footprint(1), self.footprint(min(1, self.workload.evaluated), evaluating=True))

    @property
    def useful_cache(self) -> int:
        """The tokens of cache beyond which no more rollouts would run at once."""
        evaluated = min(self.config.engine.max_running, self.workload.evaluated)
        return max(self.footprint(self.in_flight), self.footprint(evaluated, evaluating=True))

    @property
    def token_bytes(self) -> int:
        """The size of one token's keys and values in the built-in engine's cache."""
        return max(1, self.model.cached) * stored_itemsize(self.target.device, self.target.itemsize)

    def sampling(self, cache_tokens: int, *, merges: bool) -> Items:
        """Count what the built-in engine needs only while it generates. `merges` is whether it merges an adapter."""
        model, itemsize, on_cpu = self.model, self.target.itemsize, self.target.device == "cpu"
        running = min(self.config.engine.max_running, max(self.in_flight, self.workload.evaluated))
        longest = self.prompt_tokens + self.response_tokens()
        # A rollout's own tokens are prefilled too if it was interrupted or preempted.
        reads_again = self.config.rollout.partial or cache_tokens < self.useful_cache
        context = longest if reads_again else self.prompt_tokens
        held = min(running * context, cache_tokens)
        prefill = min(held, max(PREFILL_TOKENS, context * self.workload.has_images))
        found = min(held - prefill, CACHED_PER_TOKEN * PREFILL_TOKENS * reads_again + context - prefill)
        one_layer = max((each.keys * (each.key_dim + each.value_dim) for each in model.attention), default=0)
        reading = max(self.pass_bytes(prefill), 3 * found * one_layer * itemsize)
        logits = running * model.vocabulary * (itemsize + 12)
        # A CPU's attention takes scores, weights and indices for each head of each rollout's tokens.
        heads = max((each.queries * (20 + each.key_dim // 4) for each in model.attention), default=0)
        adapted = model.adapted if merges and self.is_embedded and not model.quantized else ()
        passes = reading, logits, running * longest * heads * on_cpu, 12 * max(adapted, default=0)
        packs_weights = on_cpu and self.config.model.dtype != "float16"
        return {
            "cache": cache_tokens * self.token_bytes,
            "packed weights": itemsize * (model.weights - model.quantized) * packs_weights,
            "merged weights": itemsize * sum(adapted) * (not packs_weights),
            "graphs": 0 if on_cpu else logits,
            "activations": max(passes),
        }

    @property
    def _evaluated_tokens(self) -> int:
        return max(self.response_tokens(each.max_new_tokens) for each in (self.config.eval, *self.config.eval.sets))


def middle_and_largest(prompts: PromptSet) -> list[Prompt]:
    """Return the prompt of median size in characters, and then the few largest."""
    order = np.argsort(-prompts.sizes, kind="stable")
    largest = order[: 1 if prompts.has_images else _PROMPTS_MEASURED]
    return [prompts[index] for index in (order[len(order) // 2], *largest)]
