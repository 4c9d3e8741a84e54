"""`rollwright.train`."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from rollwright import loop
from rollwright.config import Config, read_config
from rollwright.config.identity import changes, defaults_in, weights_digest, with_defaults
from rollwright.config.reading import ConfigSource
from rollwright.config.stored import stored_form
from rollwright.core.errors import InputError, LearnerDown, NodeLost, RunError
from rollwright.core.protocols import Learner
from rollwright.inputs.preview import preview
from rollwright.inputs.prompt_setup import record_setup
from rollwright.inputs.reading import Inputs, read_inputs
from rollwright.runs.advice import explain_no_update
from rollwright.runs.checkpoints import Checkpoint
from rollwright.runs.exports import exporting_to
from rollwright.runs.folder import RunFolder
from rollwright.runs.terminal import Terminal
from rollwright.runtime.event_loop import run_blocking
from rollwright.runtime.fingerprints import own_changes_ignored
from rollwright.runtime.stopping import Stop, Stopped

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
    config = read_config(config, settings)
    assert config.out is not None
    folder, terminal = RunFolder(config.out), Terminal(quiet=config.log.quiet)
    if fresh:
        _require_fresh_start(config, folder, accept_changes=accept_changes)
    replayed = RunFolder(config.batches.replay).defaults() if config.batches.replay else {}
    config = with_defaults(config, replayed | ({} if fresh else folder.defaults()))
    with terminal.showing():
        terminal.begin("reading the data and the model", 0, "")
        inputs = read_inputs(config, fresh=fresh)
        inputs.identity["the model's weights"] = weights_digest(config.model.name)
        with folder.locked(), own_changes_ignored(inputs.own_functions, inputs.identity):
            if fresh and (moved := folder.set_aside()):
                terminal.say(f"The earlier run is now in {moved}")
            folder.require_same_run(partial(changes, present=inputs.identity), or_accept=accept_changes)
            checkpoint = folder.starting_point(inputs.steps)
            inputs = replace(inputs, chat=replace(inputs.chat, now=folder.began))
            _announce(terminal, inputs, checkpoint)
            try:
                with (stop := Stop()).on_signals():
                    run_blocking(_train_with_restarts(inputs, folder, terminal, stop))
            except (Stopped, KeyboardInterrupt):
                raise KeyboardInterrupt(_way_on(folder)) from None
            except OSError as error:
                raise RunError(f"{error}. {_way_on(folder)}") from error
            except RunError as error:
                error.args = (f"{error}\n{_way_on(folder)}",)
                raise
            result = Result(
                list(folder.logs.read("metrics")), list(folder.logs.read("eval")), folder.model, folder.path
            )
        _conclude(terminal, inputs, result)
    return result


def _require_fresh_start(config: Config, folder: RunFolder, *, accept_changes: bool) -> None:
    if accept_changes:
        raise InputError("--fresh starts afresh, and --accept-changes goes on from a checkpoint. Pass one of them.")
    for key, name in (("model.name", config.model.name), ("algorithm.teacher", config.algorithm.teacher)):
        if name is not None and folder.holds_results_in(Path(name)):
            raise InputError(
                f"{key} is a part of the run in {folder.path}, which --fresh would move. Choose a new out."
            )


async def _train_with_restarts(inputs: Inputs, folder: RunFolder, terminal: Terminal, stop: Stop) -> None:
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


async def _train(inputs: Inputs, folder: RunFolder, terminal: Terminal, stop: Stop) -> None:
    from rollwright.build import assemble  # imports torch

    config, checkpoint = inputs.config, folder.checkpoints.latest()
    same = checkpoint is None or not changes(checkpoint.state["identity"], inputs.identity)
    async with assemble(inputs, folder, terminal) as parts:
        if checkpoint is not None:
            await parts.learner.load(checkpoint.folder)
            images = inputs.chat.images if same else None  # other settings may not take the stored prompts
            restore = images.restore if images else None
            parts.producer.load(checkpoint.folder, same_settings=same, store=parts.store, restore=restore)
        stored, after = stored_form(config), checkpoint.step if checkpoint else None
        tokenizer = inputs.chat.tokenizer_json()
        folder.begin(
            stored,
            inputs.identity,
            after,
            tokenizer,
            defaults=defaults_in(config),
            split=inputs.split,
            same_settings=same,
        )
        parts.recorder.open(stored, after)
        await loop.run(parts, config.rollout, stop, after or 0, inputs.steps)
        if not config.batches.sample_only:
            await _export(inputs, parts.learner, folder)


async def _export(inputs: Inputs, learner: Learner, folder: RunFolder) -> None:
    """The adapter comes first, since it is small and the merged model may fill the disk."""
    config = inputs.config
    adapter = [] if config.lora.rank is None else [(folder.adapter, learner.export_adapter)]
    for target, write_weights in [*adapter, (folder.model, learner.export)]:
        with exporting_to(target) as draft:
            await write_weights(draft)
            inputs.chat.save(draft, config.rollout.stop_ids)
            record_setup(stored_form(config), draft)


def _way_on(folder: RunFolder) -> str:
    if (checkpoint := folder.checkpoints.latest()) is None:
        return "There is no checkpoint yet, so the same command starts afresh."
    return f"The same command goes on from the checkpoint of step {checkpoint.step}."


def _announce(terminal: Terminal, inputs: Inputs, checkpoint: Checkpoint | None) -> None:
    for line in inputs.describe():
        terminal.say(line)
    if checkpoint is None:
        terminal.say(f"out      {inputs.config.out}")
    elif checkpoint.step < inputs.steps:
        terminal.say(f"out      {inputs.config.out} (resuming after step {checkpoint.step})")
    else:
        terminal.say(f"out      {inputs.config.out} (already finished: raise steps to train further, or pass --fresh)")
        return
    if inputs.replay is None:
        for prompt in inputs.first_prompts():
            terminal.say("\n".join(["", *preview(prompt, inputs.chat, inputs.scorer, inputs.program), ""]))


def _conclude(terminal: Terminal, inputs: Inputs, result: Result) -> None:
    batches = inputs.config.batches
    if batches.sample_only:
        terminal.say(f"To learn from these batches, pass --batches.replay {result.out} and a new --out", "bold")
        return
    if batches.is_whole_run:
        terminal.summary(result.evaluations if inputs.held_out else [])
    if cause := explain_no_update(result.metrics, stored_form(inputs.config)):
        log.warning("The weights are unchanged, so %s is the model that you began with. %s", result.model_path, cause)
    else:
        if inputs.config.lora.rank is not None and inputs.config.lora.export == "merged":
            terminal.say(
                f"The adapter is in {RunFolder(result.out).adapter}. Serve that where bfloat16 is needed: the merged "
                "model is float32, and a cast rounds much of the training away."
            )
        terminal.say(f"The model is in {result.model_path}", "bold")
