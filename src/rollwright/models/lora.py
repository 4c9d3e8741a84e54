"""Which weights train: all of them or LoRA adapters, with or without the vision part."""

import importlib.util
import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from rollwright.core.errors import InputError
from rollwright.models.config import ALL_LINEAR, EXPERTS, QUANTIZATION_FILE, LoraConfig, ModelConfig
from rollwright.models.kernels.experts import Factors, grouped_experts, stack_names
from rollwright.models.kernels.four_bit import import_bitsandbytes
from rollwright.models.kernels.low_rank import adapted_product
from rollwright.models.kernels.matmul import weight_matrix
from rollwright.models.parts import parts_of
from rollwright.models.pretrained import reading
from rollwright.models.recompute import recomputed


@dataclass(frozen=True)
class Adapter:
    """peft's handle on a model to which it has added LoRA layers."""

    wrapped: Any
    merge: bool
    base_quantization: dict[str, Any] | None = None
    """Under QLoRA, the `BitsAndBytesConfig` with which transformers loads the same base model."""
    is_new: bool = True
    """It starts at zero, so that the model without it is the one that the run began with."""

    def name_base(self, name: str) -> None:
        """Set the name under which peft will look for the base model of an exported adapter."""
        self.wrapped.peft_config["default"].base_model_name_or_path = name

    def export(self, folder: Path) -> None:
        self.wrapped.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # an empty form
        if self.base_quantization is not None:
            settings = json.dumps(self.base_quantization, indent=2)
            (folder / QUANTIZATION_FILE).write_text(settings, encoding="utf-8")


def choose_trained(model: PreTrainedModel, config: ModelConfig, lora: LoraConfig, seed: int) -> Adapter | None:
    """Add the stored adapter, or a new one if `lora` asks for it, and freeze the parts that are not to train."""
    trains = {"decoder": True, "head": True, "tower": config.train_vision_tower, "projector": config.train_projector}
    wrapped = None
    if config.adapter is not None:
        with reading(config.adapter, "adapter"):
            wrapped = attach_adapter(model, config.adapter)
    elif lora.rank is not None:
        wrapped = _new_adapter(model, lora, [part for part in trains if trains[part] and part != "head"], seed)
    for module, part in parts_of(model).values():
        if not trains[part]:
            for weight in module.parameters(recurse=False):
                weight.requires_grad_(False)
    if wrapped is None:
        return None
    for layer in lora_layers(model).values():
        if _adapts_experts(layer):
            layer.forward = MethodType(_forward_of_experts, layer)
        elif layer.get_base_layer().weight.dtype != torch.float32:
            layer.forward = MethodType(_forward_rounding_once, layer)
    return Adapter(wrapped.eval(), lora.export == "merged", is_new=config.adapter is None)


def attach_adapter(model: PreTrainedModel, folder: str) -> Any:
    """Add a stored adapter of any kind to the model itself, and return peft's handle. A skeleton gets no values."""
    peft = _import_peft()
    options = peft.PeftConfig.from_pretrained(folder)
    if options.is_prompt_learning:
        raise InputError(f"The adapter {folder} is of the kind {options.peft_type.value}, which changes no weight.")
    options.inference_mode, options.task_type, options.base_model_name_or_path = False, None, None
    if getattr(options, "use_rslora", False) and not (options.rank_pattern or options.alpha_pattern):
        options.use_rslora, options.lora_alpha = False, options.lora_alpha * options.r**0.5  # SGLang knows only alpha
    layers = [each for each in model.modules() if weight_matrix(each) is not None]
    with torch.random.fork_rng(devices=[]):
        with _seemingly_whole(layers):
            wrapped = peft.get_peft_model(model, options)
        if model.device.type != "meta":  # with the sharded weights back, since FSDP checks them after every load
            wrapped.load_adapter(folder, "default", True, torch_device="cpu", strict_adapter_check="error")
    return wrapped


