"""`rollwright.train`, and the one training loop."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rollwright.announcing import announce, conclude
from rollwright.build import Parts, build
from rollwright.config import Config
from rollwright.config.identity import changes, defaults_in, restore_defaults, stored_form, weights_digest
from rollwright.config.reading import ConfigSource
from rollwright.core.errors import InputError, LearnerDown, NodeLost, RolloutError, RunError, Stopped
from rollwright.core.protocols import Engine
from rollwright.inputs.learning_rate import set_default_rate
from rollwright.inputs.opening import UnopenedConfig, in_run_folder
from rollwright.inputs.prompt_setup import FILE as SETUP_FILE
from rollwright.inputs.prompt_setup import for_training
from rollwright.inputs.reading import Inputs, read_inputs
from rollwright.rollout.probe import has_finite_logprobs
from rollwright.runs.checkpoints import latest_checkpoint
from rollwright.runs.folder import RunFolder
from rollwright.runs.terminal import Terminal
from rollwright.runtime.event_loop import collecting_afterwards, run_blocking
from rollwright.runtime.fingerprints import own_changes_ignored
from rollwright.runtime.stopping import Stop
from rollwright.runtime.trace import span

log = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class Result:
    metrics: list[dict[str, Any]]
    """The rows of metrics.jsonl, from step 1 even after a resume."""
    evaluations: list[dict[str, Any]]
    """The rows of eval.jsonl."""
    model_path: Path
    """A folder for `from_pretrained`. A run that only samples leaves none."""
    out: Path
    best_path: Path | None = None
    """The model of the best evaluation, or without any of the best training reward, if the run kept one."""
    stop_reason: str | None = None
    """Why the run ended before its last step, if it did."""

    def __repr__(self) -> str:
        return f"<Result: {len(self.metrics)} steps, {len(self.evaluations)} evaluations, model in {self.model_path}>"


def train(config: ConfigSource = None, *, accept_changes: bool = False, fresh: bool = False, **settings: Any) -> Result:
    """Train a model, or go on with the run that the `out` folder holds.

    `config` is a TOML file's path, a dict of the same shape, or a `Config`. Keyword arguments override it, or
    stand in for it: `train(model="...", data=rows, reward=function, steps=20, optim={"lr": 1e-5})`.
    `accept_changes` resumes a run although settings that shape it have changed. `fresh` starts afresh, and moves the
    run that `out` holds to a folder under `out/earlier`.

    Raises `InputError` before any training if something cannot be used, and `RunError` if the run cannot go on.
    On Ctrl-C, SIGTERM or SIGUSR1 it saves a checkpoint and raises `KeyboardInterrupt`.
    """
    unopened = UnopenedConfig.read(config, settings)
    assert unopened.config.out is not None
    folder, terminal = RunFolder(unopened.config.out), Terminal(quiet=unopened.config.log.quiet)
    with terminal.showing():
        terminal.begin("reading the data and the model", 0, "")
        config, source = unopened.open(partial(in_run_folder, folder), learns=True)
        if fresh:
            _require_fresh_start(config, folder, accept_changes=accept_changes)
        inherited = for_training(config, source.setup) if fresh or folder.record_to_resume() is None else {}
        replayed = RunFolder(config.batches.replay).defaults() if config.batches.replay else {}
        restore_defaults(config, inherited | replayed | ({} if fresh else folder.defaults()))
        inputs = read_inputs(config, fresh=fresh, warm_start=source.run)
        inputs.identity["optim.lr"] = set_default_rate(config, None if fresh else folder.record_to_resume())
        inputs.identity["the model's weights"] = weights_digest(config.model.name)
        inputs.identity["the adapter's weights"] = config.model.adapter and weights_digest(config.model.adapter)
        with folder.locked(), own_changes_ignored(inputs.own_functions, inputs.identity):
            moved = folder.set_aside() if fresh else None
            if moved:
                terminal.say(f"The earlier run is now in {moved}")
            folder.require_same_run(partial(changes, present=inputs.identity), or_accept=accept_changes)
            checkpoint = folder.starting_point(inputs.steps)
            inputs.set_clock(folder.began)
            announce(terminal, inputs, checkpoint, inherited)
            stop = Stop()
            try:
                with stop.on_signals():
                    stop_reason = run_blocking(_train_with_restarts(inputs, folder, terminal, stop))
            except (Stopped, KeyboardInterrupt):
                raise KeyboardInterrupt(_how_to_resume(folder)) from None
            except OSError as error:
                raise RunError(f"{error}. {_how_to_resume(folder)}") from error
            except RunError as error:
                error.args = (f"{error}\n{_how_to_resume(folder)}",)
                raise
            metrics, evaluations = list(folder.logs.read("metrics")), list(folder.logs.read("eval"))
        conclude(terminal, inputs, folder, stop_reason)
    best = folder.best if (folder.best / SETUP_FILE).is_file() else None
    return Result(metrics, evaluations, folder.model, folder.path, best, stop_reason)


def sft(config: ConfigSource = None, *, accept_changes: bool = False, fresh: bool = False, **settings: Any) -> Result:
    """Train a model on the responses in the data. It takes what `train` takes, and needs no reward."""
    return train(config, accept_changes=accept_changes, fresh=fresh, **settings | {"algorithm.preset": "sft"})


async def _train_with_restarts(inputs: Inputs, folder: RunFolder, terminal: Terminal, stop: Stop) -> str | None:
    """A restart is a resume, so the buffer, the ledger and the logs go back to the checkpoint with the weights."""
    restarts = 0
    while True:
        try:
            return await _train(inputs, folder, terminal, stop)
        except InputError as error:
            if not restarts:
                raise
            raise RunError(str(error)) from error  # as when no node replaces a lost one
        except (LearnerDown, NodeLost) as error:
            stop.begin_again()
            if stop.is_requested:
                raise Stopped from error
            if restarts >= inputs.config.cluster.max_restarts:
                spent = f"The run has had its {restarts} restarts (cluster.max_restarts)."
                raise RunError(f"{error} {spent}") from error
            restarts += 1
            terminal.warn(f"{error} Starting again from the last checkpoint.")


async def _train(inputs: Inputs, folder: RunFolder, terminal: Terminal, stop: Stop) -> str | None:
    """Build the parts, bring them to the last checkpoint if there is one, run the loop, and export the model."""
    config, checkpoint = inputs.config, latest_checkpoint(folder.path)
    same_settings = checkpoint is None or not changes(checkpoint.identity, inputs.identity)
    async with build(inputs, folder, terminal) as parts:
        if checkpoint is not None:
            await parts.learner.load(checkpoint.folder)
            parts.producer.load(checkpoint.folder, same_settings=same_settings)
        settings, resumed_step = stored_form(config), checkpoint.step if checkpoint else None
        folder.begin(
            settings,
            inputs.identity,
            resumed_step,
            inputs.chat.tokenizer_json(),
            defaults=defaults_in(config),
            split=inputs.split,
            same_settings=same_settings,
            dtype=parts.dtype,
            setup=parts.exporter.setup,
        )
        if config.is_supervised:
            folder.note_taught(inputs.taught_questions())
        parts.recorder.open(settings, resumed_step, inputs.thinking_advice)
        version = await run_loop(parts, stop, resumed_step or 0, inputs.steps)
        if not config.batches.sample_only:
            await parts.exporter.export(version)
        return parts.stop_reason() if version < inputs.steps else None


async def run_loop(parts: Parts, stop: Stop, start: int, last: int) -> int:
    """Train from the weights of version `start` to those of `last`, or until the run ends early. Return their version.

    On a stop it saves and raises `Stopped`. On any failure it saves too, if the weights are sound.
    """
    engine, learner, producer = parts.engine, parts.learner, parts.producer
    version = engine_version = start
    await engine.pause()
    await _resume_engine(parts, publish=start)
    mismatch = await parts.probe()
    parts.guard.check_start(mismatch)
    try:
        await stop.unless_requested(parts.evaluator.run_if_due(start, is_last=start == last))
        while version < last and not parts.stop_reason():
            step = version + 1
            watch = await parts.recorder.begin(step)

            # The engine generates until a batch is complete, and then pauses. What is unfinished stays in the buffer.
            with watch.time("rollout"), collecting_afterwards():
                await stop.unless_requested(producer.fill(version))
                await producer.pause_engine()
                rollouts = producer.take(version)
            parts.recorder.write_ahead(step, rollouts)

            # The learner updates. An engine with devices of its own works on the next batch meanwhile; another sleeps.
            with watch.time("learn"):
                async with _generating_ahead(parts, step) if step in parts.overlapped_steps else _sleeping(engine):
                    await learner.wake()
                    update = await learner.update(parts.make_batch(step, rollouts.groups))
                    producer.commit()
                    version = step

            # The weights move to the paused engine, if they are due, and it resumes.
            measured = update.mismatch
            try:
                with watch.time("publish"):
                    publishes = step % parts.sync_interval == 0 or parts.evaluator.is_due(step, is_last=step == last)
                    engine_version = step if publishes else engine_version
                    if publishes or parts.samples_batches:  # or else it sleeps on until an evaluation
                        await _resume_engine(parts, publish=step if publishes else None)
                if measured is None and publishes:  # the batch had no token of the present weights to compare
                    with span("probe"):
                        measured = await parts.probe()
            finally:  # a step that may be saved must be in the ledger, though the engines have failed
                if measured or engine_version == step:  # an engine that lags is as it was when last measured
                    mismatch = measured
                metrics = parts.step_metrics(step, engine_version, rollouts, update, mismatch, watch)
                await parts.recorder.step(step, rollouts, metrics | await parts.gauges())
            del rollouts  # or their routes and pixels would stay while the next batch is made

            parts.guard.check_step(step, update, measured)
            is_last = step == last or parts.recorder.stop_reason is not None
            if engine_version != step and parts.evaluator.is_due(step, is_last=is_last):  # a callback has ended the run
                await producer.pause_engine()
                await _resume_engine(parts, publish=step)
            await stop.unless_requested(parts.evaluator.run_if_due(step, is_last=is_last))
            if is_last or parts.stop_reason() or parts.saver.is_due(step):
                await parts.saver.save(step)
                await parts.evaluator.keep_best_by_training(step)
        return version
    except Stopped:
        await producer.halt()
        await parts.saver.save(version)
        raise
    except Exception as failure:
        if version == parts.recorder.last_step and not isinstance(failure, LearnerDown):
            await _save_after_failure(parts, version, failure)
        raise


@asynccontextmanager
async def _generating_ahead(parts: Parts, version: int) -> AsyncIterator[None]:
    """Let the engine work, on its old weights, on the batch for `version`. Afterwards it is paused again."""
    await parts.engine.resume()
    prefetch = asyncio.create_task(parts.producer.prefetch(version))
    try:
        yield
    finally:
        prefetch.cancel()
        await asyncio.gather(prefetch, return_exceptions=True)  # the next `fill` meets any error again
    await parts.producer.pause_engine()


@asynccontextmanager
async def _sleeping(engine: Engine) -> AsyncIterator[None]:
    """The paused engine gives up its memory. It wakes in `_resume_engine`, once the learner has given up its own."""
    await engine.sleep()
    yield


async def _resume_engine(parts: Parts, publish: int | None) -> None:
    """Give the device back to the paused engine, with the learner's weights as version `publish` if that is set."""
    await parts.learner.sleep()
    await parts.engine.wake()
    if publish is not None:
        await parts.transport.publish(publish)
    await parts.engine.resume()


