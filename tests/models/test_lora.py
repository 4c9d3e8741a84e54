"""What a LoRA layer computes, and what it keeps for the backward pass."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from rollwright.core.errors import InputError
from rollwright.models import weights
from rollwright.models.config import LoraConfig, ModelConfig
from rollwright.models.export import export_policy
from rollwright.models.kernels import low_rank
from rollwright.models.loading import load_policy
from rollwright.models.views import as_reference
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


def share_shown(shown, change):
    """The projection of what shows on the true change."""
    return float((shown.double() * change).sum() / change.double().square().sum())


def shrink_adapter(model, factor):
    for name, weight in model.named_parameters():
        if ".lora_B." in name:
            weight.data *= factor


@torch.no_grad()
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("part", ["self_attn.q_proj", "mlp.experts"])
def test_a_change_far_below_the_rounding_of_a_layers_output_shows_on_average(folder_of, part, dtype):
    torch.manual_seed(0)
    hidden, routes = torch.randn(4000, 32).to(dtype), torch.rand(4000, 6).topk(2)
    routed = (routes.indices, routes.values) if part == "mlp.experts" else ()

    def change_in(dtype, size):
        model = load(folder_of("qwen3_moe"), dtype, rank=2, targets=["q_proj", "experts"]).model
        layer = model.model.layers[1].get_submodule(part)
        shrink_adapter(model, size)
        after = layer(hidden.to(dtype), *routed)
        shrink_adapter(model, 0)
        return after.double() - layer(hidden.to(dtype), *routed)

    size = torch.finfo(dtype).eps / 5
    assert share_shown(change_in(dtype, size), change_in(torch.float32, size)) == pytest.approx(1, abs=0.1)


def load_plain(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(
    ("family", "targets"),
    [("qwen3_moe", ["experts"]), ("gpt_oss", ["all-linear", "experts"]), ("deepseek_v3", ["o_proj", "experts"])],
)
def test_adapted_experts_have_pefts_logprobs_and_gradients_in_every_export(folder_of, tmp_path, family, targets):
    import peft

    policy, segment = load(folder_of(family), rank=2, targets=targets), tiny.unscored([3, 4], [5, 6, 7, 8])
    policy.adapter.export(tmp_path / "adapter")
    theirs = peft.PeftModel.from_pretrained(load_plain(folder_of(family)), tmp_path / "adapter", is_trainable=True)
    found, expected = policy.score([segment], 1.0).logprobs, tiny.plain_logprobs(theirs, segment)
    torch.testing.assert_close(found, expected)
    (found.sum() + expected.sum()).backward()
    trained = {name: weight for name, weight in policy.model.named_parameters() if weight.requires_grad}
    assert any(".experts." in name for name in trained)
    assert any("q_proj" in name for name in trained) == ("all-linear" in targets)
    for name, weight in trained.items():
        torch.testing.assert_close(weight.grad, theirs.base_model.model.get_parameter(name).grad, atol=1e-4, rtol=1e-4)

    export_policy(policy, tmp_path / "model")
    torch.testing.assert_close(tiny.plain_logprobs(load_plain(tmp_path / "model"), segment), expected)
    (tmp_path / "model/model.safetensors").unlink()
    weights.write_files(tmp_path / "model", weights.buckets(policy.model, checkpoint_layout=True))
    torch.testing.assert_close(tiny.plain_logprobs(load_plain(tmp_path / "model"), segment), expected)
    base = tiny.plain_logprobs(tiny.make_model(family), segment)
    torch.testing.assert_close(as_reference(policy).score([segment], 1.0).logprobs, base)
    assert (base - expected).abs().max() > 0.01


def test_a_token_through_adapted_experts_makes_no_tensor_the_size_of_their_weights(folder_of):
    block = load(folder_of("qwen3_moe"), rank=2, targets=["experts"]).model.model.layers[1].mlp
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            sizes.extend([result.numel()] if isinstance(result, torch.Tensor) and not func.is_view else [])
            return result

    with torch.no_grad(), Watch():
        block(torch.ones(1, 1, 32))
    assert max(sizes) < block.experts.get_base_layer().down_proj.numel()


def test_experts_are_refused_as_a_target_in_a_model_that_has_none(folder_of):
    with pytest.raises(InputError, match="'experts', but llama has no routed experts"):
        load(folder_of("llama"), rank=2, targets=["experts"])


@pytest.mark.parametrize("dtype", HALVES)
def test_the_weights_for_a_server_have_its_type_and_keep_a_change_far_below_its_rounding(folder_of, dtype):
    def sent():
        stream = weights.buckets(model, checkpoint_layout=False)
        tensors = [each for bucket in stream for name, each in bucket.items() if "proj" in name]
        assert {each.dtype for each in tensors} == {model.dtype}
        return torch.cat([each.flatten().double() for each in tensors])

    model = load(folder_of("qwen3_moe"), dtype, rank=2, targets=["all-linear", "experts"]).model
    shrink_adapter(model, torch.finfo(dtype).eps / 2)
    rounded = sent()
    model.float()
    exact = sent()
    shrink_adapter(model, 0)
    assert share_shown(rounded - sent(), exact - sent()) == pytest.approx(1, abs=0.1)
