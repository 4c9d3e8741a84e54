"""Write a run's model for use elsewhere: as merged weights, an adapter or GGUF, with a model card."""

import argparse

from rollwright.exporting.run import DTYPES, export


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder, its best/ or model/, a checkpoint or an adapter")
    parser.add_argument("--to", metavar="PATH", required=True, help="a new folder, or for GGUF alone a new .gguf file")
    parser.add_argument("--format", choices=list(DTYPES), default="merged", help="Default: %(default)s.")
    parser.add_argument(
        "--dtype",
        choices=DTYPES["gguf"],
        default="auto",
        help="the weights' type, rounded so as to keep the training. Default: %(default)s, which rounds nothing.",
    )
    parser.add_argument("--converter", metavar="FILE", help="llama.cpp's convert_hf_to_gguf.py, if not on the PATH")
    parser.add_argument("--push", metavar="ORG/NAME", help="also upload it to this new, private repository on the hub")
    parser.add_argument("--public", action="store_true", help="make that repository public")


def run(args: argparse.Namespace) -> None:
    export(
        args.run,
        to=args.to,
        format=args.format,
        dtype=args.dtype,
        converter=args.converter,
        push=args.push,
        public=args.public,
    )
