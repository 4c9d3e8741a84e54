"""Packed logprobs and gradients against the plain transformers forward."""

import copy
from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from rollwright.learner.config import OptimConfig
from rollwright.learner.optimizer import Optimizer
from rollwright.models import attention, logprobs
from rollwright.models.fast_path import wrap_model
from rollwright.models.host_memory import Ceiling
from rollwright.models.kernels import matmul
from rollwright.models.language_model import PackedModel, PlainModel
from rollwright.models.recompute import partly_recomputed
from rollwright.models.sampling_view import SamplingView
from rollwright.models.views import for_learning
from tests import tiny


def mixed_segments():
    prompt, other = tiny.random_ids(9, 0), tiny.random_ids(2, 1)
    responses = [tiny.random_ids(size, size) for size in (1, 3, 17)]
    segments = [tiny.unscored(prompt, response) for response in (*responses, responses[1], responses[2][:6])]
    turns = tiny.unscored(other, tiny.random_ids(20, 5))
    turns.mask[8:14] = False  # a tool's output between two turns
    return [*segments, turns]


def check_against_plain(policy, plain, temperature=0.7, tolerance=1e-4, segments=None, others=()):
    """`others` are further policies that must agree. They may share their weights."""
    segments = segments or mixed_segments()
    expected = torch.cat([tiny.plain_logprobs(plain, segment, temperature) for segment in segments])
    weights = torch.linspace(-1, 2, len(expected), device=expected.device)
    (expected * weights).mean().backward()
    for each in (policy, *others):
        each.model.zero_grad()
        actual = each.score(segments, temperature).logprobs
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
        (actual * weights).mean().backward()
        for (name, ours), theirs in zip(each.model.named_parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad, atol=tolerance, rtol=1e-4, msg=lambda m, n=name: n + m)


@pytest.mark.parametrize("family", tiny.FAST + tiny.EXPERTS + tiny.VISION + tiny.VARIANTS + tiny.SLOW)
def test_logprobs_and_gradients_equal_the_plain_forwards_with_and_without_recomputation(family):
    model = tiny.make_model(family)
    policy = wrap_model(copy.deepcopy(model))
    assert isinstance(policy, PlainModel if family in tiny.SLOW else PackedModel)
    others = [for_learning(policy, recompute=each) for each in ("partly", True)]
    check_against_plain(for_learning(policy, recompute=False), model, others=others)


@pytest.mark.parametrize("onednn", [False, True])
def test_either_library_gives_the_gradient(onednn, monkeypatch):
    monkeypatch.setattr(matmul.cpu, "blas_forgoes_avx512", lambda: onednn)
    monkeypatch.setattr(matmul, "ONEDNN_MIN_SIZE", 0)
    monkeypatch.setattr(matmul, "_BLOCK", 6)
    model = tiny.make_model("qwen2", pad_token_id=int(tiny.random_ids(9, 0)[0]))
    check_against_plain(for_learning(wrap_model(copy.deepcopy(model)), recompute=False), model)


@pytest.mark.skipif(not matmul._onednn_is_exact(), reason="this CPU would round")
def test_a_float32_product_through_onednn_keeps_its_precision_and_the_setting(monkeypatch):
    monkeypatch.setattr(matmul.cpu, "blas_forgoes_avx512", lambda: True)
    before, draw = torch.backends.mkldnn.matmul.fp32_precision, torch.Generator().manual_seed(0)
    weight, x, direction = (torch.randn(shape, generator=draw) for shape in ((384, 192), (301, 192), (301, 384)))
    y = matmul.LearningProduct.apply(weight.requires_grad_(), None, torch.float32, x.requires_grad_())
    y.backward(direction)
    w, rows, grad = (each.detach().double() for each in (weight, x, direction))
    expected = rows @ w.T, grad @ w, grad.T @ rows
    torch.testing.assert_close((y, x.grad, weight.grad), expected, atol=2e-4, rtol=0, check_dtype=False)
    assert torch.backends.mkldnn.matmul.fp32_precision == before


@pytest.mark.parametrize("recompute", [False, "partly"])
def test_bfloat16_adds_the_plain_gradient_to_the_float32_masters(recompute, monkeypatch):
    monkeypatch.setattr(matmul, "_BLOCK", 6)
    low, segments = tiny.make_model("qwen2", spread=0.1, tie_word_embeddings=True).bfloat16(), mixed_segments()
    plain = copy.deepcopy(low).float()
    sum(tiny.plain_logprobs(plain, segment).sum() for segment in segments).backward()
    policy = for_learning(wrap_model(low), recompute=recompute)
    masters = Optimizer(low, OptimConfig()).masters
    for part in (segments[:2], segments[2:]):
        policy.score(part, 1.0).logprobs.sum().backward()
    for name, weight in plain.named_parameters():
        assert (masters[name].grad - weight.grad).norm() < 0.05 * weight.grad.norm(), name
    assert all(weight.grad is None for weight in low.parameters())


