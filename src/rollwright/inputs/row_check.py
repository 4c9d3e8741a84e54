"""Check every row against the reward and the agent, before any training."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rollwright.agents.programs import Program
from rollwright.core.errors import InputError, NoAnswerError
from rollwright.core.types import Prompt, as_messages
from rollwright.data.columns import ABSENT, lookup
from rollwright.inputs.sources import HeldOut
from rollwright.rewards.scorer import RewardScorer

log = logging.getLogger(__name__)


@dataclass
class _LeftOut:
    """The rows that are left out for one reason."""

    refused_from: float
    """From this share of all the rows on, the label is more likely in another column, and the data is refused."""
    count: int = 0
    first_id: str = ""
    first_error: str = ""

    def add(self, prompt: Prompt, error: NoAnswerError) -> None:
        if not self.count:
            self.first_id, self.first_error = prompt.id, str(error)
        self.count += 1


class RowCheck:
    """A row that could never be scored is refused. Public sets have proofs and empty labels, which are left out."""

    def __init__(self, scorer: RewardScorer, program: Program | None) -> None:
        self._scorer, self._program = scorer, program
        self._rows = 0
        self._proofs, self._empty = _LeftOut(refused_from=0.5), _LeftOut(refused_from=0.1)
        self._answerless_ids: set[str] = set()

    def __call__(self, prompt: Prompt, label_names: Sequence[str]) -> None:
        """`label_names` are the columns in which the row's source may keep its labels."""
        self._rows += 1
        try:
            self._scorer.check(prompt)
        except NoAnswerError as error:
            if prompt.label is None and all(lookup(prompt.columns, name) is ABSENT for name in label_names):
                raise
            is_empty = prompt.label is None or not str(prompt.label).strip()
            (self._empty if is_empty else self._proofs).add(prompt, error)
            self._answerless_ids.add(prompt.id)
        if self._program is None:
            return
        self._program.check(prompt)
        if as_messages(prompt.content)[-1]["role"] == "assistant":
            raise InputError(
                f"{prompt.id} ends in a begun turn of the assistant, which an agent cannot go on from. "
                "Remove that message, or the [agent] section."
            )

    def report(self) -> None:
        """Call it after all the rows. It refuses the data if too many of them have no answer."""
        for kind in (self._empty, self._proofs):
            if kind.count and kind.count / self._rows >= kind.refused_from:
                raise InputError(kind.first_error)
        if self._empty.count:
            counts = self._empty.count, self._rows
            log.warning(
                "Left out %d of %d rows whose labels are empty. The first is %s.", *counts, self._empty.first_id
            )
        if self._proofs.count:
            counts, first = (self._proofs.count, self._rows), self._proofs.first_error
            log.warning("Left out %d of %d rows whose labels give no answer. The first is %s", *counts, first)

    def objection(self, prompt: Prompt) -> str | None:
        """Training rows keep their places, and are passed over when they are drawn."""
        if prompt.id not in self._answerless_ids:
            return None
        try:  # two files of one name give their rows the same ids, so the id alone does not settle it
            self._scorer.check(prompt)
        except NoAnswerError as error:
            return str(error)
        return None

    def without_answerless(self, held_out: HeldOut) -> HeldOut:
        if not self._answerless_ids:
            return held_out
        objections = [self.objection(prompt) for prompt in held_out.prompts]
        if all(objections):
            raise InputError(objections[0])
        return replace(held_out, prompts=held_out.prompts.select(np.array([each is None for each in objections])))
