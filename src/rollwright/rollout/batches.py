"""Batches as files: what a run saves of each step, and a producer that hands them out again."""

import json
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from rollwright.core.errors import InputError, RolloutError
from rollwright.core.routes import RouteStore
from rollwright.core.types import Fate, Group, Prompt, RolloutBatch
from rollwright.rollout.storage import Restore, Writer, reading
from rollwright.runs.files import to_json
from rollwright.runs.folder import RunFolder

_OF_PROMPT = ("id", "content", "label", "source")


def write_batch(path: Path, harvest: RolloutBatch) -> None:
    """With rewards and not advantages, so that a replay can use another algorithm. Dropped groups lose their bulk."""
    writer, fates = Writer(), []
    for fate in harvest.fates:
        group = fate.group if fate.name == "trained" else fate.group.lightened()
        prompt = json.loads(to_json({name: getattr(group.prompt, name) for name in _OF_PROMPT}))
        rollouts = list(map(writer.rollout, group.rollouts))
        fates.append({"name": fate.name, "reason": fate.reason, "id": group.id, "prompt": prompt, "rollouts": rollouts})
    path.parent.mkdir(exist_ok=True)
    writer.write(path, {"fates": fates, "ledger": harvest.ledger, "skipped": harvest.skipped})


def read_batch(path: Path, store: RouteStore | None = None, restore: Restore | None = None) -> RolloutBatch:
    with reading(path, store, restore) as (index, reader):
        fates = []
        for each in index["fates"]:
            rollouts = tuple(filter(None, map(reader.rollout, each["rollouts"])))
            fates.append(Fate(Group(each["id"], Prompt(**each["prompt"]), rollouts), each["name"], each["reason"]))
        return RolloutBatch(fates, index["ledger"], generated=0, skipped=index["skipped"])


@dataclass(frozen=True)
class Replayer:
    """It has no state, since a step's number says which batch is next."""

    source: RunFolder
    only_sampled: bool
    """Then its versions counted steps, though all its tokens are of the initial weights."""
    store: RouteStore | None = None
    restore: Restore | None = field(default=None, repr=False)

    async def take(self, version: int) -> RolloutBatch:
        try:
            harvest = read_batch(self.source.batch(version + 1), self.store, self.restore)
        except InputError as error:
            raise RolloutError(str(error)) from error
        for rollout in (each for fate in harvest.fates if self.only_sampled for each in fate.group.rollouts):
            for segment in rollout.segments:
                segment.versions.clip(max=0, out=segment.versions)
        return harvest

    def meanwhile(self, version: int | None) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    def commit(self) -> None:
        pass

    async def halt(self) -> None:
        pass

    def save(self, folder: Path) -> None:
        pass

    def load(self, folder: Path, **_: object) -> None:
        pass


def require_batches(source: RunFolder, steps: Sequence[int]) -> None:
    source.require_known_format()
    if missing := [step for step in steps if not source.batch(step).is_file()]:
        way = (
            f"Set steps to {missing[0] - 1}."
            if missing[0] > 1
            else "Make that run with batches.save or batches.sample_only."
        )
        raise InputError(f"{source.path} (batches.replay) has no saved batch for step {missing[0]}. {way}")
