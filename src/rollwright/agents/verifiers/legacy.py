"""Play an environment of verifiers' older interface, which a module's `load_environment` makes."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any

import verifiers as vf
from openai import AsyncOpenAI
from verifiers.clients import OpenAIChatCompletionsClient

from rollwright.agents.verifiers.outcome import Outcome
from rollwright.core.errors import InputError

_MODELS_FAULT = ("EmptyModelResponseError", "ToolParseError", "ToolCallError", "OverlongPromptError")
"""The rubric scores a rollout that ends on one of these."""
_rubric_errors: ContextVar[list[str]] = ContextVar("rubric_errors")


class _RubricErrors(logging.Handler):
    """A rubric gives 0 for a function that raises, and says so only in its log."""

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()).startswith("Error calling reward function"):
            _rubric_errors.get([]).append(message)


@asynccontextmanager
async def playing(name: str, options: Mapping[str, Any]) -> AsyncIterator[Callable[[Any, str], Awaitable[Outcome]]]:
    environment = vf.load_environment(name, **options)
    if environment.requires_group_rollouts:
        raise InputError("Its rubric has a function that scores a whole group, and here each rollout is scored alone.")
    logging.getLogger("verifiers").addHandler(_RubricErrors())
    shared = AsyncOpenAI(api_key="unused", timeout=None, max_retries=0)

    async def play(task: Any, base_url: str) -> Outcome:
        raised: list[str] = []
        _rubric_errors.set(raised)
        client = OpenAIChatCompletionsClient(shared.with_options(base_url=base_url))
        output = await environment.run_rollout(task, client, "policy", {})
        if (error := output.get("error")) and error["error"] not in _MODELS_FAULT:
            return Outcome(error=error["error_chain_repr"])
        # The library drops an empty reply, and a function that reads the last message then has none.
        if raised and not (error and not output["completion"]):
            return Outcome(error=raised[0], in_rubric=True)
        return Outcome(output["reward"], dict(output["metrics"] or {}))

    try:
        yield play
    finally:
        await environment._teardown()  # the library calls it only at exit, which a killed process skips
