"""The Triton kernel against a formula in float64. Without a GPU, `make triton` interprets it and compiles it."""

import json
import os
import subprocess
import sys

import pytest
import torch

from rollwright.models.blockwise import Scoring

TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
SINKS = torch.tensor([-30.0, 0.0, 3.0, 200.0])
CASES = {
    "plain": {},
    "several splits": {"lengths": [700, 130, 1], "heads": 2, "kv_heads": 1},
    "splits of many tiles": {"lengths": [1300], "heads": 1, "kv_heads": 1},
    "small blocks": {"block_size": 4},
    "odd sizes": {"heads": 6, "key_dim": 24, "value_dim": 10},
    "wide heads": {"heads": 1, "kv_heads": 1, "key_dim": 512, "value_dim": 320, "lengths": [37]},
    "a large group": {"heads": 18, "kv_heads": 1, "lengths": [70, 2]},
    "a window": {"window": 200, "lengths": [455, 456, 457, 200, 201], "heads": 1, "kv_heads": 1},
    "a window of the token alone": {"window": 1},
    "a soft cap and sinks": {"softcap": 2.0, "sinks": SINKS, "lengths": [200, 1]},
}


def paged_attention(*args):
    from rollwright.models.kernels import triton_attention

    return triton_attention.paged_attention(*args)


def by_formula(query, key, value, scoring):
    """query [heads, dim]; key and value [tokens, kv_heads, dim]."""
    first = -(scoring.window or len(key))
    key, value = (each[first:].double().repeat_interleave(len(query) // each.shape[1], 1) for each in (key, value))
    scores = torch.einsum("hd,thd->ht", query.double(), key) * scoring.scale
    if scoring.softcap:
        scores = scoring.softcap * (scores / scoring.softcap).tanh()
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks.double()[:, None]], 1)
    return torch.einsum("ht,thd->hd", scores.softmax(1)[:, : len(key)], value)


def check(
    dtype, lengths=(1, 32, 33, 64, 65), heads=4, kv_heads=2, key_dim=16, value_dim=16, block_size=32, skip=0, **options
):
    """Every place in the cache holds something, blocks are in no order, and no input is contiguous."""
    torch.manual_seed(0)
    rows, width = len(lengths), -(-max(lengths) // block_size)
    keys = torch.empty(skip + rows * width, kv_heads, key_dim, block_size, device="cuda", dtype=dtype)
    values = torch.empty(skip + rows * width, kv_heads, block_size, value_dim, device="cuda", dtype=dtype)
    used = keys[skip:].normal_(), values[skip:].normal_()
    query, key, value = (
        torch.randn(shape, device="cuda").to(dtype).permute(2, 1, 0)
        for shape in [(key_dim, heads, rows), (key_dim, kv_heads, rows), (value_dim, kv_heads, rows)]
    )
    table = torch.randperm(rows * width).view(rows, width)
    packed = torch.cat([torch.tensor(lengths)[:, None], table + skip], 1).int().cuda()
    sinks = options.pop("sinks", None)
    scoring = Scoring(2 * key_dim**-0.5, sinks=None if sinks is None else sinks.cuda(), **options)

    expected, (new_keys, new_values) = [], (each.clone() for each in used)
    for row, (length, blocks) in enumerate(zip(lengths, table.tolist(), strict=True)):
        block, slot = divmod(length - 1, block_size)
        new_keys[blocks[block], :, :, slot], new_values[blocks[block], :, slot] = key[row], value[row]
        flat = new_keys[blocks].permute(0, 3, 1, 2), new_values[blocks].transpose(1, 2)
        expected.append(by_formula(query[row], *(each.flatten(0, 1)[:length] for each in flat), scoring))

    output = paged_attention(query, key, value, keys, values, packed[:, 1:], packed[:, 0], scoring)
    assert output.dtype == dtype and output.is_contiguous()
    assert (output - torch.stack(expected)).abs().max() < TOLERANCES[dtype]
    assert torch.equal(used[0], new_keys) and torch.equal(used[1], new_values)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_the_output_and_the_cache_are_the_formulas(case, dtype, triton):
    if dtype == torch.bfloat16 and (triton == "interpreted" or torch.cuda.get_device_capability() < (8, 0)):
        pytest.skip("neither Triton's interpreter nor an old card multiplies in bfloat16")
    check(dtype, **CASES[case])


def test_a_long_row_takes_the_most_splits(triton, monkeypatch):
    monkeypatch.setattr("rollwright.models.kernels.triton_attention._MOST_SPLITS", 64)
    check(torch.float16, lengths=[12_200, 300], heads=1, kv_heads=1, value_dim=160)


def test_a_card_without_tensor_cores_is_served_in_float16(triton, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (7, 5))
    check(torch.float16, **CASES["a large group"])


def test_a_cache_of_more_than_two_billion_numbers_is_reached(triton):
    """On a CPU, the pages that are never touched take no memory."""
    if torch.cuda.mem_get_info()[0] < 9e9:
        pytest.skip("this GPU is smaller")
    check(torch.float16, lengths=[70], skip=2**31 // (2 * 16 * 32))


@pytest.mark.triton
def test_it_compiles_for_each_card_with_no_spill_and_with_wide_loads():
    pytest.importorskip("triton")
    command, variables = [sys.executable, "-m", "tests.gpu.ahead_of_time"], os.environ | {"TRITON_INTERPRET": "0"}
    kernels = [json.loads(line) for line in subprocess.check_output(command, env=variables).splitlines()]
    assert {each["capability"] for each in kernels} == {75, 80, 89, 90}
    for each in kernels:
        assert each["shared"] <= 64 << 10 and not each["spilled"], each
        if each["kernel"] == "_attend_split":
            assert each["uses_tensor_cores"] == (each["capability"] >= 80 and each["dtype"] != "torch.float32"), each
            assert each["loads_of_16_bytes"] >= (32 if each["uses_tensor_cores"] else 4), each
