"""What the two ways of streaming weights share: calling all receivers from a rank of the learner."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from rollwright.core.errors import EngineDown, RunError
from rollwright.core.protocols import Post, WeightReceiver
from rollwright.engines.servers.backend import WeightApi
from rollwright.runtime.event_loop import gather_or_cancel


@dataclass
class StreamSink:
    """After a failure a receiver may hold part of the weights, and must be started again."""

    api: WeightApi
    seconds: float
    receivers: Sequence[WeightReceiver]

    @property
    def checkpoint_layout(self) -> bool:
        return self.api.checkpoint_layout

    @property
    def key(self) -> str:
        return "+".join(receiver.id for receiver in self.receivers)

    def post_to_all(self, posts: Sequence[Post]) -> None:
        for post in posts:
            self.post_to_each([post] * len(self.receivers))

    def post_to_each(self, posts: Sequence[Post], collective: Callable[[], Awaitable[None]] | None = None) -> None:
        """Make a call to each receiver, beside a collective that would wait for ever for one that has failed."""

        async def run() -> None:
            calls = [each.post(post, self.seconds) for each, post in zip(self.receivers, posts, strict=True)]
            async with asyncio.timeout(self.seconds):
                await gather_or_cancel(calls if collective is None else [*calls, collective()])

        try:
            asyncio.run(run())
        except RunError:
            raise
        except TimeoutError:
            raise EngineDown(f"Streaming weights stood still at {posts[0].path} for {self.seconds:g} s.") from None
        except Exception as error:
            raise EngineDown(f"Streaming weights failed at {posts[0].path}: {error}") from error
