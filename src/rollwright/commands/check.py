"""Before a long run: show its prompts, a few scored responses, an update, and the memory and disk that it needs."""

import argparse
from collections.abc import Iterable

from rollwright.commands.flags import add_config, settings_of
from rollwright.config import read_config
from rollwright.inputs.preview import preview
from rollwright.inputs.reading import read_inputs
from rollwright.runs.terminal import Terminal
from rollwright.runtime.event_loop import run_blocking


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--seconds",
        type=float,
        default=45.0,
        help="for sampling, and again for an update; 0 loads no weights. Default: 45.",
    )
    add_config(parser)


def run(args: argparse.Namespace) -> None:
    config, terminal = read_config(args.config, settings_of(args)), Terminal()

    def show(title: str, lines: Iterable[str]) -> None:
        terminal.say(f"\n{title}", "bold")
        for line in lines:
            terminal.say(line)

    with terminal.showing():
        inputs = read_inputs(config)
        from rollwright.check import disk, report, setup, trial  # these import torch
        from rollwright.memory.estimate import Workload
        from rollwright.memory.plan import plan_memory
        from rollwright.memory.target import Target, plans_for_absent_card

        terminal.say("\n".join(inputs.describe()))
        for prompt in inputs.first_prompts():
            title, *lines = preview(prompt, inputs.chat, inputs.scorer, inputs.program)
            show(title, lines)

        workload = Workload.of(config, inputs.chat, inputs.train, inputs.held_out)
        plan = plan_memory(config, workload, Target.to_check(config))
        on_disk = disk.disk_need(plan.estimate, inputs.steps)
        show("What the run needs", [*report.need_lines(plan, on_disk), ""])
        advice = [*report.need_advice(plan, on_disk), *report.broken_contracts(config.algorithm)]

        server_problem = setup.server_problem(inputs, plan)
        advice += filter(None, [server_problem])

        tried, lacks_gpus = None, setup.missing_gpus(config)
        is_startable = plan.fits and config.batches.is_whole_run and not (server_problem or lacks_gpus)
        if args.seconds <= 0:
            pass
        elif plans_for_absent_card(config) and config.cluster.address is None:
            advice.append("That GPU is not here, so nothing was sampled and the reward was not tried.")
        elif is_startable:
            tried = run_blocking(trial.try_run(inputs, terminal, args.seconds))
        elif plans_for_absent_card(config) or not setup.can_sample_here(config, workload):
            advice.append("The model is too large to load here, so nothing was sampled and the reward was not tried.")
        else:
            tried = run_blocking(trial.try_sampling(inputs, workload, terminal, args.seconds))
            if config.batches.is_whole_run:
                advice.append(
                    f"{lacks_gpus or ''} The samples are the built-in engine's, and no update was tried.".strip()
                )
        if tried is not None:
            show("Samples", report.sample_lines(tried))
            show("Of all the samples", report.count_lines(tried, config))
            if tried.update is not None:
                show("The longest update", report.update_lines(tried.update, config))
            advice += report.trial_advice(tried, config, inputs.scorer.part_names, inputs.thinking_advice)
        show("Advice" if advice else "Nothing seems wrong.", ("  - " + each.replace("\n", "\n    ") for each in advice))
