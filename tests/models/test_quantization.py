"""Weights in 4 bits, and checkpoints that come quantized."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import rollwright
from rollwright.core.errors import InputError
from rollwright.models.config import LoraConfig, ModelConfig
from rollwright.models.export import export_policy
from rollwright.models.kernels.four_bit import Weight4bit, import_bitsandbytes
from rollwright.models.loading import load_skeleton
from rollwright.models.quantization import stored_bytes
from rollwright.models.sampling_view import SamplingView
from rollwright.models.views import as_reference, for_learning, frozen_copy
from tests import tiny
from tests.models.test_lora import load, load_plain, saved_by


def held_in_4_bits(model):
    return {name: weight for name, weight in model.named_parameters() if isinstance(weight, Weight4bit)}


def nearest_nf4(matrix):
    """Each block of 64 is scaled by its largest magnitude, and each entry goes to the nearest of 16 levels."""
    levels = import_bitsandbytes().functional.get_4bit_type("nf4", "cpu")
    blocks = matrix.reshape(-1, min(64, matrix.numel()))
    scales = blocks.abs().amax(1, keepdim=True)
    return (levels[((blocks / scales)[..., None] - levels).abs().argmin(-1)] * scales).view(matrix.shape)


def in_nf4(family, names):
    model = tiny.make_model(family)
    for name in names:
        weight = model.get_parameter(name.replace(".base_layer", "")).data
        weight.copy_(nearest_nf4(weight.T).T if family == "gpt2" else nearest_nf4(weight))
    return model


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "qwen3_5_moe"])
def test_every_view_computes_with_the_nearest_nf4_weights_and_the_plan_knows_their_bytes(folder_of, family, caplog):
    config = ModelConfig(name=folder_of(family), quantize="nf4")
    policy = load(config.name, quantize="nf4", rank=2)
    held = held_in_4_bits(policy.model)
    assert stored_bytes(load_skeleton(config, LoraConfig(rank=2)), config) == {
        name: weight.packed.nbytes + weight.scales.nbytes for name, weight in held.items()
    }
    assert held and not [name for name in held if any(word in name for word in ("lm_head", "visual", ".experts."))]
    assert ("Routed experts are not quantized" in caplog.text) == ("moe" in family)

    plain, base = in_nf4(family, held), as_reference(policy)
    segment = tiny.segment_of(plain, [3, 4], [5, 6, 7])
    for view in (base, SamplingView(base).policy, for_learning(base, recompute=False), frozen_copy(base)):
        torch.testing.assert_close(view.score([segment], 1.0).logprobs, tiny.plain_logprobs(plain, segment))
        assert set(map(id, held_in_4_bits(view.model).values())) == set(map(id, held.values()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("targets", [(), ("q_proj",)])
def test_the_gradient_is_that_of_the_dequantized_model_which_the_backward_pass_does_not_keep(
    folder_of, tmp_path, dtype, targets
):
    policy = load(folder_of("qwen2"), dtype, "nf4", rank=2, targets=targets)
    plain = tiny.make_model("qwen2")
    for name, weight in held_in_4_bits(policy.model).items():
        plain.get_parameter(name.replace(".base_layer", "")).data.copy_(weight)
    plain.save_pretrained(tmp_path)
    expected, segment = load(tmp_path, dtype, rank=2, targets=targets), tiny.unscored([3, 4], [5, 6, 7])
    saved = saved_by(lambda: policy.score([segment], 1.0))
    assert {type(each) for each in saved if sorted(each.shape) == [32, 48]} == {Weight4bit}
    for each in (policy, expected):
        for_learning(each, recompute=False).score([segment], 1.0).logprobs.sum().backward()
    for name, weight in expected.model.named_parameters():
        torch.testing.assert_close(policy.model.get_parameter(name).grad, weight.grad)


def test_without_bitsandbytes_the_plan_still_counts_and_loading_says_how_to_install_it(folder_of, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    config = ModelConfig(name=folder_of("llama"), quantize="nf4")
    sizes = stored_bytes(load_skeleton(config, LoraConfig()), config)
    assert (len(sizes), sizes["model.layers.0.mlp.up_proj.weight"]) == (14, 32 * 48 * 4.5 / 8)
    with pytest.raises(InputError, match=r"model.quantize needs bitsandbytes.*pip install 'rollwright\[quantize\]'"):
        load(config.name, quantize="nf4")


def rewritten(source, folder, tensors=None, **declared):
    """A copy of a model with more keys in its config, and with other weights or none."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | declared))
    if tensors is not None:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def in_bitsandbytes(source, folder, **settings):
    import_bitsandbytes()
    config = transformers.BitsAndBytesConfig(**settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, quantization_config=config)
    model.save_pretrained(folder)
    return model.dequantize(torch.float32)


