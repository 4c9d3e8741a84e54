"""Print a file's rows as they are understood, as JSON Lines with `prompt` and `label`."""

import argparse

from rollwright.commands.flags import add_config_flags, settings_of
from rollwright.commands.output import json_lines
from rollwright.config.reading import read_section
from rollwright.data.config import DataConfig, Reading
from rollwright.data.prompts import describe_rows
from rollwright.data.readers import source_name
from rollwright.data.rows import PromptReader
from rollwright.runs.terminal import Terminal


def declare(parser: argparse.ArgumentParser) -> None:
    parser.usage = "rollwright data FILE [--data.KEY X ...]"
    parser.add_argument("file", metavar="FILE", help="or anything else that data.path takes")
    add_config_flags(parser, {f"data.{name}" for name in Reading.model_fields} - {"data.path"})


def run(args: argparse.Namespace) -> None:
    config = read_section(DataConfig, settings_of(args) | {"data.path": args.file})
    terminal, name, count = Terminal.for_remarks(), source_name(config.path, "data"), 0
    with terminal.showing(), json_lines() as print_row:
        reader = PromptReader(config, name)
        for row in reader:
            prompt, count = row.prompt, count + 1
            images = [{"height": height, "width": width} for height, width in (each.size for each in prompt.images)]
            more = {key: value for key, value in (("images", images), ("source", prompt.source)) if value}
            print_row({"prompt": prompt.turns or prompt.content, "label": prompt.label, **more})
        terminal.say(describe_rows(name, count, reader.parser.describe()))
