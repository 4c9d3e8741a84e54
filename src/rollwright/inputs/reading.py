"""Read and check all that the user brought, short of the model's weights."""

import gc
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollwright.agents.config import AgentConfig
from rollwright.agents.programs import Program, load_program
from rollwright.agents.session import UNKNOWN_FORMAT
from rollwright.algorithms.batch import BatchMaker
from rollwright.config import Config
from rollwright.config.identity import identity, stored_form
from rollwright.core.errors import InputError
from rollwright.core.redaction import secret_names
from rollwright.core.types import Prompt
from rollwright.data.equality import row_keys
from rollwright.data.holdout import rows_fingerprint
from rollwright.data.order import PromptOrder
from rollwright.data.prompts import PromptSet
from rollwright.engines.plugin import load_engine
from rollwright.inputs.replay import ReplaySource
from rollwright.inputs.row_check import RowCheck
from rollwright.inputs.sources import MEASURED_AT_START, HeldOut, LengthLimit, SourceLoader, evaluated_rollouts
from rollwright.inputs.splitting import Splitter
from rollwright.rewards.scorer import RewardScorer
from rollwright.rollout.filters import Filter, load_filter
from rollwright.runs.callbacks import Callbacks
from rollwright.runs.folder import RunFolder
from rollwright.runs.terminal import counted
from rollwright.runtime.event_loop import run_blocking
from rollwright.runtime.fingerprints import fingerprints
from rollwright.runtime.plugins import code_fingerprint

if TYPE_CHECKING:
    from rollwright.chat.chat import Chat

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    config: Config
    train: list[PromptSet]
    held_out: list[HeldOut]
    scorer: RewardScorer
    program: Program | None
    callbacks: Callbacks
    filter: Filter
    make_batch: BatchMaker
    chat: "Chat"
    identity: dict[str, object]
    own_functions: Mapping[str, Sequence[Any]]
    """The user's code that shapes the run, by its kind."""
    split: dict[str, Any]
    """What the run stores in order to keep its holdout."""
    row_check: RowCheck
    replay: ReplaySource | None

    @property
    def follows_sampler(self) -> bool:
        """Whether the learner's weights are those that sampled its batches, as they always are but in a replay."""
        return self.replay is None or self.replay.has_same_weights(self.identity, self.config.steps)

    def mismatch_limit(self, *, float32: bool) -> float:
        return self.config.guard.limit(float32=float32) if self.follows_sampler else math.inf

    @property
    def steps(self) -> int:
        return self.config.total_steps(sum(map(len, self.train)))

    @property
    def has_images(self) -> bool:
        return any(each.has_images for each in (*self.train, *(each.prompts for each in self.held_out)))

    def order(self) -> PromptOrder:
        data = self.config.data
        weights = [source.weight for source in data.sources if source.weight is not None]
        return PromptOrder(
            self.train, self.config.seed, shuffle=data.shuffle, weights=weights, skip_reason=self._skip_reason
        )

    def first_prompts(self) -> list[Prompt]:
        """Return the first prompt of each training source that training would not skip."""
        firsts = []
        for source in self.train:
            first = next((prompt for prompt in source if self._skip_reason(prompt) is None), None)
            if first is None:
                raise InputError(f"No prompt of {source.name} can be trained on. {self._skip_reason(source[0])}")
            firsts.append(first)
        return firsts

    def _skip_reason(self, prompt: Prompt) -> str | None:
        limit = LengthLimit(self.chat, self.config.data.max_prompt_tokens)
        return self.row_check.skip_reason(prompt) or limit.skip_reason(prompt)

    def describe(self) -> Iterator[str]:
        if self.replay is not None:
            yield f"batches  from {self.replay.folder.path}, with the groups and rewards that they hold, and no engine"
            unguarded = "" if self.follows_sampler else "; other weights sampled them, so the mismatch guard is off"
            yield f"plan     {counted(self.steps, 'step')} of {self.config.algorithm.preset}{unguarded}"
            return
        for each in self.train:
            yield f"data     {each.describe()}"
            yield from (f"         {line}" for line in self.chat.describe(each[0]))
        for held in self.held_out:
            yield f"held out {held.prompts.describe()}"
        for line in self.scorer.describe():
            yield f"reward   {line}"
        for line in self.scorer.describe_accuracy():
            yield f"accuracy {line}"
        if secrets := list(secret_names(stored_form(self.config))):
            yield f"secrets  in {', '.join(secrets)}: never written or shown, and free to change on a resume"
        if self.program is not None:
            yield f"agent    {self.program.description}, for up to {counted(self.config.agent.max_turns, 'turn')}"
        rollout, updates = self.config.rollout, self.config.optim.updates_per_step
        yield (
            f"plan     {counted(self.steps, 'step')} of {self.config.algorithm.preset}, each of "
            f"{counted(rollout.prompts_per_step, 'prompt')} x {counted(rollout.samples_per_prompt, 'sample')} = "
            f"{counted(rollout.prompts_per_step * rollout.samples_per_prompt, 'rollout')} of up to "
            f"{counted(rollout.max_new_tokens, 'token')} and {counted(updates, 'update')}"
        )
        if self.config.batches.sample_only:
            yield "batches  only sampled and saved, with no learner"
        if rollout.oversample:
            yield (
                f"         {rollout.groups_in_flight} groups in flight, up to {rollout.staleness_limit} versions "
                f"stale; an interrupted rollout {'goes on' if rollout.partial or self.program else 'starts again'}"
            )


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Imports and rows make millions of objects and no cycles, and searching them costs seconds of the start."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def read_inputs(config: Config, *, fresh: bool = False) -> Inputs:
    """The quickest checks come first. A run that `out` holds keeps its holdout, unless this one starts `fresh`."""
    out = config.out or Path()

    # The user's code. A replay samples nothing, so it loads no agent and no engine.
    scorer = RewardScorer(config.reward)
    group_filter = load_filter(config.rollout.filter)
    make_batch = BatchMaker(config.algorithm, config.rollout.max_token_staleness)
    callbacks = Callbacks(config.callbacks, out)
    if config.batches.replay is not None:
        replay, program = ReplaySource(config.batches.replay, out), None
        earlier, task_columns = replay.record, replay.task_columns
    else:
        replay, program = None, read_program(config.agent, must_reward=config.agent_must_reward)
        earlier = None if fresh else RunFolder(out).record_to_resume()
        task_columns = program.task_columns if program else None
        if config.engine.is_own:
            load_engine(config.engine.kind, config.engine.options)

    # The rows, each of which the reward and the agent must be able to use.
    splitter = Splitter(config.data, config.eval, config.seed, task_columns, earlier, is_replay=replay is not None)
    row_check = RowCheck(scorer, program)
    keys_of = partial(row_keys, columns=task_columns) if splitter.compares_prompts else None
    loader = SourceLoader(config.data, row_check, keys_of)
    train = loader.training_sets()
    held_out = loader.held_out_sets(config.eval)
    row_check.report()
    for source in scorer.unused_sources():
        log.warning("reward.by_source has %r, but no row has that source.", source)

    from rollwright.algorithms.losses import load_loss  # seconds of imports, which the errors above need not wait for
    from rollwright.chat.loading import check_teacher

    # The fingerprints of the code and the data, by which a resume notices an edit.
    plugins = {"filter": group_filter, "advantage": make_batch.function, "loss": load_loss(config.algorithm).function}
    plugins = {kind: function for kind, function in plugins.items() if not _is_builtin(function)}
    own_functions = {"reward": scorer.own_functions, "agent": program.own_code if program else []}
    own_functions |= {kind: [function] for kind, function in plugins.items()}
    known_by = fingerprints(own_functions) | _data_fingerprints(train, [each.prompts for each in held_out])
    known_by["the reward's code"] = scorer.fingerprint
    known_by |= {f"the {kind}'s code": code_fingerprint(function) for kind, function in plugins.items()}
    if program is not None:
        known_by["the agent's code"] = program.fingerprint
    if replay is not None:
        known_by["batches.replay"] = replay.fingerprint

    # The tokenizer and the template, and with them the prompts that fit the model, on either side of the split.
    chat = read_chat(config)
    if config.model.chat_template is not None:
        known_by["model.chat_template"] = chat.template_fingerprint
    limit = LengthLimit(chat, config.data.max_prompt_tokens)
    train = [limit.apply(each, MEASURED_AT_START) for each in train]
    train, held_out, split = splitter.split(train, held_out)
    held_out = [replace(each, prompts=limit.apply(row_check.answered(each.prompts))) for each in held_out]
    evaluated_rollouts(config.eval, held_out)
    if program is not None:
        _check_tools(program, chat, train[0][0])

    inputs = Inputs(
        config,
        train,
        held_out,
        scorer,
        program,
        callbacks,
        group_filter,
        make_batch,
        chat,
        identity(config, known_by),
        own_functions,
        split,
        row_check,
        replay,
    )
    scorer.total_steps = inputs.steps
    if config.algorithm.teacher is not None:
        check_teacher(config.algorithm.teacher, config.model, chat, with_images=inputs.has_images)
    if replay is not None:
        replay.check(inputs.steps, chat, config.rollout.temperature)
    return inputs


