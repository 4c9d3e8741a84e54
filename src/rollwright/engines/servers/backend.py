"""What differs from one make of server to another: its command line, its requests and its replies."""

import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

from rollwright.core.errors import InputError
from rollwright.core.protocols import Host, LogprobKind
from rollwright.core.routes import Routes
from rollwright.core.types import FinishReason, Sampling
from rollwright.engines.config import EngineConfig
from rollwright.engines.servers.client import Call
from rollwright.engines.servers.spec import ServerSpec

TOKEN = "<token>"
"""In a command or a variable. inside/serve.py puts the token in its place, so that no list of processes shows it."""
COLOCATED_SHARE = 0.6
"""Of a GPU's memory, for a server that has a sleeping learner beside it."""
_SERVE = Path(__file__).parent / "inside" / "serve.py"

Role = Literal["whole", "prefill", "decode", "router"]


@dataclass(frozen=True)
class Launch:
    """One process of a replica."""

    role: Role
    endpoint: tuple[str, int]
    command: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    gpus: int = 0

    @property
    def url(self) -> str:
        address, port = self.endpoint
        return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


@dataclass(frozen=True)
class Question:
    """One HTTP request's share of a `Request`."""

    ticket: int
    """Its name on the server."""
    ids: list[int]
    """With one placeholder for each image."""
    sampling: Sampling
    seed: int
    images: Sequence[str]
    """As data URLs."""
    routes_from: int


@dataclass(frozen=True)
class Answer:
    ids: Sequence[int]
    logprobs: Sequence[float]
    finish_reason: FinishReason
    prompt_tokens: int | None = None
    routes: Routes | None = None
    """[tokens, layers, top_k] from `routes_from` on, as the server gave them."""
    counts: Mapping[str, float] = field(default_factory=dict)
    """To add to the replica's counters."""


class ServerBackend(ABC):
    """It does no I/O of its own, and refuses on construction what its server cannot do."""

    health_path: ClassVar[str]
    """Answers only if the model's processes do."""
    paused_health_path: ClassVar[str]
    """Answers while they are paused, asleep or loading."""
    metrics_prefix: ClassVar[str | None] = None
    """Of its Prometheus counters of speculative decoding, if that is where it keeps them."""
    finds_stop_strings: ClassVar[bool] = True
    reads_stray_placeholders: ClassVar[bool] = False
    """Whether a prompt with images may hold a further placeholder, which the model sampled."""
    answers_while_waking: ClassVar[bool] = True

    pause: ClassVar[Sequence[Call]]
    """Made once no request is left. Each of these lists goes to every server."""
    resume: ClassVar[Sequence[Call]]
    abort_all: ClassVar[Call]
    sleep: ClassVar[Call]
    """The weights go to the host's memory, since a wake need not be followed by a publication."""
    wake_weights: ClassVar[Call]
    wake_cache: ClassVar[Call]

    def __init__(self, config: EngineConfig, spec: ServerSpec) -> None:
        self.config, self.spec = config, spec
        if spec.routes is not None and config.prefill:
            raise InputError(
                "A decode server does not know the prompt's routes. Set model.routing_replay = false, or leave out "
                "engine.prefill and engine.decode."
            )
        if spec.colocated and config.urls:
            raise InputError("The servers of engine.urls have GPUs of their own, so they cannot be colocated.")

    @property
    @abstractmethod
    def logprob_kind(self) -> LogprobKind: ...

    @abstractmethod
    async def launches(self, host: Host, model: str, seed: int) -> list[Launch]:
        """They take the host's GPUs in order. A router comes last."""

    @abstractmethod
    def ask(self, question: Question) -> Call: ...

    @abstractmethod
    def read(self, question: Question, reply: Any) -> Answer: ...

    @abstractmethod
    def abort(self, ticket: int) -> Call: ...

    @abstractmethod
    def load(self, weights: Path) -> Sequence[Call] | None:
        """None if it reads a folder only when it starts."""

    def command(self, module: str, *arguments: str) -> list[str]:
        python = str(Path(self.config.python).expanduser()) if self.config.python else sys.executable
        return [python, str(_SERVE), module, *arguments]

    def options(self) -> dict[str, Any]:
        return {name.lstrip("-").replace("-", "_"): value for name, value in self.config.options.items()}

    def refuse_options(self, reserved: Collection[str]) -> None:
        if taken := sorted(self.options().keys() & set(reserved)):
            raise InputError(
                f"engine.options cannot hold {taken[0]!r}: the run sets it from its own keys, or depends on its value."
            )

    def roles(self) -> list[Role]:
        prefill: list[Role] = ["prefill"] * self.config.prefill
        decode: list[Role] = ["decode"] * self.config.decode
        return prefill + decode or ["whole"]


def flags(settings: Mapping[str, Any]) -> list[str]:
    """True is a bare flag, False and None are no flag, a list is several words and a table is JSON."""
    words: list[str] = []
    for name, value in settings.items():
        if value is None or value is False:
            continue
        values = [] if value is True else value if isinstance(value, list | tuple) else [value]
        words.append("--" + name.replace("_", "-"))
        words += [json.dumps(each) if isinstance(each, Mapping) else str(each) for each in values]
    return words


def finish_reason(name: object) -> FinishReason:
    match name:
        case "stop" | "length" | "abort":
            return name
    raise ValueError(f"the finish reason is {name!r}")
