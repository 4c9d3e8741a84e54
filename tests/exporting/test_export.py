"""`rollwright export` on tiny models, with stand-ins for llama.cpp's converter and the hub."""

import json
import re
import shutil
from pathlib import Path
from unittest import mock

import huggingface_hub
import peft
import psutil
import pytest
import torch
import transformers
from markdown_it import MarkdownIt
from safetensors.torch import load_file

import rollwright
from rollwright import InputError, RunError
from rollwright.chat.loading import load_chat
from rollwright.commands import main
from rollwright.exporting import gguf
from rollwright.exporting.prompting import Prompting
from rollwright.models import conversion
from rollwright.models.config import ModelConfig
from tests import tiny
from tests.agents.rig import TEMPLATES, byte_tokenizer
from tests.conftest import letters, rows_of, small_run

IDS = torch.tensor([tiny.make_tokenizer().encode("u:1+2=?<end>a:it is 3")])
QUESTION = {"role": "user", "content": "1+2"}
AWKWARD = "Say \"hi\", it's \\n {{ 7 * 7 }} %} {# <think> ```\r\n\tstrftime_now('%Y') 你好 🙂\\"
COPYING_CONVERTER = """
import shutil, sys
from pathlib import Path
shutil.copytree(sys.argv[1], Path(__file__).with_name("given"))
Path(sys.argv[sys.argv.index("--outfile") + 1]).write_text(sys.argv[sys.argv.index("--outtype") + 1])
"""


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def assert_same_model(first, second):
    torch.testing.assert_close(first(IDS).logits, second(IDS).logits, atol=1e-4, rtol=0)


def rendered(folder, messages, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)


