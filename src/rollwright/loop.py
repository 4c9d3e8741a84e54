"""The one training loop."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from rollwright.algorithms.batch import BatchMaker
from rollwright.core.errors import LearnerDown, RolloutError
from rollwright.core.protocols import Engine, Learner, Transport
from rollwright.core.routes import RouteStore
from rollwright.core.types import Mismatch
from rollwright.rollout.batches import Replayer
from rollwright.rollout.config import RolloutConfig
from rollwright.rollout.evaluation import Evaluator
from rollwright.rollout.probe import computes_numbers
from rollwright.rollout.producer import Producer
from rollwright.runs.guard import Guard
from rollwright.runs.metrics import Metrics, step_metrics
from rollwright.runs.recorder import Recorder
from rollwright.runs.saver import Saver
from rollwright.runtime.stopping import Stop, Stopped

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Parts:
    producer: Producer | Replayer
    make_batch: BatchMaker
    engine: Engine
    learner: Learner
    transport: Transport
    guard: Guard
    recorder: Recorder
    evaluator: Evaluator
    saver: Saver
    probe: Callable[[], Awaitable[Mismatch | None]]
    gauges: Callable[[], Awaitable[Metrics]]
    store: RouteStore | None = None


async def run(parts: Parts, config: RolloutConfig, stop: Stop, start: int, last: int) -> None:
    """Train from the weights of version `start` to those of version `last`.

    On a stop it saves and raises `Stopped`. On any failure it saves too, if the weights are sound.
    """
    version = served = start
    await parts.engine.pause()
    await _hand_over(parts, publish=start)
    parts.guard.check_start(mismatch := await parts.probe())
    try:
        await stop.unless_requested(parts.evaluator.catch_up(start))
        for step in range(start + 1, last + 1):
            watch = await parts.recorder.begin(step)
            with watch.time("rollout"):
                harvest = await stop.unless_requested(parts.producer.take(version))
            with watch.time("learn"):
                async with parts.producer.meanwhile(step if step < last else None):
                    await parts.learner.wake()
                    update = await parts.learner.update(parts.make_batch(step, harvest.groups))
                    parts.producer.commit()
                    version = step
            measured = update.mismatch
            try:
                with watch.time("publish"):
                    if step % config.sync_interval == 0 or parts.evaluator.is_due(step):
                        served = step
                    await _hand_over(parts, publish=step if served == step else None)
                # An engine that lags cannot be compared with the learner, and has not changed since it last was.
                measured = measured or (await parts.probe() if served == step else None)
            finally:  # a step that may be saved must be in the ledger, though the engines have failed
                mismatch = measured or (mismatch if served < step else None)
                metrics = step_metrics(step, served, harvest, update, mismatch, watch) | await parts.gauges()
                await parts.recorder.step(step, harvest, metrics)
            del harvest  # or its routes and pixels would stay while the next batch is made
            parts.guard.check_step(step, update, measured)
            await stop.unless_requested(parts.evaluator.catch_up(step))
            if step == last or parts.saver.is_due(step):
                await parts.saver.save(step)
    except Stopped:
        await parts.producer.halt()
        await parts.saver.save(version)
        raise
    except Exception as failure:
        if version == parts.recorder.last_step and not isinstance(failure, LearnerDown):
            await _rescue(parts, version, failure)
        raise


async def _rescue(parts: Parts, version: int, failure: Exception) -> None:
    """Save what can be saved. Whatever goes wrong here must not hide the failure itself."""
    try:
        await parts.producer.halt()
        if isinstance(failure, RolloutError) or await computes_numbers(parts.learner):
            await parts.saver.save(version, keep_one_more=not isinstance(failure, RolloutError))
        else:
            log.warning("The weights of step %d give NaN or infinity, so they are not saved.", version)
    except Exception as error:
        log.warning("The weights of step %d could not be saved: %s", version, error)


async def _hand_over(parts: Parts, publish: int | None) -> None:
    """Give the device, and perhaps new weights, to the paused engine."""
    await parts.learner.sleep()
    await parts.engine.wake()
    if publish is not None:
        await parts.transport.publish(publish)
    await parts.engine.resume()