def in_fp8(source, folder):
    """With a scale for each block of 16 x 16."""
    plain, stored = load_file(f"{source}/model.safetensors"), {}
    for name in [name for name in plain if name.endswith("_proj.weight")]:
        blocks = plain[name].unflatten(1, (-1, 16)).unflatten(0, (-1, 16))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        codes = (blocks / scales).to(torch.float8_e4m3fn)
        stored |= {name: codes.view(plain[name].shape), f"{name}_scale_inv": scales[:, 0, :, 0].contiguous()}
        plain[name] = (codes.float() * scales).view(plain[name].shape)
    declared = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    rewritten(source, folder, plain | stored, quantization_config=declared)
    return load_plain(rewritten(source, folder.with_name("plain"), plain))


def in_mxfp4(folder):
    """Two codes to a byte, the first in its low half, and a power of two for each 32 inputs."""
    model, levels = tiny.make_model("gpt_oss", intermediate_size=64), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    model.save_pretrained(source := folder.with_name("plain"))
    stored = load_file(source / "model.safetensors")
    for name in [name for name in stored if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        powers = torch.randint(-5, -2, codes.shape[:3])
        stored[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        stored[f"{name}_scales"] = (powers + 127).to(torch.uint8)
        values = torch.cat([levels, -levels])[codes] * 2.0 ** powers[..., None]
        model.get_parameter(name).data.copy_(values.flatten(2).mT)
    rewritten(source, folder, stored, quantization_config={"quant_method": "mxfp4"})
    return model


CHECKPOINTS = {
    "nf4": lambda of, to: in_bitsandbytes(
        of("qwen2"),
        to,
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        llm_int8_skip_modules=["lm_head", "model.layers.1.mlp"],
    ),
    "fp4": lambda of, to: in_bitsandbytes(of("llama"), to, load_in_4bit=True, bnb_4bit_quant_storage="bfloat16"),
    "int8": lambda of, to: in_bitsandbytes(of("qwen2"), to, load_in_8bit=True),
    "fp8": lambda of, to: in_fp8(of("qwen3_moe"), to),
    "mxfp4": lambda of, to: in_mxfp4(to),
}


@pytest.mark.parametrize(
    ("kind", "quantize"), [*((kind, None) for kind in CHECKPOINTS), ("nf4", "nf4"), ("fp4", "nf4")]
)
def test_a_quantized_checkpoint_is_read_as_its_values_and_exported_plain(folder_of, tmp_path, kind, quantize, caplog):
    expected, segment = CHECKPOINTS[kind](folder_of, tmp_path / "in"), tiny.unscored([3, 4], [5, 6, 7])
    config, lora = ModelConfig(name=str(tmp_path / "in"), quantize=quantize), {"rank": 2} if quantize else {}
    policy = load(config.name, quantize=quantize, **lora)
    held = held_in_4_bits(policy.model)
    assert stored_bytes(load_skeleton(config, LoraConfig(**lora)), config).keys() == held.keys()
    assert bool(held) == bool(quantize) == ("is dequantized" not in caplog.text)
    assert quantize or all(weight.requires_grad for weight in policy.model.parameters())
    found = as_reference(policy).score([segment], 1.0).logprobs
    torch.testing.assert_close(found, tiny.plain_logprobs(expected, segment))

    export_policy(policy, tmp_path / "out")
    assert "quantiz" not in (tmp_path / "out/config.json").read_text()
    assert {each.dtype for each in load_file(tmp_path / "out/model.safetensors").values()} == {torch.float32}
    exported = tiny.plain_logprobs(load_plain(tmp_path / "out"), segment)
    torch.testing.assert_close(exported, policy.score([segment], 1.0).logprobs)
    assert bool(held_in_4_bits(load(tmp_path / "out", quantize="nf4").model)) == (kind not in ("nf4", "fp4"))


@pytest.mark.parametrize(("kind", "quantize"), [("nf4", "nf4"), ("fp4", None), ("int8", None)])
def test_a_checkpoint_of_another_type_is_held_in_the_runs(folder_of, tmp_path, kind, quantize):
    expected, segment = CHECKPOINTS[kind](folder_of, tmp_path / "in"), tiny.unscored([3, 4], [5, 6, 7])
    base = as_reference(load(tmp_path / "in", torch.float16, quantize, rank=2))
    assert {weight.dtype for weight in base.model.parameters()} == {torch.float16}
    found = base.score([segment], 1.0).logprobs
    torch.testing.assert_close(found, tiny.plain_logprobs(expected, segment), atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("family", "skipped", "as_declared"),
    [
        ("gemma3", ["model.vision_tower"], ["vision_tower", "language_model.model.layers.1.mlp"]),
        ("qwen2_5_vl", ["model.visual"], ["visual", "model.layers.1.mlp"]),
    ],
)
def test_layers_that_a_checkpoint_left_plain_may_have_the_names_of_transformers_4(
    folder_of, tmp_path, family, skipped, as_declared
):
    import_bitsandbytes()
    skipped = ["lm_head", "model.language_model.layers.1.mlp", *skipped]
    declared = transformers.BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=skipped)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder_of(family), quantization_config=declared)
    model.save_pretrained(source := tmp_path / "source")
    declared = declared.to_dict() | {"llm_int8_skip_modules": ["lm_head", *as_declared]}
    folder = rewritten(source, tmp_path / "in", load_file(source / "model.safetensors"), quantization_config=declared)

    config, segment = ModelConfig(name=str(folder), quantize="nf4"), tiny.unscored([3, 4], [5, 6, 7])
    base = as_reference(load(folder, quantize="nf4", rank=2))
    assert stored_bytes(load_skeleton(config, LoraConfig()), config).keys() == held_in_4_bits(base.model).keys()
    expected = tiny.plain_logprobs(model.dequantize(torch.float32), segment)
    torch.testing.assert_close(base.score([segment], 1.0).logprobs, expected)


