"""Some fields of many events. The rest of each event is skipped, and takes no memory."""

from collections.abc import Collection, Iterable, Sequence
from functools import reduce
from itertools import groupby
from operator import add, attrgetter
from typing import Any

import msgspec

from headrace.schemas.parsing import decoders_for
from headrace.schemas.service.event_spec import Path


def attribute_of(name: str) -> str:
    return f"field_{name.encode().hex()}"


class Picker:
    """A tree of structs that hold only these fields. A field that is named with its parent comes as part of that."""

    def __init__(self, paths: Collection[Path], leaf: Any = Any, absent: Any = None) -> None:
        self._attributes = {path[0]: attribute_of(path[0]) for path in paths}
        self._inner = {
            name: Picker([path[1:] for path in paths if path[0] == name], leaf, absent)
            for name in self._attributes
            if (name,) not in paths
        }
        fields = [
            (attribute, self._inner[name].form | None if name in self._inner else leaf, absent)
            for name, attribute in self._attributes.items()
        ]
        rename = {attribute: name for name, attribute in self._attributes.items()}
        self.form: Any = msgspec.defstruct("Event", fields, rename=rename, gc=False, eq=False)
        self.decoders = decoders_for(self.form)

    def column(self, events: Sequence[Any], path: Path) -> list[Any]:
        """A field's value in each event: None where it, a parent or the event is absent or null."""
        name, rest = path[0], path[1:]
        values = list(map(attrgetter(self._attributes[name]), self._filled(events)))
        if rest and name in self._inner:
            return self._inner[name].column(values, rest)
        for name in rest:
            values = [value.get(name) if type(value) is dict else None for value in values]
        return values

    def rows(self, events: Sequence[Any], paths: Sequence[Path]) -> Iterable[tuple[Any, ...]]:
        """As `column`, for several fields. Neighbours are read in one go, while their event is in the cache."""
        runs: list[Iterable[tuple[Any, ...]]] = []
        for parent, run in groupby(paths, lambda path: path[0] if path[1:] else None):
            own = list(run)
            if parent is None and len(own) > 1:
                runs.append(map(attrgetter(*(self._attributes[name] for (name,) in own)), self._filled(events)))
            elif parent in self._inner:
                runs.append(self._inner[parent].rows(self.column(events, (parent,)), [path[1:] for path in own]))
            else:
                runs.append(zip(*(self.column(events, path) for path in own), strict=True))
        return reduce(lambda first, second: map(add, first, second), runs)

    def _filled(self, events: Sequence[Any]) -> Sequence[Any]:
        empty = self.form()
        return events if all(events) else [event or empty for event in events]
