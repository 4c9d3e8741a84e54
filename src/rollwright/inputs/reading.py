"""Read and check all that the user brought, short of the model's weights."""

import gc
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollwright.agents.programs import Program
from rollwright.algorithms.batch import BatchMaker
from rollwright.config import Config
from rollwright.config.identity import identity
from rollwright.config.schema import evaluated_rollouts, total_steps
from rollwright.config.stored import stored_form
from rollwright.core.errors import InputError
from rollwright.core.redaction import secret_names
from rollwright.core.types import Prompt
from rollwright.data.order import PromptOrder
from rollwright.data.prompts import PromptSet
from rollwright.engines.plugin import load_engine
from rollwright.inputs.agent import read_program, require_fit
from rollwright.inputs.replay import ReplaySource
from rollwright.inputs.row_check import RowCheck
from rollwright.inputs.sources import (
    MEASURED_AT_START,
    HeldOut,
    LengthLimit,
    held_out_sets,
    image_fingerprints,
    training_sets,
)
from rollwright.inputs.splitting import comparison, split_data, task_columns
from rollwright.rewards.scorer import RewardScorer
from rollwright.rollout.filters import Filter, load_filter
from rollwright.runs.callbacks import Callbacks
from rollwright.runs.folder import RunFolder
from rollwright.runs.terminal import counted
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
    replay: ReplaySource | None = None

    @property
    def follows_sampler(self) -> bool:
        return self.replay is None or self.replay.is_retraced_by(self.config, self.identity)

    def mismatch_limit(self, *, float32: bool) -> float:
        return self.config.guard.limit(float32=float32) if self.follows_sampler else math.inf

    @property
    def steps(self) -> int:
        return total_steps(self.config, sum(map(len, self.train)))

    @property
    def has_images(self) -> bool:
        return any(each.has_images for each in (*self.train, *(each.prompts for each in self.held_out)))

    def order(self) -> PromptOrder:
        data = self.config.data
        weights = [source.weight for source in data.sources if source.weight is not None]
        return PromptOrder(
            self.train, self.config.seed, shuffle=data.shuffle, weights=weights, skip_reason=self._objection
        )

    def first_prompts(self) -> list[Prompt]:
        """The first prompt of each training source that training would not pass over."""
        firsts = []
        for source in self.train:
            first = next((prompt for prompt in source if self._objection(prompt) is None), None)
            if first is None:
                raise InputError(f"No prompt of {source.name} can be trained on. {self._objection(source[0])}")
            firsts.append(first)
        return firsts

    def _objection(self, prompt: Prompt) -> str | None:
        limit = LengthLimit(self.chat, self.config.data.max_prompt_tokens)
        return self.row_check.objection(prompt) or limit.objection(prompt)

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
    """A run that `out` holds keeps its holdout, unless this one starts `fresh`."""
    scorer, keep = RewardScorer(config.reward), load_filter(config.rollout.filter)
    make_batch = BatchMaker(config.algorithm, config.rollout.max_token_staleness)
    replay, callbacks = ReplaySource.of(config), Callbacks(config.callbacks, config.out or Path())
    program = read_program(config) if replay is None else None
    if config.engine.is_own and replay is None:
        load_engine(config.engine.kind, config.engine.options)
    check = RowCheck(scorer, program)
    earlier = replay.record if replay else None if fresh else RunFolder(config.out or Path()).record_to_resume()
    columns = task_columns(program, replay.record if replay else None)
    keys_of = comparison(config, earlier, columns)
    train = training_sets(config.data, check, keys_of=keys_of)
    held_out = held_out_sets(config, check, keys_of)
    check.report()
    for source in scorer.unused_sources():
        log.warning("reward.by_source has %r, but no row has that source.", source)

    from rollwright.algorithms.losses import load_loss  # seconds of imports, which the errors above need not wait for
    from rollwright.chat.loading import check_teacher

    own = {"filter": keep, "advantage": make_batch.function, "loss": load_loss(config.algorithm).function}
    own_functions = {"reward": scorer.own_functions, "agent": program.own_code if program else []}
    own_functions |= {kind: [each] for kind, each in own.items() if _is_users(each)}
    known_by = {
        **fingerprints(own_functions),
        "data.path": ", ".join(each.fingerprint for each in train),
        "eval.data": ", ".join(each.prompts.fingerprint for each in held_out),
        **image_fingerprints(train, held_out),
        "the reward's code": scorer.fingerprint,
        **{f"the {kind}'s code": code_fingerprint(function) for kind, function in own.items() if _is_users(function)},
        **({"the agent's code": program.fingerprint} if program else {}),
        **({"batches.replay": replay.fingerprint} if replay else {}),
    }
    chat = read_chat(config)
    if config.model.chat_template is not None:
        known_by["model.chat_template"] = chat.template_fingerprint
    limit = LengthLimit(chat, config.data.max_prompt_tokens)
    train = [limit.apply(each, MEASURED_AT_START) for each in train]
    split = split_data(config, train, held_out, earlier, columns)
    train, held_out = split.train, list(map(check.without_answerless, split.held_out))
    held_out = [replace(each, prompts=limit.apply(each.prompts)) for each in held_out]
    evaluated_rollouts(config, [(len(each.prompts), each.settings) for each in held_out])
    if program is not None:
        require_fit(program, chat, train[0][0])

    inputs = Inputs(
        config,
        train,
        held_out,
        scorer,
        program,
        callbacks,
        keep,
        make_batch,
        chat,
        identity(config, known_by),
        own_functions,
        split.stored,
        check,
        replay,
    )
    scorer.total_steps = inputs.steps
    if config.algorithm.teacher is not None:
        check_teacher(config.algorithm.teacher, config.model, chat, with_images=inputs.has_images)
    if replay is not None:
        replay.check(config, inputs.steps, chat)
    return inputs


def read_chat(config: Config) -> "Chat":
    from rollwright.chat.loading import load_chat

    chat = load_chat(config.model, raw=config.data.raw, defers_pixels=config.cluster.learners is not None)
    if beyond := [token for token in config.rollout.stop_ids if token >= len(chat.tokenizer)]:
        raise InputError(f"rollout.stop_ids has {beyond[0]}, but the tokenizer has {len(chat.tokenizer):,} tokens.")
    if config.agent.is_set:
        chat.require_end_token()
    return chat


def _is_users(function: Callable[..., Any]) -> bool:
    return not str(getattr(function, "__module__", "")).startswith("rollwright.")