def test_fp8_with_one_scale_for_each_weight_and_for_its_input_is_read(folder_of, tmp_path):
    """Ministral 3 is published so."""
    plain, stored = load_file(f"{folder_of('ministral3')}/model.safetensors"), {}
    for name in [name for name in plain if name.endswith("_proj.weight")]:
        scale = plain[name].abs().max() / 448
        codes = (plain[name] / scale).to(torch.float8_e4m3fn)
        stored |= {name: codes, f"{name}_scale_inv": scale, name.replace("weight", "activation_scale"): scale * 2}
        plain[name] = codes.float() * scale
    declared = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    folder = rewritten(folder_of("ministral3"), tmp_path / "in", plain | stored, quantization_config=declared)
    found = load(folder).model.state_dict()
    torch.testing.assert_close({name: found[name] for name in plain}, plain)


FP8 = {"quant_method": "fp8", "weight_block_size": [16, 16]}


@pytest.mark.parametrize(
    ("family", "declared", "changes", "message"),
    [
        ("llama", {"quant_method": "gptq", "bits": 4}, {}, "with gptq, which Rollwright cannot load. Name the model"),
        ("llama", {"quant_method": "awq", "bits": 4}, {}, "with awq, which"),
        ("llama", {"quant_method": "compressed-tensors"}, {}, "with compressed-tensors, which"),
        ("llama", {"quant_method": "new"}, {}, "with new, which"),
        ("llama", {"quant_method": "mxfp4"}, {}, "with mxfp4, which"),
        ("llama", {"bits": 4, "group_size": 64}, {}, "with MLX, which"),
        ("llama", {"bits": 3}, {}, "with an unknown method, which"),
        ("llama", {"quant_method": "fp8", "activation_scheme": "static"}, {}, "with FP8 in a layout that"),
        ("llama", FP8 | {"weight_block_size": [32, 32]}, {}, "blocks that do not divide model.layers.0.mlp.gate_proj"),
        ("llama", FP8, {"model": {"quantize": "nf4"}}, "cannot be quantized again. Leave out model.quantize"),
        ("llama", FP8, {"cluster": {"learners": 2}}, "cannot be trained with several cluster.learners"),
        ("qwen3_moe", {"quant_method": "bitsandbytes", "load_in_4bit": True}, {}, "routed experts cannot be read"),
    ],
)
def test_any_other_is_refused_from_its_config(run_settings, folder_of, tmp_path, family, declared, changes, message):
    run_settings["model"]["name"] = str(rewritten(folder_of(family), tmp_path / "in", quantization_config=declared))
    with pytest.raises(InputError, match=message):
        rollwright.train(run_settings, **changes)


