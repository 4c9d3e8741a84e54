"""A CUDA device played by the CPU, so that the code for a GPU runs where there is none.

Tensors stay in the CPU's memory, and a mark on their storage says that they are on the device. They then report
`cuda:0`, and what CUDA refuses is refused: operands on two devices, and NumPy's view of the device's memory. It knows
nothing of CUDA's kernels, rounding, memory or speed.
"""

import contextlib
import threading
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn import functional as F
from torch.nn.attention import varlen
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from rollwright.learner import learner

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
_MEMORY = 80 << 30
_ACROSS_DEVICES = {"copy_", "_foreach_copy_", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "set_"}
_INDEXING = {"__getitem__", "__setitem__", "index_put_"}
_READS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "nonzero", "equal"}


def is_on_device(tensor):
    return tensor.layout == torch.strided and getattr(tensor.untyped_storage(), "is_simulated", False)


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

        tensors = _tensors((args, kwargs))
        there = [each for each in tensors if is_on_device(each)]
        if there and name not in _ACROSS_DEVICES and name != "__set__":
            _require_one_device(name, args, tensors)
            Simulation.reads += name in _READS
        onto_device = bool(there) and name not in _ACROSS_DEVICES
        if kwargs.get("device") is not None and func is not torch._C._nn._parse_to:
            if onto_device := torch.device(kwargs["device"]).type == "cuda":
                kwargs["device"] = CPU
            if name in ("as_tensor", "asarray"):  # on a CPU these would share the given memory
                result = func(*args, **kwargs)
                return _Move.apply(result, onto_device) if onto_device != is_on_device(result) else result
        if name == "histc" and there and not args[0].is_floating_point():  # the CPU counts only floats
            return _place(func(args[0].float(), *args[1:], **kwargs).to(args[0].dtype))
        result = func(*args, **kwargs)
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
        result = tensor.to(CPU if onto_device else device or tensor.device, dtype or tensor.dtype, copy=copy)
        if onto_device != was_there:
            Simulation.reads += was_there
            return _Move.apply(result, onto_device)
        return _place(result) if onto_device else result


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
        "is_current_stream_capturing": False,
        "set_device": None,
        "_lazy_init": None,
    }
    with pytest.MonkeyPatch.context() as patch, Simulation(), torch.compiler.set_stance("force_eager"):
        for name, answer in answers.items():
            patch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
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
