"""Routes in Ray's object store."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from rollwright.core.errors import RoutesLost, RunError
from rollwright.core.routes import Routes


@dataclass(frozen=True)
class ObjectStore:
    """Its keys are Ray's references. An object dies with its owner, so the driver must own them all."""

    timeout: float

    def put(self, routes: Routes) -> object:
        return ray.put(routes)

    def get(self, keys: Sequence[Any]) -> list[Routes]:
        try:
            found: list[Routes] = ray.get(list(keys), timeout=self.timeout)
        except GetTimeoutError:
            raise RunError(f"A rollout's routes have not arrived in {self.timeout:g} s (cluster.timeout).") from None
        except RayError as error:
            raise RoutesLost(
                f"A rollout's routes are gone, as when the node that sampled it is lost ({type(error).__name__})."
            ) from None
        return found
