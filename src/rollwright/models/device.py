"""Pick the device and its compute type, and run all work on tensors on one thread."""

import asyncio
import functools
import gc
import queue
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import psutil
import torch

from rollwright.core.errors import InputError, OutOfMemory, RunError
from rollwright.models.config import ModelConfig
from rollwright.models.host_memory import available_bytes, peak_resident_bytes, release_free_memory
from rollwright.models.out_of_memory import is_out_of_memory
from rollwright.models.pretrained import read_config
from rollwright.runtime.allocation import tune_allocation
from rollwright.runtime.cpu import has_fast_bfloat16

T = TypeVar("T")

CUDA_CONTEXT_BYTES = 600_000_000
"""An allowance for what a process holds on a GPU outside PyTorch's allocator: its context and its kernels."""
_SECONDS_PER_FULL_COLLECTION = 300.0
_OVERFLOWS_FLOAT16 = ("gemma", "glm4", "gpt_oss", "plamo")
"""The activations of the families whose names begin so are known to pass 65,504, the largest float16."""
_OUT_OF_MEMORY = (
    "{} ran out of memory. Free what other programs hold there, or lower rollout.max_new_tokens or "
    'data.max_prompt_tokens. A new run needs less with [lora], and less again with model.quantize = "nf4".'
)


class Device:
    """Runs model work off the event loop, one piece at a time, so that engine and learner can share weights.

    All work on tensors belongs here, however small. Once a second thread has run one parallel operator, which takes
    only 3,000 elements, OpenMP's workers sleep between operators for good, and must be woken for each.
    """

    def __init__(self, config: ModelConfig, timeout: float = 3600.0, *, cpu_bfloat16: bool = True) -> None:
        """Without `cpu_bfloat16`, `auto` is float32 on any CPU."""
        self.torch = pick_device(config.device)
        self.dtype = _pick_dtype(config, self.torch, cpu_bfloat16)
        self.compiles = self.torch.type == "cuda" if config.compile is None else config.compile
        self.untrimmed_bytes = 0
        """A CPU process up to this size keeps the memory that it frees, which spares the next phase its page faults."""
        self.reclaim: Callable[[], None] | None = None
        """A job that frees what a sleeping engine has kept, for a learner that runs out of memory."""
        self._cap = None if config.memory_gb is None else int(config.memory_gb * 1e9)
        self._timeout = timeout
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._abandon = self._is_stuck = False
        self._collected = time.monotonic()
        if self.torch.type == "cpu":
            tune_allocation()

    def __str__(self) -> str:
        return f"{self.torch} in {self.dtype_name}"

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def is_float32(self) -> bool:
        return self.dtype == torch.float32

    async def prepare(self, job: Callable[[], T]) -> T:
        """Run a job with no deadline, such as loading, which may download for hours. `close` does not wait for it."""
        self._abandon = True
        result = await self._submit(job)
        self._abandon = False
        return result

    async def run(self, job: Callable[[], T]) -> T:
        if self._is_stuck:
            raise RunError(f"{self.torch} is still busy with a pass that passed engine.timeout.")
        try:
            async with asyncio.timeout(self._timeout) as deadline:
                return await self._submit(job)
        except TimeoutError:
            if not deadline.expired():  # the job raised it, as a write to a network folder can
                raise
            self._abandon = self._is_stuck = True
            raise RunError(
                f"One pass of the model on {self.torch} took more than {self._timeout:g} s. "
                "If the device is that slow and not stuck, raise engine.timeout."
            ) from None

    def close(self) -> None:
        """Let the piece of work in hand finish, and end the thread."""
        if self._thread is not None:
            self._jobs.put(None)
            self._thread.join(0 if self._abandon else self._timeout)
            self._thread = None

    def tidy(self) -> None:
        """Give back the memory that a phase of work has freed, so that the next does not fragment its blocks."""
        # A run collects garbage seldom, and a cycle may hold tensors.
        if time.monotonic() - self._collected < _SECONDS_PER_FULL_COLLECTION:
            gc.collect(1)
        else:
            gc.collect()
            self._collected = time.monotonic()
        if self.torch.type == "cpu" and psutil.Process().memory_info().rss > self.untrimmed_bytes:
            release_free_memory()
        elif self.torch.type == "cuda":
            torch.cuda.empty_cache()

    def free_bytes(self) -> int:
        """Return what this process may still take, within `model.memory_gb`."""
        if self.torch.type == "cuda":
            free, held = torch.cuda.mem_get_info(self.torch)[0], torch.cuda.memory_reserved(self.torch)
        else:
            free, held = available_bytes(), psutil.Process().memory_info().rss
        return free if self._cap is None else min(free, self._cap - held)

    def peak_bytes(self) -> int:
        """Return the most memory held so far: by tensors on CUDA, else by the whole process."""
        if self.torch.type == "cuda":
            return torch.cuda.max_memory_allocated(self.torch)
        return peak_resident_bytes()

    def _submit(self, job: Callable[[], T]) -> asyncio.Future[T]:
        if self._thread is None:
            # A daemon, unlike an executor's thread, so that a kernel that hangs cannot keep the process alive.
            self._thread = threading.Thread(target=self._serve, name="rollwright-device", daemon=True)
            self._thread.start()
        future: Future[T] = Future()
        self._jobs.put((job, future))
        return asyncio.wrap_future(future)

    def _serve(self) -> None:
        with ExitStack() as settings:
            # It runs as a part of a job, which then reports a full or busy card, and is tried until it succeeds.
            set_up = functools.cache(lambda: settings.enter_context(self._selected()))
            while (item := self._jobs.get()) is not None:
                self._complete(set_up, *item)
                del item  # or a job's tensors would live until the next job arrives

    @contextmanager
    def _selected(self) -> Iterator[None]:
        """Make the GPU this thread's current one, and have its allocator treat passing the cap as a full card."""
        if self.torch.type == "cuda":
            torch.cuda.set_device(self.torch)
        if self._cap is None or self.torch.type != "cuda":
            yield
            return
        before = torch.cuda.get_per_process_memory_fraction(self.torch)
        share = max(0, self._cap - CUDA_CONTEXT_BYTES) / torch.cuda.mem_get_info(self.torch)[1]
        torch.cuda.set_per_process_memory_fraction(min(share, before), self.torch)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(before, self.torch)

    def _complete(self, set_up: Callable[[], None], job: Callable[[], T], future: Future[T]) -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            set_up()
            future.set_result(job())
        except Exception as error:
            future.set_exception(self._out_of_memory(error) if is_out_of_memory(error) else error)

    def _out_of_memory(self, cause: Exception) -> OutOfMemory:
        traceback.clear_frames(cause.__traceback__)  # their variables hold the pass's tensors
        gc.collect()
        failure = OutOfMemory(_OUT_OF_MEMORY.format(self.torch))
        failure.__cause__ = cause
        return failure


