"""Check every row against the reward and the agent, before any training."""

import logging
from collections import Counter
from collections.abc import Sequence

import numpy as np

from rollwright.agents.programs import Program
from rollwright.core.errors import InputError, NoAnswerError
from rollwright.core.types import Prompt, as_messages
from rollwright.data.columns import ABSENT, lookup
from rollwright.data.prompts import PromptSet
from rollwright.rewards.scorer import RewardScorer

log = logging.getLogger(__name__)

_REFUSED_FROM = {"are empty": 0.1, "give no answer": 0.5}
"""From this share of the rows on, the label is more likely in another column, and the data is refused."""


class RowCheck:
    """A row that could never be scored is refused. Public sets have proofs and empty labels, which are left out."""

    def __init__(self, scorer: RewardScorer, program: Program | None) -> None:
        self._scorer, self._program = scorer, program
        self._rows = 0
        self._unanswered_ids: set[str] = set()
        # For each key of `_REFUSED_FROM`: how many rows have such a label, and the first one's id and error.
        self._counts: Counter[str] = Counter()
        self._firsts: dict[str, tuple[str, str]] = {}

    def __call__(self, prompt: Prompt, label_keys: Sequence[str]) -> None:
        """`label_keys` are the columns in which the row's source may keep its labels."""
        self._rows += 1
        try:
            self._scorer.check(prompt)
        except NoAnswerError as error:
            if prompt.label is None and all(lookup(prompt.columns, name) is ABSENT for name in label_keys):
                raise
            is_empty = prompt.label is None or not str(prompt.label).strip()
            fault = "are empty" if is_empty else "give no answer"
            self._counts[fault] += 1
            self._firsts.setdefault(fault, (prompt.id, str(error)))
            self._unanswered_ids.add(prompt.id)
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
        for fault, (_, error) in sorted(self._firsts.items()):
            if self._counts[fault] / self._rows >= _REFUSED_FROM[fault]:
                raise InputError(error)
        for fault, (where, error) in sorted(self._firsts.items()):
            count, first = self._counts[fault], f"{where}." if fault == "are empty" else error
            log.warning("Left out %d of %d rows whose labels %s. The first is %s", count, self._rows, fault, first)

    def skip_reason(self, prompt: Prompt) -> str | None:
        """Training rows keep their places, and are skipped when they are drawn."""
        if prompt.id not in self._unanswered_ids:
            return None
        try:  # two files of one name give their rows the same ids, so the id alone does not settle it
            self._scorer.check(prompt)
        except NoAnswerError as error:
            return str(error)
        return None

    def answered(self, prompts: PromptSet) -> PromptSet:
        """Select the prompts that have an answer. It is for held-out sets, which are scored whole and not drawn."""
        if not self._unanswered_ids:
            return prompts
        reasons = list(map(self.skip_reason, prompts))
        if all(reasons):
            raise InputError(reasons[0])
        return prompts.select(np.array([reason is None for reason in reasons]))
