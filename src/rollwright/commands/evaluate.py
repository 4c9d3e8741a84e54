"""Score a model on the config's held-out data, or on --data: mean reward, accuracy and pass@k."""

import argparse

from rollwright.commands.flags import add_config, settings_of
from rollwright.commands.output import json_lines
from rollwright.evaluation import evaluate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--save", metavar="FILE", help="write every rollout to this new JSON Lines file")
    parser.add_argument("--json", action="store_true", help="print only a row of JSON for each data set")
    add_config(parser)


def run(args: argparse.Namespace) -> None:
    if not args.json:
        evaluate(args.config, save=args.save, **settings_of(args))
        return
    with json_lines() as print_row:
        for row in evaluate(args.config, save=args.save, **settings_of(args) | {"log.quiet": True}):
            print_row(row)