def test_mlxs_own_key_and_one_in_a_text_config_are_seen(folder_of, tmp_path):
    text = json.loads(Path(folder_of("idefics3"), "config.json").read_text())["text_config"]
    inner = {"text_config": text | {"quantization_config": {"quant_method": "awq"}}}
    for name, declared in {"MLX": {"quantization": {"group_size": 64, "bits": 4}}, "awq": inner}.items():
        with pytest.raises(InputError, match=f"comes quantized with {name}"):
            load(rewritten(folder_of("idefics3"), tmp_path / name, **declared))


@pytest.mark.parametrize(
    ("family", "scale"),
    [
        ("llama", "mlp.up_proj.weight_scale_inv"),
        ("llama", "mlp.up_proj.weight.absmax"),
        ("qwen3_moe", "mlp.experts.2.up_proj.weight_scale"),
        ("gpt_oss", "mlp.experts.down_proj_scales"),
    ],
)
def test_scales_that_no_config_declares_are_not_dropped_in_silence(folder_of, tmp_path, family, scale):
    tensors = load_file(f"{folder_of(family)}/model.safetensors") | {f"model.layers.1.{scale}": torch.ones(1)}
    with pytest.raises(InputError, match=r"its config does not describe: it has model\.layers\.1\.mlp"):
        load(rewritten(folder_of(family), tmp_path / "undeclared", tensors))


def test_a_scale_of_something_that_is_not_loaded_is_no_sign_of_quantization(folder_of, tmp_path):
    plain = load_file(f"{folder_of('qwen2')}/model.safetensors")
    unused = "logit_scale", "model.layers.0.self_attn.rotary_emb.scale", "mtp.fc.weight", "mtp.fc.weight_scale_inv"
    folder = rewritten(folder_of("qwen2"), tmp_path / "in", plain | {name: torch.ones(1) for name in unused})
    torch.testing.assert_close(dict(load(folder).model.state_dict()), plain)


def test_a_server_is_not_started_on_a_checkpoint_that_it_would_hold_quantized(folder_of, tmp_path, run_settings):
    model = str(rewritten(folder_of("llama"), tmp_path / "in", quantization_config=FP8))
    with pytest.raises(InputError, match="comes quantized with FP8, so it cannot be trained with vllm"):
        rollwright.train(run_settings, model=model, engine={"kind": "vllm"})
