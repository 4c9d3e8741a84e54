"""What a frozen vision tower makes of each image, kept so that the engine, the learner and the reference share it."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedModel

from rollwright.core.prompts import Pixels
from rollwright.models.parts import layers_in, parts_of
from rollwright.models.patching import replaced
from rollwright.models.vision import Features, encode


class _TowerRun(NamedTuple):
    """Enough of one image's pass to run the projector again. Each table has a list of calls for a module's name."""

    inputs: dict[str, list[Any]]
    """The arguments of the projector's modules."""
    outputs: dict[str, list[Any]]
    """Meta tensors like the results of the tower's layers."""


class ImageCache:
    """An LRU cache of images' features, or of the projector's inputs if that trains, in the host's memory.

    One model computes all that is kept, so no result depends on who asked first, or on what has been dropped.
    """

    def __init__(self, model: PreTrainedModel, budget: int, *, projector_trains: bool) -> None:
        self.projector_trains = projector_trains
        self._model, self._budget, self._held = model, budget, 0
        self._entries: OrderedDict[str, Features | _TowerRun] = OrderedDict()
        self._encoded: list[Pixels] = []

    @classmethod
    @torch.inference_mode(False)
    @torch.enable_grad()
    def of(cls, model: PreTrainedModel, budget: int, sample: Pixels) -> Self | None:
        """Try on a sample what no trained weight reaches. Returns None if nothing of use can be kept."""
        tower = [module for module, part in parts_of(model).values() if part == "tower"]
        if any(weight.requires_grad for module in tower for weight in module.parameters(recurse=False)):
            return None
        features, run = _record(model, sample)
        if not any(each.requires_grad for each in _tensors_in(features)):
            return cls(model, budget, projector_trains=False)
        if any(each.requires_grad for each in _tensors_in(run)):
            return None
        is_right = all(map(torch.equal, _tensors_in(features), _tensors_in(_replay(model, sample, run))))
        return cls(model, budget, projector_trains=True) if is_right else None

    def encode(self, model: PreTrainedModel, pixels: Pixels) -> Features:
        """Return what `vision.encode` would. `model` has the cache's own tower, and may have another projector."""
        entry = self._entries.get(pixels.digest) or self._add(pixels)
        self._entries.move_to_end(pixels.digest)
        while self._held > self._budget:
            self._held -= _size(self._entries.popitem(last=False)[1])
        entry = _moved(entry, model.device)
        return entry if isinstance(entry, Features) else _replay(model, pixels, entry)

    def take_encoded(self) -> list[Pixels]:
        """Return the images that have gone through the tower since the last call."""
        encoded, self._encoded = self._encoded, []
        return encoded

    @torch.inference_mode(False)  # or the learner could not save for its backward pass what the engine has made
    @torch.no_grad()
    def _add(self, pixels: Pixels) -> Features | _TowerRun:
        made = _record(self._model, pixels)[1] if self.projector_trains else encode(self._model, pixels)
        entry = self._entries[pixels.digest] = _moved(made, torch.device("cpu"))
        self._held += _size(entry)
        self._encoded.append(pixels)
        return entry


def _record(model: PreTrainedModel, pixels: Pixels) -> tuple[Features, _TowerRun]:
    inputs, outputs, parts = defaultdict(list), defaultdict(list), parts_of(model)

    def note_inputs(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        inputs[name].append(tree_map_only(Tensor, Tensor.clone, (args, kwargs)))

    def note_output(name: str, module: nn.Module, args: Any, output: Any) -> None:
        outputs[name].append(tree_map_only(Tensor, partial(torch.empty_like, device="meta"), output))

    layers, outermost = set(layers_in(model)), "?"
    with ExitStack() as hooks:
        for name, (module, part) in parts.items():
            if part == "tower" and module in layers:
                hooks.enter_context(module.register_forward_hook(partial(note_output, name)))
            elif part == "projector" and not isinstance(module, nn.ModuleList) and not name.startswith(f"{outermost}."):
                hooks.enter_context(module.register_forward_pre_hook(partial(note_inputs, name), with_kwargs=True))
                outermost = name
        return encode(model, pixels), _TowerRun(dict(inputs), dict(outputs))


def _replay(model: PreTrainedModel, pixels: Pixels, run: _TowerRun) -> Features:
    """Run the model's own code, in which the tower's layers give zeros and the projector gets what it got before."""

    def zeros(calls: Iterator[Any], *_: Any, **__: Any) -> Any:
        return tree_map_only(Tensor, partial(torch.zeros_like, device=model.device), next(calls))

    def as_before(calls: Iterator[Any], *_: Any) -> Any:
        return next(calls)

    with ExitStack() as changes:
        for name, calls in run.outputs.items():
            changes.enter_context(replaced(vars(model.get_submodule(name)), "forward", partial(zeros, iter(calls))))
        for name, calls in run.inputs.items():
            hook = partial(as_before, iter(calls))
            changes.enter_context(model.get_submodule(name).register_forward_pre_hook(hook, with_kwargs=True))
        return encode(model, pixels)


def _moved(entry: Features | _TowerRun, device: torch.device) -> Features | _TowerRun:
    """Return a copy, which a model may change in place, and which keeps no larger tensor alive."""
    moved: Features | _TowerRun = tree_map_only(Tensor, lambda t: t if t.is_meta else t.to(device, copy=True), entry)
    return moved


def _tensors_in(tree: object) -> list[Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor) and not each.is_meta]


def _size(entry: Features | _TowerRun) -> int:
    return sum(each.nbytes for each in _tensors_in(entry))
