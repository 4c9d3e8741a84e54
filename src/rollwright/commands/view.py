"""Show runs on a local page, live while they train: curves, rollouts, the ledger and a timeline."""

import argparse
import asyncio
from collections.abc import Sequence
from pathlib import Path

from rollwright.runs.terminal import printable
from rollwright.viewer.access import Access
from rollwright.viewer.export import export
from rollwright.viewer.run import Run, open_runs
from rollwright.viewer.server import serving


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", type=Path, help="a run folder; several are overlaid")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on. Default: %(default)s.")
    parser.add_argument("--port", type=int, default=8642, help="0 takes any free one. Default: %(default)s.")
    parser.add_argument("--export", metavar="FILE", type=Path, help="write one HTML file to share, and serve nothing")


def run(args: argparse.Namespace) -> None:
    runs = open_runs(args.runs)
    if args.export is None:
        asyncio.run(_serve(runs, args.host, args.port))
    else:
        left_out = export(runs, args.export)
        print(printable("\n".join([*left_out, f"Wrote {args.export} ({args.export.stat().st_size / 1e6:.1f} MB)."])))


async def _serve(runs: Sequence[Run], host: str, port: int) -> None:
    async with serving(runs, host, port, Access.when_listening_on(host)) as address:
        print(f"Open {address}\nCtrl-C stops the viewer, and no run.", flush=True)
        await asyncio.Event().wait()