def files_in(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def converter_in(folder, text=COPYING_CONVERTER):
    (folder / "convert.py").write_text(text)
    return folder / "convert.py"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """It lies as in the hub's cache, and as published models do, it has bfloat16's values and sampling settings."""
    folder = tmp_path_factory.mktemp("cache") / "models--acme--tiny/snapshots/abc"
    tiny.save_model(folder, tiny.make_model(spread=0.1).bfloat16().float())
    edit(folder / "generation_config.json", lambda each: each.update(do_sample=True, repetition_penalty=5.0))
    return folder


@pytest.fixture(scope="module")
def lora(tmp_path_factory, base):
    return rollwright.sft(
        model={"name": base, "device": "cpu", "chat_template_kwargs": {"opening": "so "}},
        data=[{"prompt": f"{a}+1", "response": f"it is {a + 1}"} for a in range(8)],
        eval={"data": [{"prompt": "9+0", "response": "it is 9"}], "every": 1},
        rollout={"prompts_per_step": 4, "stop_ids": [9], "max_new_tokens": 4},
        checkpoint={"every": 1},
        lora={"rank": 4},
        optim={"lr": 1e-4},
        steps=2,
        out=tmp_path_factory.mktemp("lora") / "run",
        **{"data.system_prompt": "hi", "data.template": "add {{prompt}}"},
    ).out


@pytest.fixture(scope="module")
def whole(tmp_path_factory, lora):
    """RL on all weights, from the supervised run."""
    folder = tmp_path_factory.mktemp("whole")
    (folder / "test.jsonl").write_text("".join(f'{{"prompt": "{a}+7", "label": "a"}}\n' for a in range(4)))
    return rollwright.train(**small_run(folder, lora), eval={"data": folder / "test.jsonl"}).out


def test_a_merged_export_is_the_runs_model_and_is_prompted_as_it_was(lora, tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "write_merged", None)  # the run holds it already
    before = files_in(lora)
    to = tmp_path / "out"
    assert main(["export", str(lora), "--to", str(to)]) == 0
    assert_same_model(load(to), load(lora / "model"))
    assert rendered(to, [QUESTION]) == "<s>s:hi<end>u:1+2<end>a:so "
    assert rendered(to, [{"role": "system", "content": "no"}, QUESTION], opening="") == "<s>s:no<end>u:1+2<end>a:"
    generation = transformers.GenerationConfig.from_pretrained(to)
    assert {9, tiny.WORDS.index("<end>")} <= set(generation.eos_token_id)
    assert not generation.do_sample and generation.repetition_penalty in (None, 1)
    assert files_in(lora) == before


def test_rollwright_reads_an_export_back_without_doubling(lora, tmp_path):
    once = rollwright.export(lora, tmp_path / "once")
    for name, model in (("run", lora), ("export", once)):
        settings = {"rollout": {"max_new_tokens": 4}, "save": tmp_path / f"{name}.jsonl"}
        rollwright.evaluate(model=model, data=["1+2"], reward=letters, **settings)
    (ours,), (exported,) = rows_of(tmp_path / "run.jsonl"), rows_of(tmp_path / "export.jsonl")
    assert exported["logprobs"] == pytest.approx(ours["logprobs"], abs=1e-4)
    twice = rollwright.export(once, tmp_path / "twice")
    assert (twice / "chat_template.jinja").read_text() == (once / "chat_template.jinja").read_text()
    assert huggingface_hub.ModelCard.load(twice / "README.md").data.base_model == "acme/tiny"


@pytest.mark.parametrize("part", ["", "model", "best", "checkpoints/step-1"])
def test_each_part_of_a_run_gives_an_adapter_and_the_same_merged_model(lora, base, part, tmp_path):
    adapter = rollwright.export(lora / part, tmp_path / "adapter", format="adapter")
    merged = rollwright.export(lora / part, tmp_path / "merged")
    assert_same_model(peft.PeftModel.from_pretrained(load(base), adapter), load(merged))
    is_last = torch.allclose(load(merged)(IDS).logits, load(lora / "model")(IDS).logits, atol=1e-4, rtol=0)
    assert is_last == (part != "checkpoints/step-1")
    assert peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path == "acme/tiny"
    assert rendered(adapter, [QUESTION]) == "<s>s:hi<end>u:1+2<end>a:so "


@pytest.mark.parametrize(("format", "dtype"), [("merged", "bfloat16"), ("merged", "float16"), ("gguf", "bfloat16")])
def test_16_bits_keep_a_change_that_plain_rounding_erases(lora, base, format, dtype, tmp_path):
    to = rollwright.export(lora, tmp_path / "out", format=format, dtype=dtype, converter=converter_in(tmp_path))

    def matrices(folder):
        tensors = load_file(folder / "model.safetensors")
        return torch.cat([tensors[name].flatten() for name in sorted(tensors) if "proj" in name])

    def share_kept(weights):
        return float((weights.float() - start) @ (trained - start) / (trained - start).square().sum())

    start, trained = matrices(base), matrices(lora / "model")
    exported = matrices(to if format == "merged" else tmp_path / "given")
    assert exported.dtype == getattr(torch, dtype)
    assert share_kept(exported) == pytest.approx(1, abs=0.15)
    assert share_kept(trained.bfloat16()) < 0.5


@pytest.mark.parametrize("template", ["qwen3", "gemma", "llama3_1", "gptoss"])
def test_any_system_prompt_reaches_real_templates_as_in_training(template, base, tmp_path):
    """Gemma's refuses a system message."""
    model = Path(shutil.copytree(base, tmp_path / "model"))
    byte_tokenizer((TEMPLATES / f"{template}.jinja").read_text()).save_pretrained(model)
    options = {"enable_thinking": False, "reasoning_effort": "low", "unused": {"a": [1.5, None, {"b": {}}]}}
    setup = {"settings": {"data.system_prompt": AWKWARD, "model.chat_template_kwargs": options}}
    prompting = Prompting.of(ModelConfig(name=str(model)), setup)
    prompting.save(model)
    again = load_chat(ModelConfig(name=str(model)))
    for turns in ([QUESTION], [QUESTION, {"role": "assistant", "content": "3"}, QUESTION]):
        with_system = [{"role": "system", "content": AWKWARD}, *turns]
        trained = prompting.chat.render_messages(with_system)
        assert trained.count(AWKWARD) == 1
        assert rendered(model, turns) == again.render_messages(with_system) == trained
    assert again.template.reasoning == prompting.chat.template.reasoning


def test_a_stored_run_of_a_vision_model_gets_the_system_prompt_in_its_processor(tmp_path):
    run = Path(shutil.copytree(Path(__file__).parents[1] / "formats/1/run", tmp_path / "run"))
    edit(run / "run.json", lambda record: record["config"]["data"].update(system_prompt="hi"))
    to = rollwright.export(run, tmp_path / "out")
    trained = load_chat(ModelConfig(name=str(run / "model")))
    exported = load_chat(ModelConfig(name=str(to)))
    assert exported.images is not None
    assert exported.render_messages([QUESTION]) == trained.render_messages(
        [{"role": "system", "content": "hi"}, QUESTION]
    )


def test_the_card_follows_the_runs_back_to_the_hub_and_has_the_scores(whole, tmp_path):
    card = huggingface_hub.ModelCard.load(rollwright.export(whole, tmp_path / "out") / "README.md")
    assert (card.data.base_model, card.data.library_name) == ("acme/tiny", "transformers")
    assert re.search(r"\| 1 \| supervised .* LoRA of rank 4 .*\n\| 2 \| grpo .* all weights \| rows.jsonl", card.text)
    before, after = rows_of(whole / "eval.jsonl")
    scores = f"{before['reward/mean']:.3f} | {after['reward/mean']:.3f}"
    change = f"{after['reward_change']:+.3f} ± {after['reward_change_stderr']:.3f}"
    assert f"| test.jsonl | 4 prompts | reward | {scores} | {change} |" in card.text


def test_the_card_has_the_exported_steps_loss_and_an_example_that_runs(lora, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    card = (rollwright.export(lora / "checkpoints/step-1", "out") / "README.md").read_text()
    first, exported, _ = rows_of(lora / "eval.jsonl")
    assert f"| loss | {first['loss']:.3f} | {exported['loss']:.3f} |" in card
    names = {}
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1].replace("YOUR PROMPT", "1+2"), names)
    assert names["tokenizer"].decode(names["inputs"]["input_ids"][0]) == "<s>s:hi<end>u:add 1+2<end>a:so "


