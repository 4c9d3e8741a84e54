"""Call a user's function under a deadline, and report a failure in one form. All kinds of plugin go through here."""

import asyncio
import inspect
import operator
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from rollwright.core.errors import CallFailed, Stopped
from rollwright.runtime.dispatcher import Restart, dispatcher
from rollwright.runtime.event_loop import uncancellable
from rollwright.runtime.plugins import Parameters, code_of, is_async, is_builtin, load_plugin, name_of
from rollwright.runtime.threads import Job, Limits, ThreadAffinity

__all__ = ["Executor", "Limits", "Restart", "ThreadAffinity"]


class Executor:
    """Runs one function in this process, on the thread that `dispatcher.py` chooses. `WorkerPool` is for processes.

    The function is a callable, `file.py:function`, `package.module:function`, or a name in `builtins`. Its `kind`, such
    as "reward", is for messages. With `offers`, it may name any of those arguments, and gets just those that it names.
    """

    def __init__(
        self,
        function: str | Callable[..., Any],
        kind: str,
        limits: Limits,
        *,
        builtins: Mapping[str, Callable[..., Any]] | None = None,
        offers: Collection[str] = (),
        affinity: ThreadAffinity | None = None,
    ) -> None:
        if isinstance(function, str):
            function = (builtins or {}).get(function) or load_plugin(function, kind, builtins or ())
        self.function = function
        self._title = f"{kind} {name_of(function)}"
        self._limits, self._affinity = limits, affinity
        self._is_async = is_async(function)
        self._code = affinity.owner if affinity else code_of(function) or type(function)
        self._parameters = Parameters(function).within(offers, kind) if offers else None

    async def call(self, /, *args: Any, **kwargs: Any) -> Any:
        """Raises `CallFailed`. A cancellation is passed on to the function, which then has its grace to clean up."""
        result = await self._wait(self._submit(self._bind(args, kwargs), self._is_async))
        if inspect.isawaitable(result):  # from a lambda or a decorator
            return await self._wait(self._submit(lambda: result, is_async=True))
        return result

    def call_blocking(self, /, *args: Any, wrapper: Callable[..., Any] = operator.call, **kwargs: Any) -> Any:
        """Call a plain function from plain code, on any thread. `wrapper` makes the call on the chosen thread."""
        start = self._bind(args, kwargs)
        if is_builtin(self.function):  # it is known to end, and is spared the change of thread
            return start()
        return self._result(self._submit(partial(wrapper, start), is_async=False))

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
        return partial(self.function, *args, **(self._parameters.pick(kwargs) if self._parameters else kwargs))

    def _submit(self, start: Callable[[], Any], is_async: bool) -> Job:
        job = Job(self._title, start, is_async, self._limits, self._code, self._affinity)
        dispatcher.submit(job)
        return job

    async def _wait(self, job: Job) -> Any:
        ended = asyncio.wrap_future(job.ended)
        try:
            await asyncio.shield(ended)
        except asyncio.CancelledError:
            job.cancel()
            await uncancellable(asyncio.wait([ended]))
            raise
        return self._result(job)

    def _result(self, job: Job) -> Any:
        result, error = job.ended.result()
        if job.is_late:
            raise CallFailed.overran(self._title, str(self._limits))
        if isinstance(error, Restart | Stopped):
            raise error
        if error is not None:
            raise CallFailed.raised(self._title, error) from error
        return result
