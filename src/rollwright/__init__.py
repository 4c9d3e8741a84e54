"""Reinforcement-learning post-training for Hugging Face models. The names here are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rollwright.core.errors import InputError, RunError, StopTraining
from rollwright.runtime.trace import span

if TYPE_CHECKING:
    from rollwright.checking.run import check
    from rollwright.config import Config
    from rollwright.evaluation import evaluate
    from rollwright.exporting.run import export
    from rollwright.training import Result, sft, train

__all__ = [
    "Config",
    "InputError",
    "Result",
    "RunError",
    "StopTraining",
    "check",
    "evaluate",
    "export",
    "sft",
    "span",
    "train",
]

# Loaded on first use, so that reward workers, which import this package, start quickly.
_HOMES = {
    "Config": "config",
    "check": "checking.run",
    "evaluate": "evaluation",
    "export": "exporting.run",
    **dict.fromkeys(("Result", "sft", "train"), "training"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rollwright' has no attribute {name!r}")
    return getattr(import_module(f"rollwright.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
