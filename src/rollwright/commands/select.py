"""Write the right responses of a run, or of `eval --save`, as data for `sft`."""

import argparse
from pathlib import Path

from rollwright.core.errors import InputError
from rollwright.inputs.selection import Selection
from rollwright.runs.files import to_json, write_whole
from rollwright.runs.terminal import Terminal, counted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", metavar="SOURCE", nargs="+", type=Path, help="a run folder, or a file of rollouts")
    parser.add_argument("--to", metavar="FILE", type=Path, required=True, help="a new JSON Lines file")
    parser.add_argument(
        "--per-prompt", metavar="N", type=int, default=2, help="the most responses to one prompt. Default: %(default)s."
    )
    parser.add_argument("--min-score", metavar="X", type=float, help="take those that score so much, right or not")


def run(args: argparse.Namespace) -> None:
    if args.to.exists():
        raise InputError(f"{args.to} exists already. Choose a new file.")
    if args.per_prompt < 1:
        raise InputError(f"--per-prompt is {args.per_prompt}, and must be at least 1.")
    terminal, selection = Terminal(), Selection(args.per_prompt, args.min_score)
    with terminal.showing():
        for source in args.sources:
            selection.add(source.absolute())
        rows, (solved, prompts) = list(selection.rows()), selection.prompts
        if not rows:
            good = "is right" if args.min_score is None else f"scores {args.min_score:g}"
            raise InputError(f"None of the {counted(selection.rollouts, 'rollout')} {good} and ends by itself.")
        try:
            write_whole(args.to, map(to_json, rows))
        except OSError as error:
            raise InputError(f"Cannot write to {args.to}: {error.strerror}.") from error
        terminal.say(f"Wrote {counted(len(rows), 'row')} to {args.to}, for {solved:,} of {counted(prompts, 'prompt')}.")
