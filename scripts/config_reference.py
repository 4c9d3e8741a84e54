"""Print docs/config.md from the config classes. `make docs` writes it, and a test checks that it is current."""

import json
from itertools import groupby
from typing import Literal, get_args, get_origin

from rollwright.config.schema import Key, keys, sections

INTRODUCTION = """\
# Config reference

<!-- Written by `make docs` from the config classes. Edit their docstrings, not this file. -->

A config is a TOML file, and paths in it are relative to its folder. An unknown key is an error.

Every key is also a flag, which overrides the file: `rollout.max_new_tokens` is `--rollout.max-new-tokens 64`.
A list takes several words (`--rollout.stop END "Q:"`), and a table takes JSON. `--model`, `--data` and `--reward`
are short for `model.name`, `data.path` and `reward.name`, and are enough without a file.

In Python, `rollwright.train` takes the file's path or a dict of the same shape, and keyword arguments override
either: `rollwright.train("config.toml", steps=50, optim={"lr": 1e-5})`.

A key marked under "Resume" may change when a run is [resumed](reference/runs.md#resuming)."""


def row(key: Key) -> str:
    default = (
        "required" if key.field.is_required() else "unset" if key.default is None else f"`{json.dumps(key.default)}`"
    )
    values = get_args(key.field.annotation) if get_origin(key.field.annotation) is Literal else ()
    choices = f" One of {', '.join(f'`{value}`' for value in values)}." if len(values) > 1 else ""
    return f"| `{key.name.rpartition('.')[2]}` | {default} | {key.help}{choices} | {'✓' if key.may_change else ''} |"


def main() -> None:
    print(INTRODUCTION)
    for name, members in groupby(keys(), lambda key: key.name.rpartition(".")[0]):
        print(f"\n## `[{name}]`\n\n{sections()[name].__doc__}\n" if name else "\n## Top level\n")
        print("| Key | Default | Meaning | Resume |\n| --- | --- | --- | --- |")
        print("\n".join(map(row, members)))


if __name__ == "__main__":
    main()