def pick_device(name: str, setting: str = "model.device") -> torch.device:
    """Return the device that a setting names, and refuse one that this machine does not have."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda":
        if (device.index or 0) >= torch.cuda.device_count():
            raise InputError(f"{setting} is {name!r}, but PyTorch sees {torch.cuda.device_count()} CUDA devices.")
        return torch.device("cuda", device.index or 0)
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise InputError(f"{setting} is 'mps', but PyTorch sees no such device.")
    return device


def _pick_dtype(config: ModelConfig, device: torch.device, cpu_bfloat16: bool) -> torch.dtype:
    on_gpu = device.type == "cuda"
    if on_gpu:
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = cpu_bfloat16 and device.type == "cpu" and has_fast_bfloat16()
    dtype: torch.dtype = getattr(torch, compute_type(config, on_gpu=on_gpu, has_bfloat16=has_bfloat16))
    return dtype


def compute_type(config: ModelConfig, *, on_gpu: bool, has_bfloat16: bool) -> str:
    """Return the name of the type that `model.dtype` stands for on such a device."""
    if config.dtype != "auto":
        return config.dtype
    if has_bfloat16:
        return "bfloat16"
    if not on_gpu:
        return "float32"
    return "float32" if read_config(config.name).model_type.startswith(_OVERFLOWS_FLOAT16) else "float16"
