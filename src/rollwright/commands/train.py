"""Train a model. The same command again resumes, and a larger --steps extends."""

import argparse

from rollwright.commands.flags import add_config, add_resume_flags, settings_of
from rollwright.training import train


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_resume_flags(parser)
    add_config(parser)


def run(args: argparse.Namespace) -> None:
    train(args.config, accept_changes=args.accept_changes, fresh=args.fresh, **settings_of(args))
