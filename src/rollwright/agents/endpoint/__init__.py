"""A chat endpoint that existing agents can be pointed at."""

from rollwright.agents.endpoint.server import Endpoint

__all__ = ["Endpoint"]
