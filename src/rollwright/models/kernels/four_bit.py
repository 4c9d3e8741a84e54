"""A frozen matrix that is held in 4 bits, and dequantized by bitsandbytes for each product."""

import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

BLOCK = 64
"""So many weights share one float32 scale. transformers quantizes in no other blocks."""


def import_bitsandbytes() -> Any:
    """Import bitsandbytes without a call to the hub.

    On some CPUs its import asks the hub for an inference kernel, and warns if it gets none. No run uses that.
    """
    if "bitsandbytes" in sys.modules:
        return sys.modules["bitsandbytes"]
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        import bitsandbytes
    finally:
        del sys.modules["kernels"]
        if kernels is not None:
            sys.modules["kernels"] = kernels
    return bitsandbytes


def packed_bytes(entries: int) -> int:
    """Return what a `Weight4bit` with so many entries holds."""
    return -(-entries // 2) + 4 * -(-entries // BLOCK)


@dataclass(frozen=True)
class QuantFormat:
    """How to read the bytes of a `Weight4bit`."""

    shape: tuple[int, int]
    """[out, in]."""
    dtype: torch.dtype
    kind: str = "nf4"
    block: int = BLOCK
    is_transposed: bool = False


class Weight4bit(Tensor):
    """A matrix in 4 bits, with the shape and the type of the one that it stands for. Any operator sees that one.

    Its transpose is one too, so a product saves only the packed bytes for its backward pass. bitsandbytes' own layer
    picks a kernel by the number of rows and by eval mode, which would set the sampler apart from the learner.
    """

    packed: Tensor
    scales: Tensor
    quant_format: QuantFormat
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, packed: Tensor, scales: Tensor, quant_format: QuantFormat) -> Self:
        """`packed` is uint8 [entries / 2, 1], and `scales` is float32 [entries / block]."""
        shape, strides = quant_format.shape, (quant_format.shape[1], 1)
        if quant_format.is_transposed:
            shape, strides = shape[::-1], strides[::-1]
        weight = Tensor._make_wrapper_subclass(cls, shape, strides, dtype=quant_format.dtype, device=packed.device)
        weight.packed, weight.scales, weight.quant_format = packed, scales, quant_format
        return weight

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        aten, first = torch.ops.aten, args[0]
        if func is aten.detach.default:
            return cls(first.packed, first.scales, first.quant_format)
        if func is aten.t.default or (func is aten.permute.default and list(args[1]) == [1, 0]):
            turned = replace(first.quant_format, is_transposed=not first.quant_format.is_transposed)
            return cls(first.packed, first.scales, turned)
        if func._schema.is_mutable and isinstance(first, cls):
            raise TypeError(f"{func} cannot change a weight that is held in 4 bits")
        return func(*tree_map_only(cls, dequantized, args), **tree_map_only(cls, dequantized, kwargs or {}))

    def __tensor_flatten__(self) -> tuple[list[str], QuantFormat]:
        """This and its inverse tell PyTorch's tools, such as its memory tracker, which tensors it holds."""
        return ["packed", "scales"], self.quant_format

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], quant_format: QuantFormat, *_: Any) -> "Weight4bit":
        return Weight4bit(inner["packed"], inner["scales"], quant_format)


def dequantized(weight: Tensor) -> Tensor:
    """Return the matrix that a `Weight4bit` stands for. Any other tensor is returned as it is."""
    if not isinstance(weight, Weight4bit):
        return weight
    quant_format = weight.quant_format
    form = quant_format.shape, quant_format.dtype, quant_format.kind, quant_format.block, quant_format.is_transposed
    matrix: Tensor = _dequantize(weight.packed, weight.scales, *form)
    return matrix


@torch.library.custom_op("rollwright::dequantize", mutates_args=())
def _dequantize(
    packed: Tensor, scales: Tensor, shape: Sequence[int], dtype: torch.dtype, kind: str, block: int, is_transposed: bool
) -> Tensor:
    """It transposes too, so that the compiler sees two different calls in a product's forward and backward pass.

    Of two equal calls it would make one, and keep the whole matrix in between.
    """
    functional = import_bitsandbytes().functional
    state = functional.QuantState(scales, tuple(shape), None, block, kind, dtype)
    matrix: Tensor = functional.dequantize_4bit(packed, state)
    return matrix.T if is_transposed else matrix


@_dequantize.register_fake
def _(packed: Tensor, scales: Tensor, shape: Sequence[int], dtype: torch.dtype, *form: Any) -> Tensor:
    matrix, (*_, is_transposed) = packed.new_empty(shape, dtype=dtype), form
    return matrix.T if is_transposed else matrix
