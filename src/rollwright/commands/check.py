"""Before a long run: show its prompts, a few scored responses, and the memory and disk that it needs."""

import argparse

from rollwright.check import check
from rollwright.commands.flags import add_config, settings_of
from rollwright.config import read_config


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seconds", type=float, default=45.0, help="for sampling; 0 loads no weights. Default: 45.")
    add_config(parser)


def run(args: argparse.Namespace) -> None:
    check(read_config(args.config, settings_of(args)), args.seconds)
