"""A CUDA device played by the CPU, so that the code for a GPU runs where there is none.

Tensors stay in the CPU's memory, and a mark on their storage says that they are on the device. They then report
`cuda:0`, and what CUDA refuses is refused: operands on two devices, NumPy's view of the device's memory, and a wait
while a graph is captured. It knows nothing of CUDA's kernels, rounding, memory or speed.
"""

import contextlib
import os
import threading
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import torch
from torch import Tensor
from torch._library.custom_ops import OPDEFS
from torch.autograd.function import BackwardCFunction
from torch.nn import functional as F
from torch.nn.attention import varlen
from torch.overrides import TorchFunctionMode, handle_torch_function
from torch.utils import checkpoint

from rollwright.engines.builtin import decoding
from rollwright.learner import learner
from rollwright.models.kernels.paged_attention import paged_kernel
from tests.gpu.simulated_graphs import Graph, Pool, is_on_device

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
_MEMORY = 80 << 30
_STREAM = SimpleNamespace(wait_stream=lambda _: None, synchronize=lambda: _cross("synchronize", is_read=False))
_ACROSS_DEVICES = {"copy_", "_foreach_copy_", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "set_"}
_INDEXING = {"__getitem__", "__setitem__", "index_put_"}
_READS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "equal", "allclose"}
_SHAPED_BY_VALUES = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}


def _tensors(value):
    """Those in nested containers. It runs for every operator, and PyTorch's `tree_leaves` is too slow for that."""
    found, waiting = [], [value]
    for each in waiting:
        if isinstance(each, (tuple, list)):
            waiting += each
        elif isinstance(each, dict):
            waiting += each.values()
        elif isinstance(each, Tensor):
            found.append(each)
    return found


def _place(value):
    for tensor in _tensors(value):
        tensor.untyped_storage().is_simulated = True
    return value


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, onto_device):
        ctx.came_from_device = is_on_device(tensor)
        return _place(tensor.clone()) if onto_device else tensor.clone()

    @staticmethod
    def backward(ctx, grad):
        with torch._C.DisableTorchFunction():
            return _Move.apply(grad, ctx.came_from_device), None


