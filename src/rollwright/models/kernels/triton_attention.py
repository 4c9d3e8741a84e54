"""Attention of one new token for each row over a paged cache, in Triton. Import it only on CUDA.

As in Flash-Decoding (Dao et al., 2023), a row's keys are split among several programs, and a second kernel joins their
results by their log-sum-exps. The grid depends only on shapes, so a CUDA graph can hold both kernels.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollwright.models.blockwise import Scoring

_PROGRAMS = 2048
"""Several for each place on the largest cards, so that rows of unequal lengths still keep them busy."""
_MOST_SPLITS = 64
_FEWEST_KEYS = 128
"""In a split. A short row leaves some of its splits empty."""
_TILE_BYTES = 32 << 10
"""The most keys and values that a program reads at once."""
_TILE_FLOATS = 8192
"""The most that a program holds in its registers at once."""


def paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    lengths: Tensor,
    scoring: Scoring,
) -> Tensor:
    """Store each row's new key and value at the end of its sequence, and return its output, [rows, heads, value_dim].

    query [rows, heads, key_dim]; key [rows, kv_heads, key_dim]; value [rows, kv_heads, value_dim].
    keys [blocks, kv_heads, key_dim, block_size] and values [blocks, kv_heads, block_size, value_dim] are contiguous,
    and finite even where nothing is stored. table [rows, width] has each row's blocks, and lengths [rows] include the
    new token.
    """
    rows, heads, key_dim = query.shape
    _, kv_heads, block_size, value_dim = values.shape
    group = heads // kv_heads
    key_pad, value_pad = (max(16, triton.next_power_of_2(size)) for size in (key_dim, value_dim))
    use_dot = _has_tensor_cores(query)
    if use_dot:
        head_tile = 16
        token_tile = max(16, min(64, _TILE_BYTES // (2 * max(key_pad, value_pad) * query.itemsize)))
    else:
        head_tile = min(4, triton.next_power_of_2(group))
        token_tile = max(4, min(32, _TILE_FLOATS // (head_tile * max(key_pad, value_pad))))
    head_tiles = kv_heads * triton.cdiv(group, head_tile)
    # The table's width has no say, since it depends on earlier steps, and a resumed run must round alike.
    most = min(_MOST_SPLITS, triton.cdiv(scoring.window or 1 << 31, _FEWEST_KEYS))
    splits = triton.next_power_of_2(min(most, triton.cdiv(_PROGRAMS, rows * head_tiles)))

    parts = query.new_empty((rows, heads, splits, value_dim), dtype=torch.float32)
    totals = query.new_empty((rows, heads, splits), dtype=torch.float32)
    output = query.new_empty((rows, heads, value_dim))
    sinks = None if scoring.sinks is None else scoring.sinks.contiguous()
    _attend_split[head_tiles, rows, splits](
        *(query, key, value, keys, values, table, lengths, sinks, parts, totals),
        *(*query.stride(), *key.stride(), *value.stride(), table.stride(0), lengths.stride(0)),
        scale=float(scoring.scale),
        softcap=scoring.softcap and float(scoring.softcap),
        window=scoring.window,
        KV_HEADS=kv_heads,
        GROUP=group,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        BLOCK_SIZE=block_size,
        KEY_PAD=key_pad,
        VALUE_PAD=value_pad,
        HEAD_TILE=head_tile,
        TOKEN_TILE=token_tile,
        FEWEST_KEYS=_FEWEST_KEYS,
        USE_DOT=use_dot,
        num_stages=3,
    )
    columns = min(value_pad, _TILE_FLOATS // splits)
    _join_splits[rows * heads, triton.cdiv(value_dim, columns)](parts, totals, output, value_dim, splits, columns)
    return output


def _has_tensor_cores(query: Tensor) -> bool:
    """Triton uses none before Ampere, and for float32 they would round to TF32."""
    return query.dtype != torch.float32 and torch.cuda.get_device_capability(query.device) >= (8, 0)


@triton.jit(do_not_specialize=["table", "lengths", "table_row", "lengths_row", "window"])
def _attend_split(
    query, key, value, keys, values, table, lengths, sinks, parts, totals,
    query_row, query_head, query_column, key_row, key_head, key_column, value_row, value_head, value_column,
    table_row, lengths_row, scale, softcap, window,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, KEY_PAD: tl.constexpr, VALUE_PAD: tl.constexpr, HEAD_TILE: tl.constexpr,
    TOKEN_TILE: tl.constexpr, FEWEST_KEYS: tl.constexpr, USE_DOT: tl.constexpr,
):  # fmt: skip
    """Write the output and the log-sum-exp of some heads of one group, over one split of one row's keys."""
    TILES_IN_GROUP: tl.constexpr = (GROUP + HEAD_TILE - 1) // HEAD_TILE
    kv_head, head_tile = tl.program_id(0) // TILES_IN_GROUP, tl.program_id(0) % TILES_IN_GROUP
    row, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    in_group = head_tile * HEAD_TILE + tl.arange(0, HEAD_TILE)
    heads, is_head = kv_head * GROUP + in_group, in_group < GROUP
    results = (row * KV_HEADS * GROUP + heads) * splits + split

    # The cache gives the tokens from `first` to just before `last`, which is the new one's place.
    last, first = tl.load(lengths + row * lengths_row) - 1, 0
    if window is not None:
        first = tl.maximum(last + 1 - window, 0)
    first_tile, end_tile = first // TOKEN_TILE, tl.cdiv(last, TOKEN_TILE)
    share = tl.maximum(tl.cdiv(end_tile - first_tile, splits), tl.cdiv(FEWEST_KEYS, TOKEN_TILE))
    begin = first_tile + split * share
    if split > 0 and begin >= end_tile:
        tl.store(totals + results, float("-inf"), is_head)
        return

    key_dims, value_dims = tl.arange(0, KEY_PAD), tl.arange(0, VALUE_PAD)
    is_key_dim, is_value_dim = key_dims < KEY_DIM, value_dims < VALUE_DIM
    query += row * query_row + heads[:, None] * query_head + key_dims[None, :] * query_column
    q = tl.load(query, is_head[:, None] & is_key_dim[None, :], 0.0)
    table += row * table_row

    # The state of the running softmax. The first split starts it with the new token, and with the sink.
    peak = tl.full([HEAD_TILE], float("-inf"), tl.float32)
    total = tl.zeros([HEAD_TILE], tl.float32)
    output = tl.zeros([HEAD_TILE, VALUE_PAD], tl.float32)
    if split == 0:
        key += row * key_row + kv_head * key_head
        value += row * value_row + kv_head * value_head
        new_key = tl.load(key + key_dims * key_column, is_key_dim, 0.0).to(q.dtype)
        new_value = tl.load(value + value_dims * value_column, is_value_dim, 0.0).to(q.dtype)
        if head_tile == 0:  # other programs may read this place meanwhile, but they give it no weight
            home, slot = tl.load(table + last // BLOCK_SIZE).to(tl.int64) * KV_HEADS + kv_head, last % BLOCK_SIZE
            tl.store(keys + (home * KEY_DIM + key_dims) * BLOCK_SIZE + slot, new_key, is_key_dim)
            tl.store(values + (home * BLOCK_SIZE + slot) * VALUE_DIM + value_dims, new_value, is_value_dim)
        own = _capped(tl.sum(q.to(tl.float32) * new_key.to(tl.float32)[None, :], 1) * scale, softcap)
        peak = own
        if sinks is not None:
            sink = tl.load(sinks + heads, is_head, 0.0).to(tl.float32)
            peak = tl.maximum(own, sink)
            total = tl.exp(sink - peak)
        total += tl.exp(own - peak)
        output = tl.exp(own - peak)[:, None] * new_value.to(tl.float32)[None, :]

    for tile in range(begin, tl.minimum(begin + share, end_tile)):
        tokens = tile * TOKEN_TILE + tl.arange(0, TOKEN_TILE)
        blocks = tl.load(table + tl.minimum(tokens // BLOCK_SIZE, last // BLOCK_SIZE))
        pages, slots = blocks.to(tl.int64) * KV_HEADS + kv_head, tokens % BLOCK_SIZE
        key_places = (pages * (KEY_DIM * BLOCK_SIZE) + slots)[None, :] + key_dims[:, None] * BLOCK_SIZE
        value_places = ((pages * BLOCK_SIZE + slots) * VALUE_DIM)[:, None] + value_dims[None, :]
        k = tl.load(keys + key_places, is_key_dim[:, None], 0.0)
        v = tl.load(values + value_places, is_value_dim[None, :], 0.0)

        scores = _capped(_product(q, k, USE_DOT) * scale, softcap)
        scores = tl.where(((tokens >= first) & (tokens < last))[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        output = output * decay[:, None] + _product(weights, v, USE_DOT)
        peak = new_peak

    tl.store(totals + results, peak + tl.log(total), is_head)
    parts += results[:, None] * VALUE_DIM + value_dims[None, :]
    tl.store(parts, output / total[:, None], is_head[:, None] & is_value_dim[None, :])


@triton.jit
def _product(left, right, USE_DOT: tl.constexpr):
    if USE_DOT:
        result = tl.dot(left.to(right.dtype), right)
    else:
        result = tl.sum(left.to(tl.float32)[:, :, None] * right.to(tl.float32)[None, :, :], 1)
    return result


@triton.jit
def _capped(scores, softcap):
    if softcap is not None:
        scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh, which Triton's language lacks
    return scores


@triton.jit
def _join_splits(parts, totals, output, VALUE_DIM: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr):
    """Write some columns of one head's output: the mean of its splits' outputs, weighted by their sums."""
    splits = tl.program_id(0) * SPLITS + tl.arange(0, SPLITS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    logs = tl.load(totals + splits)
    is_written = (logs != float("-inf"))[:, None] & (columns < VALUE_DIM)[None, :]
    outputs = tl.load(parts + splits[:, None] * VALUE_DIM + columns[None, :], is_written, 0.0)
    weights = tl.exp(logs - tl.max(logs, 0))
    mean = tl.sum(weights[:, None] * outputs, 0) / tl.sum(weights, 0)
    tl.store(output + tl.program_id(0) * VALUE_DIM + columns, mean, columns < VALUE_DIM)
