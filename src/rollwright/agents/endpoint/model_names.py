"""Decide which of the model names in requests mean the policy."""

import asyncio
from collections.abc import Sequence
from fnmatch import fnmatchcase

from rollwright.agents.endpoint.api import POLICY, ApiError


class ModelNames:
    """`policy` and the configured names mean the policy.

    With none configured, an agent may call the policy by any one name. If a second name follows, the first may have
    been another model's, and what was sampled for it must not be trained.
    """

    def __init__(self, configured: Sequence[str]) -> None:
        self._configured = configured
        self._first: str | None = None
        self.conflict: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Gets the message that stops the run, once the policy cannot be told from another model."""

    def require_policy(self, name: str) -> None:
        """Raise `ApiError` unless a request with this name may be answered and trained."""
        if self._first is None:
            self._first = name
        if self._configured or self._first == POLICY:
            self._require_known(name)
        elif name != self._first:
            message = (
                f"The agent asks the chat endpoint for two models, {self._first!r:.80} and {name!r:.80}, and only the "
                "policy's calls may be trained. List the names that mean the policy in agent.policy_names. Calls to "
                "any other are then refused, so give another model a client with its own address and key."
            )
            if not self.conflict.done():
                self.conflict.set_result(message)
            raise ApiError(404, "model_not_found", message)

    def _require_known(self, name: str) -> None:
        known = dict.fromkeys((POLICY, *self._configured))
        if name not in known and not any(fnmatchcase(name, pattern) for pattern in known):
            message = (
                f"There is no model {name!r:.80} here, only the policy, as {' or '.join(map(repr, known))}. If that "
                "name means the policy, add it to agent.policy_names. If not, give its client its own address and key."
            )
            raise ApiError(404, "model_not_found", message)