class Simulation(TorchFunctionMode):
    reads = 0
    """How often the host has waited for a value from the device."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            return _attribute(func, *args)
        if name in ("to", "cuda", "cpu", "type_as"):
            return self._move(name, *args, **kwargs)
        if name == "backward":
            return func(*args, **kwargs)
        if name == "pin_memory":
            return args[0].clone()
        if (custom := OPDEFS.get(getattr(func, "_name", None))) and not torch.is_grad_enabled():
            with self:  # what it launches is what a graph holds
                return custom._init_fn(*args, **kwargs)
        kwargs.pop("pin_memory", None)

        tensors = _tensors((args, kwargs))
        there = [each for each in tensors if is_on_device(each)]
        if there and name not in _ACROSS_DEVICES and name != "__set__":
            _require_one_device(name, args, tensors)
        if there and _is_read(name, args, kwargs):
            _cross(name, is_read=True)
        elif there and _is_upload(name, args):
            _cross(name, is_read=False)
        onto_device = bool(there) and name not in _ACROSS_DEVICES
        if kwargs.get("device") is not None and func is not torch._C._nn._parse_to:
            if onto_device := torch.device(kwargs["device"]).type == "cuda":
                kwargs["device"] = CPU
            if onto_device and not there and name in ("tensor", "as_tensor", "asarray"):
                _cross(name, is_read=False)
            if name in ("as_tensor", "asarray"):  # on a CPU these would share the given memory
                result = func(*args, **kwargs)
                return _Move.apply(result, onto_device) if onto_device != is_on_device(result) else result
        if name == "histc" and there and not args[0].is_floating_point():  # the CPU counts only floats
            func = _count_integers
        result = _launch(name, func, args, kwargs) if there or onto_device else func(*args, **kwargs)
        return _place(result) if onto_device else result

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        if name in ("cuda", "cpu"):
            device, dtype = torch.device(name), None
        elif args and isinstance(args[0], Tensor):
            device, dtype = CUDA if is_on_device(args[0]) else args[0].device, args[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        was_there = is_on_device(tensor)
        onto_device = was_there if device is None else device.type == "cuda"
        target = CPU if onto_device else device or tensor.device, dtype or tensor.dtype
        if onto_device != was_there:
            _cross(name, is_read=was_there)
            return _Move.apply(tensor.to(*target, copy=copy), onto_device)
        if onto_device:
            return _place(_launch(name, Tensor.to, (tensor, *target), {"copy": copy}))
        return tensor.to(*target, copy=copy)


def _launch(name, func, args, kwargs):
    graph = Graph.current()
    return graph.record(name, func, args, kwargs) if graph else func(*args, **kwargs)


def _cross(name, *, is_read):
    """Note that data passes between the host and the device, which no graph can hold."""
    if graph := Graph.current():
        graph.refuse(name)
    Simulation.reads += is_read


def _is_read(name, args, kwargs):
    if name in _INDEXING:  # a mask is turned into indices, and a tensor of one integer into a number
        is_filled = name == "__setitem__" and isinstance(args[1], Tensor) and not isinstance(args[2], Tensor)
        indices = [each for each in _tensors(args[1]) if is_on_device(each)]
        return any(not is_filled if each.dtype == torch.bool else not each.ndim for each in indices)
    if name == "repeat_interleave":
        return isinstance(kwargs.get("repeats", args[:2][-1]), Tensor) and "output_size" not in kwargs
    if name in ("_grouped_mm", "grouped_mm"):  # for other types it loops over the offsets on the host
        return args[0].dtype != torch.bfloat16
    if name == "copy_":
        return not is_on_device(args[0])
    return name in _READS or name in _SHAPED_BY_VALUES or (name == "where" and len(args) + len(kwargs) == 1)


def _is_upload(name, args):
    if name not in _INDEXING:
        return name == "new_tensor" or (name == "copy_" and not is_on_device(args[1]))
    parts = args[1] if isinstance(args[1], tuple) else (args[1],)
    if any(isinstance(each, list) for each in parts) or any(not is_on_device(each) for each in _tensors(args[1:3])):
        return True
    is_scattered = name == "__setitem__" and any(each.dtype != torch.bool for each in _tensors(parts))
    return is_scattered and not isinstance(args[2], Tensor)  # the number is copied to the device first


def _count_integers(tensor, *args, **kwargs):
    return torch.histc(tensor.float(), *args, **kwargs).to(tensor.dtype)


def _attribute(getter, tensor):
    if not is_on_device(tensor):
        return getter(tensor)
    answers = {"device": CUDA, "is_cuda": True, "is_cpu": False}
    name = getattr(getter.__self__, "__name__", None)
    return answers[name] if name in answers else _place(getter(tensor))


def _require_one_device(name, args, tensors):
    if name in ("numpy", "__array__"):
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
    here = [each for each in tensors if not is_on_device(each) and not each.is_meta]
    is_written = name.endswith("_") and not name.endswith("__") and args and any(each is args[0] for each in here)
    if name in _INDEXING and is_on_device(args[0]):  # indices may lie on the CPU, and a slice may be filled from there
        is_gathered = bool(_tensors(args[1]))
        here = [each for each in here if is_gathered and any(each is value for value in args[2:3])]
    if is_written or any(each.ndim for each in here):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found cuda:0 and cpu.")


def _flash_attention(query, key, value, query_bounds, key_bounds, max_q, max_k, scale, window_size, enable_gqa=False):
    """What `varlen_attn` documents, with FlashAttention's demands on its input and its mask aligned to the last key."""
    if not all(each.is_cuda for each in (query, key, value, query_bounds, key_bounds)):
        raise RuntimeError("FlashAttention takes only CUDA tensors")
    if query.dtype.itemsize != 2 or {key.dtype, value.dtype} != {query.dtype} or query_bounds.dtype != torch.int32:
        raise RuntimeError("FlashAttention takes half precision, and bounds in int32")
    if (
        query.shape[2] % 8
        or value.shape[2] != query.shape[2]
        or any(each.stride(2) != 1 for each in (query, key, value))
    ):
        raise RuntimeError("FlashAttention takes contiguous heads of one size, a multiple of 8")
    outputs, (left, right) = [], window_size
    for queries, keys in zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        q, k, v = (each.transpose(0, 1) for each in (query[slice(*queries)], key[slice(*keys)], value[slice(*keys)]))
        assert q.shape[1] <= max_q and k.shape[1] <= max_k
        places = torch.arange(k.shape[1], device=CUDA)
        behind = places[-q.shape[1] :, None] - places
        visible = ((behind <= left) | (left < 0)) & ((behind >= -right) | (right < 0))
        outputs.append(F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=enable_gqa))
    return torch.cat(outputs, 1).transpose(0, 1)


