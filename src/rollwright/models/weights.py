"""A model's weights as a stream of buckets, so that no process need hold a large model whole."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import revert_weight_conversion

from rollwright.core.protocols import WeightSink
from rollwright.core.types import derive_seed
from rollwright.models.kernels.four_bit import dequantized
from rollwright.models.lora import adapted_weights, base_name, merged_weight

BUCKET_BYTES = 512 << 20
EXPORT_FILE_BYTES = 1 << 30
SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

Bucket = Mapping[str, Tensor]


def local(tensor: Tensor) -> Tensor:
    """Return this rank's part of a tensor that may be sharded, in the same memory."""
    return plain.to_local() if isinstance(plain := tensor.detach(), DTensor) else plain


def whole(tensor: Tensor) -> Tensor:
    """Return all of a tensor. It is a collective if the tensor is sharded."""
    return plain.full_tensor() if isinstance(plain := tensor.detach(), DTensor) else plain


def buckets(model: Any, *, checkpoint_layout: bool) -> Iterator[Bucket]:
    """The weights for an engine: on their device and in their type, with any adapter merged in."""
    tensors = ((name, for_engine(name, weight, layer)) for name, weight, layer in _whole_weights(model))
    return grouped(_by_layer(model, tensors, checkpoint_layout=checkpoint_layout), BUCKET_BYTES)


def export_weights(model: Any, folder: Path, rank: int) -> None:
    """Write the weights with any adapter merged in. It is a collective if the model is sharded.

    Adapted weights are merged on the CPU and stored in float32. The others are stored as they are held.
    """
    weights = _whole_weights(model)
    if rank != 0:
        _exhaust(weights)
        return
    left_out = {*model.all_tied_weights_keys, *(model._keys_to_ignore_on_save or ())}
    tensors = (
        (name, weight.cpu() if layer is None else merged_weight(layer, weight.cpu()))
        for name, weight, layer in weights
        if name not in left_out
    )
    write_files(folder, grouped(_by_layer(model, tensors, checkpoint_layout=True), EXPORT_FILE_BYTES))


def grouped(parts: Iterable[Bucket], size: int) -> Iterator[Bucket]:
    """Join the parts into buckets, each of which is closed once it holds `size` bytes."""
    bucket: dict[str, Tensor] = {}
    for part in parts:
        bucket |= part
        if sum(tensor.nbytes for tensor in bucket.values()) >= size:
            yield bucket
            bucket = {}
    if bucket:
        yield bucket


class Sender:
    """Keeps a sink, with its connections, from one publication to the next."""

    def __init__(self, model: Any, rank: int) -> None:
        self._model, self._rank = model, rank
        self._sink: WeightSink | None = None

    @torch.no_grad()
    def send(self, sink: WeightSink) -> None:
        if self._sink is None or self._sink.key != sink.key:
            self._sink = sink
        stream = buckets(self._model, checkpoint_layout=sink.checkpoint_layout)
        try:
            self._sink.write(self._rank, stream)
        except Exception:
            self._sink = None
            raise
        finally:
            _exhaust(stream)


class StoredWeights(Mapping[str, Tensor]):
    """The tensors of a checkpoint, which any number of ranks has written."""

    def __init__(self, folder: Path) -> None:
        self._holders: dict[str, Path] = {}
        for path in folder.glob("state*.safetensors"):
            with safe_open(path, "pt") as file:
                self._holders |= dict.fromkeys(file.keys(), path)

    def __getitem__(self, key: str) -> Tensor:
        """A file is mapped anew for each tensor, so that its pages do not stay in this process's memory."""
        with safe_open(self._holders[key], "pt") as file:
            tensor: Tensor = file.get_tensor(key)
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._holders)

    def __len__(self) -> int:
        return len(self._holders)


