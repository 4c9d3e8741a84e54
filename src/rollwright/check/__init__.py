"""Find out in about a minute what a run would otherwise show after an hour."""

from collections.abc import Iterable, Iterator

from rollwright.algorithms.config import AlgorithmConfig
from rollwright.config import Config
from rollwright.config.schema import evaluated_rollouts
from rollwright.contracts import check_advantage, check_loss
from rollwright.core.errors import InputError
from rollwright.core.section import given
from rollwright.inputs.preview import preview
from rollwright.inputs.reading import read_inputs
from rollwright.runs.advice import ConstantParts
from rollwright.runs.terminal import Terminal
from rollwright.runtime.event_loop import run_blocking


def check(config: Config, seconds: float) -> None:
    """Prints what it finds, and writes nothing. `seconds` is for sampling; 0 loads no weights."""
    terminal = Terminal()

    def show(title: str | None, lines: Iterable[str]) -> None:
        if title is not None:
            terminal.say(f"\n{title}", "bold")
        for line in lines:
            terminal.say(line)

    with terminal.showing():
        inputs = read_inputs(config)
        from rollwright.check import report, resources, trial  # these import torch

        show(None, inputs.describe())
        for prompt in inputs.first_prompts():
            title, *lines = preview(prompt, inputs.chat, inputs.scorer, inputs.program)
            show(title, lines)

        longest = max(len(inputs.chat.read(each[each.sizes.argmax()]).ids) for each in inputs.train)
        evaluated = evaluated_rollouts(config, [(len(each.prompts), each.settings) for each in inputs.held_out])
        estimate = resources.Estimate.of(config, longest, evaluated)
        memory, disk = estimate.memory(), estimate.disk(inputs.steps)
        show("What the run needs", [*report.need_lines([*memory, disk]), ""])
        advice = [*report.need_advice(memory, disk), *_broken_contracts(config.algorithm)]

        if not estimate.can_sample_here():
            advice.append("The model is too large to load here, so nothing was sampled and the reward was not tried.")
        elif seconds > 0:
            tried = run_blocking(trial.try_out(inputs, terminal, seconds))
            show("Samples", report.sample_lines(tried))
            show("Of all the samples", report.count_lines(tried, config))
            advice += report.trial_advice(tried, config)
            constant_parts = ConstantParts(inputs.scorer.part_names)
            constant_parts.add(tried.groups)
            advice += constant_parts.report()
        show("Advice" if advice else "Nothing seems wrong.", ("  - " + each.replace("\n", "\n    ") for each in advice))


def _broken_contracts(config: AlgorithmConfig) -> Iterator[str]:
    """Sampling does not reach these two plugins."""
    for key, held_to in (("advantage", check_advantage), ("loss", check_loss)):
        if callable(choice := getattr(config, key)) or ":" in choice:
            try:
                held_to(**given(config) | {key: choice})
            except InputError as error:
                yield str(error)
