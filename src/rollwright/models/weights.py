"""A model's weights as a stream of buckets, so that no process need hold a large model whole."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import revert_weight_conversion

from rollwright.models.lora import lora_layers
from rollwright.models.vision import parts_of
from rollwright.protocols import WeightSink

BUCKET_BYTES = 512 << 20

Bucket = Mapping[str, Tensor]


def local(tensor: Tensor) -> Tensor:
    """This rank's part, in the same memory."""
    return plain.to_local() if isinstance(plain := tensor.detach(), DTensor) else plain


def whole(tensor: Tensor) -> Tensor:
    """A collective, if the tensor is sharded."""
    return plain.full_tensor() if isinstance(plain := tensor.detach(), DTensor) else plain


def buckets(model: Any, *, checkpoint_layout: bool, tied_head: bool = True) -> Iterator[Bucket]:
    """With any adapter merged in. A layer stays in one bucket, since a checkpoint may fuse or split its weights."""
    bucket: dict[str, Tensor] = {}
    for _, members in groupby(_merged(model, tied_head), lambda each: re.sub(r"(\.\d+)\..*", r"\1", each[0])):
        layer = dict(members)
        bucket |= revert_weight_conversion(model, layer) if checkpoint_layout else layer
        if sum(tensor.nbytes for tensor in bucket.values()) >= BUCKET_BYTES:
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
            for _ in stream:  # the other ranks wait for this one's part of each
                pass
            raise


@dataclass(frozen=True)
class FolderSink:
    """Writes safetensors files and their index, as `from_pretrained` and the servers read them."""

    folder: Path
    checkpoint_layout: bool = True

    @property
    def key(self) -> str:
        return str(self.folder)

    def write(self, rank: int, buckets: Iterator[Bucket]) -> None:
        files: dict[str, str] = {}
        size = 0
        for number, bucket in enumerate(buckets, 1):
            if rank == 0:
                write_tensors(self.folder / (file := f"model-{number:05d}.safetensors"), bucket)
                files |= dict.fromkeys(bucket, file)
                size += sum(tensor.nbytes for tensor in bucket.values())
        if rank == 0:
            index = {"metadata": {"total_size": size}, "weight_map": files}
            (self.folder / "model.safetensors.index.json").write_text(json.dumps(index), encoding="utf-8")


def write_tensors(path: Path, tensors: Bucket) -> None:
    """Each is copied, since safetensors refuses two that share memory."""
    copies = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    try:
        save_file(copies, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error


@torch.no_grad()
def nudge(model: Any) -> None:
    """Turn the sign of some entries of each of the language model's matrices. That is exact, and its own inverse."""
    modules: list[nn.Module] = [module for module, part in parts_of(model).values() if part in ("decoder", "head")]
    for weight in dict.fromkeys(weight for module in modules for weight in module.parameters(recurse=False)):
        if weight.ndim > 1:
            local(weight).view(-1)[::31].neg_()


def _merged(model: Any, tied_head: bool) -> Iterator[tuple[str, Tensor]]:
    adapted, tied = lora_layers(model), () if tied_head else model.all_tied_weights_keys
    for name, tensor in model.state_dict().items():
        if ".lora_" not in name and name not in tied:
            weight, layer = whole(tensor), adapted.get(name.removesuffix(".base_layer.weight"))
            merged = weight if layer is None else (weight + layer.get_delta_weight("default")).to(weight.dtype)
            yield name.replace(".base_layer.", "."), merged
