"""Write a GGUF file with llama.cpp's own converter."""

import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollwright.config.paths import expanded
from rollwright.core.errors import InputError, RunError, safe_excerpt
from rollwright.exporting.prompting import Prompting
from rollwright.runtime.supervisor import ChildProcess

log = logging.getLogger(__name__)

FILE = "model.gguf"
_SCRIPT = "convert_hf_to_gguf.py"
_HOW_TO_GET = (
    "It is in a clone of https://github.com/ggml-org/llama.cpp, and in bin/ of conda-forge's llama.cpp up to build "
    "8646. It runs in this Python, where it needs the package sentencepiece, and outside a clone also a release of "
    "gguf that is as new as itself."
)
_OUTPUT_TYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16", "q8_0": "q8_0"}
_SECONDS, _SECONDS_PER_GB = 600, 120
_SET_BY_SERVER = ("enable_thinking", "date_string")
"""llama.cpp gives a template these whether or not the request has them, so a default would never count."""


def find_converter(given: str | os.PathLike[str] | None) -> Path:
    found = shutil.which(_SCRIPT) if given is None else expanded(given).absolute()
    if found is None or not Path(found).is_file():
        where = "is not on the PATH" if given is None else f"is not at {given}"
        raise InputError(f"GGUF needs llama.cpp's {_SCRIPT}, which {where}. Name it with --converter. {_HOW_TO_GET}")
    return Path(found)


def write_gguf(
    model: str, prompting: Prompting, dtype: str, converter: Path, staging: Path, folder: Path, title: str
) -> str:
    """Write `FILE` in `folder`, by way of the empty folder `staging`. Return the weights' type.

    The converter rounds to the nearest, so it is handed 16-bit weights that need no more rounding.
    """
    from rollwright.models.export import copy_model  # imports torch

    if prompting.chat.images is not None:
        log.warning("The GGUF file holds the language model alone, and takes no images.")
    held = copy_model(model, staging, None if dtype in ("auto", "q8_0") else dtype, links=True)
    dtype = held if dtype == "auto" else dtype
    prompting.save(staging, fixed=_SET_BY_SERVER)
    _update(staging / "tokenizer_config.json", _tokenizer_settings(prompting, staging))
    script = converter.read_bytes()
    if b"rope_theta" in script and b"rope_parameters" not in script:
        _spell_out_rope(staging / "config.json", converter)
    options = ["--outfile", str(folder / FILE), "--outtype", _OUTPUT_TYPES[dtype], f"--model-name={title}"]
    gigabytes = sum(file.stat().st_size for file in staging.iterdir()) / 1e9
    _run(converter, [str(staging), *options], _SECONDS + _SECONDS_PER_GB * gigabytes)
    if not (folder / FILE).is_file():
        raise RunError(f"{converter} wrote no file. Is it llama.cpp's {_SCRIPT}?")
    return dtype


def end_token(prompting: Prompting) -> int | None:
    """Return the one stop token that a GGUF file can name: the template's end of turn, or else the tokenizer's EOS."""
    chat = prompting.chat
    ending = "" if prompting.is_plain_text else chat.template.markers.end_of_turn
    closers = (token for token in chat.encode(ending).tolist() if token in chat.stop_ids)
    end: int | None = next(closers, chat.tokenizer.eos_token_id)
    return end


def _tokenizer_settings(prompting: Prompting, staging: Path) -> dict[str, Any]:
    """Return the changes to tokenizer_config.json.

    llama.cpp would otherwise guess whether to add a BOS token, and older converters read no template's file.
    """
    chat, template = prompting.chat, staging / "chat_template.jinja"
    text = "" if prompting.is_plain_text else chat.template.render([{"role": "user", "content": "a"}])
    bos = chat.with_bos("")
    settings: dict[str, Any] = {"add_bos_token": bool(bos) and (not text or text.startswith(bos))}
    if (end := end_token(prompting)) is not None:
        settings["eos_token"] = chat.tokenizer.convert_ids_to_tokens(end)
    if template.is_file():
        settings["chat_template"] = template.read_text(encoding="utf-8")
    return settings


def _spell_out_rope(file: Path, converter: Path) -> None:
    """Restate the RoPE settings in the keys of transformers 4.

    A converter from before transformers 5 misses `rope_parameters`, and writes a wrong model without a word.
    transformers drops the old keys as it reads a config, but leaves `llm_config`, which the converter lays over it.
    """
    config = json.loads(file.read_bytes())
    if (rope := config.get("text_config", config).get("rope_parameters")) is None:
        return
    if "text_config" in config or "rope_theta" not in rope or "partial_rotary_factor" in rope:
        raise InputError(f"{converter} is too old to read this model's RoPE settings. Take a newer one. {_HOW_TO_GET}")
    _update(file, {"llm_config": {"rope_theta": rope["rope_theta"], "rope_scaling": rope}})


def _update(file: Path, changes: Mapping[str, Any]) -> None:
    file.write_text(json.dumps({**json.loads(file.read_bytes()), **changes}, indent=2), encoding="utf-8")


def _run(converter: Path, arguments: list[str], seconds: float) -> None:
    """Run the converter. One that is no Python file, such as a wrapper with its own environment, runs as it is."""
    command = [sys.executable, str(converter)] if converter.suffix == ".py" else [str(converter)]
    with tempfile.TemporaryFile() as output:
        child = ChildProcess([*command, *arguments], stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        if (status := child.finish(seconds)) is None:
            raise RunError(f"{converter} did not finish in {seconds:,.0f} s.")
        output.seek(0)
        last_lines = "\n".join(output.read().decode(errors="replace").splitlines()[-10:])
    if status:
        lacks_package = any(sign in last_lines for sign in ("ImportError", "ModuleNotFoundError", "AttributeError"))
        advice = f"\n{_HOW_TO_GET}" if lacks_package else ""
        raise RunError(f"{converter} failed:\n{safe_excerpt(last_lines)}{advice}")
