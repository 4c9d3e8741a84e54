"""Follow the `$ref`s that hide the types of a tool's arguments. Pydantic writes one for each nested model or enum."""

from collections.abc import Mapping
from typing import Any

DEFINITIONS = ("$defs", "definitions")


def with_stated_types(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return an equivalent schema in which each argument states its own type. Deeper references stay as they are."""
    targets = {
        f"#/{section}/{name}": target
        for section in DEFINITIONS
        if isinstance(parameters.get(section), Mapping)
        for name, target in parameters[section].items()
        if isinstance(target, Mapping)
    }

    def followed(schema: Any) -> Any:
        if not isinstance(schema, Mapping) or not isinstance(ref := schema.get("$ref"), str) or ref not in targets:
            return schema
        return {**targets[ref], **{key: value for key, value in schema.items() if key != "$ref"}}

    def stated(argument: Any) -> Any:
        if not isinstance(argument := followed(argument), Mapping):
            return argument
        unions = [key for key in ("anyOf", "oneOf") if isinstance(argument.get(key), list)]
        return {**argument, **{key: list(map(followed, argument[key])) for key in unions}}

    whole = dict(followed(parameters))
    if isinstance(whole.get("properties"), Mapping):
        whole["properties"] = {name: stated(argument) for name, argument in whole["properties"].items()}
    return whole
