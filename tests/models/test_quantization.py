"""Weights in 4 bits, and checkpoints that come quantized."""

import sys

import pytest
import torch

from rollwright.core.errors import InputError
from rollwright.models.config import LoraConfig, ModelConfig
from rollwright.models.kernels.four_bit import Weight4bit, import_bitsandbytes
from rollwright.models.loading import load_skeleton
from rollwright.models.quantization import stored_bytes
from rollwright.models.views import as_reference, for_learning, for_sampling, frozen_copy
from tests import tiny
from tests.models.test_lora import load, saved_by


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
    for view in (base, for_sampling(base), for_learning(base, recompute=False), frozen_copy(base)):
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
