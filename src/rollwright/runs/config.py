"""The [checkpoint], [log] and [callbacks] sections."""

from typing import Annotated

from pydantic import Field, PositiveInt

from rollwright.core.section import Function, MayChange, Section


def is_due(step: int, every: int) -> bool:
    """Apply a setting such as `checkpoint.every`, for which 0 means never."""
    return every > 0 and step % every == 0


class CheckpointConfig(Section):
    """What a resume starts from. One takes 12 bytes for each weight that trains, and the buffer."""

    every: Annotated[int, MayChange] = Field(default=10, ge=0)
    """Steps between checkpoints. The last step always has one, and 0 leaves only that."""
    every_minutes: Annotated[float, MayChange] = Field(default=30.0, ge=0)
    """Also save after the first step that ends so long after the last checkpoint. 0 never does."""
    keep: Annotated[int, MayChange] = Field(default=2, ge=1)
    """How many of the newest checkpoints stay on disk."""


class LogConfig(Section):
    """What is written down and shown."""

    rollouts_every: Annotated[int, MayChange] = Field(default=1, ge=0)
    """Store the rollouts of each step whose number this divides. 0 stores none."""
    quiet: Annotated[bool, MayChange] = False
    """Print warnings only."""
    trace: Annotated[bool, MayChange] = True
    """Write [`trace.json`](debugging.md#the-trace), which takes about 1 kB for each turn of a rollout."""
    profile_steps: Annotated[tuple[PositiveInt, ...], MayChange] = ()
    """Run PyTorch's profiler on these steps, and write what it finds to `profiles/`."""
    tensorboard: Annotated[bool, MayChange] = False
    """Also write the metrics to `tensorboard/` in the run folder."""
    wandb: Annotated[str | None, MayChange] = Field(default=None, min_length=1)
    """Also send the metrics and the config to this project of Weights & Biases."""


class CallbacksConfig(Section):
    """[Your own functions](extending.md#callbacks), each named as a reward is, which are called as the run goes on."""

    on_step: Annotated[tuple[Function, ...], MayChange] = ()
    """Called after each step."""
    on_evaluation: Annotated[tuple[Function, ...], MayChange] = ()
    """Called for each held-out set, after each evaluation."""
    timeout: Annotated[float, MayChange] = Field(default=600.0, gt=0)
    """Seconds for one call."""
