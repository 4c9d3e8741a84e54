"""Train a model on given responses, with no reward: a warm start for `train`."""

import argparse

from rollwright.commands.flags import add_config, add_resume_flags, settings_of
from rollwright.training import sft


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_resume_flags(parser)
    add_config(parser)
    parser.usage = "rollwright sft [CONFIG] [--model X] [--data X] [--SECTION.KEY X ...]"


def run(args: argparse.Namespace) -> None:
    sft(args.config, accept_changes=args.accept_changes, fresh=args.fresh, **settings_of(args))