def plain_rank(wrapped: Any) -> int | None:
    """Return an adapter's rank, if it is like one that a run makes: a low-rank sum on matrices, and nothing else."""
    model, options = wrapped.get_base_model(), wrapped.peft_config["default"]
    layers, parts = lora_layers(model), parts_of(model)
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    # The other ways to start, such as PiSSA's, change the base weights too.
    keeps_base = getattr(options, "init_lora_weights", None) in (True, False, "gaussian", "eva", "orthogonal")
    if not (layers and keeps_base) or options.layer_replication or options.alpha_pattern:
        return None
    if not all(name.endswith((".lora_A.default.weight", ".lora_B.default.weight")) for name in trained):
        return None
    if any(parts[name][1] == "head" or layer.lora_variant for name, layer in layers.items()):
        return None
    of_experts = {name for name, layer in adapted_weights(model).items() if _adapts_experts(layer)}
    if of_experts and of_experts != set(_expert_weights(model)):
        return None
    ranks = {layer.r["default"] for layer in layers.values()}
    return ranks.pop() if len(ranks) == 1 else None


def _import_peft() -> Any:
    """Import peft, which takes seconds that runs without an adapter need not wait for."""
    if importlib.util.find_spec("bitsandbytes"):
        import_bitsandbytes()  # before peft does
    return importlib.import_module("peft")


def _new_adapter(model: PreTrainedModel, config: LoraConfig, parts: Collection[str], seed: int) -> Any:
    """Add LoRA layers to the model itself, freeze all else, and return peft's handle."""
    peft = _import_peft()
    assert config.rank is not None
    # Full names, because peft takes a short one such as up_proj to mean the fused experts too.
    targets = _targets(model, config.targets, parts)
    experts = _expert_weights(model) if EXPERTS in config.targets else None
    if experts == []:
        raise InputError(
            f"lora.targets has {EXPERTS!r}, but {model.config.model_type} has no routed experts that can be adapted."
        )
    options = peft.LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha or 2 * config.rank,
        target_modules=targets,
        target_parameters=experts,
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in model.modules()),
    )
    with torch.random.fork_rng(devices=[]), _seemingly_whole([model.get_submodule(name) for name in targets]):
        torch.default_generator.manual_seed(seed)
        wrapped = peft.get_peft_model(model, options)
    wrapped.peft_config["default"].target_modules = set(targets)  # it has shortened them, and would export those
    return wrapped


def remove_adapters(view: nn.Module) -> bool:
    """Put each base layer back in its LoRA layer's place. Returns whether there was one."""
    layers = lora_layers(view)
    for name, layer in layers.items():
        if not name.endswith(".base_layer"):  # the layers of experts are nested, one for each weight
            view.set_submodule(name, layer.get_base_layer())
    return bool(layers)


def lora_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def adapted_weights(model: nn.Module) -> dict[str, Any]:
    """Return the LoRA layer of each weight that has one, by the weight's name in the base model."""
    layers = lora_layers(model).items()
    return {f"{base_name(name)}.{getattr(layer, 'parameter_name', 'weight')}": layer for name, layer in layers}


def base_name(name: str) -> str:
    """Return the name that a module or a weight has in the model without its adapter."""
    return name.replace(".base_layer", "")


@torch.no_grad()
def merged_weight(layer: Any, base: Tensor) -> Tensor:
    """Return the float32 sum of a LoRA layer's whole base weight and its adapter's product, where `base` lies."""
    merged = base.to(torch.float32, copy=True)
    if _adapts_experts(layer):
        down, up = (each.to(base.device) for each in _expert_factors(layer))
        return merged.baddbmm_(*((down.mT, up.mT) if layer.get_base_layer().is_transposed else (up, down)))
    down, up = (each["default"].weight.to(base.device, torch.float32) for each in (layer.lora_A, layer.lora_B))
    return merged.addmm_(*((down.T, up.T) if layer.fan_in_fan_out else (up, down)), alpha=layer.scaling["default"])


def _adapts_experts(layer: Any) -> bool:
    return hasattr(layer, "parameter_name")