def write_files(folder: Path, buckets: Iterable[Bucket]) -> None:
    """Write a file for each bucket, and an index if there are several."""
    folder.mkdir(parents=True, exist_ok=True)
    files: dict[str, str] = {}
    size = 0
    for bucket in buckets:
        file = f"model-{len(set(files.values())) + 1:05d}.safetensors"
        write_tensors(folder / file, bucket)
        files |= dict.fromkeys(bucket, file)
        size += sum(tensor.nbytes for tensor in bucket.values())
        del bucket  # or it would be held while the next one is made, as it would by `enumerate`
    if len(set(files.values())) == 1:
        (folder / file).replace(folder / SINGLE_FILE)
    else:
        index = {"metadata": {"total_size": size}, "weight_map": files}
        (folder / INDEX_FILE).write_text(json.dumps(index), encoding="utf-8")


def write_tensors(path: Path, tensors: Bucket) -> None:
    """Write a safetensors file.

    A contiguous tensor on the CPU is copied only if it overlaps another, which safetensors refuses.
    """
    on_host, end = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, 0
    for name, tensor in sorted(on_host.items(), key=lambda each: each[1].data_ptr()):
        if tensor.data_ptr() < end:
            on_host[name] = tensor.clone()
        else:
            end = tensor.data_ptr() + tensor.nbytes
    try:
        save_file(on_host, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error


def _whole_weights(model: Any) -> Iterator[tuple[str, Tensor, Any]]:
    """Yield each weight of the base model under its plain name, with its LoRA layer or None."""
    adapted = adapted_weights(model)
    for name, tensor in model.state_dict().items():
        if ".lora_" not in name:
            yield base_name(name), dequantized(whole(tensor)), adapted.get(base_name(name))


def for_engine(name: str, weight: Tensor, layer: Any) -> Tensor:
    """Return a base weight with its LoRA layer's adapter merged in, if it has one, in the weight's own type."""
    if layer is None:
        return weight
    merged = merged_weight(layer, weight)
    return merged if weight.dtype == torch.float32 else round_stochastically(merged, name, weight.dtype)


def _by_layer(model: Any, tensors: Iterable[tuple[str, Tensor]], *, checkpoint_layout: bool) -> Iterator[Bucket]:
    """Group tensors by layer, since a checkpoint may fuse or split a layer's weights."""
    for _, members in groupby(tensors, lambda each: re.sub(r"(\.\d+)\..*", r"\1", each[0])):
        layer = dict(members)
        yield revert_weight_conversion(model, layer) if checkpoint_layout else layer


def _exhaust(stream: Iterable[object]) -> None:
    """Run a stream to its end, since the other ranks wait for this one's part of each weight."""
    for _ in stream:
        pass


_GAPS = {torch.bfloat16: 1 << 16, torch.float16: 1 << 13}
"""How many float32 numbers apart each type's are. Below 6e-5 a float16's are further, and it is rounded within 3e-8."""


def round_stochastically(weight: Tensor, name: str, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Round a whole float32 tensor to a 16-bit type. A value that the type can hold stays as it is."""
    return round_with_dither(weight, dither_of(name, weight.shape, weight.device, dtype), dtype)


def dither_of(name: str, shape: Sequence[int], device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Return a table of random numbers for each axis, expanded to `shape` so that it can be cut as the weight is.

    They depend on the name and the position alone, so every rank, device and step rounds a value alike.
    """
    generator, tables = torch.Generator().manual_seed(derive_seed("dither", name)), []
    for axis, length in enumerate(shape):
        table = torch.randint(_GAPS[dtype], (length,), generator=generator, dtype=torch.int32, device="cpu").to(device)
        tables.append(table.view(length, *[1] * (len(shape) - axis - 1)).expand(*shape))
    return tables


def round_with_dither(weight: Tensor, dither: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Round a float32 tensor to a 16-bit type, by the tables of `dither_of`.

    Tabulation hashing: the XOR of one random number for each coordinate is uniform and pairwise independent.
    """
    bits = weight.view(torch.int32) + reduce(torch.bitwise_xor, dither)
    rounded = bits.bitwise_and_(-_GAPS[dtype]).view(torch.float32).to(dtype)
    return rounded.masked_fill_(weight.isnan(), torch.nan)  # the carry can turn a NaN into a zero
