"""The scores that the user gives to exceptions, in `reward.on_error` or `agent.on_error`."""

import logging
from collections.abc import Mapping, Sequence

log = logging.getLogger(__name__)


class ErrorScores:
    """An exception is known by its `kinds`: the name of its class, and then those of its bases."""

    def __init__(self, scores: Mapping[str, float], key: str) -> None:
        self._scores, self._key = {name.rpartition(".")[2]: score for name, score in scores.items()}, key
        self._warned: set[str] = set()

    def score(self, kinds: Sequence[str]) -> float | None:
        return next((self._scores[kind] for kind in kinds if kind in self._scores), None)

    def warn_if_missed(self, kinds: Sequence[str]) -> None:
        """A misspelt name shows only now: at the start, the module that has the class may not have been imported."""
        if self._scores and kinds and self.score(kinds) is None and kinds[0] not in self._warned:
            self._warned.add(kinds[0])
            log.warning("%s has no score for %s, only for %s.", self._key, kinds[0], ", ".join(self._scores))
