"""Find out in about a minute what a run would otherwise show after an hour."""

from collections.abc import Iterable

from rollwright.api.blocking import run_blocking
from rollwright.api.inputs import read_inputs
from rollwright.config import Config
from rollwright.runs.terminal import Terminal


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
            size, text = len(inputs.chat.read(each[0]).ids), inputs.chat.render(each[0])
            show(f"The prompt as the model sees it ({each[0].id}, {size:,} tokens)", [report.excerpt(text, 2000)])

        longest = max(len(inputs.chat.read(each[each.sizes.argmax()]).ids) for each in inputs.train)
        estimate = needs.Estimate.of(config, longest)
        memory, disk = estimate.memory(), estimate.disk(inputs.steps)
        show("What the run needs", [*report.need_lines([*memory, disk]), ""])
        advice = list(report.need_advice(memory, disk))

        if not estimate.can_sample_here():
            advice.append("The model is too large to load here, so nothing was sampled and the reward was not tried.")
        elif seconds > 0:
            tried = run_blocking(trial.try_out(inputs, terminal, seconds))
            show("Samples", report.sample_lines(tried))
            show("Of all the samples", report.count_lines(tried, config))
            advice += report.trial_advice(tried, config)
        show("Advice" if advice else "Nothing seems wrong.", ("  - " + each.replace("\n", "\n    ") for each in advice))
