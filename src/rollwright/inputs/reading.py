"""Read and check all that the user brought, short of the model's weights."""

import gc
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rollwright.agents.asking import UNKNOWN_FORMAT
from rollwright.agents.config import AgentConfig
from rollwright.agents.program import Program
from rollwright.agents.programs import load_program
from rollwright.algorithms.batch import BatchMaker
from rollwright.config import Config
from rollwright.config.identity import identity, stored_form
from rollwright.core.errors import InputError
from rollwright.core.prompts import Prompt, as_messages
from rollwright.core.redaction import secret_names
from rollwright.data.conversations import message_text
from rollwright.data.equality import Hashes, TaskColumns, with_task
from rollwright.data.order import PromptOrder
from rollwright.data.prompts import PromptSet, rows_fingerprint
from rollwright.data.responses import task_of
from rollwright.engines.plugin import load_engine
from rollwright.inputs.holdout import Splitter
from rollwright.inputs.preview import preview, preview_demonstration
from rollwright.inputs.prompt_setup import setup_of
from rollwright.inputs.replay import ReplaySource
from rollwright.inputs.sources import (
    DEMONSTRATED_AT_START,
    MEASURED_AT_START,
    LengthLimit,
    SourceLoader,
    at_most,
    evaluated_rollouts,
)
from rollwright.inputs.thinking import describe_thinking, set_default_length, thinking_in
from rollwright.rewards.scorer import RewardScorer
from rollwright.rollout.filters import load_filter
from rollwright.runs.callbacks import Callbacks
from rollwright.runs.folder import RunFolder, stored_dtype
from rollwright.runs.terminal import counted
from rollwright.runtime.event_loop import run_blocking
from rollwright.runtime.fingerprints import fingerprints
from rollwright.runtime.plugins import code_fingerprint, is_builtin

if TYPE_CHECKING:
    from rollwright.agents.demonstration import Demonstrator
    from rollwright.chat.chat import Chat

log = logging.getLogger(__name__)

_SETUP_ROWS = 200
"""So many rows of each source must share a system message for it to count as the model's."""


def read_inputs(config: Config, *, fresh: bool = False, warm_start: RunFolder | None = None) -> "Inputs":
    """A run that `out` holds keeps its holdout, unless this one starts `fresh`. `warm_start` has made the model."""
    was_collecting = gc.isenabled()
    gc.disable()  # imports and rows make millions of objects and no cycles, and searching them would cost seconds
    try:
        return Inputs(config, fresh=fresh, taught=warm_start.taught() if warm_start else np.empty(0, np.uint64))
    finally:
        if was_collecting:
            gc.enable()


