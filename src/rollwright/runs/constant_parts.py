"""Notice the parts of a summed reward that never vary. They teach nothing, and as a rule they are broken."""

from collections.abc import Collection, Sequence

from rollwright.core.types import Group
from rollwright.runs.metrics import part_values


class ConstantParts:
    def __init__(self, names: Collection[str]) -> None:
        self._watched = set(names)
        self._seen: dict[str, tuple[float, int]] = {}
        """The one value of each part that has had no other, and how often it had it."""

    def add(self, groups: Sequence[Group]) -> None:
        for name, values in part_values(groups).items() if self._watched else ():
            value, count = self._seen.pop(name, (values[0], 0))
            if name in self._watched and all(each == value for each in values):
                self._seen[name] = value, count + len(values)
            else:
                self._watched.discard(name)

    def report(self) -> list[str]:
        """Each part is reported once."""
        seen, self._seen = self._seen, {}
        self._watched -= seen.keys()
        return [
            f"The reward's part {name} never varies: it was {value:g} for all {count:,} rollouts, "
            "so it teaches nothing. Check it against some responses."
            for name, (value, count) in seen.items()
        ]
