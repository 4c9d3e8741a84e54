"""The interface that every kind of agent implements."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollwright.agents.policy import Policy
from rollwright.agents.session import Session
from rollwright.core.prompts import Prompt, Schemas
from rollwright.data.equality import TaskColumns


@dataclass(frozen=True)
class Ending:
    """What an agent hands back when it ends."""

    result: object = None
    """None, the response as text, or a reward: a dict with `score`, or a bare number from a user's function."""
    state: Mapping[str, Any] = field(default_factory=dict)


class Program(ABC):
    """An agent of any kind. Each call of it plays one rollout."""

    description: str
    fingerprint: str
    own_code: Sequence[Any]
    """The user's functions and classes, or the content of a command's scripts."""
    uses_endpoint = True
    may_reward = False
    takes_begun_turn = False
    """Whether a row that ends in a begun turn of the assistant reaches the model so."""
    task_columns: TaskColumns | None = None
    """The columns that decide a row's task, or None if it reads none."""

    def check(self, prompt: Prompt) -> None:  # noqa: B027
        """Refuse, before any training, a row that it could never take."""

    def schemas(self, prompt: Prompt) -> Schemas:
        """Return the schemas of the tools that it is known to show."""
        return ()

    async def start(self) -> None:  # noqa: B027
        """Start what all its rollouts share."""

    async def aclose(self) -> None:  # noqa: B027
        """End what `start` began, also if that failed."""

    @abstractmethod
    async def __call__(self, prompt: Prompt, policy: Policy, session: Session) -> Ending: ...


def joined(content: Any, observation: Any) -> Any:
    """Add what an environment first shows to a message's content."""
    if isinstance(content, str) and isinstance(observation, str):
        return content + observation
    return [
        part
        for each in (content, observation)
        for part in ([{"type": "text", "text": each}] if isinstance(each, str) else each)
    ]
