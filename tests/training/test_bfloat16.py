"""What training has changed must survive wherever the weights meet bfloat16."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import rollwright
from rollwright.models import weights
from rollwright.models.config import LoraConfig, ModelConfig
from rollwright.models.device import Device
from rollwright.models.loading import load_policy
from tests import tiny
from tests.conftest import rows_of

ROWS = [{"prompt": f"{number}+1=?"} for number in range(4)]


def varied(rollout):
    return float(rollout.segments[0].ids.sum())


def constant(response):
    return 0.0


def settings(model, out, dtype="bfloat16", **changes):
    rollout = {"prompts_per_step": 2, "samples_per_prompt": 4, "max_new_tokens": 4}
    model = {"name": str(model), "device": "cpu", "dtype": dtype}
    return {"model": model, "out": out, "data": ROWS, "reward": varied, "steps": 2, "rollout": rollout} | changes


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options)


def matrices(model):
    return torch.cat([each.detach().double().flatten() for each in model.parameters() if each.ndim > 1])


def share_kept(start, trained, rounded):
    """The projection of the rounded change on the true one."""
    change = trained - start
    return float((rounded - start) @ change / (change @ change))


@torch.no_grad()
def logprobs(model):
    return torch.cat([tiny.plain_logits(model, tiny.random_ids(16, seed)).log_softmax(-1) for seed in range(4)])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """In bfloat16 and with weights of a real model's size. It is wide enough for averages over them to be steady."""
    model = tiny.make_model("qwen2", spread=0.05, hidden_size=128, intermediate_size=256)
    return tiny.save_model(tmp_path_factory.mktemp("base"), model.to(torch.bfloat16))


@pytest.fixture(scope="module")
def lora_run(base, tmp_path_factory):
    """A run at the default rate, and the policy that it trained, in float32 arithmetic."""
    import peft

    run = settings(base, tmp_path_factory.mktemp("lora") / "run", steps=2)
    adapter = rollwright.train(run, lora={"export": "adapter"}).model_path
    policy = peft.PeftModel.from_pretrained(load(base, dtype=torch.float32), adapter).merge_and_unload()
    return rollwright.train(run, lora={"export": "merged"}), policy


@pytest.mark.parametrize("options", [{}, {"dtype": torch.float32}], ids=["plain", "float32"])
def test_the_merged_model_gives_the_trained_policys_logprobs(base, lora_run, options):
    result, policy = lora_run
    trained, initial = logprobs(policy), logprobs(load(base, dtype=torch.float32))
    lost = (logprobs(load(result.model_path, **options)) - trained).abs().mean() / (trained - initial).abs().mean()
    assert lost < 0.01


def test_the_adapter_is_kept_beside_the_merged_model(lora_run):
    import peft

    result, policy = lora_run
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(result.out / "adapter", dtype=torch.float32)
    torch.testing.assert_close(logprobs(adapted), logprobs(policy), atol=1e-5, rtol=0)
    assert not (result.model_path / "adapter_config.json").exists()


def load_adapted(base):
    config = ModelConfig(name=base, device="cpu", dtype="bfloat16")
    return load_policy(config, LoraConfig(rank=4), Device(config), 0, None)


def train_a_little(policy):
    torch.manual_seed(0)
    for name, weight in policy.model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=3e-5)


@torch.no_grad()
@pytest.mark.parametrize(("family", "name"), [("qwen2", "q_proj"), ("qwen2", "down_proj"), ("gpt2", "c_fc")])
def test_an_adapted_layer_in_bfloat16_shows_the_adapters_whole_change(folder_of, family, name):
    policy = load_adapted(folder_of(family))
    layer = next(module for key, module in policy.model.named_modules() if key.endswith(name))
    x = torch.randn(16, 1024, layer.in_features, generator=torch.Generator().manual_seed(0)).bfloat16()
    before = layer(x)
    torch.testing.assert_close(before, layer.base_layer(x), atol=2**-6, rtol=2**-7)
    train_a_little(policy)
    change = 2 * x.float() @ (layer.lora_B.default.weight @ layer.lora_A.default.weight).T
    start, after, change = (each.double().flatten() for each in (before, layer(x), change))
    assert share_kept(start, start + change, after) == pytest.approx(1, abs=0.1)


