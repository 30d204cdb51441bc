"""How often workers have died on a partition's present backlog, as noted in its committed offset's metadata."""

from dataclasses import dataclass

import msgspec

_DEATHS_TO_SUSPECT = 2
# Several times what the batches that were in flight at a death take to run.
_CLEARING_S = 20


class _Note(msgspec.Struct):
    deaths: int = 0


def deaths_in(metadata: str) -> int:
    """An offset that another tool committed has none."""
    try:
        return msgspec.json.decode(metadata, type=_Note).deaths
    except msgspec.DecodeError:
        return 0


@dataclass
class Deaths:
    count: int = 0
    #: Whatever caused them lies before this offset.
    until: int = 0
    _clean_s: float = 0

    def note(self, offset: int, leaving: bool = False) -> str:
        """A worker that dies can't say so. So it counts its own death in advance, and takes that back as it leaves."""
        return msgspec.json.encode(_Note(self._at(offset) + (not leaving))).decode()

    def suspects(self, offset: int) -> bool:
        return self._at(offset) >= _DEATHS_TO_SUSPECT

    def tried(self, seconds: float, found_culprit: bool) -> None:
        """A long backlog is not all tried in a child. After a clean stretch, it takes one more death to go back."""
        self._clean_s = 0 if found_culprit else self._clean_s + seconds
        if self._clean_s > _CLEARING_S:
            self.count = min(self.count, _DEATHS_TO_SUSPECT - 1)

    def _at(self, offset: int) -> int:
        return self.count if offset < self.until else 0
