"""Train a tiny model of every causal and vision-language family of transformers for a step, and write the table.

    python scripts/model_sweep.py [FAMILY ...]

Results are kept in build/model_sweep.json. A later call tries only the families that it names, or else those that
have no result or a failure. Once all have a result and none has failed, it writes the table in docs/models.md.
"""

import argparse
import gc
import io
import json
import logging
import multiprocessing
import os
import re
import resource
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from contextlib import redirect_stderr, redirect_stdout, suppress
from functools import partial
from pathlib import Path

import psutil
import tiny_models
import torch
import transformers
from safetensors.torch import load_file
from transformers.models.auto import modeling_auto

import rollwright
from rollwright.chat.images import sample_image
from rollwright.chat.loading import load_chat
from rollwright.models.config import LoraConfig, ModelConfig
from rollwright.models.loading import load_skeleton
from rollwright.models.pretrained import takes_images

ROOT = Path(__file__).parent.parent
PAGE, START, END = ROOT / "docs/models.md", "<!-- Written by scripts/model_sweep.py. -->", "<!-- End of the sweep. -->"
VISION = set(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
FAMILIES = sorted({*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *VISION})
MAX_GAP, SECONDS, MEMORY = 5e-4, 120, 4 << 30
REFUSALS = {
    "depend on later tokens": "With its default config, its predictions depend on later tokens.",
    "not a causal language model|no output head": "It is not a decoder-only language model.",
    "fails on text.*(pixel_values|shared_kv_states)": "It cannot run on text alone.",
    "fails on text": "Its own forward fails.",
    "lacks .* weights": "It has no weights for a language model's head.",
}
"""The table's words for the errors that several families share."""
MARKS = {"routers are of an unknown kind": "¹", "without a cache": "²"}


def try_family(family: str, home: Path) -> dict:
    """Return its outcome (fast, slow, refused, unshrunk or failed), with the reason or the gap."""
    folder = home / "tiny"
    try:
        model = tiny_models.build(family, folder)
    except Exception as error:
        if missing := isinstance(error, ImportError) and re.search(r"the (\w+) library", str(error)):
            return {"outcome": "unshrunk", "reason": f"It needs {missing[1]}, which was not installed."}
        return refusal_by_config(family, folder) or {"outcome": "unshrunk", "reason": where(error)}
    try_step = partial(take_step, folder, temperature_for(model))
    if not takes_images(model.config):
        return try_step(home / "run", sees=False)
    try:
        tiny_models.add_processor(model, folder)
    except Exception as error:
        return try_step(home / "run", sees=False) | {"no_processor": where(error)}
    result = try_step(home / "run", sees=True)
    if result["outcome"] == "refused":
        return try_step(home / "run-on-text", sees=False) | {"images_refused": result["reason"]}
    return result


def refusal_by_config(family: str, folder: Path) -> dict | None:
    """Some families are refused before their weights are read, so they need not be shrunk."""
    try:
        transformers.AutoConfig.for_model(family).save_pretrained(folder)
        tiny_models.make_tokenizer().save_pretrained(folder)
    except Exception:
        return None
    try:
        load_chat(model := ModelConfig(name=str(folder)))
        load_skeleton(model, LoraConfig())
    except rollwright.InputError as error:
        return {"outcome": "refused", "reason": str(error)}
    return None


def temperature_for(model: transformers.PreTrainedModel) -> float:
    """Some families scale their logits until all samples are the same, and then there is nothing to learn from."""
    with suppress(Exception):  # its forward may want more than text, and the run will say so
        return max(1.0, float(tiny_models.logits_of(model).log_softmax(-1).topk(20).values[:, -1].mean()) / -8)
    return 1.0


def take_step(folder: Path, temperature: float, out: Path, sees: bool) -> dict:
    notes: list[str] = []
    logging.getLogger("rollwright.models.fast_path").filters = [lambda record: notes.append(record.getMessage())]
    rows = [{"prompt": "Add 1 and 2."}, {"prompt": "Add 3."} | ({"images": [sample_image().source]} if sees else {})]
    try:
        run = rollwright.train(
            model={"name": str(folder), "device": "cpu", "dtype": "float32"},
            data=rows,
            reward=lambda rollout: int(rollout.segments[0].ids.sum()) % 7,
            rollout={"prompts_per_step": 2, "samples_per_prompt": 3, "max_new_tokens": 6, "temperature": temperature},
            optim={"lr": 1e-3},
            steps=1,
            out=out,
        )
    except rollwright.InputError as error:
        return {"outcome": "refused", "reason": str(error)}
    gap = run.metrics[0]["mismatch/max_abs"]
    before, after = (load_file(Path(each) / "model.safetensors") for each in (folder, run.model_path))
    if not gap < MAX_GAP:
        return {"outcome": "failed", "reason": f"its gap is {gap:.2g}", "notes": notes}
    if before.keys() != after.keys():
        return {"outcome": "failed", "reason": "its export has other tensors"}
    if not run.metrics[0]["optim/grad_norm"] > 0 or all(torch.equal(before[name], after[name]) for name in before):
        return {"outcome": "failed", "reason": "the step changed no weight"}
    is_slow = any("slow path" in note for note in notes)
    return {"outcome": "slow" if is_slow else "fast", "gap": gap, "image": sees, "notes": notes}


def where(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if "/rollwright/" in frame.filename]
    places = ", ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in (*ours[-1:], *frames[-1:]))
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]} ({places})"


