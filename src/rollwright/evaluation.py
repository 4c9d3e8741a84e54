"""`rollwright.evaluate`: score a model on held-out data, with no learner."""

import logging
import os
from contextlib import AsyncExitStack, aclosing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollwright.agents.programs import Program
from rollwright.build import build_evaluation, start_pipeline
from rollwright.config import Config, read_config
from rollwright.config.reading import ConfigSource, flatten
from rollwright.core.errors import InputError, RunError
from rollwright.core.types import Group
from rollwright.data.prompts import PromptSet
from rollwright.inputs.preview import preview
from rollwright.inputs.prompt_setup import with_recorded_setup
from rollwright.inputs.reading import read_chat, read_inputs, read_program
from rollwright.inputs.sources import LengthLimit, SourceLoader, evaluated_rollouts
from rollwright.inputs.thinking import describe_thinking, set_default_length, thinking_in
from rollwright.rewards.scorer import RewardScorer
from rollwright.runs.files import to_json, write_whole
from rollwright.runs.folder import RunFolder
from rollwright.runs.logs import rollout_row
from rollwright.runs.metrics import evaluation_metrics
from rollwright.runs.recorder import warn_of_failures
from rollwright.runs.terminal import Terminal
from rollwright.runtime.event_loop import run_blocking

if TYPE_CHECKING:
    from rollwright.chat.chat import Chat

log = logging.getLogger(__name__)


def evaluate(
    config: ConfigSource = None, *, save: str | os.PathLike[str] | None = None, **settings: Any
) -> list[dict[str, Any]]:
    """Score a model, and return a row like those of eval.jsonl for each data set.

    The arguments are those of `train`. It scores the config's held-out data; if there is none, or if `data` is
    given here, it scores that. `save` names a new JSON Lines file for every rollout.
    """
    given = flatten(settings).keys()
    names_data = bool(given & {"data.path", "data.sources"})
    names_held_out = bool(given & {"eval.data", "eval.sets", "eval.holdout"})
    config = read_config(config, settings)
    if save is not None and (Path(save).exists() or not os.access(Path(save).parent, os.W_OK)):
        raise InputError(f"Cannot save to {save}: it exists already, or its folder cannot be written to.")
    terminal = Terminal(quiet=config.log.quiet)
    with terminal.showing():
        config, recorded = with_recorded_setup(config)
        if recorded:
            terminal.say(f"set-up   {', '.join(recorded)} as in the model's training")
        if config.engine.urls:
            log.warning("The servers in engine.urls may hold other weights, so the built-in engine samples here.")
            config = config.in_one_process()
        sets, scorer, program, chat = _read(config, prefer_data=names_data and not names_held_out)
        evaluated_rollouts(config.eval, sets)
        for each in sets:
            terminal.say(f"data     {each.describe()}")
        for line in scorer.describe():
            terminal.say(f"reward   {line}")
        for line in scorer.describe_accuracy():
            terminal.say(f"accuracy {line}")
        for line in describe_thinking(config, thinking_in(config, chat, sets)):
            terminal.say(line)
        terminal.say("\n".join(["", *preview(sets[0][0], chat, scorer, program), ""]))
        folder = RunFolder(config.out or Path())
        if folder.model.is_dir() and str(folder.model) != config.model.name:
            terminal.say(f"This scores model.name. For the trained model, pass --model {folder.model}")
        results = run_blocking(_run(config, sets, scorer, program, chat, terminal))
    if save is not None:
        _save(Path(save), results)
    return [{"dataset": name, **evaluation_metrics(groups)} for name, groups in results.items()]


def _read(config: Config, *, prefer_data: bool) -> tuple[list[PromptSet], RewardScorer, Program | None, "Chat"]:
    if config.eval.holdout is not None and not prefer_data:  # the very rows that training sets aside
        inputs = read_inputs(_with_out_of_model(config))
        return inputs.held_out, inputs.scorer, inputs.program, inputs.chat
    scorer = RewardScorer(config.reward)
    program = read_program(config.agent, must_reward=config.agent_must_reward)
    loader = SourceLoader(config.data, scorer, program)
    sets = [] if prefer_data else loader.held_out_sets(config.eval)
    if not sets and not prefer_data:
        log.warning("The config has no held-out data, so this scores its training data. Name other rows with --data.")
    sets = sets or loader.training_sets(held_out=True)
    loader.report()
    chat = read_chat(config)
    limit = LengthLimit(chat, config.data.max_prompt_tokens)
    sets = [limit.apply(loader.answered(each)) for each in sets]
    set_default_length(config, thinking_in(config, chat, sets), None)
    return sets, scorer, program, chat


def _with_out_of_model(config: Config) -> Config:
    """A trained model's holdout and its compute type on a CPU are those of its own run, wherever `out` points."""
    model = Path(config.model.name)
    is_trained = model.name == "model" and (model.parent / "run.json").is_file()
    return config.model_copy(update={"out": model.parent}) if is_trained else config


async def _run(
    config: Config,
    sets: list[PromptSet],
    scorer: RewardScorer,
    program: Program | None,
    chat: "Chat",
    terminal: Terminal,
) -> dict[str, list[Group]]:
    from rollwright.deployment import deploy_engines  # these import torch
    from rollwright.memory.estimate import Workload

    assert config.out is not None
    results, logs = {}, RunFolder(config.out).child_logs / "eval"
    workload = Workload.of(config, chat, [], sets)
    async with aclosing(scorer), AsyncExitStack() as cleanup:
        deployed = await deploy_engines(_with_out_of_model(config), chat, scorer, logs, terminal, cleanup, workload)
        await deployed.engine.resume()
        pipeline = await start_pipeline(config, program, chat, deployed, cleanup, logs)
        for each in sets:
            name = each.name
            groups = results[name] = await build_evaluation(config, pipeline, each).run(terminal)
            terminal.evaluation({"dataset": name, **evaluation_metrics(groups)})
            warn_of_failures(groups)
    return results


def _save(path: Path, results: dict[str, list[Group]]) -> None:
    rows = (
        {"dataset": name, **rollout_row(group, rollout)}
        for name, groups in results.items()
        for group in groups
        for rollout in group.rollouts
    )
    try:
        write_whole(path, map(to_json, rows))
    except OSError as error:
        raise RunError(f"Cannot save to {path}: {error.strerror}.") from error
