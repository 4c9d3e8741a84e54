"""The Python entry points: build the parts from a config, and run them."""

from rollwright.api.evaluating import evaluate
from rollwright.api.training import Result, train

__all__ = ["Result", "evaluate", "train"]
