"""The first and the last lines of a training run."""

import logging
import shlex
from collections.abc import Collection, Iterator

from rollwright.config import Config
from rollwright.config.identity import stored_form
from rollwright.inputs.model_source import find_model
from rollwright.inputs.prompt_setup import FILE as SETUP_FILE
from rollwright.inputs.reading import Inputs
from rollwright.models.config import QUANTIZATION_FILE
from rollwright.runs.advice import explain_no_update
from rollwright.runs.checkpoints import Checkpoint
from rollwright.runs.collapse import find_collapse
from rollwright.runs.folder import RunFolder
from rollwright.runs.summary import headline, summary_lines
from rollwright.runs.terminal import Terminal

log = logging.getLogger(__name__)


def announce(terminal: Terminal, inputs: Inputs, checkpoint: Checkpoint | None, inherited: Collection[str]) -> None:
    """Say what is about to run. `inherited` names the settings that it takes from the model's earlier training."""
    if inherited:
        terminal.say(f"set-up   {', '.join(inherited)} as in the model's training")
    for line in inputs.describe():
        terminal.say(line)
    if "lr" not in inputs.config.optim.model_fields_set and not inputs.config.batches.sample_only:
        terminal.say(f"         at the learning rate {inputs.config.optim.lr:g}, the default here (optim.lr)")
    if checkpoint is None:
        terminal.say(f"out      {inputs.config.out}")
    elif checkpoint.step < inputs.steps:
        terminal.say(f"out      {inputs.config.out} (resuming after step {checkpoint.step})")
    else:
        terminal.say(f"out      {inputs.config.out} (already finished: raise steps to train further, or pass --fresh)")
        return
    for lines in inputs.previews() if inputs.replay is None else ():
        terminal.say("\n".join(["", *lines, ""]))


def conclude(terminal: Terminal, inputs: Inputs, folder: RunFolder, stop_reason: str | None) -> None:
    """Say what the run has changed, and where its models are."""
    config, metrics = inputs.config, list(folder.logs.read("metrics"))
    evaluations = list(folder.logs.read("eval")) if inputs.held_out else []
    if config.batches.sample_only:
        terminal.say(f"To learn from these batches, pass --batches.replay {folder.path} and a new --out", "bold")
        return
    if stop_reason is not None:
        terminal.say(f"The run ended after step {len(metrics)} of {inputs.steps}, because {stop_reason.rstrip('.')}.")
    if config.batches.is_whole_run:
        for line in summary_lines(evaluations):
            terminal.say(line, "bold" if inputs.held_out else None)
    settings = stored_form(config)
    if cause := explain_no_update(metrics, settings):
        log.warning("The weights are unchanged, so %s is the model that you began with. %s", folder.model, cause)
        return
    for line in _adapter_lines(config, folder):
        terminal.say(line)
    terminal.say(f"The model is in {folder.model}", "bold")
    collapse = find_collapse(folder.since_last_change(metrics), folder.since_last_change(evaluations), settings)
    if collapse:
        terminal.say(collapse, "bold")
    for line in _best_model_lines(inputs, folder, len(metrics), has_collapsed=collapse is not None):
        terminal.say(line)
    terminal.say(f"To try it: rollwright chat {shlex.quote(str(folder.path))}")


def _adapter_lines(config: Config, folder: RunFolder) -> Iterator[str]:
    adapter = f"The adapter is in {folder.adapter}."
    if (folder.adapter / QUANTIZATION_FILE).exists():
        yield f"{adapter} It belongs on the 4-bit base that its quantization_config.json describes."
    elif config.lora.rank is not None and config.lora.export == "merged":
        rounding = "a cast rounds much of the training away. For bfloat16, use `rollwright export --dtype bfloat16`"
        yield f"{adapter} The merged model is float32, and {rounding}."


def _best_model_lines(inputs: Inputs, folder: RunFolder, last_step: int, *, has_collapsed: bool) -> Iterator[str]:
    """Name the best model, if that is not the last one."""
    if not inputs.config.eval.keep_best:
        return
    best = find_model(str(folder.best)).setup if (folder.best / SETUP_FILE).is_file() else {}
    is_earlier, where = best.get("step", last_step) != last_step, f"That model is in {folder.best}"
    if is_earlier and "scores" in best and inputs.held_out:
        yield f"The best score, {headline(best['scores'])}, was at step {best['step']}. {where}"
    elif is_earlier and "training_scores" in best and has_collapsed:
        score = headline(best["training_scores"])
        yield f"Of the checkpoints, that of step {best['step']} trained best, with {score}. {where}"
    elif has_collapsed and not best:
        yield "No checkpoint trained better than the first steps, so the best model is the one that you began with."