def in_child(family: str, home: Path) -> None:
    limit = psutil.Process().memory_info().data + MEMORY
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    with (home / "output").open("w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    try:
        result = try_family(family, home)
    except Exception as error:
        result = {"outcome": "failed", "reason": where(error)}
    (home / "result").write_text(json.dumps(result).replace(str(home / "tiny"), family))


def isolated(family: str) -> dict:
    """A fork spares the imports, and keeps one family's crash, leak or hang from the others."""
    with tempfile.TemporaryDirectory() as home:
        child = multiprocessing.get_context("fork").Process(target=in_child, args=(family, Path(home)))
        child.start()
        child.join(SECONDS)
        child.kill()
        child.join()
        if not (result := Path(home) / "result").exists():
            return {"outcome": "failed", "reason": f"it crashed, or took more than {SECONDS} s"}
        return json.loads(result.read_text())


def heading(result: dict, family: str) -> tuple[str, str]:
    """Return the outcome and the note of the table's row for a result."""
    if result["outcome"] in ("fast", "slow"):
        on = "with an image" if result["image"] else "on text alone"
        note = f"Vision-language, tried {on}" if family in VISION else "Language"
        return {"fast": "Fast path", "slow": "Slow path"}[result["outcome"]], note
    if result["outcome"] == "unshrunk":
        return "Could not be shrunk", result["reason"]
    return "Refused", next(
        (row for words, row in REFUSALS.items() if re.search(words, result["reason"])), result["reason"]
    )


def table(results: dict[str, dict]) -> str:
    rows = defaultdict(list)
    for family in FAMILIES:
        notes = " ".join(results[family].get("notes", ()))
        marks = [mark for words, mark in MARKS.items() if words in notes] + ["³"] * (
            "images_refused" in results[family]
        )
        rows[heading(results[family], family)].append(f"`{family}`{''.join(marks)}")
    order = ["Fast path", "Slow path", "Refused", "Could not be shrunk"]
    gaps = [results[family]["gap"] for family in FAMILIES if "gap" in results[family]]
    return "\n".join(
        [
            f"Of the {len(FAMILIES)} families in transformers {transformers.__version__}, {len(gaps)} train.",
            f"The largest gap between a logprob of the sampler and the learner's was {max(gaps):.0e}.",
            "",
            "| Outcome | Kind or reason | Families, by `model_type` |",
            "| --- | --- | --- |",
            *(
                f"| {outcome} ({len(rows[outcome, note])}) | {note} | {' '.join(rows[outcome, note])} |"
                for outcome, note in sorted(rows, key=lambda row: (order.index(row[0]), row[1]))
            ),
        ]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", metavar="FAMILY")
    parser.add_argument("--results", type=Path, default=ROOT / "build/model_sweep.json")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    options.results.parent.mkdir(exist_ok=True)
    results = json.loads(options.results.read_text()) if options.results.exists() else {}

    def unsettled() -> list[str]:
        return [family for family in FAMILIES if family not in results or results[family]["outcome"] == "failed"]

    # One run here, so that the children inherit all that a run imports and caches.
    with tempfile.TemporaryDirectory() as home, redirect_stderr(io.StringIO()), redirect_stdout(io.StringIO()):
        try_family("llama", Path(home))
    gc.freeze()
    for family in options.families or unsettled():
        results[family] = isolated(family)
        options.results.write_text(json.dumps(results, indent=1))
        print(family, *results[family].values(), flush=True)
    if left := unsettled():
        print(f"The table is not written, because these failed or were not tried: {' '.join(left)}")
        return 1
    before, _, rest = PAGE.read_text("utf-8").partition(START)
    PAGE.write_text(f"{before}{START}\n\n{table(results)}\n\n{END}{rest.partition(END)[2]}", "utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(main())
