"""Before a long run: show its prompts, a few scored responses, an update, and the memory and disk that it needs."""

import argparse

from rollwright.checking.run import SECONDS, check
from rollwright.commands.flags import add_config, settings_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--seconds",
        type=float,
        default=SECONDS,
        help="for sampling, and again for an update; 0 loads no weights. Default: %(default)g.",
    )
    add_config(parser)


def run(args: argparse.Namespace) -> None:
    check(args.config, seconds=args.seconds, **settings_of(args))
