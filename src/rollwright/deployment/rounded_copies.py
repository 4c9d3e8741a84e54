"""Stand a bfloat16 copy in for a float32 export, for as long as a run or an evaluation needs it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rollwright.core.errors import InputError
from rollwright.models.config import ModelConfig
from rollwright.models.export import needs_rounded_copy, write_rounded_copy
from rollwright.runs.terminal import Terminal


@dataclass(frozen=True)
class RoundedCopies:
    """A folder serves every loader alike: the learner's ranks, built-in engines and servers."""

    terminal: Terminal
    new_folder: Callable[[], Path]
    """Makes an empty folder that every process of the run can see."""
    run: Callable[[Callable[[], None]], Awaitable[None]]
    """Does work on tensors off the event loop."""

    async def to_load(self, model: ModelConfig) -> ModelConfig:
        """The model itself, or its copy if loading it in `model.dtype` would round its training away."""
        if model.dtype != "bfloat16" or not needs_rounded_copy(model.name):
            return model
        self.terminal.say(f"model    {model.name} is a float32 export, so it is rounded to bfloat16 stochastically")
        try:
            folder = self.new_folder().absolute()
            await self.run(partial(write_rounded_copy, model.name, folder))
        except OSError as error:
            raise InputError(
                f'Cannot write a bfloat16 copy of {model.name}: {error}. Make room, or set model.dtype = "float32".'
            ) from error
        return model.model_copy(update={"name": str(folder)})
