"""Serve a model, an adapter or a run over OpenAI's and Anthropic's chat APIs."""

import argparse
import asyncio
import os
import signal
from contextlib import AsyncExitStack, ExitStack, suppress

from rollwright.commands.chat import add_model
from rollwright.commands.flags import settings_of
from rollwright.config import Config
from rollwright.runs.terminal import Terminal
from rollwright.serving.server import KEY_VARIABLE, Server, key_for
from rollwright.serving.starting import open_model, start_assistant


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        help="the address to listen on; all but loopback need a key. Default: %(default)s.",
    )
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free one. Default: %(default)s.")
    add_model(parser, "agent.max_request_mb")


def run(args: argparse.Namespace) -> None:
    terminal = Terminal.on_stderr()
    with terminal.showing(), ExitStack() as cleanup:
        config = open_model(settings_of(args) | {"model.name": args.model}, terminal, cleanup)
        with suppress(asyncio.CancelledError):
            asyncio.run(_serve(config, args, terminal))


async def _serve(config: Config, args: argparse.Namespace, terminal: Terminal) -> None:
    """It ends when a signal cancels it, or with the engine's error."""
    task, key = asyncio.current_task(), key_for(args.host)
    assert task is not None
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    async with AsyncExitStack() as cleanup:
        server = Server(await start_assistant(config, terminal, cleanup), args.model, key, config.agent.max_request_mb)
        origin = await cleanup.enter_async_context(server.listening(args.host, args.port))
        if key is not None:
            shown = f"the value of {KEY_VARIABLE}" if os.environ.get(KEY_VARIABLE) else key
            terminal.say(f"key      requests need {shown}")
        print(f"Serving at {origin}/v1", flush=True)
        raise await server.failure
