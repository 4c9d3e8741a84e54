"""Put a memory plan into words, and find the changes that would make a run fit."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from rollwright.config import Config
from rollwright.memory.plan import Measure, MemoryPlan, plan_memory
from rollwright.models.config import LoraConfig, ModelConfig
from rollwright.models.size import ModelSize, measure

_FEWEST_TOKENS = 128
_LORA = {"lora.rank": 16}
_4_BITS = {"model.quantize": "nf4"}
_UNSET = ("learner.micro_batch_tokens", "learner.recompute", "engine.cache_gb")

Settings = Mapping[str, object]


@dataclass(frozen=True)
class Remedy:
    settings: Settings
    """By their dotted names. None stands for leaving a setting out."""
    plan: MemoryPlan

    def __str__(self) -> str:
        flags = [f"--{key.replace('_', '-')} {value}" for key, value in self.settings.items() if value is not None]
        unset = " or ".join(key for key, value in self.settings.items() if value is None)
        text = ", with ".join(filter(None, [" ".join(flags), unset and f"no {unset} set"]))
        if (cluster := self.plan.estimate.config.cluster).offloads:
            optimizer = size_text(self.plan.on_host()[0].total * cluster.sizes.ranks)
            text += f", on as many GPUs and with {optimizer} of CPU memory"
        return text


def size_text(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{max(1, count / 1e6):.0f} MB"


def describe(plan: MemoryPlan) -> str:
    """Return one line on what a plan that fits has chosen."""
    estimate, batches, choices = plan.estimate, plan.estimate.config.batches, []
    if not batches.sample_only:
        choices.append(f"micro-batches of {plan.micro_batch_tokens:,} tokens{', recomputed' * plan.recompute}")
    if estimate.sizes_cache:
        choices.append(f"a cache for {plan.running:,} of {estimate.in_flight:,} rollouts at once")
    room = "" if estimate.target.memory is None else f" of {size_text(estimate.target.memory)}"
    return f"up to {size_text(plan.peak)}{room}" + (f", with {' and '.join(choices)}" if choices else "")


def explain_misfit(plan: MemoryPlan) -> str:
    """Say why a run does not fit, and what would, the smallest change first."""
    estimate, model = plan.estimate, plan.estimate.config.model
    if needs := [need for need in plan.on_device() if not need.fits]:
        need = max(needs, key=lambda each: each.total)
        items = ", ".join(f"{name} {size_text(size)}" for name, size in need.items.items() if size > need.total // 100)
        room = f"{size_text(need.free or 0)} {'is free' if _is_uncapped(plan) else 'is allowed by model.memory_gb'}"
        lines = [f"The run needs at least {size_text(need.total)} of {need.what} ({items}), and {room}."]
    else:
        needed = size_text(estimate.cache_range[0] * estimate.token_bytes)
        lines = [f"One rollout needs a cache of {needed}, which is more than engine.cache_gb."]
    if found := remedies(plan):
        lines.append("Any one of these would fit, the smallest change first:")
        lines += [f"  {remedy}" for remedy in found]
    else:
        lines.append("No one change would make it fit. Choose a smaller model, or fewer rollouts in a step.")
    if estimate.target.device == "cpu" and model.memory_gb is None:
        lines.append("To go ahead all the same, with swap, set model.memory_gb above what is free.")
    return "\n".join(lines)


def remedies(plan: MemoryPlan) -> list[Remedy]:
    """Return the changes that fit, without any that holds a smaller one."""
    estimate, found = plan.estimate, list[Remedy]()
    size_of = _remembering()
    for options in _changes(plan):
        for settings in options:
            if any(each.settings.items() <= settings.items() for each in found):
                break
            config = _changed(estimate.config, settings)
            if (changed := plan_memory(config, estimate.workload, estimate.target, size_of)).fits:
                found.append(Remedy(settings, changed))
                break
    return found


def _changes(plan: MemoryPlan) -> Iterator[Sequence[Settings]]:
    """Yield each kind of change, as its degrees from the least to the most."""
    estimate, config = plan.estimate, plan.estimate.config
    learns, has_lora = not config.batches.sample_only, config.lora.rank is not None
    unset: Settings = {key: None for key in _UNSET if functools.reduce(getattr, key.split("."), config) is not None}
    lighter: list[Settings] = [_LORA] if learns and not has_lora else []
    if estimate.is_embedded and not config.model.quantize:
        lighter.append(dict(*lighter) | _4_BITS)
    answers = [{"rollout.max_new_tokens": each} for each in _halvings(estimate.response_tokens(), _FEWEST_TOKENS)]
    evaluated = [{"eval.max_new_tokens": each} for each in _halvings(config.eval.max_new_tokens or 1, _FEWEST_TOKENS)]
    keeps_half = max(_FEWEST_TOKENS, estimate.workload.median_prompt_tokens)
    prompts = [{"data.max_prompt_tokens": each} for each in _halvings(estimate.prompt_tokens, keeps_half)]
    groups = [{"rollout.prompts_per_step": each} for each in _halvings(config.rollout.prompts_per_step, 1)]

    yield [unset] * bool(unset)
    yield from ([{**unset, **each}] for each in lighter)
    for base in ({}, *lighter):
        for shorter in (answers, evaluated, prompts):
            yield [{**unset, **base, **each} for each in shorter]
    if estimate.target.device == "cpu":
        yield [{**unset, **each} for each in groups]
    elif learns and not config.model.quantize:
        yield [{**unset, "cluster.learners": config.cluster.sizes.ranks << doubled} for doubled in range(1, 7)]


def _halvings(size: int, smallest: int) -> list[int]:
    """List the powers of two below `size`, from the largest down to `smallest`."""
    return [1 << power for power in reversed(range((size - 1).bit_length())) if 1 << power >= smallest]


def _changed(config: Config, settings: Settings) -> Config:
    for key, value in settings.items():
        section, name = key.split(".")
        config = config.model_copy(update={section: getattr(config, section).model_copy(update={name: value})})
    return config


def _remembering() -> Measure:
    """Building a large model's skeleton takes seconds, and most changes leave it as it is."""
    sizes: dict[tuple[object, ...], ModelSize] = {}

    def size_of(config: ModelConfig, lora: LoraConfig) -> ModelSize:
        if (key := (config.name, config.quantize, lora.rank)) not in sizes:
            sizes[key] = measure(config, lora)
        return sizes[key]

    return size_of


def _is_uncapped(plan: MemoryPlan) -> bool:
    cap = plan.estimate.config.model.memory_gb
    return cap is None or (plan.estimate.target.memory or 0) < int(cap * 1e9)
