"""Score rows with `response` and `label`, and print each with its `score`, or with null and an `error`."""

import argparse
from statistics import fmean

from rollwright.commands.flags import add_config_flags, settings_of
from rollwright.commands.output import json_lines
from rollwright.config.reading import read_section
from rollwright.core.errors import InputError
from rollwright.data.config import DataConfig
from rollwright.rewards.config import RewardConfig
from rollwright.rewards.rescoring import rescore
from rollwright.rewards.scorer import RewardScorer
from rollwright.runs.terminal import Terminal, counted
from rollwright.runtime.event_loop import run_blocking


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "rollwright score FILE --reward NAME [--reward.KEY X ...]"
    parser.add_argument("file", metavar="FILE", help="such as one in a run's rollouts folder")
    keys = {f"reward.{name}" for name in RewardConfig.model_fields} | {"data.prompt_key", "data.label_key"}
    add_config_flags(parser, keys)


def run(args: argparse.Namespace) -> None:
    settings = settings_of(args) | {"data.path": args.file}
    data, reward = read_section(DataConfig, settings), read_section(RewardConfig, settings)
    if not (reward.is_set or reward.by_source):
        raise InputError("reward.name is not set. Give it with --reward.")
    terminal = Terminal.on_stderr()
    with terminal.showing(), json_lines() as print_row:
        scorer = RewardScorer(reward)
        for line in scorer.describe():
            terminal.say(f"reward   {line}")
        rows, scores = run_blocking(rescore(data, scorer, print_row))
        mean = f"mean score {fmean(scores):.4g}" if scores else "no score"
        terminal.say(f"{counted(rows, 'row')}: {mean}, {rows - len(scores):,} failed")