def test_the_weights_sent_to_an_engine_keep_the_adapters_change(base):
    def sent():
        stream = weights.buckets(policy.model, checkpoint_layout=True)
        (model := load(base)).load_state_dict({name: each for bucket in stream for name, each in bucket.items()})
        return matrices(model)

    policy, start = load_adapted(base), matrices(load(base))
    assert torch.equal(sent(), start)
    train_a_little(policy)
    first, second = sent(), sent()
    trained = matrices(policy.adapter.wrapped.float().merge_and_unload())
    assert share_kept(start, trained, first) == pytest.approx(1, abs=0.1)
    assert torch.equal(first, second)


@pytest.mark.parametrize("source", ["lora", "all weights in float32"])
def test_training_and_evaluating_an_export_in_bfloat16_keep_its_change(base, lora_run, tmp_path, source):
    def sampled(model):
        file = tmp_path / f"{model.parent.name}.jsonl"
        rollwright.evaluate(settings(model, tmp_path / "unused"), save=file)
        return [row["logprobs"] for row in rows_of(file)]

    if source == "lora":
        export, trained = lora_run[0].model_path, matrices(lora_run[1])
    else:
        export = rollwright.train(settings(base, tmp_path / "first", "float32", optim={"lr": 3e-6})).model_path
        trained = matrices(load(export))
    # A run that learns nothing exports the very weights that it held.
    held = rollwright.train(settings(export, tmp_path / "next", reward=constant, steps=1))
    assert share_kept(matrices(load(base)), trained, matrices(load(held.model_path))) == pytest.approx(1, abs=0.1)
    assert sampled(export) == sampled(held.model_path)
    assert not (held.out / ".weights").exists()


def test_a_run_on_an_export_resumes_on_the_same_weights_and_its_adapter_names_that_export(lora_run, tmp_path):
    export = lora_run[0].model_path
    rollwright.train(settings(export, tmp_path / "broken", steps=1, lora={}))
    resumed, whole = (rollwright.train(settings(export, tmp_path / out, lora={})) for out in ("broken", "whole"))
    assert tiny.same_weights(*(load_file(each.model_path / "model.safetensors") for each in (resumed, whole)))
    described = json.loads((resumed.out / "adapter/adapter_config.json").read_text())
    assert described["base_model_name_or_path"] == str(export)


def test_a_published_float32_model_is_rounded_to_the_nearest(model_folder, tmp_path):
    held = rollwright.train(settings(model_folder, tmp_path / "run", reward=constant, steps=1)).model_path
    assert torch.equal(matrices(load(held)), matrices(load(model_folder, dtype=torch.bfloat16)))


@pytest.mark.long
def test_training_all_weights_exports_the_policy_that_sampled(base, tmp_path):
    run = settings(base, tmp_path / "run", steps=1, optim={"lr": 1e-4})
    shutil.copytree(rollwright.train(run).model_path, export := tmp_path / "export")
    rollwright.train(run, steps=2)
    rollwright.train(run, steps=2, model={"name": str(export)}, out=tmp_path / "again", optim={"lr": 1e-30})
    own, exported = (rows_of(tmp_path / out / "rollouts/train_rollout_2.jsonl") for out in ("run", "again"))
    assert [row["logprobs"] for row in own] == [row["logprobs"] for row in exported]


def test_a_users_file_beside_the_published_weights_stays(base, lora_run, tmp_path):
    (notes := tmp_path / "run/.weights/version-notes/mine.txt").parent.mkdir(parents=True)
    notes.write_text("mine")
    (left_by_a_kill := tmp_path / "run/.weights/rounded-1-2").mkdir()
    rollwright.train(settings(lora_run[0].model_path, tmp_path / "run", steps=1))
    assert (notes.read_text(), left_by_a_kill.exists()) == ("mine", False)
