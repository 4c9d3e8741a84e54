"""Recognize the exceptions by which agent frameworks blame the model. Such a rollout is scored, not left out."""

from collections.abc import Iterator

from rollwright.agents.commands import CommandFailed

LIMITS = frozenset(
    {
        "MaxTurnsExceeded",  # OpenAI Agents SDK
        "GraphRecursionError",  # LangGraph
        "ModelCallLimitExceededError",  # LangChain
        "ToolCallLimitExceededError",  # LangChain
        "UsageLimitExceeded",  # Pydantic AI
        "AgentMaxStepsError",  # smolagents
        "LengthFinishReasonError",  # OpenAI's client
    }
)
"""The model has used up the turns or the tokens that the framework allows."""

BAD_OUTPUT = frozenset(
    {
        "ModelBehaviorError",  # OpenAI Agents SDK
        "OutputParserException",  # LangChain
        "UnexpectedModelBehavior",  # Pydantic AI
        "AgentParsingError",  # smolagents
    }
)
"""The model wrote something that the framework cannot use."""


def find_kind(error: BaseException, known: frozenset[str]) -> str | None:
    """Return the known class that the error is, was raised from or holds as a group.

    Classes go by their names, as in `agent.on_error`, so that no framework has to be imported.
    """
    return next((name for name in _class_names(error) if name in known), None)


def _class_names(error: BaseException) -> Iterator[str]:
    errors = [error]
    for each in errors:  # the list grows, and takes each error once, since `raise error from error` makes a cycle
        yield from (kind.__name__ for kind in type(each).__mro__)
        if isinstance(each, CommandFailed) and each.exception_name:
            yield each.exception_name
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        errors += [inner for inner in (each.__cause__, *members) if inner is not None and inner not in errors]