class Inputs:
    """The user's code, rows and chat template, loaded and checked. The quickest checks come first."""

    def __init__(self, config: Config, *, fresh: bool, taught: Hashes) -> None:
        self.config, self._taught, out = config, taught, config.out or Path()

        # The user's code. A replay samples nothing, so it loads no agent and no engine.
        self.scorer = RewardScorer(config.reward)
        self.filter = load_filter(config.rollout)
        self.make_batch = BatchMaker(config.algorithm, config.rollout.max_token_staleness)
        self.callbacks = Callbacks(config.callbacks, out)
        self.replay = ReplaySource(config.batches.replay, out) if config.batches.replay else None
        self.program = None if self.replay else read_program(config.agent, must_reward=config.agent_must_reward)
        if self.replay is None:
            earlier = None if fresh else RunFolder(out).record_to_resume()
            task_columns = self.program.task_columns if self.program else None
            if config.engine.is_own:
                load_engine(config.engine.kind, config.engine.options)
        else:
            earlier, task_columns = self.replay.record, TaskColumns.of_run(self.replay.record)

        # The rows, each of which the reward and the agent must be able to use.
        splitter = Splitter(config.data, config.eval, config.seed, task_columns, earlier, bool(self.replay), taught)
        with_keys = splitter.compares_prompts or config.is_supervised
        new_loader = partial(SourceLoader, config.data, self.scorer, self.program, with_keys, task_columns)
        self._loader = of_held_out = new_loader(config.is_supervised)
        if config.is_supervised and config.has_engine:  # its held-out rows are scored as those of any other run
            of_held_out = new_loader()
        train, held_out = self._loader.training_sets(), of_held_out.held_out_sets(config.eval)
        self._loader.report()
        for source in () if config.is_supervised else self.scorer.unused_sources():
            log.warning("reward.by_source has %r, but no row has that source.", source)

        # The fingerprints of the code and the data, by which a resume notices an edit.
        self.own_functions, known_by = self._own_code()
        known_by |= _data_fingerprints(train, held_out)

        # The tokenizer and the template, and with them the prompts that fit the model, on either side of the split.
        self.chat = read_chat(config)
        self.demonstrator = _demonstrator(config, self.chat, self.program) if config.is_supervised else None
        self._limit = LengthLimit(self.chat, config.data.max_prompt_tokens, self.demonstrator)
        measured = DEMONSTRATED_AT_START if config.is_supervised else MEASURED_AT_START
        train = [self._limit.apply(each, measured) for each in train]
        self.train, held_out, self.split = splitter.split(train, held_out)
        self.held_out = self._to_evaluate(held_out, of_held_out)
        evaluated_rollouts(config.eval, self.held_out)
        self.steps = self.scorer.total_steps = config.total_steps(sum(map(len, self.train)))
        self.has_images = any(each.has_images for each in (*self.train, *self.held_out))
        self.thinking = thinking_in(config, self.chat, self.train)
        set_default_length(config, self.thinking, earlier)

        # What else must fit the tokenizer.
        if self.program is not None:
            _check_tools(self.program, self.chat, self.train[0][0])
        if config.algorithm.teacher is not None:
            from rollwright.chat.loading import check_teacher

            check_teacher(config.algorithm.teacher, config.model, self.chat, with_images=self.has_images)
        if self.replay is not None:
            self.replay.check(self.steps, self.chat, config.rollout.temperature)
            known_by["batches.replay"] = self.replay.fingerprint
        if config.model.chat_template is not None:
            known_by["model.chat_template"] = self.chat.template_fingerprint
        self.identity = identity(config, known_by)

    @property
    def synchronous_steps(self) -> int:
        """Adam's first updates are its largest, until its mean spans the usual 1 / (1 - 0.9) gradients."""
        usual = 0 if self.config.batches.sample_only else min(self.steps // 3, 10)
        return usual if (chosen := self.config.rollout.synchronous_steps) is None else chosen

    def set_clock(self, now: datetime) -> None:
        """Set the clock that a chat template may read."""
        self.chat = replace(self.chat, now=now)
        self.demonstrator = self.demonstrator and _demonstrator(self.config, self.chat, self.program)
        self._limit = LengthLimit(self.chat, self.config.data.max_prompt_tokens, self.demonstrator)

    def _to_evaluate(self, held_out: Sequence[PromptSet], loader: SourceLoader) -> list[PromptSet]:
        limit = self._limit
        if loader is not self._loader:
            limit = LengthLimit(self.chat, self.config.data.max_prompt_tokens)
            held_out = [each.mapped(task_of) for each in held_out] if self.program is not None else held_out
            for prompts in held_out if self.config.eval.holdout else ():
                for prompt in prompts:
                    loader.check(prompts.config, prompt)
            loader.report()
        return [limit.apply(at_most(loader.answered(each), self.config.eval.limit)) for each in held_out]

    def _own_code(self) -> tuple[dict[str, Sequence[Any]], dict[str, str]]:
        """Return the user's functions that shape the run, by their kind, and their fingerprints."""
        from rollwright.algorithms.losses import load_loss  # it imports torch, which errors in the rows do not wait for

        functions: dict[str, Sequence[Any]] = {"reward": self.scorer.own_functions}
        known_by = {"the reward's code": self.scorer.fingerprint}
        if self.program is not None:
            functions["agent"] = self.program.own_code
            known_by["the agent's code"] = self.program.fingerprint
        loss = load_loss(self.config.algorithm).function
        plugins = {"filter": self.filter.function, "advantage": self.make_batch.function, "loss": loss}
        for kind, function in plugins.items():
            if not is_builtin(function):
                functions[kind] = [function]
                known_by[f"the {kind}'s code"] = code_fingerprint(function)
        return functions, fingerprints(functions) | known_by

    @property
    def follows_sampler(self) -> bool:
        """Whether the learner's weights are those that sampled its batches, as they always are but in a replay."""
        return self.replay is None or self.replay.has_same_weights(self.identity, self.config.steps)

    @property
    def thinking_advice(self) -> str:
        """How to have the model think less, or nothing if it does not think."""
        return self.thinking.advice if self.thinking else ""

    def is_all_float32(self, dtype: str) -> bool:
        """Whether a run in `dtype` samples and learns in float32. A replay's batches may be of a coarser type."""
        return dtype == "float32" and (self.replay is None or stored_dtype(self.replay.record) == "float32")

    def mismatch_limit(self, dtype: str) -> float:
        return self.config.guard.limit(float32=self.is_all_float32(dtype)) if self.follows_sampler else math.inf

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

    def previews(self) -> Iterator[list[str]]:
        """Yield lines that show the first row of each training source as the model reads it."""
        for prompt in self.first_prompts():
            if self.demonstrator is None:
                yield list(preview(prompt, self.chat, self.scorer, self.program))
            else:
                yield list(preview_demonstration(prompt, self.demonstrator(prompt), self.chat))

    def count_tokens(self, prompt: Prompt) -> int:
        """Count the tokens that a row gives the model, which in supervised data include its responses."""
        if self.demonstrator is None or prompt.response is None:
            return len(self.chat.read(prompt).ids)
        return self.demonstrator.count_tokens(prompt)

    def taught_questions(self) -> Hashes:
        """Return the hashes of the training rows' questions, and of those that the model came with."""
        return np.concatenate([self._taught, *(with_task(each.keys, "question") for each in self.train)])

    def setup(self) -> dict[str, Any]:
        """Return what a model's folder is to record of how it was prompted."""
        sample = (each for source in self.train for each in source[:: max(1, len(source) // _SETUP_ROWS)])
        firsts = (as_messages(prompt.turns or prompt.content)[0] for prompt in sample)
        systems = {message_text(first) if first["role"] == "system" else None for first in firsts}
        return setup_of(stored_form(self.config), systems.pop() if len(systems) == 1 else None)

    def _skip_reason(self, prompt: Prompt) -> str | None:
        return self._loader.skip_reason(prompt) or self._limit.skip_reason(prompt)

    def describe(self) -> Iterator[str]:
        """Yield the lines with which a run says what it has read, and what it will do."""
        if self.replay is not None:
            yield f"batches  from {self.replay.folder.path}, with the groups and rewards that they hold, and no engine"
            unguarded = "" if self.follows_sampler else "; other weights sampled them, so the mismatch guard is off"
            yield f"plan     {counted(self.steps, 'step')} of {self.config.algorithm.preset}{unguarded}"
            return
        for each in self.train:
            yield f"data     {each.describe()}"
            yield from (f"         {line}" for line in self.chat.describe(each[0]))
        for held in self.held_out:
            yield f"held out {held.describe()}"
        if self.config.has_engine:
            yield from (f"reward   {line}" for line in self.scorer.describe())
            yield from (f"accuracy {line}" for line in self.scorer.describe_accuracy())
        if self.config.model.adapter is not None:
            yield f"adapter  training goes on in {self.config.model.adapter}, with its own rank, alpha and targets"
        if secrets := list(secret_names(stored_form(self.config))):
            yield f"secrets  in {', '.join(secrets)}: never written or shown, and free to change on a resume"
        if self.program is not None:
            yield f"agent    {self.program.description}, for up to {counted(self.config.agent.max_turns, 'turn')}"
        yield from self._describe_plan()

    def _describe_plan(self) -> Iterator[str]:
        rollout, optim = self.config.rollout, self.config.optim
        updates = optim.updates_per_step * optim.passes_per_step
        if self.config.is_supervised:
            each_of = f"{counted(rollout.prompts_per_step, 'row')} and {counted(updates, 'update')}"
            yield f"plan     {counted(self.steps, 'step')} of supervised training, each of {each_of}"
            return
        yield from describe_thinking(self.config, self.thinking)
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
        if (rollout.oversample or self.config.overlaps) and self.synchronous_steps:
            yield f"         synchronous for the first {counted(self.synchronous_steps, 'step')}"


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


def _demonstrator(config: Config, chat: "Chat", program: Program | None) -> "Demonstrator":
    from rollwright.agents.demonstration import Demonstrator

    return Demonstrator(chat, program, as_sampled=config.agent.history == "sampled")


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
