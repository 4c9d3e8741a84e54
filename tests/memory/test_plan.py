"""The plan for real models' shapes, and that `train` follows what `check` prints."""

import functools
import json
import re
import shlex

import pytest
import transformers

import rollwright
from benchmarks import memory_plan
from rollwright.commands import main
from rollwright.engines.builtin.runner import PackedRunner
from rollwright.learner.objective import Objective
from rollwright.memory import advice, plan, remedies
from rollwright.memory.estimate import Workload
from rollwright.memory.target import RUNTIME_BYTES, Target
from rollwright.models import loading, size
from tests import tiny


@pytest.fixture(scope="module")
def shape_of(tmp_path_factory):
    return functools.cache(functools.partial(memory_plan.write_config, folder=tmp_path_factory.mktemp("shapes")))


@pytest.fixture(scope="module", autouse=True)
def measure_each_shape_once():
    measure, sizes = size.measure, {}

    def remembering(config, lora):
        key = config.name, config.quantize, lora.rank
        return sizes[key] if key in sizes else sizes.setdefault(key, measure(config, lora))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(remedies, "measure", remembering)
        patch.setattr(plan.plan_memory, "__defaults__", (remembering,))
        yield


@pytest.mark.parametrize(
    ("gigabytes", "settings", "expected"),
    [
        (80, {}, None),
        (16, {"lora.rank": 16, "rollout.max_new_tokens": 4096}, None),
        (24, {}, "--lora.rank 16"),
        (16, {"lora.rank": 16, "learner.recompute": False, "learner.micro_batch_tokens": 8192}, "no learner.micro"),
        (16, {"lora.rank": 16, "engine.cache_gb": 0.1}, "no engine.cache_gb set"),
        (8, {"lora.rank": 16, "engine.kind": "vllm"}, "--cluster.colocate false"),
        (6, {}, "--lora.rank 16 --model.quantize nf4"),
        (16, {"lora.rank": 16, "rollout.max_new_tokens": 100_000}, "--rollout.max-new-tokens 32768"),
    ],
)
def test_a_run_fits_or_is_told_the_smallest_change_that_does(shape_of, gigabytes, settings, expected):
    made = memory_plan.plan_for(shape_of("Qwen3-1.7B"), gigabytes, settings)
    assert made.fits == (expected is None)
    if expected is None:
        assert made.peak <= gigabytes * 1e9
        return
    found = remedies.remedies(made)
    assert advice.describe_remedy(found[0]).startswith(expected)
    for remedy in found:
        assert memory_plan.plan_for(shape_of("Qwen3-1.7B"), gigabytes, settings | remedy.settings).fits


def test_an_8b_model_with_qlora_and_long_answers_fits_16_gb(shape_of):
    made = memory_plan.plan_for(shape_of("Llama-3.1-8B"), 16, {"model.quantize": "nf4", "rollout.max_new_tokens": 2048})
    assert made.estimate.model.weights - made.estimate.model.adapter == 8_030_261_248
    assert made.fits
    assert made.running >= 16


def test_no_change_is_offered_that_the_run_would_refuse(shape_of, tmp_path):
    config = json.loads((shape_of("Qwen3-1.7B") / "config.json").read_text())
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": fp8}))
    assert [each.settings for each in remedies.remedies(memory_plan.plan_for(tmp_path, 24, {}))] == [{"lora.rank": 16}]


def test_frozen_weights_are_gathered_without_a_gradient(shape_of):
    made = memory_plan.plan_for(shape_of("Qwen3-1.7B"), 24, {"lora.rank": 16, "cluster.learners": 2})
    embeddings, layer = 151_936 * 2048, 2048 * (3 * 6144 + 2 * 2048 + 2 * 1024)
    assert made.learning().items["gathered weights"] == pytest.approx(2 * (embeddings + 2 * layer), rel=0.01)


