"""Recognize the exceptions by which agent frameworks blame the model. Such a rollout is scored, not left out."""

from rollwright.agents.commands import CommandFailed
from rollwright.core.errors import class_names, last_exception_in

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
    for each in _with_causes(error):
        printed = [last_exception_in(str(each))] if isinstance(each, CommandFailed) else []
        for name in [*class_names(each), *printed]:
            if name in known:
                return name
    return None


def stems_from(limit: Exception, error: BaseException) -> bool:
    """Tell whether an agent ended on the limit. An HTTP client repeats its message, and a command is taken to."""
    return any(isinstance(each, CommandFailed) or str(limit) in str(each) for each in _with_causes(error))


def _with_causes(error: BaseException) -> list[BaseException]:
    errors = [error]
    for each in errors:  # the list grows, and takes each error once, since `raise error from error` makes a cycle
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        errors += [inner for inner in (each.__cause__, *members) if inner is not None and inner not in errors]
    return errors
