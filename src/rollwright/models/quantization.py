"""Which weights a run holds in 4 bits, and how a checkpoint that comes quantized is read or refused."""

import importlib.util
import logging
import re
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils.quantization_config import BitsAndBytesConfig, FineGrainedFP8Config, Mxfp4Config

from rollwright.core.errors import InputError
from rollwright.models.config import ModelConfig
from rollwright.models.kernels.four_bit import QuantFormat, Weight4bit, dequantized, import_bitsandbytes, packed_bytes
from rollwright.models.kernels.matmul import weight_matrix
from rollwright.models.lora import base_name
from rollwright.models.parts import expert_stacks, parts_of
from rollwright.models.pretrained import read_config

log = logging.getLogger(__name__)

FROM_4_BITS_KEY = "rollwright_from_4_bits"
"""In the config of an export whose base had 4 bits. Quantizing it would give back that base, without the training."""
_4_BITS, _8_BITS, _FP8, _MXFP4 = "bitsandbytes (4 bits)", "bitsandbytes (8 bits)", "FP8", "MXFP4"
_INSTEAD = 'Name the model that it was made from, with model.quantize = "nf4" if memory is short.'
_QUANTIZER_TENSOR = re.compile(r"[._](scales?|scale_inv|qweight|qzeros|weight_packed|absmax|SCB)$")


def stored_bytes(model: Any, config: ModelConfig) -> dict[str, int]:
    """Return the bytes of each weight that the run holds in 4 bits, by its name in a model of `load_skeleton`.

    All other weights are held in the compute type, also if the checkpoint has them quantized.
    """
    layers = _linear_layers(model)
    weights = {layers[name].weight for name in _layers_in_4_bits(model, config)}
    return {name: packed_bytes(weight.numel()) for name, weight in model.named_parameters() if weight in weights}


def check_quantization(skeleton: Any, config: ModelConfig) -> None:
    """Refuse, from its config alone, a checkpoint that cannot be read as the run asks."""
    found = _checkpoint_format(skeleton.config)
    comes = f"The model {config.name!r} comes quantized with {found}"
    if found not in (None, _4_BITS, _8_BITS, _FP8, _MXFP4):
        raise InputError(f"{comes}, which Rollwright cannot load. {_INSTEAD}")
    if config.quantize and found not in (None, _4_BITS):
        raise InputError(f"{comes}, and cannot be quantized again. Leave out model.quantize, and it is dequantized.")
    if found == _FP8 and (name := next(_with_partial_blocks(skeleton), None)):
        raise InputError(f"{comes}, in blocks that do not divide {name}, which transformers misreads. {_INSTEAD}")
    if found in (_4_BITS, _8_BITS) and any(expert_stacks(skeleton)):
        raise InputError(f"{comes}, whose routed experts cannot be read. {_INSTEAD}")


def require_plain_checkpoint(name: str, reader: str) -> None:
    """Refuse a quantized checkpoint for a `reader` that would not dequantize it as the learner does."""
    if found := _checkpoint_format(read_config(name)):
        raise InputError(
            f"The model {name!r} comes quantized with {found}, so it cannot be trained with {reader}. Name the model "
            "that it was made from, or the model/ of a run of it with one learner and the built-in engine."
        )


def loading_options(skeleton: Any, config: ModelConfig) -> dict[str, Any]:
    """Return the arguments with which `from_pretrained` quantizes or dequantizes each weight as it reads it."""
    found, held = _checkpoint_format(skeleton.config), _layers_in_4_bits(skeleton, config)
    if held or found in (_4_BITS, _8_BITS):
        if importlib.util.find_spec("bitsandbytes") is None:
            cause = "model.quantize" if config.quantize else f"The model {config.name!r} comes quantized, and"
            raise InputError(f"{cause} needs bitsandbytes. Install it with: pip install 'rollwright[quantize]'")
        import_bitsandbytes()
    _explain(skeleton, config, found, held)
    if found in (_FP8, _MXFP4):
        return {"quantization_config": (FineGrainedFP8Config if found == _FP8 else Mxfp4Config)(dequantize=True)}
    if found or not held:
        return {}
    others = [name for name in _linear_layers(skeleton) if name not in held]
    return {
        "quantization_config": BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=config.quantize,
            bnb_4bit_compute_dtype=skeleton.config.dtype,
            llm_int8_skip_modules=others,
        )
    }


