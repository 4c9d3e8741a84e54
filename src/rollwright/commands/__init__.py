"""The `rollwright` command. Each subcommand is a module with `add_arguments` and `run`, and a docstring for help."""

import os
import sys
from collections.abc import Sequence
from importlib import metadata

from rollwright.commands import chat, check, data, demo, evaluate, export, init, score, select, serve, sft, train, view
from rollwright.commands.flags import Parser
from rollwright.core.errors import InputError, RunError
from rollwright.runs.terminal import printable

_COMMANDS = {
    "train": train,
    "sft": sft,
    "init": init,
    "demo": demo,
    "check": check,
    "eval": evaluate,
    "chat": chat,
    "serve": serve,
    "data": data,
    "score": score,
    "select": select,
    "export": export,
    "view": view,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="rollwright", description="Reinforcement-learning post-training for Hugging Face models.")
    parser.add_argument("--version", action="version", version=f"rollwright {metadata.version('rollwright')}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    try:
        args = parser.parse_all(argv)
        _COMMANDS[args.command].run(args)
    except (InputError, RunError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt as interrupt:
        print(f"Interrupted. {interrupt}".rstrip(), file=sys.stderr)
        return 130
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
