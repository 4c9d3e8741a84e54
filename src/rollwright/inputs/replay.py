"""The run whose batches are replayed: whether they fit this one, and whether its weights are retraced."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from rollwright.config import Config
from rollwright.config.identity import up_to_date
from rollwright.core.errors import InputError
from rollwright.rollout.replay import require_batches
from rollwright.runs.folder import RunFolder

if TYPE_CHECKING:
    from rollwright.chat.chat import Chat

_SHAPE_THE_WEIGHTS = (
    "seed",
    "model.",
    "lora.",
    "algorithm.",
    "correction.",
    "optim.",
    "rollout.",
    "batches.sample_only",
    "the loss",
    "the advantage",
)


@dataclass(frozen=True)
class ReplaySource:
    folder: RunFolder
    record: Mapping[str, Any]

    @classmethod
    def of(cls, config: Config) -> Self | None:
        if config.batches.replay is None:
            return None
        if config.out is not None and config.batches.replay.resolve() == config.out.resolve():
            raise InputError("batches.replay names this run's own folder. Choose a new out for the replay.")
        return cls(folder := RunFolder(config.batches.replay), folder.record())

    @property
    def fingerprint(self) -> str:
        """The same wherever the folder is moved."""
        return f"the run begun at {self.record.get('began')} with the settings {self.record.get('settings_hash')}"

    @property
    def only_sampled(self) -> bool:
        return bool(self._identity.get("batches.sample_only"))

    def check(self, config: Config, steps: int, chat: "Chat") -> None:
        path = self.folder.path
        require_batches(self.folder, steps)
        if self.folder.tokenizer.is_file() and not chat.has_vocabulary_of(self.folder.tokenizer):
            raise InputError(f"The batches in {path} are in the tokens of another model than {config.model.name}.")
        if (temperature := self._identity.get("rollout.temperature")) != config.rollout.temperature:
            raise InputError(
                f"The batches in {path} were sampled at rollout.temperature = {temperature}. Set the same."
            )

    def is_retraced_by(self, config: Config, identity: Mapping[str, Any]) -> bool:
        """Whether a replay's learner goes through the very weights that sampled the batches."""
        theirs, shaping = self._identity, (key for key in identity if key.startswith(_SHAPE_THE_WEIGHTS))
        same_rates = config.optim.schedule == "constant" or self.record["config"].get("steps") == config.steps
        return (
            same_rates
            and not self.record.get("settings_changed")
            and all(theirs.get(key, identity[key]) == identity[key] for key in shaping)
        )

    @property
    def _identity(self) -> Mapping[str, Any]:
        return up_to_date(self.record.get("identity", {}))
