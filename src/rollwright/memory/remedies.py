"""Find the changes that would make a run fit, by planning each of them."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pydantic import ValidationError

from rollwright.config import Config
from rollwright.core.errors import InputError
from rollwright.learner.parallel.sharding import check_parallelism
from rollwright.memory.estimate import Estimate
from rollwright.memory.plan import Measure, MemoryPlan, plan_memory
from rollwright.models.config import LoraConfig, ModelConfig
from rollwright.models.size import ModelSize, measure

Settings = Mapping[str, object]
"""By their dotted names. None stands for leaving a setting out."""

_FEWEST_TOKENS = 128
_LORA: Settings = {"lora.rank": 16}
_4_BITS: Settings = {"model.quantize": "nf4"}
_PLANNED = ("learner.micro_batch_tokens", "learner.recompute", "engine.cache_gb")


@dataclass(frozen=True)
class Remedy:
    settings: Settings
    plan: MemoryPlan


def remedies(plan: MemoryPlan) -> list[Remedy]:
    """Return the changes that fit, the smallest first, and none that holds an earlier one."""
    config, found, size_of = plan.estimate.config, list[Remedy](), _remembering()
    unset = {key: None for key in _PLANNED if functools.reduce(getattr, key.split("."), config) is not None}
    for degrees in _changes(plan.estimate):
        for change in degrees:
            settings = {**unset, **change}
            if any(each.settings.items() <= settings.items() for each in found):
                break
            if changed := _fitting_plan(plan.estimate, settings, size_of):
                found.append(Remedy(settings, changed))
                break
    return found


def _changes(estimate: Estimate) -> Iterator[Sequence[Settings]]:
    """Yield each kind of change, as its degrees from the least to the most."""
    config = estimate.config
    learns = not config.batches.sample_only
    lora = _LORA if learns and config.lora.rank is None else {}
    methods: list[Settings] = [{}, lora, {**lora, **_4_BITS}]
    keeps_half = max(_FEWEST_TOKENS, estimate.workload.median_prompt_tokens)
    limits = {
        "rollout.max_new_tokens": _halvings(estimate.response_tokens(), _FEWEST_TOKENS),
        "eval.max_new_tokens": _halvings(config.eval.max_new_tokens or 1, _FEWEST_TOKENS),
        "data.max_prompt_tokens": _halvings(estimate.prompt_tokens, keeps_half),
    }
    if estimate.target.device == "cpu":  # the rollouts themselves lie in the same memory
        limits["rollout.prompts_per_step"] = _halvings(config.rollout.prompts_per_step, 1)

    for method in methods:
        yield [method]
    for method in methods:
        for key, values in limits.items():
            yield [{**method, key: value} for value in values]
    if learns and estimate.target.device == "cuda":
        counts = [config.cluster.sizes.ranks << doubled for doubled in range(7)]
        for method in ({}, lora):
            for placement in ({}, {"cluster.colocate": False}):
                yield [{**method, **placement, "cluster.learners": count} for count in counts]


def _halvings(size: int, smallest: int) -> list[int]:
    """List the powers of two below `size`, from the largest down to `smallest`."""
    return [1 << power for power in reversed(range((size - 1).bit_length())) if 1 << power >= smallest]


def _fitting_plan(estimate: Estimate, settings: Settings, size_of: Measure) -> MemoryPlan | None:
    """Return the plan under these settings, unless it does not fit or the run would refuse them."""
    try:
        config = _changed(estimate.config, settings)
        plan = plan_memory(config, estimate.workload, estimate.target, size_of)
        if plan.fits and "cluster.learners" in settings:
            check_parallelism(config.model, config.lora, config.cluster.sizes)
    except (InputError, ValidationError):
        return None
    return plan if plan.fits else None


def _changed(config: Config, settings: Settings) -> Config:
    if "model.quantize" in settings and config.lora.rank is None:  # as reading a config would
        settings = {**_LORA, **settings}
    sections = dict(config)
    for key, value in settings.items():
        section, name = key.split(".")
        sections[section] = sections[section].model_copy(update={name: value})
    return Config.model_validate(sections)


def _remembering() -> Measure:
    """Return `measure` with a cache, since a large model's skeleton takes seconds and few changes alter it."""
    sizes: dict[tuple[object, ...], ModelSize] = {}

    def size_of(config: ModelConfig, lora: LoraConfig) -> ModelSize:
        if (key := (config.name, config.quantize, lora.rank)) not in sizes:
            sizes[key] = measure(config, lora)
        return sizes[key]

    return size_of
