"""The whole config: its schema, and how it is read."""

from rollwright.config.reading import read_config
from rollwright.config.schema import Config

__all__ = ["Config", "read_config"]
