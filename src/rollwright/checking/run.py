"""`rollwright.check`: before a long run, show its prompts, some scored responses, an update, and what it needs."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from rollwright.config.identity import restore_defaults
from rollwright.config.reading import ConfigSource
from rollwright.inputs.opening import UnopenedConfig, temporary_store
from rollwright.inputs.prompt_setup import for_training
from rollwright.inputs.reading import Inputs, read_inputs
from rollwright.runs.terminal import Terminal
from rollwright.runtime.event_loop import run_blocking

SECONDS = 45.0


def check(config: ConfigSource = None, *, seconds: float = SECONDS, **settings: Any) -> list[str]:
    """Try a run without starting it, print what is found, and return the advice. It is empty if nothing seems wrong.

    The arguments are those of `train`. `seconds` is for sampling, and again for an update; 0 loads no weights.
    """
    unopened = UnopenedConfig.read(config, settings)
    terminal = Terminal(quiet=unopened.config.log.quiet)
    with terminal.showing(), ExitStack() as cleanup:
        opened, source = unopened.open(temporary_store(cleanup, unopened.config), learns=True)
        restore_defaults(opened, for_training(opened, source.setup))
        advice = _check(read_inputs(opened, warm_start=source.run), terminal, seconds)
        lines = ("  - " + each.replace("\n", "\n    ") for each in advice)
        _show(terminal, "Advice" if advice else "Nothing seems wrong.", lines)
    return advice


def _check(inputs: Inputs, terminal: Terminal, seconds: float) -> list[str]:
    from rollwright.checking import disk, report, setup, trial  # these import torch
    from rollwright.memory.estimate import Workload
    from rollwright.memory.plan import plan_memory
    from rollwright.memory.target import Target, plans_for_absent_card

    def show_samples(tried: trial.Trial) -> None:
        _show(terminal, "Samples", report.sample_lines(tried))
        _show(terminal, "Of all the samples", report.count_lines(tried, config))

    config = inputs.config
    terminal.say("\n".join(inputs.describe()))
    for title, *lines in inputs.previews():
        _show(terminal, title, lines)

    workload = Workload.of_run(inputs)
    plan = plan_memory(config, workload, Target.to_check(config))
    on_disk = disk.disk_need(plan.estimate, inputs.steps)
    _show(terminal, "What the run needs", [*report.need_lines(plan, on_disk), ""])
    advice = [*report.need_advice(plan, on_disk), *report.broken_contracts(config.algorithm)]

    server_problem = setup.server_problem(inputs, plan)
    advice += filter(None, [server_problem])
    if seconds <= 0:
        return advice

    tried, lacks_gpus = None, setup.missing_gpus(config)
    is_startable = plan.fits and config.batches.is_whole_run and not (server_problem or lacks_gpus)
    if plans_for_absent_card(config) and config.cluster.address is None:
        advice.append("That GPU is not here, so nothing was sampled and the reward was not tried.")
    elif is_startable:
        tried = run_blocking(trial.try_run(inputs, terminal, seconds, show_samples))
    elif config.is_supervised:
        advice.append(f"{lacks_gpus or ''} No update was tried.".strip())
    elif plans_for_absent_card(config) or not setup.can_sample_here(config, workload):
        advice.append("The model is too large to load here, so nothing was sampled and the reward was not tried.")
    else:
        tried = run_blocking(trial.try_sampling(inputs, workload, terminal, seconds))
        show_samples(tried)
        if config.batches.is_whole_run:
            advice.append(f"{lacks_gpus or ''} The samples are the built-in engine's, and no update was tried.".strip())
    if tried is None:
        return advice
    if tried.update is not None:
        _show(terminal, "The longest update", report.update_lines(tried.update, config))
    return [*advice, *report.trial_advice(tried, config, inputs.scorer.part_names, inputs.thinking_advice)]


def _show(terminal: Terminal, title: str, lines: Iterable[str]) -> None:
    terminal.say(f"\n{title}", "bold")
    for line in lines:
        terminal.say(line)
