"""Score rows with `response` and `label`, and print each with its `score`, or with null and an `error`."""

import argparse
from contextlib import aclosing

from rollwright.api.rescoring import rescore
from rollwright.blocking import run_blocking
from rollwright.cli.flags import add_config_flags, settings_of
from rollwright.config.reading import read_section
from rollwright.data.config import DataConfig
from rollwright.errors import InputError
from rollwright.rewards.config import RewardConfig
from rollwright.rewards.scorer import RewardScorer
from rollwright.runs.files import to_json
from rollwright.runs.terminal import Terminal, counted


def declare(parser: argparse.ArgumentParser) -> None:
    parser.usage = "rollwright score FILE --reward NAME [--reward.KEY X ...]"
    parser.add_argument("file", metavar="FILE", help="such as one in a run's rollouts folder")
    keys = {f"reward.{name}" for name in RewardConfig.model_fields} | {"data.prompt_key", "data.label_key"}
    add_config_flags(parser, keys)


def run(args: argparse.Namespace) -> None:
    settings = settings_of(args) | {"data.path": args.file}
    data, reward = read_section(DataConfig, settings), read_section(RewardConfig, settings)
    if not (reward.is_set or reward.by_source):
        raise InputError("reward.name is not set. Give it with --reward.")
    terminal, scorer = Terminal.for_remarks(), RewardScorer(reward)
    with terminal.showing():
        for line in scorer.describe():
            terminal.say(f"reward   {line}")
        rows, scored, total = run_blocking(_print_rows(data, scorer))
        mean = f"mean score {total / scored:.4g}" if scored else "no score"
        terminal.say(f"{counted(rows, 'row')}: {mean}, {rows - scored:,} failed")


async def _print_rows(data: DataConfig, scorer: RewardScorer) -> tuple[int, int, float]:
    rows, scored, total = 0, 0, 0.0
    async with aclosing(rescore(data, scorer)) as results:
        async for row in results:
            print(to_json(row))
            rows, scored, total = rows + 1, scored + (row["score"] is not None), total + (row["score"] or 0)
    return rows, scored, total
