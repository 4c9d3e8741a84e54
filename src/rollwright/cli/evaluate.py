"""Score a model on the config's held-out data, or on --data: mean reward, accuracy and pass@k."""

import argparse

from rollwright.api import evaluate
from rollwright.cli.flags import add_config, settings_of
from rollwright.runs.files import to_json


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--save", metavar="FILE", help="write every rollout to this new JSON Lines file")
    parser.add_argument("--json", action="store_true", help="print only a row of JSON for each data set")
    add_config(parser)


def run(args: argparse.Namespace) -> None:
    rows = evaluate(args.config, save=args.save, **settings_of(args) | ({"log.quiet": True} if args.json else {}))
    for row in rows if args.json else ():
        print(to_json(row))
