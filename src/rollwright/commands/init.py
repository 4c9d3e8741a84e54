"""Write a starter config, data and reward into a folder."""

import argparse
import shlex
from pathlib import Path

from rollwright.recipes import RECIPES, write_recipe
from rollwright.runs.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help=f"one of: {', '.join(RECIPES)}")
    parser.add_argument("folder", metavar="DIR", type=Path)


def run(args: argparse.Namespace) -> None:
    written = shlex.quote(str(write_recipe(args.recipe, args.folder)))
    command = f"sbatch {written} config.toml" if args.recipe == "slurm" else f"rollwright train {written}"
    if args.recipe == "orders":
        first, warm = (shlex.quote(str(args.folder / name)) for name in ("sft.toml", "warm"))
        command = f"rollwright sft {first}\n  {command} --model {warm}"
    print(printable(f"Wrote the recipe to {args.folder}. To train it:\n  {command}"))
