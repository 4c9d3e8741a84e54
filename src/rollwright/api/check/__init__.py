"""Find out in about a minute what a run would otherwise show after an hour."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from rollwright.algorithms.config import AlgorithmConfig
from rollwright.api.inputs import read_inputs
from rollwright.blocking import run_blocking
from rollwright.config import Config
from rollwright.contracts import check_advantage, check_loss
from rollwright.errors import InputError
from rollwright.runs.terminal import Terminal
from rollwright.section import given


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
        from rollwright.api.check import needs, report, trial  # these import torch

        show(None, inputs.describe())
        for each in inputs.train:
            first = replace(each[0], tools=inputs.program.schemas(each[0])) if inputs.program else each[0]
            size, text = len(inputs.chat.read(first).ids), inputs.chat.render(first)
            show(f"The prompt as the model sees it ({each[0].id}, {size:,} tokens)", [report.excerpt(text, 2000)])

        longest = max(len(inputs.chat.read(each[each.sizes.argmax()]).ids) for each in inputs.train)
        estimate = needs.Estimate.of(config, longest)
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
        show("Advice" if advice else "Nothing seems wrong.", ("  - " + each.replace("\n", "\n    ") for each in advice))


def _broken_contracts(config: AlgorithmConfig) -> Iterator[str]:
    """Sampling does not reach these two plugins."""
    for key, held_to in (("advantage", check_advantage), ("loss", check_loss)):
        if callable(choice := getattr(config, key)) or ":" in choice:
            try:
                held_to(**given(config) | {key: choice})
            except InputError as error:
                yield str(error)
