"""Runs with only a sampler or only a learner. They go through the one loop, with a stand-in for the other half."""

from collections.abc import Callable, Sequence
from pathlib import Path

from rollwright.core.errors import RunError
from rollwright.core.protocols import LogprobKind, WeightSink
from rollwright.core.types import Batch, Generation, Mismatch, Request, Segment, Update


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

    async def set_perturbed(self, perturbed: bool) -> None:
        raise RunError("This run has no learner.")

    sleep = wake = _nothing
    save = load = export = export_adapter = _no_files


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
