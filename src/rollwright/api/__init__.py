"""The Python entry point: build the parts from a config, and run the loop."""

from rollwright.api.training import Result, train

__all__ = ["Result", "train"]
