"""Whether work may go on, and deadlines that stand still while it may not."""

import asyncio
from typing import Any


class PauseGate:
    def __init__(self) -> None:
        self._open = asyncio.Event()
        self._open.set()
        self._left: dict[asyncio.Timeout, float] = {}
        """The seconds that each deadline had when the gate was last shut."""

    @property
    def is_open(self) -> bool:
        return self._open.is_set()

    def open(self) -> None:
        if not self.is_open:
            self._open.set()
            for deadline, left in self._left.items():
                if not deadline.expired():
                    deadline.reschedule(asyncio.get_running_loop().time() + left)

    def shut(self) -> None:
        self._open.clear()
        for deadline in self._left:
            if (when := deadline.when()) is not None and not deadline.expired():
                self._left[deadline] = when - asyncio.get_running_loop().time()
                deadline.reschedule(None)

    async def opened(self) -> None:
        while not self.is_open:
            await self._open.wait()

    def deadline(self, seconds: float) -> "_Deadline":
        return _Deadline(asyncio.timeout(seconds if self.is_open else None), seconds, self._left)


class _Deadline:
    """An `asyncio.timeout` that its gate knows of."""

    def __init__(self, timeout: asyncio.Timeout, seconds: float, known: dict[asyncio.Timeout, float]) -> None:
        self._timeout, self._seconds, self._known = timeout, seconds, known

    async def __aenter__(self) -> None:
        self._known[await self._timeout.__aenter__()] = self._seconds

    async def __aexit__(self, *error: Any) -> None:
        del self._known[self._timeout]
        await self._timeout.__aexit__(*error)