def _simulated(function):
    def run(*args, **kwargs):
        with Simulation():
            return function(*args, **kwargs)

    return run


def _with_gradients_on_device(apply):
    """Autograd's own formulas run unseen, and what they make has no mark."""
    return lambda ctx, *grads: apply(ctx, *_place(grads))


def _empty_cache():
    assert not Graph.recording_pools, "the allocator believes that a capture is underway"


def _simulate_graphs(patch):
    patch.setattr(Graph, "recording_pools", set())
    patch.setattr(torch.cuda, "empty_cache", _empty_cache)
    patch.setattr(torch.cuda, "CUDAGraph", Graph)
    patch.setattr(torch.cuda, "graph_pool_handle", Pool)
    patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: Graph.current() is not None)
    patch.setattr(torch.cuda, "synchronize", lambda *_: _STREAM.synchronize())
    patch.setattr(torch.cuda, "get_sync_debug_mode", lambda: Graph.sync_debug_mode)
    patch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: setattr(Graph, "sync_debug_mode", mode))
    patch.setattr(torch._C, "_cuda_endAllocateToPool", lambda _, pool: Graph.recording_pools.remove(pool), False)
    patch.setattr(torch._C, "_cuda_releasePool", lambda *_: None, False)


def _simulate_triton(patch):
    """Make each kernel in Triton's interpreter one operator."""
    from triton.runtime.interpreter import GridExecutor

    def launch(executor, *args, interpret=GridExecutor.__call__, **kwargs):
        def kernel(*args, **kwargs):
            interpret(executor, *args, **kwargs)

        kernel.__name__ = executor.fn.__name__
        handle_torch_function(kernel, _tensors(args), *args, **kwargs)

    patch.setattr(GridExecutor, "__call__", launch)


@contextlib.contextmanager
def simulated_cuda():
    """In this thread, in those that start meanwhile, and in backward passes."""
    answers = {
        "device_count": 1,
        "is_bf16_supported": True,
        "mem_get_info": (_MEMORY, _MEMORY),
        "max_memory_allocated": 1,
        "memory_reserved": 0,
        "get_device_capability": (9, 0),
        "get_device_properties": SimpleNamespace(
            memory_clock_rate=2_619_000, memory_bus_width=5120, total_memory=_MEMORY
        ),
        "current_device": 0,
        "current_stream": _STREAM,
        "Stream": _STREAM,
        "stream": contextlib.nullcontext(),
        "set_device": None,
        "_lazy_init": None,
    }
    with pytest.MonkeyPatch.context() as patch, Simulation(), torch.compiler.set_stance("force_eager"):
        for name, answer in answers.items():
            patch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        _simulate_graphs(patch)
        patch.setattr(decoding, "paged_kernel", paged_kernel.__wrapped__)  # its choice must not be kept for a real GPU
        if os.environ.get("TRITON_INTERPRET") == "1":
            _simulate_triton(patch)
        fractions = [1.0]
        patch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda *_: fractions[-1])
        patch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda share, *_: fractions.append(share))
        patch.setattr(varlen, "varlen_attn", create_autospec(varlen.varlen_attn, side_effect=_flash_attention))
        patch.setattr(threading.Thread, "run", _simulated(threading.Thread.run))
        patch.setattr(torch.autograd, "_engine_run_backward", _simulated(torch.autograd._engine_run_backward))
        patch.setattr(BackwardCFunction, "apply", _with_gradients_on_device(BackwardCFunction.apply))
        # It would note the device from inside an operator, where the simulation is off.
        patch.setitem(checkpoint._allowed_determinism_checks_to_fns, "default", lambda saved: {"shape": saved.shape})
        patch.setattr(learner, "peak_flops", lambda *_: 1e15)  # a GPU's products take a CPU minutes
        yield