def require_no_stray_scales(skeleton: Any, name: str, unread: Collection[str]) -> None:
    """Refuse a checkpoint whose weights were read without the scales that lie beside them."""
    holders = {key.rpartition(".")[0] for key, weight in skeleton.named_parameters() if weight.ndim > 1}
    for key in sorted(filter(_QUANTIZER_TENSOR.search, unread)):
        # A checkpoint may name each expert, where the model holds them all in one module.
        holder = re.sub(r"(?<=\.experts)\..*|(\.weight)?\.\w+$", "", key)
        if holder in holders and not key.endswith((".k_scale", ".v_scale", ".kv_scale")):  # those are a cache's
            raise InputError(
                f"The model {name!r} comes quantized in a way that its config does not describe: it has {key}. "
                f"{_INSTEAD}"
            )


def restore_layers(model: Any, skeleton: Any, config: ModelConfig) -> dict[str, Any] | None:
    """Put the skeleton's layers in the place of bitsandbytes', and clear every sign of a quantizer from the model.

    Return bitsandbytes' settings if weights stay in 4 bits.
    """
    if not hasattr(model, "hf_quantizer"):
        return None
    settings: dict[str, Any] = model.hf_quantizer.quantization_config.to_dict()
    _cast_plain_weights(model, skeleton)
    for name, plain in _linear_layers(skeleton).items():
        if type(layer := model.get_submodule(name)) is type(plain):
            continue
        if type(layer.weight) is nn.Parameter:  # the checkpoint left it plain, under a name that transformers missed
            plain.weight = layer.weight
        else:
            weight = _weight_of(layer, model.config.dtype)
            weight = weight.T if type(plain) is Conv1D else weight
            plain.weight = nn.Parameter(weight, False) if config.quantize else _trainable(weight)
        plain.bias = None if layer.bias is None else _trainable(layer.bias.detach())
        model.set_submodule(name, plain)
    found = _checkpoint_format(skeleton.config)
    if found == _4_BITS and not config.quantize:
        setattr(model.config, FROM_4_BITS_KEY, True)
    if found:
        vars(model).pop("_weight_conversions", None)  # or an export would quantize the weights back
    for key in ("hf_quantizer", "quantization_method", "is_quantized", "is_loaded_in_4bit", "is_loaded_in_8bit"):
        vars(model).pop(key, None)
    for module in model.modules():
        if hasattr(module, "config"):
            _forget_quantization(module.config)
    return settings if config.quantize else None


def _cast_plain_weights(model: Any, skeleton: Any) -> None:
    """transformers leaves the embeddings and norms of a bitsandbytes checkpoint in the type that they are stored in."""
    in_float32 = model._get_dtype_plan(skeleton.config.dtype)
    for name, weight in model.named_parameters():
        if type(weight) is nn.Parameter and weight.is_floating_point():
            is_kept = any(re.search(part, name) for part in in_float32)
            weight.data = weight.data.to(torch.float32 if is_kept else skeleton.get_parameter(name).dtype)


def _forget_quantization(shape: Any) -> None:
    """Make a model's config one of plain weights."""
    for key in ("quantization_config", "_is_quantized"):
        vars(shape).pop(key, None)
    for key in getattr(shape, "sub_configs", ()):
        if (inner := getattr(shape, key, None)) is not None:
            _forget_quantization(inner)


def _checkpoint_format(shape: Any) -> str | None:
    """Return the name of the quantization that a model's config declares, or None if it declares none."""
    if not (declared := _declared(shape)):
        return None
    method = str(declared.get("quant_method") or "")
    if method in ("", "bitsandbytes") and (declared.get("load_in_4bit") or declared.get("load_in_8bit")):
        return _4_BITS if declared.get("load_in_4bit") else _8_BITS
    if method == "fp8":
        return _FP8 if "weight_block_size" in declared else "FP8 in a layout that transformers does not read"
    if method == "mxfp4" and shape.model_type == "gpt_oss":
        return _MXFP4
    return method or ("MLX" if "group_size" in declared else "an unknown method")


