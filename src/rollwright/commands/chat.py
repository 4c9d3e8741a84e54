"""Talk to a model, an adapter or a run. From a pipe, each line is a question of its own."""

import argparse
import asyncio
import sys
from contextlib import AsyncExitStack, ExitStack

from rollwright.commands.flags import add_config_flags, settings_of
from rollwright.runs.terminal import Terminal
from rollwright.serving.console import answer_lines, converse
from rollwright.serving.starting import KEYS, open_model, start_assistant


def add_model(parser: argparse.ArgumentParser, *more_keys: str) -> None:
    parser.usage = f"{parser.prog} MODEL [--SECTION.KEY X ...]"
    parser.epilog = "Here the temperature is 0 unless it is given, and the model's recorded settings are the defaults."
    parser.add_argument("model", metavar="MODEL", help="a model, an adapter, a run folder or a checkpoint")
    add_config_flags(parser, {*KEYS, *more_keys})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="answer each line with one line of JSON")
    add_model(parser)


def run(args: argparse.Namespace) -> None:
    terminal, engine = Terminal.on_stderr(), AsyncExitStack()
    with terminal.showing(), ExitStack() as cleanup, asyncio.Runner() as runner:
        config = open_model(settings_of(args) | {"model.name": args.model}, terminal, cleanup)
        try:
            assistant = runner.run(start_assistant(config, terminal, engine))
            if sys.stdin.isatty() and not args.json:
                converse(assistant, runner)
            else:
                runner.run(answer_lines(assistant, sys.stdin, config.engine.max_running, as_json=args.json))
        finally:
            runner.run(engine.aclose())
