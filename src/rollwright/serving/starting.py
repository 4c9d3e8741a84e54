"""Start the built-in engine on a model, with the settings that the model was trained with."""

import logging
from collections.abc import Mapping
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path
from typing import Any

from rollwright.config import Config
from rollwright.config.reading import read_section
from rollwright.config.schema import sections
from rollwright.core.errors import InputError
from rollwright.data.columns import places_in
from rollwright.inputs.opening import UnopenedConfig, temporary_store
from rollwright.inputs.prompt_setup import with_recorded_setup
from rollwright.inputs.reading import read_chat
from rollwright.inputs.thinking import describe_thinking, set_default_length
from rollwright.rewards.scorer import RewardScorer
from rollwright.runs.terminal import Terminal
from rollwright.serving.assistant import Assistant

log = logging.getLogger(__name__)

KEYS = (
    *("model.adapter", "model.chat_template", "model.chat_template_kwargs", "model.response_template"),
    *("model.device", "model.dtype", "model.compile", "model.quantize", "model.memory_gb", "model.image_kwargs"),
    *("data.system_prompt", "data.template", "data.raw"),
    *("rollout.max_new_tokens", "rollout.temperature", "rollout.top_p", "rollout.top_k", "rollout.min_p"),
    *("rollout.stop", "rollout.stop_ids", "engine.cache_gb", "engine.max_running"),
)
"""The keys of the config that count here."""
_PLANNED_PROMPT_TOKENS = 1024
"""The memory plan makes sure of room for such a prompt. Longer ones are taken as far as the cache reaches."""


def open_model(settings: Mapping[str, Any], terminal: Terminal, cleanup: ExitStack) -> Config:
    """Return the settings, with the model's recorded ones for those that are not given, and greedy sampling."""
    settings = {"rollout.temperature": 0.0, **settings}
    given = Config.model_validate({name: read_section(kind, settings) for name, kind in sections().items()})
    config, source = UnopenedConfig(given).open(temporary_store(cleanup), learns=False)
    config, recorded = with_recorded_setup(config, {"settings": source.setup.get("settings", {})})
    if source.run is not None:  # its compute type on a CPU counts
        config = config.model_copy(update={"out": source.run.path})
    if recorded:
        terminal.say(f"set-up   {', '.join(recorded)} as in the model's training")
    for key in source.setup.get("by_source", ()):
        if key not in config.data.model_fields_set:
            log.warning("The model's training sources differ in data.%s, so none is used. Choose with the flag.", key)
    if source.setup.get("had_agent"):
        log.warning("The model was trained with an [agent], whose tools it has here only if a request brings them.")
    return config


async def start_assistant(config: Config, terminal: Terminal, cleanup: AsyncExitStack) -> Assistant:
    from rollwright.deployment import deploy_engines  # these import torch
    from rollwright.memory.estimate import Workload

    chat, system_prompt = read_chat(config), config.data.system_prompt
    if system_prompt and not chat.template.source:
        raise InputError("data.system_prompt needs a chat template, and the model has none. Set model.chat_template.")
    if system_prompt:
        terminal.say(f"system   {system_prompt!r:.200}")
    template = _usable(config.data.template, terminal)
    thinking = None if chat.raw else chat.template.thinking
    set_default_length(config, thinking, None)
    for line in describe_thinking(config, thinking):
        terminal.say(line)

    running, has_images = config.engine.max_running, chat.images is not None
    workload = Workload(_PLANNED_PROMPT_TOKENS, running, chat.context, has_images=has_images)
    deployed = await deploy_engines(config, chat, RewardScorer(config.reward), Path(), terminal, cleanup, workload)
    context = min(filter(None, (chat.context, deployed.plan.cache_tokens)))
    return Assistant(chat, deployed.engine.generate, deployed.sampling, context, system_prompt, template)


def _usable(template: str | None, terminal: Terminal) -> str | None:
    if not template:
        return None
    places = set(places_in(template))
    if places == {"prompt"}:
        terminal.say(f"template your message goes into {template!r:.200}")
        return template
    others = ", ".join("{{" + name + "}}" for name in sorted(places - {"prompt"}))
    why = f"needs a data row for {others}" if others else "has no {{prompt}}"
    log.warning("data.template %s, so your message goes in without it. It is %.200r.", why, template)
    return None