def _declared(shape: Any) -> dict[str, Any]:
    """MLX has a key of its own, and so had compressed-tensors at first."""
    keys = ("quantization_config", "quantization", "compression_config")
    values = (getattr(each, key, None) for each in (shape, shape.get_text_config()) for key in keys)
    return next((value if isinstance(value, dict) else {"quant_method": value} for value in values if value), {})


def _linear_layers(model: Any) -> dict[str, Any]:
    """Return the base model's linear layers by the names that they have without an adapter."""
    modules = ((name, module) for name, module in model.named_modules() if ".lora_" not in name)
    return {base_name(name): module for name, module in modules if weight_matrix(module) is not None}


def _layers_in_4_bits(model: Any, config: ModelConfig) -> list[str]:
    """They are those that the checkpoint has in 4 bits, or else the decoder's linear layers but for routers."""
    if config.quantize is None or getattr(model.config, FROM_4_BITS_KEY, False):
        return []
    names, parts = list(_linear_layers(model)), parts_of(model)
    if declared := _declared(model.config):
        # transformers 4 nested the parts of a vision model in another order, and most checkpoints have its names.
        skipped = declared.get("llm_int8_skip_modules")
        skipped = skipped and [re.sub(r"^((model|language_model)\.)*", r"(.*\\.)?", key) for key in skipped]
    else:
        skipped = [name for name in names if parts[name][1] != "decoder" or re.search(r"\.(gate|router)\b", name)]
    skipped = HfQuantizer.get_modules_to_not_convert(model, skipped, model._keep_in_fp32_modules)
    return [name for name in names if should_convert_module(name, skipped)]


def _with_partial_blocks(model: Any) -> Iterator[str]:
    """transformers divides a matrix evenly among its FP8 scales, which is wrong if its last block is shorter."""
    declared, parts = _declared(model.config), parts_of(model)
    weights = {name: layer.weight for name, layer in _linear_layers(model).items() if parts[name][1] == "decoder"}
    for name, weight in (weights | expert_stacks(model)).items():
        sizes = zip(weight.shape[-2:], declared["weight_block_size"] or (), strict=False)
        is_quantized = should_convert_module(name, declared.get("modules_to_not_convert"))
        if is_quantized and any(size > block and size % block for size, block in sizes):
            yield name


def _explain(skeleton: Any, config: ModelConfig, found: str | None, held: Collection[str]) -> None:
    if found and not held:
        advice = ' To keep it in 4 bits, set model.quantize = "nf4".' if found == _4_BITS else ""
        log.warning("%s comes quantized with %s, and is dequantized.%s", config.name, found, advice)
    elif config.quantize and getattr(skeleton.config, FROM_4_BITS_KEY, False):
        # Its name may be that of a temporary copy.
        log.warning("An export whose base had 4 bits is not quantized, since they would round its training away.")
    elif held and (experts := sum(weight.numel() for weight in expert_stacks(skeleton).values())):
        share = 100 * experts / skeleton.num_parameters()
        log.warning("Routed experts are not quantized, and they are %.0f%% of the weights of %s.", share, config.name)


def _weight_of(layer: Any, dtype: torch.dtype) -> Tensor:
    """Return the [out, in] weight of one of bitsandbytes' layers: a `Weight4bit`, or its 8 bits dequantized."""
    bitsandbytes, weight = import_bitsandbytes(), layer.weight
    if isinstance(layer, bitsandbytes.nn.Linear8bitLt):
        matrix: Tensor = bitsandbytes.functional.int8_vectorwise_dequant(weight.data, weight.SCB)
        return matrix.to(dtype)
    state, scales = weight.quant_state, weight.quant_state.absmax
    if state.nested:  # the scales are quantized too
        scales = bitsandbytes.functional.dequantize_blockwise(scales, state.state2) + state.offset
    quant_format = QuantFormat(tuple(state.shape), dtype, state.quant_type, state.blocksize)
    return Weight4bit(weight.data.view(torch.uint8), scales.float(), quant_format)


def _trainable(weight: Tensor) -> nn.Parameter:
    return nn.Parameter(dequantized(weight).contiguous())
