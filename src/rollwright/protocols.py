"""What the loop asks of the parts. tests/contracts holds every implementation to these promises."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Protocol

from rollwright.types import Batch, Generation, Mismatch, Prompt, Request, Rollout, Sampling, Segment, Update

LogprobKind = Literal["raw", "tempered", "processed"]
"""What an engine's logprobs are: before the temperature, after it, or after top-p and top-k as well."""


class Engine(Protocol):
    """Turns token ids into more token ids."""

    @property
    def logprob_kind(self) -> LogprobKind: ...

    async def generate(self, request: Request) -> Generation:
        """Continue a sequence. Cancelling the call frees its place; a broken engine raises `RunError`."""

    async def abort(self, request_id: str) -> None:
        """Make a running or waiting request return the tokens that it has. An unknown id is ignored."""

    async def pause(self) -> None:
        """Abort every request, and each later one until `resume`. On return the weights are not in use."""

    async def resume(self) -> None: ...

    async def sleep(self) -> None:
        """While paused, give up the memory that a learner on the same device needs."""

    async def wake(self) -> None:
        """Get ready to receive weights and to generate."""

    async def health(self) -> bool: ...

    async def close(self) -> None: ...


class Learner(Protocol):
    """Owns the weights and the optimizer, on however many ranks."""

    async def update(self, batch: Batch) -> Update:
        """Learn from a batch. Afterwards the weights are version `batch.step`, even if they did not change."""

    async def compare(self, segments: Sequence[Segment]) -> Mismatch:
        """Measure the segments' logprobs against the present weights, and learn nothing."""

    async def sleep(self) -> None:
        """Give up the memory that an engine on the same device needs. Publishing still works."""

    async def wake(self) -> None: ...

    async def save(self, folder: Path) -> None:
        """Write all that `load` needs to go on exactly."""

    async def load(self, folder: Path) -> None: ...

    async def export(self, folder: Path) -> None:
        """Write the model so that `from_pretrained` loads it."""


class Transport(Protocol):
    """Carries weights from the learner to the engine, without passing them through the loop."""

    async def publish(self, version: int) -> None:
        """Make the paused engine serve the learner's weights as `version`, with nothing cached from before."""


class Agent(Protocol):
    """Makes one rollout, not yet scored. If the engine aborts it, the agent may be handed it again as `so_far`."""

    async def __call__(
        self, prompt: Prompt, sampling: Sampling, rollout_id: str, seed: int, so_far: Rollout | None = None
    ) -> Rollout: ...


class Scorer(Protocol):
    """Gives each rollout its reward, or the reason why it has none."""

    def takes_group(self, prompt: Prompt) -> bool:
        """Whether it must be given all of this prompt's rollouts at once."""

    async def __call__(self, prompt: Prompt, rollouts: Sequence[Rollout]) -> list[Rollout]: ...


class Progress:
    """Hears how far the present phase of a step has come. This base class shows nothing."""

    def begin(self, phase: str, total: int, unit: str) -> None:
        pass

    def advance(self, amount: int = 1) -> None:
        pass

    def count_tokens(self, generated: int) -> None:
        pass
