"""The device that a plan is for: this machine's, a cluster's, or a card that is not here."""

import gc
from dataclasses import dataclass
from typing import Literal, Self

import torch

from rollwright.config import Config
from rollwright.models.config import ModelConfig
from rollwright.models.device import CUDA_CONTEXT_BYTES, Device, compute_type
from rollwright.models.host_memory import available_bytes
from rollwright.runs.folder import RunFolder, stored_dtype
from rollwright.runtime.cpu import has_fast_bfloat16

RUNTIME_BYTES = {"cpu": 600_000_000, "cuda": CUDA_CONTEXT_BYTES}
"""What a process holds before it has a model."""


@dataclass(frozen=True)
class Target:
    device: Literal["cpu", "cuda"]
    dtype: str
    memory: int | None
    """The bytes that one process may take there, with what it holds already. None if that is not known."""

    @property
    def itemsize(self) -> int:
        """The bytes of one weight or activation."""
        return 4 if self.dtype == "float32" else 2

    @classmethod
    def of(cls, device: Device, cap_gb: float | None) -> Self:
        """Describe a device of this process. A CPU can swap, so there a cap may also be above what is free."""
        if device.torch.type != "cuda":
            free = available_bytes() + RUNTIME_BYTES["cpu"]
            return cls("cpu", device.dtype_name, _bytes(cap_gb) or free)
        gc.collect()  # an earlier run in this process may have left tensors in cycles
        device.tidy()
        free = torch.cuda.mem_get_info(device.torch)[0] + CUDA_CONTEXT_BYTES
        return cls("cuda", device.dtype_name, min(free, _bytes(cap_gb) or free))

    @classmethod
    def elsewhere(cls, model: ModelConfig, size: int | None = None) -> Self:
        """Describe a device of another process or machine. `size` is its memory in bytes, if that is known."""
        memory = min(filter(None, (size, _bytes(model.memory_gb))), default=None)
        return cls("cpu" if model.device == "cpu" else "cuda", model.dtype, memory)

    @classmethod
    def to_check(cls, config: Config) -> Self:
        """Describe the device that `check` plans for.

        A cluster, or a card that this machine lacks, is taken to have GPUs with bfloat16, or CPUs like this one.
        """
        model, cpu_bfloat16 = config.model, allows_cpu_bfloat16(config)
        if config.cluster.learners is None and not plans_for_absent_card(config):
            return cls.of(Device(model, cpu_bfloat16=cpu_bfloat16), model.memory_gb)
        on_gpu = model.device != "cpu"
        dtype = compute_type(model, on_gpu=on_gpu, has_bfloat16=on_gpu or (cpu_bfloat16 and has_fast_bfloat16()))
        uses_these_gpus = on_gpu and config.cluster.address is None and not plans_for_absent_card(config)
        size = min(_gpu_sizes(), default=None) if uses_these_gpus else None
        return cls.elsewhere(model.model_copy(update={"dtype": dtype}), size)


def allows_cpu_bfloat16(config: Config) -> bool:
    """Whether `auto` may be bfloat16 on a CPU. It is no coarser than the type of the run in `out` or of a replay's."""
    if config.model.dtype != "auto" or config.engine.kind != "builtin":
        return False
    records = (RunFolder(path).record_to_resume() for path in (config.out, config.batches.replay) if path is not None)
    earlier = next(filter(None, records), None)
    return earlier is None or stored_dtype(earlier) == "bfloat16"


def plans_for_absent_card(config: Config) -> bool:
    """Whether the config asks for a GPU with more memory than any here has."""
    sizes = _gpu_sizes()
    is_gpu = config.model.device.startswith("cuda") or (config.model.device == "auto" and bool(sizes))
    return is_gpu and (_bytes(config.model.memory_gb) or 0) > max(sizes, default=0)


def _gpu_sizes() -> list[int]:
    return [torch.cuda.get_device_properties(index).total_memory for index in range(torch.cuda.device_count())]


def _bytes(gigabytes: float | None) -> int | None:
    return None if gigabytes is None else max(1, int(gigabytes * 1e9))
