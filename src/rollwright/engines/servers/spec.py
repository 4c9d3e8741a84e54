"""What a server must know of the run, beyond the [engine] section."""

from dataclasses import dataclass, field
from pathlib import Path

from rollwright.chat.chat import Chat
from rollwright.core.protocols import Progress
from rollwright.core.types import Sampling
from rollwright.models.routing import RouteShape


@dataclass(frozen=True)
class ServerSpec:
    model: str
    """A name on the hub, or a folder."""
    dtype: str
    """`float32` or `bfloat16`."""
    device: str
    """`cpu` or `cuda`."""
    chat: Chat
    sampling: Sampling
    """The training's. It decides which kind of logprobs a server is launched to give."""
    logs: Path
    routes: RouteShape | None = None
    """The policy's `routers`, if routes are to be recorded."""
    colocated: bool = False
    """The learner uses the same GPUs, so sleeping must free their memory."""
    seed: int = 0
    progress: Progress = field(default_factory=Progress)
    """Hears of tokens as they arrive."""
