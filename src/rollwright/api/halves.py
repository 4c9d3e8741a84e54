"""Runs with only a sampler or only a learner. They go through the one loop, with a stand-in for the other half."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollwright.config import Config
from rollwright.errors import InputError, RunError
from rollwright.protocols import LogprobKind, WeightSink
from rollwright.rollout.batches import require_batches
from rollwright.runs.folder import RunFolder
from rollwright.types import Batch, Generation, Mismatch, Request, Segment, Update

if TYPE_CHECKING:
    from rollwright.models.chat import Chat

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


class NoLearner:
    version: int | None = None

    async def update(self, batch: Batch) -> Update:
        return Update({}, None, None)

    async def compare(self, segments: Sequence[Segment]) -> Mismatch:
        raise RunError("This run has no learner.")

    async def _nothing(self) -> None:
        pass

    async def _no_files(self, folder: Path) -> None:
        pass

    async def send_weights(self, sink: WeightSink) -> None:
        raise RunError("This run has no learner.")

    sleep = wake = nudge = _nothing
    save = load = export = _no_files


class NoEngine:
    logprob_kind: LogprobKind = "tempered"

    async def generate(self, request: Request) -> Generation:
        raise RunError("This run has no engine.")

    async def abort(self, request_id: str) -> None:
        pass

    async def health(self) -> bool:
        return True

    async def _nothing(self) -> None:
        pass

    pause = resume = sleep = wake = close = _nothing


class NoWeights:
    """The engine, if there is one, only learns the version's number."""

    def __init__(self, adopt: Callable[[int], None] = lambda version: None) -> None:
        self._adopt = adopt

    async def publish(self, version: int) -> None:
        self._adopt(version)


def check_replay(config: Config, steps: int, identity: Mapping[str, Any], chat: "Chat") -> bool:
    """Refuse batches that cannot be replayed. Returns whether the learner will go through their sampler's weights."""
    assert config.batches.replay is not None and config.out is not None
    if (source := RunFolder(config.batches.replay)).path.resolve() == config.out.resolve():
        raise InputError("batches.replay names this run's own folder. Choose a new out for the replay.")
    record = source.record()
    require_batches(source, range(1, steps + 1))
    if source.tokenizer.is_file() and not chat.has_vocabulary_of(source.tokenizer):
        raise InputError(f"The batches in {source.path} are in the tokens of another model than {config.model.name}.")
    theirs = record.get("identity", {})
    alike = all(theirs.get(key) == value for key, value in identity.items() if key.startswith(_SHAPE_THE_WEIGHTS))
    return alike and (config.optim.schedule == "constant" or record["config"].get("steps") == config.steps)