def test_chunks_that_are_computed_again_give_the_same_gradient(monkeypatch):
    monkeypatch.setitem(logprobs.CHUNK_BYTES, "cpu", 4 * tiny.VOCABULARY * 2)
    model = tiny.make_model()
    policy = for_learning(wrap_model(copy.deepcopy(model)), recompute=False)
    rows = []
    policy.model.lm_head.register_forward_hook(lambda module, args, output: rows.append(len(output)))
    check_against_plain(policy, model)
    assert max(rows) == 2
    assert len(rows) > logprobs.KEPT_CHUNKS["cpu"]


def test_recomputation_keeps_fewer_activations_and_repeats_products_only_on_request(monkeypatch):
    products, linear = [], matmul._linear
    monkeypatch.setattr(matmul, "_linear", lambda *args: products.append(1) or linear(*args))

    def cost(policy):
        sizes = []
        products.clear()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            logprobs = policy.score(segments, 1.0).logprobs
        logprobs.sum().backward()
        return sum(sizes), len(products)

    model = tiny.make_model()
    policy, segments = wrap_model(model), mixed_segments()
    none, partly, wholly = (cost(for_learning(policy, recompute=each)) for each in (False, "partly", True))
    assert max(partly[0], wholly[0]) < none[0] / 3
    assert wholly[1] - 2 * 7 == partly[1] == none[1], "each of the two layers has seven matrices"


def test_a_remembered_product_that_its_layer_changes_in_place_gives_the_right_gradient():
    model = tiny.make_model()
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda module, args, output: output.mul_(2))
    check_against_plain(for_learning(wrap_model(copy.deepcopy(model)), recompute="partly"), model)


def test_a_layer_that_hands_a_tensor_to_a_later_one_keeps_that_gradient():
    def first(x, *, shared):
        shared["key"] = x * 3
        return x

    def second(x, *, shared):
        return x * shared["key"]

    x, shared = torch.tensor([2.0], requires_grad=True), {}
    first, second = (partly_recomputed(layer, Ceiling()) for layer in (first, second))
    second(first(x, shared=shared), shared=shared).backward()
    assert x.grad.tolist() == [12.0]


def test_entropy_is_that_of_the_tempered_distribution():
    model = tiny.make_model()
    segment = tiny.segment_of(model, [3, 4], [5, 6, 7])
    expected = torch.distributions.Categorical(logits=tiny.plain_logits(model, segment.ids)[1:-1] / 1.5).entropy()
    torch.testing.assert_close(wrap_model(model).score([segment], 1.5).entropy, expected)


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_packed_weights_give_the_same_logprobs(family, monkeypatch):
    monkeypatch.setattr(matmul, "ONEDNN_MIN_SIZE", 0)
    if not matmul.has_onednn(torch.device("cpu"), torch.float32):
        pytest.skip("this PyTorch has no oneDNN")
    model = tiny.make_model(family)
    view, segments = SamplingView(wrap_model(model)).policy, mixed_segments()
    assert isinstance(view.model.lm_head.forward, matmul.PackedProduct)
    with torch.no_grad():
        expected = torch.cat([tiny.plain_logprobs(model, segment) for segment in segments])
        torch.testing.assert_close(view.score(segments, 1.0).logprobs, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("broken", [None, lambda x, *rest: torch.zeros(1, 2, 4)])
def test_private_operators_that_are_gone_or_wrong_are_not_used(monkeypatch, broken):
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", broken, raising=False)
    assert not matmul.has_onednn.__wrapped__(torch.device("cpu"), torch.float32)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_the_varlen_call_is_right_for_a_kernel_that_does_what_flash_attention_documents(family, monkeypatch):
    varlen = pytest.importorskip("torch.nn.attention.varlen")

    def reference(query, key, value, bounds_q, bounds_k, max_q, max_k, *, scale, window_size, enable_gqa):
        assert (max_q, max_k) == (bounds_q.diff().max(), bounds_k.diff().max())
        outputs = []
        sizes_q, sizes_k = bounds_q.diff().tolist(), bounds_k.diff().tolist()
        for q, k, v in zip(query.split(sizes_q), key.split(sizes_k), value.split(sizes_k), strict=True):
            behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
            mask = (behind >= -window_size[1]) & ((behind <= window_size[0]) | (window_size[0] < 0))
            heads = (part.transpose(0, 1) for part in (q, k, v))
            outputs.append(F.scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=enable_gqa))
        return torch.cat(outputs, 1).transpose(0, 1)

    monkeypatch.setattr(varlen, "varlen_attn", reference)
    model = tiny.make_model(family)
    check_against_plain(replace(wrap_model(copy.deepcopy(model)), kernel=attention.VarlenAttention), model)
