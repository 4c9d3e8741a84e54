"""Whether work may go on, and deadlines that stand still while it may not."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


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

    @asynccontextmanager
    async def deadline(self, seconds: float) -> AsyncIterator[None]:
        async with asyncio.timeout(seconds if self.is_open else None) as deadline:
            self._left[deadline] = seconds
            try:
                yield
            finally:
                del self._left[deadline]
