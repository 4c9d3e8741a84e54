"""CUDA graphs on the simulated device.

A capture notes each operator with the addresses of its operands, and leaves memory as it found it. A replay runs those
operators on those addresses, so whatever the step took from the host stays as it was at the capture.
"""

import threading
import weakref
from typing import ClassVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_RESHAPING_IN_PLACE = {"squeeze_", "unsqueeze_", "transpose_", "t_", "requires_grad_", "detach_"}
_GARBAGE = 0xFF
"""In every byte, it makes NaN or -1."""


def is_on_device(tensor):
    return tensor.layout == torch.strided and getattr(tensor.untyped_storage(), "is_simulated", False)


class Pool:
    has_held_graphs = False
    last_replayed = staticmethod(lambda: None)

    def __init__(self):
        self.graphs = weakref.WeakSet()


class Graph:
    """It stands in for `torch.cuda.CUDAGraph`, and fails as that of PyTorch 2.11 does."""

    underway: ClassVar[dict] = {}
    """By thread."""
    recording_pools: ClassVar[set] = set()
    """Those that the allocator believes are being captured into."""
    captures = replays = sync_debug_mode = 0
    last_captured = staticmethod(lambda: None)

    def __init__(self):
        self.kernels = []
        """The names of the operators that write memory."""
        self._operators, self._own, self._borrowed, self._contents = [], {}, {}, []
        self._is_invalid = False

    @classmethod
    def current(cls):
        return cls.underway.get(threading.get_ident())

    def pool(self):
        return self._pool

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self._pool = pool or Pool()
        assert self._pool.graphs or not self._pool.has_held_graphs, "this pool has ended with its last graph"
        self._pool.graphs.add(self)
        self._pool.has_held_graphs = True
        Graph.recording_pools.add(self._pool)
        Graph.underway[threading.get_ident()] = self

    def capture_end(self):
        del Graph.underway[threading.get_ident()]
        with torch._C.DisableTorchFunction():
            for storage, content in self._contents:
                storage.copy_(content)
            self._contents.clear()
            self._spoil()
        if self._is_invalid:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        Graph.recording_pools.remove(self._pool)
        Graph.captures, Graph.last_captured = Graph.captures + 1, weakref.ref(self)

    def refuse(self, name):
        if Graph.sync_debug_mode == "error":
            raise RuntimeError(f"called a synchronizing CUDA operation: {name}")
        self._is_invalid = True
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing: {name}")

    def record(self, name, func, args, kwargs):
        """It is run too, for the shape of its result. `capture_end` undoes that."""
        operands = tree_map_only(Tensor, self._operand, (args, kwargs))
        result, written = func(*args, **kwargs), []
        for place, tensor in enumerate(tree_leaves(result)):
            if isinstance(tensor, Tensor) and not self._knows(storage := tensor.untyped_storage()):
                self._own[storage._cdata] = storage
                written.append((place, _at_address(tensor)))
        is_in_place = name.endswith("_") and (name.startswith(("__i", "__setitem")) or not name.endswith("__"))
        if name not in _RESHAPING_IN_PLACE and (written or is_in_place or result is None or "out" in kwargs):
            self._operators.append((func, *operands, written))
            self.kernels += [name] * ("empty" not in name)
        return result

    def replay(self):
        for storage, address in self._borrowed.values():
            assert storage() is not None and storage().data_ptr() == address, "the graph uses memory that was freed"
        Graph.replays += 1
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            if (other := self._pool.last_replayed()) not in (self, None):
                other._spoil()  # the graphs of a pool may use the same memory
            self._pool.last_replayed = weakref.ref(self)
            for func, args, kwargs, written in self._operators:
                result = func(*args, **kwargs)
                results = [result] if isinstance(result, Tensor) else tree_leaves(result)
                for place, tensor in written:
                    tensor.copy_(results[place])

    def _knows(self, storage):
        return storage._cdata in self._own or storage._cdata in self._borrowed

    def _operand(self, tensor):
        if not is_on_device(tensor):
            return tensor.clone()  # a number on the host becomes an argument of the kernel
        if not self._knows(storage := tensor.untyped_storage()):
            self._borrowed[storage._cdata] = weakref.ref(storage), storage.data_ptr()
            self._contents.append((storage, storage.clone()))
        return _at_address(tensor)

    def _spoil(self):
        for storage in self._own.values():
            storage.fill_(_GARBAGE)


def _at_address(tensor):
    """A view that does not keep the memory alive."""
    storage = tensor.untyped_storage()
    borrowed = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), storage.device, storage.nbytes())
    return torch.empty(0, dtype=tensor.dtype).set_(borrowed, tensor.storage_offset(), tensor.shape, tensor.stride())
