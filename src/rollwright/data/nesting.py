"""The limit on how deeply a row's lists and objects may nest. Copying and storing a row recurse through them."""

from typing import Any

MAX_DEPTH = 100
TOO_DEEP = f"has lists or objects nested more than {MAX_DEPTH} deep, which is the limit"

_CONTAINERS = (dict, list, tuple)


def is_too_deep(value: Any) -> bool:
    """This goes level by level, so it does not recurse itself."""
    level = [value] if isinstance(value, _CONTAINERS) else []
    for _ in range(MAX_DEPTH):
        inner = {
            id(item): item
            for container in level
            for item in (container.values() if isinstance(container, dict) else container)
            if isinstance(item, _CONTAINERS)
        }
        if not inner:
            return False
        level = list(inner.values())
    return True
