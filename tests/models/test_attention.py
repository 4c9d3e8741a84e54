"""The kernels for any device against attention worked out in full, and the memory that they take."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rollwright.models import attention, blockwise
from rollwright.models.attention import BlockAttention, SpanAttention
from rollwright.models.blockwise import Scoring
from rollwright.models.packing import pack, pack_rests
from tests.models.test_packing import sequences

CPU = torch.device("cpu")


def in_full(tokens, query, key, value, scoring):
    """Each query by itself, in float64."""
    outputs = {}
    for path in tokens.paths:
        for at in np.flatnonzero(path < tokens.size):
            seen = path[: at + 1][-(scoring.window or len(path)) :]
            keys, values = (each[seen].double().repeat_interleave(2, 1) for each in (key, value))
            scores = (keys * query[path[at]]).sum(-1) * scoring.scale
            if scoring.softcap:
                scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
            total = scores.exp().sum(0) + (0 if scoring.sinks is None else scoring.sinks.exp())
            outputs[path[at]] = ((scores.exp() / total)[..., None] * values).sum(0)
    return torch.stack([outputs[token] for token in range(tokens.size)]).to(query.dtype)


def check(kernel, tokens, window=None, softcap=None, has_sinks=False):
    torch.manual_seed(0)
    keys = max(path.max() for path in tokens.paths) + 1
    shapes = [(tokens.size, 4, 8), (keys, 2, 8), (keys, 2, 6)] + [(4,)] * has_sinks
    inputs = [(2 * torch.randn(shape)).requires_grad_() for shape in shapes]
    scoring = Scoring(0.4, window, softcap, *inputs[3:])
    actual, expected = kernel(tokens, CPU)(*inputs[:3], scoring), in_full(tokens, *inputs[:3], scoring)
    weights = torch.randn_like(expected)
    ours, theirs = ([each, *torch.autograd.grad(each, inputs, weights)] for each in (actual, expected))
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4)


@given(sequences, st.sampled_from([None, 1, 2, 4]), st.sampled_from([None, 1.5]), st.booleans())
def test_blocks_give_the_output_and_gradients_of_the_formula(lists, window, softcap, has_sinks):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blockwise, "_MOST_QUERIES", 3)
        check(BlockAttention, pack([np.array(each, np.uint64) for each in lists]), window, softcap, has_sinks)


def test_blocks_go_on_from_cached_keys():
    check(
        BlockAttention,
        pack_rests([np.arange(size, dtype=np.uint64) for size in (9, 7, 8)], [4, 6, 4]),
        window=4,
        softcap=1.5,
        has_sinks=True,
    )


def test_sdpa_is_given_neither_grouped_heads_nor_copies_of_them_nor_a_mask_in_full(monkeypatch):
    def spy(query, key, value, *, attn_mask, scale, sdpa=torch.nn.functional.scaled_dot_product_attention):
        calls.append((query.shape[:2] == key.shape[:2], key.stride(1), value.stride(1), attn_mask.variant.name))
        return sdpa(query, key, value, attn_mask._materialize(CPU), scale=scale)

    calls = []
    monkeypatch.setattr(attention, "_has_efficient_kernel", lambda *_: True)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    tokens = pack([np.array(each, np.uint64) for each in ([1, 2, 3, 4], [1, 2, 5, 6, 7])])
    check(SpanAttention, tokens)
    check(SpanAttention, tokens, window=2)  # which that kernel does not serve
    assert calls == [(True, 0, 0, "LOWER_RIGHT")] * 2


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.size = max([self.size, *(each.nbytes for each in tree_leaves(result) if torch.is_tensor(each))])
        return result


@pytest.mark.parametrize("scoring", [Scoring(1.0), Scoring(1.0, 100, 5.0, torch.zeros(4))])
def test_memory_grows_linearly_with_the_length(scoring, monkeypatch):
    def cost(length):
        tokens, saved = pack([np.arange(length, dtype=np.uint64)]), []
        inputs = [torch.randn(length, heads, 8).half().requires_grad_() for heads in (4, 2, 2)]
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t)
        with Largest() as largest, hooks:
            SpanAttention(tokens, CPU)(*inputs, scoring).sum().backward()
        return largest.size, sum(saved) - (0 if scoring.sinks is None else scoring.sinks.nbytes)

    monkeypatch.setitem(blockwise.BLOCK_BYTES, "cpu", 0)
    (largest, saved), (largest_of_twice, saved_of_twice) = cost(128), cost(256)
    assert largest_of_twice <= 2 * largest < 256 * 256 * 4
    per_token = (4 + 2 + 2 + 4) * 8 * 2 + 4 * 4  # queries, keys, values and output in float16, and log-sum-exps
    assert (saved, saved_of_twice) == (128 * per_token, 256 * per_token)


def test_scores_beyond_the_range_of_float16_stay_finite():
    query = torch.full((3, 1, 8), 200.0, dtype=torch.float16)
    output = BlockAttention(pack([np.arange(3, dtype=np.uint64)]), CPU)(query, query, query, Scoring(1.0))
    torch.testing.assert_close(output, query, atol=0, rtol=2e-2)