def test_one_long_prompt_may_be_left_out_but_never_most_of_them(shape_of):
    config = memory_plan.plan_for(shape_of("Qwen3-1.7B"), 16, {"lora.rank": 16}).estimate.config
    for median, is_offered in ((300, True), (90_000, False)):
        workload = Workload(100_000, median_prompt_tokens=median)
        made = plan.plan_memory(config, workload, Target.elsewhere(config.model))
        assert ("--data.max-prompt-tokens" in advice.explain_misfit(made)) == is_offered


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Qwen3-1.7B", {"learner.recompute": False}),
        ("Llama-3.1-8B", {"model.quantize": "nf4", "learner.recompute": True}),
    ],
)
@pytest.mark.filterwarnings("ignore:The module hierarchy")
def test_the_plan_is_within_15_percent_of_the_tracker(tmp_path, name, settings):
    """Two layers and few words, so that the activations are a large part. `benchmarks/memory_plan.py` has them all."""
    family, sizes = memory_plan.MODELS[name]
    smaller = sizes | {"num_hidden_layers": 2, "vocab_size": 16_000}
    transformers.AutoConfig.for_model(family, **smaller, dtype="bfloat16").save_pretrained(tmp_path)
    made = memory_plan.plan_for(tmp_path, 80, settings)
    planned, tracked = memory_plan.planned(made), memory_plan.on_fake_tensors(made)
    assert planned.learning == pytest.approx(tracked.learning, rel=0.15)
    assert planned.sampling == pytest.approx(tracked.sampling, rel=0.15)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text("prompt,label\n" + "".join(f"{n}+1=?,{n + 1}\n" for n in range(8)))

    def run(words, status=0):
        assert main([*shlex.split(words), "--data", "rows.csv", "--reward", "exact"]) == status
        return "".join(capsys.readouterr())

    return run


def test_a_run_that_cannot_fit_is_refused_before_a_weight_is_read(command, shape_of, monkeypatch):
    tiny.make_tokenizer().save_pretrained(model := shape_of("Qwen3-1.7B"))
    monkeypatch.setattr(loading, "load_model", None)
    text = command(f"train --model {model} --model.device cpu --model.memory-gb 20", status=2)
    assert re.search(r"needs at least \d\d\.\d GB of memory while \w+ \(weights 6\.9 GB, optimizer 13\.8 GB", text)
    assert "20.0 GB is allowed by model.memory_gb" in text
    assert "the smallest change first:\n  --lora.rank 16\n" in text
    assert "--model.quantize nf4" in command(f"eval --model {model} --model.device cpu --model.memory-gb 8", status=2)


def test_check_plans_for_a_card_that_is_not_here(command, shape_of, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    tiny.make_tokenizer().save_pretrained(model := shape_of("Qwen3-1.7B"))
    text = command(f"check --model {model} --model.device cuda --model.memory-gb 16 --lora.rank 16")
    assert re.search(r"GPU memory while learning: about 1\d\.\d GB, of 16\.0 GB\n +weights 3\.5 GB", text)
    assert "the plan, in bfloat16" in text
    assert "That GPU is not here" in text


def test_train_follows_the_plan_that_check_prints(command, model_folder, monkeypatch):
    passes, held, loss, decode = [], [], Objective.loss, PackedRunner.decode
    monkeypatch.setattr(Objective, "loss", lambda *args: (passes.append(args[1].tokens), loss(*args))[1])
    monkeypatch.setattr(PackedRunner, "decode", lambda *args: (held.append(args[1].cache.blocks), decode(*args))[1])
    cap = (RUNTIME_BYTES["cpu"] + 2_400_000) / 1e9
    flags = f"--model {model_folder} --model.device cpu --model.memory-gb {cap} --rollout.max-new-tokens 50"
    flags += " --algorithm.entropy-coef 0.1 --steps 1"
    (line,) = re.findall("the plan, in float32: (.*)", command(f"check {flags} --seconds 0"))
    assert f"memory   {line}\n" in command(f"train {flags}")
    tokens, at_once = map(int, re.search(r"micro-batches of (\d+) tokens.* for (\d+) of 64", line).groups())
    assert tokens / 2 < max(passes) <= tokens < 1280
    assert at_once < 64
    assert 2 * at_once < max(held) <= 3 * (at_once + 1)  # a prompt and an answer take two or three blocks


def test_a_cpu_without_a_cap_goes_by_what_is_free(run_settings, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 1000}))
    with pytest.raises(rollwright.InputError, match=r"(?s)600 MB is free.*with swap"):
        rollwright.train(run_settings)