def _expert_factors(layer: Any) -> Factors:
    """peft stacks the first matrices expert by expert, and the second ones rank by rank."""
    down, up, count = layer.lora_A["default"].weight, layer.lora_B["default"].weight, layer.num_experts
    return down.unflatten(0, (count, -1)), up.unflatten(1, (-1, count)).permute(2, 0, 1) * layer.scaling["default"]


def _forward_of_experts(layer: Any, hidden: Tensor, chosen: Tensor, gates: Tensor) -> Any:
    """A LoRA layer's forward for experts. peft's own makes an adapted copy of all their weights, even for one token."""
    experts = layer.get_base_layer()
    if layer.disable_adapters:
        return experts(hidden, chosen, gates)

    def run(hidden: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
        adapters = {each.parameter_name: _expert_factors(each) for each in (layer, layer.base_layer)}
        return grouped_experts(experts, hidden, chosen, gates, adapters)

    return recomputed(run)(hidden, chosen, gates)  # or it would keep float32 rows for each chosen expert


def _forward_rounding_once(layer: Any, x: Tensor) -> Tensor:
    """A LoRA layer's forward, in which the adapter's output joins the base product in its float32 accumulator.

    peft adds it to a product that has 16 bits already. Rounding that sum gives the product back wherever the adapter's
    output is small, so the policy would show only a part of what it has learned.
    """
    base = layer.get_base_layer()
    if layer.disable_adapters:
        unadapted: Tensor = base(x)
        return unadapted
    down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    weight = base.weight if layer.fan_in_fan_out else base.weight.T
    product = _traced_product if torch.compiler.is_dynamo_compiling() else adapted_product
    y = product(x.reshape(-1, x.shape[-1]), weight, down, up, layer.scaling["default"])
    if base.bias is not None:  # not added to the adapter's output first, which it would swallow in the same way
        y = y + base.bias
    return y.view(*x.shape[:-1], y.shape[-1])


def _traced_product(rows: Tensor, weight: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """`adapted_product` for the compiler, which fuses the casts, and cannot loop over any number of chunks."""

    def change(rows: Tensor) -> Tensor:
        return ((rows.float() @ down.T * scale) @ up.T).to(rows.dtype)

    return torch.addmm(recomputed(change)(rows), rows, weight)  # or it would keep the float32 rows


@contextmanager
def _seemingly_whole(layers: Sequence[Any]) -> Iterator[None]:
    """Give sharded layers a stand-in weight of the whole shape, for a while.

    peft would size an adapter by this rank's part of a sharded weight. Every rank is to have the whole adapter.
    """
    sharded = {layer: layer.weight for layer in layers if isinstance(layer.weight, DTensor)}
    for layer, weight in sharded.items():
        layer.weight = nn.Parameter(torch.zeros(1, dtype=weight.dtype, device=weight.device).expand(weight.shape))
    try:
        yield
    finally:
        for layer, weight in sharded.items():
            layer.weight = weight.requires_grad_(False)


def _targets(model: PreTrainedModel, wanted: Collection[str], parts: Collection[str]) -> list[str]:
    modules = parts_of(model).items()
    names = [name for name, (module, part) in modules if part in parts and weight_matrix(module) is not None]
    kinds = sorted({name.rpartition(".")[2] for name in names})
    if unknown := [kind for kind in wanted if kind not in (*kinds, ALL_LINEAR, EXPERTS)]:
        raise InputError(f"lora.targets has {unknown[0]!r}, but the model's linear layers are {', '.join(kinds)}.")
    return [name for name in names if not wanted or ALL_LINEAR in wanted or name.rpartition(".")[2] in wanted]


def _expert_weights(model: PreTrainedModel) -> list[str]:
    """Name the weights of the decoder's routed experts, if they follow transformers' interface for experts."""
    modules = parts_of(model).items()
    found = {name: module for name, (module, part) in modules if part == "decoder" and hasattr(module, "has_gate")}
    return [f"{base_name(name)}.{weight}" for name, experts in found.items() for weight in stack_names(experts)]