async def _save_after_failure(parts: Parts, version: int, failure: Exception) -> None:
    """Save what can be saved. Whatever goes wrong here must not hide the failure itself."""
    try:
        await parts.producer.halt()
        if isinstance(failure, RolloutError) or await has_finite_logprobs(parts.learner):
            await parts.saver.save(version, keep_one_more=not isinstance(failure, RolloutError))
        else:
            log.warning("The weights of step %d give NaN or infinity, so they are not saved.", version)
    except Exception as error:
        log.warning("The weights of step %d could not be saved: %s", version, error)


def _require_fresh_start(config: Config, folder: RunFolder, *, accept_changes: bool) -> None:
    if accept_changes:
        raise InputError("--fresh starts afresh, and --accept-changes goes on from a checkpoint. Pass one of them.")
    for key, name in {
        "model.name": config.model.name,
        "The adapter in model.name": config.model.adapter,
        "algorithm.teacher": config.algorithm.teacher,
    }.items():
        if name is not None and folder.holds_results_in(Path(name)):
            raise InputError(
                f"{key} is a part of the run in {folder.path}, which --fresh would move. Choose a new out."
            )


def _how_to_resume(folder: RunFolder) -> str:
    if (checkpoint := latest_checkpoint(folder.path)) is None:
        return "There is no checkpoint yet, so the same command starts afresh."
    return f"The same command goes on from the checkpoint of step {checkpoint.step}."
