"""Read and check all that the user brought, short of the model's weights."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from rollwright.config import Config
from rollwright.config.identity import identity
from rollwright.config.schema import total_steps
from rollwright.data.order import hold_out
from rollwright.data.prompts import PromptSet, load_prompts
from rollwright.errors import InputError
from rollwright.rewards.scorer import RewardScorer
from rollwright.rollout.filters import Filter, load_filter
from rollwright.types import Prompt

if TYPE_CHECKING:
    from rollwright.models.chat import Chat

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    train: PromptSet
    held_out: PromptSet | None
    scorer: RewardScorer
    filter: Filter
    chat: "Chat"
    identity: dict[str, object]
    steps: int

    @property
    def has_images(self) -> bool:
        return any(prompt.images for data in (self.train, self.held_out) if data for prompt in data.prompts)


def read_inputs(config: Config) -> Inputs:
    sets = {"data.path": load_prompts(config.data.path, config.data)}
    if config.eval.data is not None:
        sets["eval.data"] = load_prompts(config.eval.data, config.data, "eval")
    scorer, keep = RewardScorer(config.reward), load_filter(config.rollout.filter)
    for each in sets.values():
        scorer.check(each.prompts)
    fingerprints = {key: each.fingerprint() for key, each in sets.items()}
    run_identity = identity(config, fingerprints | {"the reward's code": scorer.fingerprint})

    from rollwright.models.loading import load_chat  # seconds of imports, which the errors above need not wait for

    chat = load_chat(config.model, raw=config.data.raw)
    if beyond := [token for token in config.rollout.stop_ids if token >= len(chat.tokenizer)]:
        raise InputError(f"rollout.stop_ids has {beyond[0]}, but the tokenizer has {len(chat.tokenizer):,} tokens.")
    sets = {
        key: replace(each, prompts=_that_fit(each, chat, config.data.max_prompt_tokens)) for key, each in sets.items()
    }
    train, held_out = sets["data.path"], sets.get("eval.data")
    if config.eval.holdout is not None:
        kept, held = hold_out(train.prompts, config.eval.holdout, config.seed)
        train, held_out = replace(train, prompts=kept), replace(train, name="holdout", prompts=held)
    return Inputs(train, held_out, scorer, keep, chat, run_identity, total_steps(config, len(train.prompts)))


def _that_fit(data: PromptSet, chat: "Chat", max_tokens: int | None) -> Sequence[Prompt]:
    """A prompt is never cut. It is refused, or left out and counted if the user set a limit."""
    room = None if chat.context is None else chat.context - 1
    limit = min((each for each in (room, max_tokens) if each is not None), default=None)
    lengths = {prompt.id: length for prompt in data.prompts if (length := chat.length_over(prompt, limit))}
    if not lengths:
        return data.prompts
    where, length = next(iter(lengths.items()))
    if max_tokens is None:
        others = f" So do {len(lengths) - 1} more." if len(lengths) > 1 else ""
        raise InputError(
            f"The prompt at {where} has {length:,} tokens, and leaves no room for a response in the model's context "
            f"of {chat.context:,}.{others} Shorten it, or set data.max_prompt_tokens to leave long prompts out."
        )
    if len(lengths) == len(data.prompts):
        raise InputError(f"Every prompt in {data.name} has more than {limit:,} tokens (data.max_prompt_tokens).")
    counts = len(lengths), len(data.prompts)
    log.warning("Left out %d of %d prompts for having more than %d tokens. The first is %s.", *counts, limit, where)
    return [prompt for prompt in data.prompts if prompt.id not in lengths]
