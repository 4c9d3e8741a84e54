"""Train a model. The same command again resumes, and a larger --steps extends."""

import argparse

from rollwright.api import train
from rollwright.cli.flags import add_config_flags, settings_of


def declare(parser: argparse.ArgumentParser) -> None:
    parser.usage = "rollwright train [CONFIG] [--model X] [--data X] [--reward X] [--SECTION.KEY X ...]"
    parser.add_argument("config", nargs="?", metavar="CONFIG", help="a TOML file, which flags override")
    add_config_flags(parser)


def run(args: argparse.Namespace) -> None:
    train(args.config, accept_changes=args.accept_changes, **settings_of(args))
