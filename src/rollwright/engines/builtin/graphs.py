"""Capture a decode step as a CUDA graph for each shape, so that a token costs the host one launch."""

import functools
import gc
import logging
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar, cast

import torch

from rollwright.models.out_of_memory import is_out_of_memory

log = logging.getLogger(__name__)

T = TypeVar("T")


class StepGraphs:
    """The graphs of one engine, which share one memory pool. Use it on the device's thread, under inference mode."""

    def __init__(self) -> None:
        self.nbytes = 0
        """The bytes that the graphs' memory pool holds."""
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Any]] = {}
        self._has_captured = self._has_failed = False

    def run(self, key: Hashable, step: Callable[[], T]) -> T:
        """Execute `step` exactly once. The result is valid until the next call, with whatever key.

        Steps of one key must launch the same kernels on the same addresses, since a replay runs no Python.
        """
        if key in self._graphs:
            graph, replayed = self._graphs[key]
            graph.replay()
            return cast(T, replayed)
        if self._has_failed:
            return step()
        # The real step is the warm-up too: it compiles, and gives this stream its cuBLAS workspace outside the pool.
        with _on_stream(self._stream):
            output = step()
            try:
                self._capture(key, step)
            except Exception as error:
                self.clear()  # PyTorch may free that workspace, which all the graphs use, along with the failed one
                if is_out_of_memory(error):
                    raise
                self._has_failed = True
                reason = str(error).partition("\n")[0]
                log.warning("Decoding goes on without CUDA graphs, and so more slowly. A capture failed: %s", reason)
        return output

    def clear(self) -> None:
        """Drop every graph. Call it whenever a tensor that a step uses has been replaced."""
        self._graphs.clear()
        self.nbytes = 0

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    def _capture(self, key: Hashable, step: Callable[[], object]) -> None:
        torch.cuda.empty_cache()  # during a capture, the allocator cannot give cached blocks back to make room
        reserved, graph = torch.cuda.memory_reserved(), torch.cuda.CUDAGraph()
        with ExitStack() as stack:
            if gc.isenabled():  # freeing an old graph would invalidate the capture
                gc.disable()
                stack.callback(gc.enable)
            stack.enter_context(self._capturing(graph))
            if not self._has_captured:  # only once, since it holds for all threads, and a reward may use the GPU
                stack.enter_context(_refusing_waits())
            output = step()
        self._graphs[key], self._has_captured = (graph, output), True
        self.nbytes += torch.cuda.memory_reserved() - reserved

    @contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        # A pool ends with its last graph, and its handle cannot be used again.
        pool = next(iter(self._graphs.values()))[0].pool() if self._graphs else torch.cuda.graph_pool_handle()
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            yield
        finally:
            try:
                graph.capture_end()
            except RuntimeError:
                _recover_from_invalid_capture(pool)
                raise


@contextmanager
def _on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """Run on another stream, in order with the work before and after."""
    current = torch.cuda.current_stream()
    stream.wait_stream(current)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        current.wait_stream(stream)


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """Have PyTorch raise at a wait for the device before CUDA sees it, which leaves the capture valid."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _recover_from_invalid_capture(pool: tuple[int, int]) -> None:
    """PyTorch 2.11 raises before it tells its allocator and its random generator that the capture is over.

    The allocator would never free its cache again, and the generator would refuse to draw.
    """
    device = torch.cuda.current_device()
    with suppress(RuntimeError):  # a release that has told the allocator itself
        torch._C._cuda_endAllocateToPool(device, pool)
        torch._C._cuda_releasePool(device, pool)
    empty = torch.cuda.CUDAGraph()
    with warnings.catch_warnings(action="ignore"):  # that the graph is empty
        empty.capture_begin(capture_error_mode="thread_local")
        empty.capture_end()
