"""`rollwright.evaluate`: score a model on held-out data, with no learner."""

import logging
import os
from contextlib import AsyncExitStack, ExitStack, aclosing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollwright.agents.program import Program
from rollwright.build import build_evaluation, start_pipeline
from rollwright.config import Config
from rollwright.config.reading import ConfigSource, flatten
from rollwright.core.errors import InputError, RunError
from rollwright.data.prompts import PromptSet
from rollwright.inputs.model_source import ModelSource
from rollwright.inputs.opening import UnopenedConfig, temporary_store
from rollwright.inputs.preview import preview
from rollwright.inputs.prompt_setup import with_recorded_setup
from rollwright.inputs.reading import read_chat, read_inputs, read_program
from rollwright.inputs.sources import LengthLimit, SourceLoader, at_most, evaluated_rollouts
from rollwright.inputs.thinking import describe_thinking, set_default_length, thinking_in
from rollwright.rewards.scorer import RewardScorer
from rollwright.runs.files import write_whole
from rollwright.runs.folder import RunFolder
from rollwright.runs.logs import rollout_lines
from rollwright.runs.metrics import EvalResult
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
    unopened = UnopenedConfig.read(config, settings)
    if save is not None and (Path(save).exists() or not os.access(Path(save).parent, os.W_OK)):
        raise InputError(f"Cannot save to {save}: it exists already, or its folder cannot be written to.")
    terminal = Terminal(quiet=unopened.config.log.quiet)
    with terminal.showing(), ExitStack() as cleanup:
        if unopened.config.engine.urls:
            log.warning("The servers in engine.urls may hold other weights, so the built-in engine samples here.")
            unopened = replace(unopened, config=unopened.config.in_one_process())
        config, source = unopened.open(temporary_store(cleanup, unopened.config), learns=False)
        config, recorded = with_recorded_setup(config, source.setup)
        folder = RunFolder(config.out or Path())
        logs = folder.child_logs / "eval"
        if source.run is not None and not source.is_warm_start:
            # That run's holdout, and its compute type on a CPU, apply wherever `out` points.
            config = config.model_copy(update={"out": source.run.path})
        if recorded:
            terminal.say(f"set-up   {', '.join(recorded)} as in the model's training")
        sets, scorer, program, chat = _read(config, source, prefer_data=names_data and not names_held_out)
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
        if folder.model.is_dir() and (source.run is None or source.run.path != folder.path):
            terminal.say(f"This scores model.name. For the trained model, pass --model {folder.model}")
        results = run_blocking(_run(config, sets, scorer, program, chat, terminal, logs))
    if save is not None:
        _save(Path(save), results)
    return [{"dataset": each.name, **each.metrics} for each in results]


def _read(
    config: Config, source: ModelSource, *, prefer_data: bool
) -> tuple[list[PromptSet], RewardScorer, Program | None, "Chat"]:
    if config.eval.holdout is not None and not prefer_data:  # the very rows that training sets aside
        inputs = read_inputs(config, warm_start=source.run)
        if not inputs.held_out:
            raise InputError(f"No prompt that {config.out} holds out is in this data. Name rows to score with --data.")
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
    sets = [limit.apply(at_most(loader.answered(each), config.eval.limit)) for each in sets]
    set_default_length(config, thinking_in(config, chat, sets), None)
    return sets, scorer, program, chat


async def _run(
    config: Config,
    sets: list[PromptSet],
    scorer: RewardScorer,
    program: Program | None,
    chat: "Chat",
    terminal: Terminal,
    logs: Path,
) -> list[EvalResult]:
    from rollwright.deployment import deploy_engines  # these import torch
    from rollwright.memory.estimate import Workload

    results, workload = [], Workload.of(config, chat, [], sets)
    async with aclosing(scorer), AsyncExitStack() as cleanup:
        deployed = await deploy_engines(config, chat, scorer, logs, terminal, cleanup, workload)
        await deployed.engine.resume()
        pipeline = await start_pipeline(config, program, chat, deployed, cleanup, logs)
        for each in sets:
            results.append(result := await build_evaluation(config, pipeline, each).run(terminal))
            terminal.evaluation({"dataset": result.name, **result.metrics})
            warn_of_failures(result.groups)
    return results


def _save(path: Path, results: list[EvalResult]) -> None:
    """Images go into a folder beside the file."""
    named = ((group, {"dataset": each.name}) for each in results for group in each.groups)
    try:
        write_whole(path, rollout_lines(named, path.parent, f"{path.stem}-images"))
    except OSError as error:
        raise RunError(f"Cannot save to {path}: {error.strerror}.") from error
