"""The one training loop."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from rollwright.algorithms.advantages import make_batch
from rollwright.config import Config
from rollwright.protocols import Engine, Learner, Transport
from rollwright.rollout.producer import Producer
from rollwright.runs.folder import RunFolder
from rollwright.runs.guard import Guard
from rollwright.runs.metrics import Stopwatch, step_metrics
from rollwright.runs.recorder import Recorder, is_due
from rollwright.types import Mismatch


@dataclass(frozen=True)
class Parts:
    producer: Producer
    engine: Engine
    learner: Learner
    transport: Transport
    guard: Guard
    recorder: Recorder
    folder: RunFolder
    probe: Callable[[], Awaitable[Mismatch]]
    evaluate: Callable[[int], Awaitable[None]]


async def run(parts: Parts, config: Config, start: int, last: int) -> None:
    """Train from the weights of version `start` to those of version `last`."""
    await parts.engine.pause()
    await _publish(parts, start)
    parts.guard.check_start(await parts.probe())
    if start == 0:
        await parts.evaluate(0)

    for step in range(start + 1, last + 1):
        watch = Stopwatch()
        with watch.time("rollout"):
            harvest = await parts.producer.take()
        with watch.time("learn"):
            await parts.engine.pause()
            await parts.engine.sleep()
            await parts.learner.wake()
            update = await parts.learner.update(make_batch(step, harvest.groups))
        with watch.time("publish"):
            await _publish(parts, step)

        mismatch = update.mismatch or await parts.probe()
        parts.recorder.step(step, harvest, step_metrics(step, harvest, update, mismatch, watch))
        parts.guard.check_step(step, update, mismatch)
        if step == last or is_due(step, config.eval.every):
            await parts.evaluate(step)
        if step == last or is_due(step, config.checkpoint.every):
            await _save(parts, step, config.checkpoint.keep)


async def _publish(parts: Parts, version: int) -> None:
    """Hand the device, and the new weights, to the paused engine."""
    await parts.learner.sleep()
    await parts.engine.wake()
    await parts.transport.publish(version)
    await parts.engine.resume()


async def _save(parts: Parts, step: int, keep: int) -> None:
    parts.folder.logs.flush()
    with parts.folder.checkpoints.writing(step, {"producer": parts.producer.state()}, keep) as folder:
        await parts.learner.save(folder)
