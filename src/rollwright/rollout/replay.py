"""A stand-in for the producer, which hands out the batches that another run saved."""

from dataclasses import dataclass
from pathlib import Path

from rollwright.core.errors import InputError, RolloutError
from rollwright.core.types import RolloutBatch
from rollwright.rollout.storage import BulkLoader, read_batch
from rollwright.runs.folder import RunFolder


@dataclass(frozen=True)
class Replayer:
    """It has no state and no engine, since a step's number says which batch is next."""

    source: RunFolder
    only_sampled: bool
    """The source had no learner, so its versions counted steps though all its tokens are of the initial weights."""
    bulk: BulkLoader

    def take(self, version: int) -> RolloutBatch:
        try:
            batch = read_batch(self.source.batch(version + 1), self.bulk)
        except InputError as error:
            raise RolloutError(str(error)) from error
        if self.only_sampled:
            rollouts = [rollout for fate in batch.fates for rollout in fate.group.rollouts]
            for segment in (segment for rollout in rollouts for segment in rollout.segments):
                segment.versions.clip(max=0, out=segment.versions)
        return batch

    async def fill(self, version: int) -> None: ...

    async def prefetch(self, version: int) -> None: ...

    async def pause_engine(self) -> None: ...

    def commit(self) -> None: ...

    async def halt(self) -> None: ...

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path, *, same_settings: bool) -> None: ...


def require_batches(source: RunFolder, steps: int) -> None:
    source.require_known_format()
    for step in range(1, steps + 1):
        if not source.batch(step).is_file():
            way = f"Set steps to {step - 1}." if step > 1 else "Make that run with batches.save or batches.sample_only."
            raise InputError(f"{source.path} (batches.replay) has no saved batch for step {step}. {way}")
