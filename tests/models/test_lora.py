"""What a LoRA layer computes, and what it keeps for the backward pass."""

from types import SimpleNamespace

import pytest
import torch

from rollwright.models.config import LoraConfig, ModelConfig
from rollwright.models.kernels import low_rank
from rollwright.models.loading import load_policy
from tests import tiny

HALVES = [torch.bfloat16, torch.float16]


def load(folder, dtype=torch.float32, quantize=None, **lora):
    """A policy whose adapter, if it has one, is not zero."""
    device = SimpleNamespace(torch=torch.device("cpu"), dtype=dtype)
    policy = load_policy(ModelConfig(name=str(folder), quantize=quantize), LoraConfig(**lora), device, 0, None)
    generator = torch.Generator().manual_seed(0)
    for name, weight in policy.model.named_parameters():
        if ".lora_B." in name:
            weight.data.normal_(0, 0.1, generator=generator)
    return policy


def saved_by(work):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        work()
    return saved


@pytest.mark.parametrize("dtype", HALVES)
def test_the_product_in_chunks_has_the_value_and_the_gradients_of_the_formula(dtype, monkeypatch):
    monkeypatch.setattr(low_rank, "CHUNK_BYTES", 4 * 24 * 3)
    torch.manual_seed(0)
    weight, grad = torch.randn(16, 24).to(dtype), torch.randn(10, 24).to(dtype)
    inputs = [each.requires_grad_() for each in (torch.randn(10, 16).to(dtype), torch.randn(2, 16), torch.randn(24, 2))]
    rows, down, up = exact = [each.detach().double().requires_grad_() for each in inputs]
    expected = rows @ (weight.double() + 0.5 * (up @ down).T)
    found = low_rank.adapted_product(inputs[0], weight, *inputs[1:], 0.5)
    of_rows, *of_adapter = zip(
        torch.autograd.grad(found, inputs, grad), torch.autograd.grad(expected, exact, grad.double()), strict=True
    )
    for ours, theirs in [(found, expected), of_rows]:
        assert (ours - theirs).abs().max() < torch.finfo(dtype).eps * theirs.abs().max()
    for ours, theirs in of_adapter:
        torch.testing.assert_close(ours, theirs.float())


@pytest.mark.parametrize("dtype", HALVES)
def test_q_k_and_v_keep_one_input_between_them_and_a_rank_sized_product_each(folder_of, dtype):
    attention = load(folder_of("llama"), dtype, rank=2).model.model.layers[0].self_attn
    hidden = torch.randn(1, 100, 32).to(dtype).requires_grad_()
    saved = saved_by(lambda: [layer(hidden) for layer in (attention.q_proj, attention.k_proj, attention.v_proj)])
    sizes = {each.untyped_storage().data_ptr(): each.nbytes for each in saved if len(each) == 100}
    assert sum(sizes.values()) == hidden.nbytes + 3 * 100 * 2 * 4


@pytest.mark.parametrize("dtype", HALVES)
def test_a_change_far_below_the_rounding_of_a_layers_output_shows_on_average(tmp_path, dtype):
    tiny.make_model().save_pretrained(tmp_path)
    layer = load(tmp_path, dtype, rank=2).model.model.layers[0].mlp.up_proj
    layer.lora_B["default"].weight.data *= torch.finfo(dtype).eps / 5
    hidden = torch.randn(4000, 32, generator=torch.Generator().manual_seed(0)).to(dtype)
    change = 2 * hidden.float() @ (layer.lora_B["default"].weight @ layer.lora_A["default"].weight).T
    shown = layer(hidden).float() - layer.base_layer(hidden).float()
    assert ((shown * change).sum() / change.square().sum()).item() == pytest.approx(1, abs=0.1)
