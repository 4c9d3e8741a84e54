"""Word an export's model card. It holds no secret and no local path, and users' text cannot become markup in it."""

import json
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollwright.core.redaction import without_credentials
from rollwright.exporting import gguf
from rollwright.exporting.lineage import Lineage, Row, hub_name
from rollwright.exporting.prompting import Prompting
from rollwright.models.config import QUANTIZATION_FILE, ModelConfig

_LIBRARIES = {"merged": "transformers", "adapter": "peft", "gguf": "gguf"}
_FORMS = {"merged": "the whole model", "adapter": "a LoRA adapter", "gguf": "a GGUF file"}
_MEASURES = {"accuracy": "accuracy", "reward": "reward/mean", "loss": "loss"}
_PROMPT = "YOUR PROMPT"


def model_card(name: str, format: str, dtype: str, model: ModelConfig, prompting: Prompting, lineage: Lineage) -> str:
    """Return the text of an export's README.md.

    `name` is what the examples load: the repository, or the folder. `model` has an adapter's own base.
    """
    from huggingface_hub import ModelCardData

    base = hub_name(model.name) if format == "adapter" else lineage.hub_base
    sources = (str(each["path"]) for config in lineage.configs for each in _sources(config))
    metadata = ModelCardData(
        base_model=base,
        base_model_relation=base and ("adapter" if format == "adapter" else "finetune"),
        datasets=sorted({each for each in sources if hub_name(each)}) or None,
        library_name=_LIBRARIES[format],
        pipeline_tag="image-text-to-text" if prompting.chat.images and format != "gguf" else "text-generation",
        tags=["rollwright", *sorted({config["algorithm"]["preset"] for config in lineage.configs})],
    )
    step = "" if lineage.step is None else f", from step {lineage.step} of its run"
    paragraphs = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {_text(name)}",
        f"This is {_FORMS[format]} in {dtype}{step}, exported by Rollwright. Its base is {_model(lineage.base)}.",
        *_training(lineage),
        *_scores(lineage),
        "## Use",
        *_notes(prompting),
        *(_llama_example(prompting) if format == "gguf" else _python_example(name, model, prompting)),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _training(lineage: Lineage) -> Iterator[str]:
    rows = []
    for number, config in enumerate(lineage.configs, 1):
        algorithm, rank = config["algorithm"], config["lora"]["rank"]
        method = "supervised (sft)" if algorithm["preset"] == "sft" else algorithm["preset"]
        if algorithm["preset"] != "sft":
            method += f" (advantage {_short(algorithm['advantage'])}, loss {_short(algorithm['loss'])})"
        data = ", ".join(" ".join(filter(None, (_short(each["path"]), each["subset"]))) for each in _sources(config))
        rows.append([str(number), method, "all weights" if rank is None else f"LoRA of rank {rank}", data])
    if rows:
        yield "## Training"
        yield _table(["Run", "Algorithm", "Trained", "Data"], rows)


def _scores(lineage: Lineage) -> Iterator[str]:
    yield "## Held-out scores"
    rows = [row for before, after in lineage.evaluations for row in _score_rows(before or {}, after)]
    if not rows:
        yield "No evaluation of these weights is on record."
        return
    yield _table(["Data", "Sample", "Measure", "Before", "After", "Change"], rows)
    yield (
        "Before is the last run's first evaluation. ± gives one standard error, which for a change is paired by "
        "prompt. The run measured these scores, and they were not measured again after the export."
    )


def _score_rows(before: Row, after: Row) -> Iterator[list[str]]:
    sample = f"{after['prompts']:,} prompts"
    if after.get("response/count", after["prompts"]) != after["prompts"]:
        sample += f", {after['response/count']:,} responses"
    if any(failures := (before.get("reward/failures", 0), after.get("reward/failures", 0))):
        sample += f"; not scored: {failures[0]:,} before, {failures[1]:,} after"
    for measure, key in _MEASURES.items():
        if after.get(key) is not None:
            is_paired = bool(before) and after.get("change_since") == before["step"]
            change = _figure(after, f"{measure}_change", "+") if is_paired else ""
            yield [_short(after["dataset"]), sample, measure, _figure(before, key), _figure(after, key), change]


def _figure(row: Row, key: str, sign: str = "") -> str:
    form = ".1%" if key.startswith("accuracy") else ".3f"
    value, error = row.get(key), row.get(f"{key}_stderr")
    return "" if value is None else f"{value:{sign}{form}}" + ("" if error is None else f" ± {error:{form}}")


