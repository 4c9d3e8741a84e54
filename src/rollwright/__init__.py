"""Reinforcement-learning post-training for Hugging Face models. The names here are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rollwright.errors import InputError, RunError
from rollwright.trace import span

if TYPE_CHECKING:
    from rollwright.api import Result, evaluate, train
    from rollwright.config import Config

__all__ = ["Config", "InputError", "Result", "RunError", "evaluate", "span", "train"]

# Loaded on first use, so that reward workers, which import this package, start quickly.
_HOMES = {"Config": "rollwright.config"} | dict.fromkeys(("Result", "evaluate", "train"), "rollwright.api")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rollwright' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
