"""The calls by which each make of server takes streamed weights."""

import base64
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from rollwright.engines.servers.client import Call
from rollwright.engines.servers.vllm import DROP_CACHES
from rollwright.weight_sync.groups import NcclGroup, ProcessGroup, TorchGroup

Bucket = Mapping[str, Tensor]
Handle = tuple[Callable[..., Tensor], tuple[Any, ...]]
"""A function that opens a shared tensor in another process, and its arguments."""
Handles = Mapping[str, Sequence[Handle]]
"""By the UUID of each of a server's GPUs, in the order of its ranks: one for each tensor of a bucket."""
_DEVICE_ARGUMENT = 6


class Wire(ABC):
    group: ClassVar[type[ProcessGroup]] = TorchGroup
    prepare_sharing: ClassVar[Sequence[Call]] = ()
    begin: ClassVar[Sequence[Call]] = ()

    def join(self, group: ProcessGroup, first_rank: int) -> Call:
        return Call("/init_weights_update_group", {**group.invitation, "rank_offset": first_rank})

    @abstractmethod
    def receive(self, group: ProcessGroup, bucket: Bucket) -> Call:
        """It returns when the tensors have been broadcast, one by one."""

    @abstractmethod
    def share(self, bucket: Bucket, handles: Handles) -> Call: ...

    @abstractmethod
    def end(self, group: ProcessGroup | None) -> Sequence[Call]:
        """After these no cache is left. There is no group where the weights were shared."""


class VllmWire(Wire):
    group = NcclGroup
    prepare_sharing = (Call("/init_weight_transfer_engine", {"init_info": {}}),)
    begin = (Call("/start_weight_update"),)

    def join(self, group: ProcessGroup, first_rank: int) -> Call:
        return Call("/init_weight_transfer_engine", {"init_info": {**group.invitation, "rank_offset": first_rank}})

    def receive(self, group: ProcessGroup, bucket: Bucket) -> Call:
        return Call("/update_weights", {"update_info": _describe(bucket, "dtype_names")})

    def share(self, bucket: Bucket, handles: Handles) -> Call:
        by_tensor = [{gpu: own[place][1] for gpu, own in handles.items()} for place in range(len(bucket))]
        info = {**_describe(bucket, "dtype_names"), "ipc_handles_pickled": _pickled(by_tensor)}
        return Call("/update_weights", {"update_info": info})

    def end(self, group: ProcessGroup | None) -> Sequence[Call]:
        return Call("/finish_weight_update"), *DROP_CACHES


class SglangWire(Wire):
    begin = (Call("/begin_weight_update"),)

    def receive(self, group: ProcessGroup, bucket: Bucket) -> Call:
        body = {**_describe(bucket, "dtypes"), "group_name": group.name, "flush_cache": False}
        return Call("/update_weights_from_distributed", body)

    def share(self, bucket: Bucket, handles: Handles) -> Call:
        by_rank = [
            _pickled([(name, _Opened(handle, gpu)) for name, handle in zip(bucket, own, strict=True)])
            for gpu, own in handles.items()
        ]
        return Call("/update_weights_from_tensor", {"serialized_named_tensors": by_rank, "flush_cache": False})

    def end(self, group: ProcessGroup | None) -> Sequence[Call]:
        return Call("/end_weight_update"), Call("/flush_cache")


class LmdeployWire(Wire):
    def receive(self, group: ProcessGroup, bucket: Bucket) -> Call:
        return Call("/update_weights_from_distributed", {**_describe(bucket, "dtypes"), "group_name": group.name})

    def share(self, bucket: Bucket, handles: Handles) -> Call:
        by_rank = [_pickled(list(zip(bucket, own, strict=True))) for own in handles.values()]
        return Call("/update_weights", {"serialized_named_tensors": by_rank})

    def end(self, group: ProcessGroup | None) -> Sequence[Call]:
        if group is None:
            return (Call("/update_weights", {"serialized_named_tensors": _pickled([]), "finished": True}),)
        last = self.receive(group, {})
        return (Call(last.path, {**last.body, "finished": True}),)


WIRES: dict[str, Wire] = {"vllm": VllmWire(), "sglang": SglangWire(), "lmdeploy": LmdeployWire()}


@dataclass(frozen=True)
class _Opened:
    """Unpickles as the tensor. SGLang takes a UUID for the device's number, which differs between processes."""

    handle: Handle
    gpu: str

    def __reduce__(self) -> Handle:
        function, arguments = self.handle
        return function, (*arguments[:_DEVICE_ARGUMENT], self.gpu, *arguments[_DEVICE_ARGUMENT + 1 :])


def _describe(bucket: Bucket, types_key: str) -> dict[str, Any]:
    return {
        "names": list(bucket),
        types_key: [str(tensor.dtype).removeprefix("torch.") for tensor in bucket.values()],
        "shapes": [list(tensor.shape) for tensor in bucket.values()],
    }


def _pickled(value: object) -> str:
    return base64.b64encode(pickle.dumps(value, protocol=4)).decode()