def read_program(config: AgentConfig, *, must_reward: bool) -> Program | None:
    if not config.is_set:
        return None
    program = run_blocking(load_program(config))
    if must_reward and not program.may_reward:
        raise InputError(
            "reward.name is not set, and the environment has no method get_reward. One of them must score."
        )
    return program


def read_chat(config: Config) -> "Chat":
    from rollwright.chat.loading import load_chat

    chat = load_chat(config.model, raw=config.data.raw, defers_pixels=config.cluster.learners is not None)
    if beyond := [token for token in config.rollout.stop_ids if token >= len(chat.tokenizer)]:
        raise InputError(f"rollout.stop_ids has {beyond[0]}, but the tokenizer has {len(chat.tokenizer):,} tokens.")
    if config.agent.is_set:
        chat.require_end_token()
    return chat


def _check_tools(program: Program, chat: "Chat", prompt: Prompt) -> None:
    """The model must have a known format for calls, and room for the prompt with the schemas of its tools."""
    tools = program.schemas(prompt)
    if not tools:
        return
    size = len(chat.encode(chat.render_messages(prompt.messages, tools)))
    if chat.template.tool_use.format is None:
        raise InputError(UNKNOWN_FORMAT)
    if chat.context is not None and size >= chat.context:
        raise InputError(
            f"With its tools, the prompt at {prompt.id} has {size:,} tokens, and the model's context {chat.context:,}."
        )


def _data_fingerprints(train: Sequence[PromptSet], held_out: Sequence[PromptSet]) -> dict[str, str]:
    """The rows' fingerprint knows an image file only by its name, so the images have one of their own."""
    found = {"data.path": rows_fingerprint(train), "eval.data": rows_fingerprint(held_out)}
    if images := [each.image_fingerprint for each in (*train, *held_out) if each.has_images]:
        found["the images"] = ", ".join(images)
    return found


def _is_builtin(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith("rollwright.")