@pytest.mark.parametrize("format", ["merged", "adapter"])
def test_no_path_secret_or_markup_gets_out(lora, base, format, tmp_path, tmp_path_factory):
    run, local = Path(shutil.copytree(lora, tmp_path / "run")), str(shutil.copytree(base, tmp_path / "mine"))
    secret = "hf_0123456789abcdefghij"

    def change(record):
        record["config"]["model"]["name"] = local
        record["config"]["data"] |= {"path": f"{tmp_path}/<img src=x>|[a](b).csv", "subset": f"token={secret}"}

    edit(run / "run.json", change)
    edit(run / "adapter/adapter_config.json", lambda each: each.update(base_model_name_or_path=local))
    for part in ("model", "adapter"):
        (run / part / "notes.txt").write_text(secret)
        edit(run / part / "rollwright.json", lambda each: each["settings"].update({"data.system_prompt": "```\n<img>"}))
    to = rollwright.export(run, tmp_path / "out", format=format)
    private = secret.encode(), bytes(tmp_path_factory.getbasetemp())
    assert not [file for file, content in files_in(to).items() if any(each in content for each in private)]
    card = huggingface_hub.ModelCard.load(to / "README.md")
    page = MarkdownIt().enable("table").render(card.text)
    assert card.data.base_model is None
    assert "<td>&lt;img src=x&gt;|[a](b).csv" in page and "<img" not in page and "<a " not in page


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "adapter"}, "its run trained all weights"),
        ({"format": "onnx"}, "one of merged, adapter, gguf"),
        ({"dtype": "q8_0"}, "takes only auto, bfloat16, float16"),
        ({"format": "gguf", "converter": "missing.py"}, "not at missing.py.*conda-forge"),
        ({"push": "no-owner"}, "must be ORG/NAME"),
        ({"public": True}, "--push"),
        ({"run": "/no/such/run"}, "no folder /no/such/run"),
        ({"to": "out.gguf"}, "--format gguf"),
        ({"to": "mine"}, "exists already"),
    ],
)
def test_what_cannot_be_done_is_refused_with_nothing_written(whole, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine").write_text("my own")
    with pytest.raises(InputError, match=message):
        rollwright.export(**{"run": whole, "to": "out"} | options)
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {"mine": "my own"}


def test_the_converter_is_given_the_template_the_end_of_turn_and_the_rope_that_it_can_read(lora, tmp_path):
    old = converter_in(tmp_path, COPYING_CONVERTER + "# It reads rope_theta.")
    assert rollwright.export(lora, tmp_path / "out.gguf", format="gguf", converter=old).read_text() == "f32"
    tokenizer = json.loads((tmp_path / "given/tokenizer_config.json").read_text())
    assert (tokenizer["eos_token"], tokenizer["add_bos_token"]) == ("<end>", True)
    assert rendered(lora / "model", [QUESTION], chat_template=tokenizer["chat_template"]).startswith("<s>s:hi<end>")
    config = transformers.AutoConfig.from_pretrained(tmp_path / "given").to_dict()
    assert config["llm_config"]["rope_theta"] == config["rope_parameters"]["rope_theta"]


@pytest.mark.parametrize("to", ["qwen2.5-rl", "qwen2.5-rl.gguf"])
def test_a_gguf_model_is_named_after_its_path_with_any_dots(lora, to, tmp_path):
    noting = converter_in(tmp_path, COPYING_CONVERTER + f"open({str(tmp_path / 'name')!r}, 'w').write(sys.argv[-1])")
    rollwright.export(lora, tmp_path / to, format="gguf", converter=noting)
    assert (tmp_path / "name").read_text() == "--model-name=qwen2.5-rl"


def test_a_converter_that_fails_leaves_nothing(lora, tmp_path):
    failing = converter_in(tmp_path, COPYING_CONVERTER + "import no_such_package")
    with pytest.raises(RunError, match=r"(?s)no_such_package.*sentencepiece"):
        rollwright.export(lora, tmp_path / "out", format="gguf", converter=failing)
    assert {each.name for each in tmp_path.iterdir()} == {"convert.py", "given"}


def test_a_converter_that_hangs_is_ended(lora, tmp_path, monkeypatch):
    monkeypatch.setattr(gguf, "_SECONDS", 0.3)
    children = psutil.Process().children()
    with pytest.raises(RunError, match="did not finish"):
        rollwright.export(lora, tmp_path / "out", format="gguf", converter=converter_in(tmp_path, "while True: pass"))
    assert set(psutil.Process().children()) <= set(children)


@pytest.fixture
def api(monkeypatch):
    """A mock with the real client's signatures. Nothing is sent."""
    kind = mock.create_autospec(huggingface_hub.HfApi)
    kind.return_value.repo_exists.return_value = False
    monkeypatch.setattr(huggingface_hub, "HfApi", kind)
    return kind.return_value


@pytest.mark.parametrize("flags", [[], ["--public"]])
def test_a_push_makes_a_repository_that_is_private_by_default(lora, api, flags, tmp_path):
    to = tmp_path / "out"
    assert main(["export", str(lora), "--to", str(to), "--push", "me/mine", *flags]) == 0
    api.create_repo.assert_called_once_with("me/mine", private=not flags)
    api.upload_folder.assert_called_once_with(repo_id="me/mine", folder_path=to, commit_message=mock.ANY)
    assert "from_pretrained('me/mine')" in (to / "README.md").read_text()


def test_a_repository_that_exists_is_left_alone(lora, api, tmp_path):
    api.repo_exists.return_value = True
    with pytest.raises(InputError, match="exists already on the hub"):
        rollwright.export(lora, tmp_path / "out", push="me/mine")
    assert not api.upload_folder.called and not any(tmp_path.iterdir())


def test_a_failed_upload_keeps_the_export(lora, api, tmp_path):
    api.upload_folder.side_effect = OSError("no route")
    with pytest.raises(RunError, match=r"(?s)no route.*hf upload me/mine"):
        rollwright.export(lora, tmp_path / "out", push="me/mine")
    assert_same_model(load(tmp_path / "out"), load(lora / "model"))
