"""Check every row against the reward and the agent, before any training."""

import logging
from dataclasses import replace

import numpy as np

from rollwright.agents.programs import Program
from rollwright.api.sources import HeldOut
from rollwright.errors import InputError
from rollwright.rewards.grader import Answerless
from rollwright.rewards.scorer import RewardScorer
from rollwright.types import Prompt, as_messages

log = logging.getLogger(__name__)


class RowCheck:
    """A row that could never be scored is refused. Maths sets also hold proofs, so those are left out and counted."""

    def __init__(self, scorer: RewardScorer, program: Program | None) -> None:
        self._scorer, self._program = scorer, program
        self._rows = self._answerless = 0
        self._first = ""

    def __call__(self, prompt: Prompt) -> None:
        self._rows += 1
        try:
            self._scorer.check(prompt)
        except Answerless as error:
            self._answerless += 1
            self._first = self._first or str(error)
        if self._program is None:
            return
        self._program.check(prompt)
        if as_messages(prompt.content)[-1]["role"] == "assistant":
            raise InputError(
                f"{prompt.id} ends in a begun turn of the assistant, which an agent cannot go on from. "
                "Remove that message, or the [agent] section."
            )

    def report(self) -> None:
        """After all the rows. Where half of them have no answer, the label is more likely in another column."""
        if self._answerless and 2 * self._answerless >= self._rows:
            raise InputError(self._first)
        if self._answerless:
            counts = self._answerless, self._rows
            log.warning("Left out %d of %d rows whose labels give no answer. The first is %s", *counts, self._first)

    def objection(self, prompt: Prompt) -> str | None:
        """Training rows keep their places, and are passed over when they are drawn."""
        try:
            if self._answerless:
                self._scorer.check(prompt)
        except Answerless as error:
            return str(error)
        return None

    def without_answerless(self, held_out: HeldOut) -> HeldOut:
        if not self._answerless:
            return held_out
        objections = [self.objection(prompt) for prompt in held_out.prompts]
        if all(objections):
            raise InputError(objections[0])
        return replace(held_out, prompts=held_out.prompts.select(np.array([each is None for each in objections])))
