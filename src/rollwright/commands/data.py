"""Print a file's rows as they are understood, as JSON Lines with `prompt` and `label`."""

import argparse
from typing import Any

from rollwright.commands.flags import add_config_flags, settings_of
from rollwright.commands.output import json_lines
from rollwright.config.reading import read_section
from rollwright.core.types import Prompt
from rollwright.data.config import DataConfig, Reading
from rollwright.data.prompts import describe_rows
from rollwright.data.readers import source_name
from rollwright.data.rows import PromptReader
from rollwright.runs.terminal import Terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "rollwright data FILE [--data.KEY X ...]"
    parser.add_argument("file", metavar="FILE", help="or anything else that data.path takes")
    add_config_flags(parser, {f"data.{name}" for name in Reading.model_fields} - {"data.path"})


def run(args: argparse.Namespace) -> None:
    config = read_section(DataConfig, settings_of(args) | {"data.path": args.file})
    terminal, name, count = Terminal.on_stderr(), source_name(config.path, "data"), 0
    with terminal.showing(), json_lines() as print_row:
        reader = PromptReader(config, name)
        for row in reader:
            print_row(_shown(row.prompt))
            count += 1
        terminal.say(describe_rows(name, count, reader.parser.describe()))


def _shown(prompt: Prompt) -> dict[str, Any]:
    row = {"prompt": prompt.turns or prompt.content, "label": prompt.label}
    if prompt.images:
        row["images"] = [{"height": image.size[0], "width": image.size[1]} for image in prompt.images]
    if prompt.source:
        row["source"] = prompt.source
    return row
