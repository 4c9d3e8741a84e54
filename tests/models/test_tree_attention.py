import numpy as np
import pytest
import torch
from hypothesis import given, settings
from torch.nn import functional as F

from rollwright.models.blockwise import Scoring
from rollwright.models.comparison import kernel_gap
from rollwright.models.kernels.cpu_attention import TreeAttention, has_tree_attention
from rollwright.models.packing import pack
from tests.models.test_packing import sequences

CPU = torch.device("cpu")


@pytest.mark.skipif(not has_tree_attention(CPU, torch.float32), reason="this PyTorch lacks the kernel")
@settings(max_examples=60)
@given(sequences)
def test_any_tree_gives_the_output_and_gradients_of_one_masked_attention(lists):
    tokens = pack([np.array(each, np.uint64) for each in lists])
    seen = torch.zeros(tokens.size, tokens.size, dtype=torch.bool)
    for path in tokens.paths:
        for at, token in enumerate(path):
            seen[token, path[: at + 1]] = True
    torch.manual_seed(0)
    inputs = [(2 * torch.randn(tokens.size, heads, 8)).requires_grad_() for heads in (4, 2, 2)]
    heads = (each.transpose(0, 1) for each in inputs)
    expected = F.scaled_dot_product_attention(*heads, seen, scale=0.4, enable_gqa=True).transpose(0, 1)
    actual, weights = TreeAttention(tokens, CPU)(*inputs, Scoring(0.4)), torch.randn_like(expected)
    ours, theirs = ([each, *torch.autograd.grad(each, inputs, weights)] for each in (actual, expected))
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4)


@pytest.mark.skipif(not has_tree_attention(CPU, torch.bfloat16), reason="this PyTorch lacks the kernel")
def test_bfloat16_is_only_rounded_where_it_goes_in_and_out():
    like = tuple(torch.empty(1, heads, 16, dtype=torch.bfloat16) for heads in (4, 2, 2))
    assert kernel_gap(TreeAttention, like, Scoring(1.0)) < torch.finfo(torch.bfloat16).eps


def test_a_kernel_whose_gradient_is_wrong_is_not_used(monkeypatch):
    def broken(grad, query, key, value, *rest, **named):
        return query, key, value

    monkeypatch.setattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu_backward", broken, raising=False)
    assert not has_tree_attention.__wrapped__(CPU, torch.float32)