def _notes(prompting: Prompting) -> Iterator[str]:
    if prompting.system:
        yield "Where a conversation has no system message, the chat template adds the one from training:"
        yield _block("text", prompting.system)
    if prompting.chat.template_kwargs:
        yield f"The chat template has these arguments built in: {_text(json.dumps(prompting.chat.template_kwargs))}."
    if prompting.settings.get("data.template"):
        yield "The model expects its prompt in the wording below. Fill in any field that is in double braces."
    for key in prompting.setup.get("by_source", ()):
        yield f"The training data's sources each had their own {_text(key.replace('_', ' '))}, which you must supply."
    if prompting.setup.get("had_agent"):
        yield "The model was trained with tools, an environment or an agent, which are not part of this export."


def _python_example(name: str, model: ModelConfig, prompting: Prompting) -> Iterator[str]:
    sees = prompting.chat.images is not None
    loader = "AutoModelForImageTextToText" if sees else "AutoModelForCausalLM"
    reader = "AutoProcessor" if sees else "AutoTokenizer"
    lines = [f"from transformers import {loader}, {reader}", "", f"tokenizer = {reader}.from_pretrained({name!r})"]
    if model.adapter is None:
        lines += [f"model = {loader}.from_pretrained({name!r})"]
    else:
        if hub_name(model.name) is None:
            yield f"The adapter belongs on {_model(model.name)}, which is not part of this export."
        options = 'dtype="float32"'
        if (file := Path(model.adapter, QUANTIZATION_FILE)).is_file():
            four_bits = json.loads(file.read_bytes())
            options = f"dtype={four_bits['bnb_4bit_compute_dtype']!r}, quantization_config=four_bits"
            lines[0] += ", BitsAndBytesConfig"
            lines += [f"four_bits = BitsAndBytesConfig(**{four_bits!r})"]
        lines.insert(0, "from peft import PeftModel")
        lines += [f"base = {loader}.from_pretrained({hub_name(model.name) or 'BASE FOLDER'!r}, {options})"]
        lines += [f"model = PeftModel.from_pretrained(base, {name!r})"]
    question = _question(prompting)
    if prompting.is_plain_text:
        lines += [f'inputs = tokenizer(text={question!r}, return_tensors="pt")']
    else:
        lines += [
            f"messages = {[prompting.message('user', question)]!r}",
            "inputs = tokenizer.apply_chat_template(",
            '    messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"',
            ")",
        ]
    # Under peft it is the base model's generation config that would count.
    settings = f"do_sample=False, repetition_penalty=1.0, eos_token_id={sorted(prompting.stop_ids)}"
    settings += f", max_new_tokens={prompting.settings.get('rollout.max_new_tokens') or 256}"
    if prompting.stop_texts:
        settings += f", stop_strings={prompting.stop_texts!r}, tokenizer=tokenizer{'.tokenizer' * sees}"
    lines += [
        f"output = model.generate(**inputs.to(model.device), {settings})",
        'print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))',
    ]
    yield _block("python", "\n".join(lines))


def _llama_example(prompting: Prompting) -> Iterator[str]:
    question, route = _question(prompting), "completions" if prompting.is_plain_text else "chat/completions"
    asked = {"prompt": question} if prompting.is_plain_text else {"messages": [{"role": "user", "content": question}]}
    other_ends = (prompting.chat.decode([each]) for each in sorted(prompting.stop_ids - {gguf.end_token(prompting)}))
    stop = [*prompting.stop_texts, *filter(None, other_ends)]
    body = json.dumps(asked | {"temperature": 0} | ({"stop": stop} if stop else {}), ensure_ascii=False)
    yield _block("sh", f"llama-server --model {gguf.FILE} --jinja")
    yield _block("sh", f"curl http://localhost:8080/v1/{route} --json {shlex.quote(body)}")


def _question(prompting: Prompting) -> str:
    return re.sub(r"\{\{\s*prompt\s*\}\}", _PROMPT, prompting.settings.get("data.template") or _PROMPT)


def _sources(config: Row) -> list[Row]:
    return [each for each in (config["data"], *config["data"]["sources"]) if each["path"]]


def _model(name: str) -> str:
    return _text(hub_name(name) or f'the local folder "{_short(name)}"')


def _short(name: Any) -> str:
    """Take the folders off a local path."""
    return Path(name).name if Path(str(name)).is_absolute() else str(name)


def _text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&#~$]", r"\\\g<0>", " ".join(without_credentials(text).split()))


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(map(_text, row))} |" for row in (header, ["---"] * len(header), *rows))


def _block(language: str, text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{without_credentials(text)}\n{fence}"
