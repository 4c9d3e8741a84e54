"""The ways in which a run can be refused or end badly."""

import difflib
import re
import traceback
from collections.abc import Iterable

from rollwright.core.redaction import scrubbed


class _RedactedError(Exception):
    """Its message is for the user, and so holds no secret."""

    def __str__(self) -> str:
        return str(scrubbed(super().__str__()))


class InputError(_RedactedError, ValueError):
    """The config, data, model or run folder cannot be used as given. Raised before any training."""


class NoAnswerError(InputError):
    """A row's label gives no answer: it is missing or empty, a proof, or a worked solution that marks none."""


class RunError(_RedactedError, RuntimeError):
    """A run that had started cannot go on."""


class OutOfMemory(RunError):
    """A pass of the model did not fit on its device. What it had allocated is free again."""


class RolloutError(RunError):
    """No batch or evaluation could be made. The weights are sound, so they can still be saved."""


class CallFailed(RolloutError):
    """A user's function raised, was late, died or returned nonsense. What it raised here is the `__cause__`."""

    kinds: tuple[str, ...] = ()
    """The names of the exception's class and of its bases, as `on_error` knows them."""
    is_overrun = False
    """It was stopped for its time or its memory."""

    @classmethod
    def raised(cls, title: str, error: BaseException) -> "CallFailed":
        failure = cls(f"The {title} failed:\n{describe_failure(error)}")
        failure.kinds = class_names(error)
        return failure

    @classmethod
    def overran(cls, title: str, limit: str, kind: type[Exception] = TimeoutError) -> "CallFailed":
        failure = cls(f"The {title} took more than {limit}.")
        failure.kinds = (kind.__name__,)
        failure.is_overrun = True
        return failure


class RoutesLost(RolloutError):
    """The routes that a handle stands for are no longer in the store."""


class EngineDown(RunError):
    """One engine of a pool is dead, hung or out of reach. The others can take its work."""


class LearnerDown(RunError):
    """A rank of the learner has died, or its batch is lost. The run can go on from its last checkpoint."""


class NodeLost(RunError):
    """An engine's node is gone. The run has saved if it could, and can go on with the nodes that there are."""


class Stopped(Exception):
    """Work was broken off because a stop was requested."""


class StopTraining(Exception):
    """A callback raises this to end the run after the present step, which is evaluated, saved and exported."""


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence for an error that names the known word nearest to a mistyped one, or "" if none is near."""
    matches = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def class_names(error: BaseException) -> tuple[str, ...]:
    return tuple(kind.__name__ for kind in type(error).__mro__)


def last_exception_in(printed: str) -> str | None:
    """Return the class name of the last exception in a printed traceback, which Python puts after the frames."""
    names = re.findall(r'^  File ".*\n(?: .*\n)*(?:\w+\.|<locals>\.)*(\w+)', printed, re.MULTILINE)
    return names[-1] if names else None


def describe_failure(error: BaseException) -> str:
    """Return the traceback from a user's function down, without the frames that called it."""
    inner = error.__traceback__
    while inner is not None and inner.tb_frame.f_globals.get("__name__", "").split(".")[0] in ("rollwright", "asyncio"):
        inner = inner.tb_next
    if inner is None and error.__traceback__ is not None:  # none of it is the user's
        inner = error.__traceback__.tb_next
    return safe_excerpt("".join(traceback.format_exception(type(error), error, inner)).rstrip())


def safe_excerpt(text: str, size: int = 10_000) -> str:
    """Return the text without its secrets, and with a mark in place of its middle if it is longer than `size`."""
    text = str(scrubbed(text))
    if len(text) <= size:
        return text
    return f"{text[: size // 2]} [... {len(text) - size:,} characters cut ...] {text[len(text) - size // 2 :]}"
