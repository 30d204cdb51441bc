"""Which offsets may be committed: the end of each partition's unbroken line of acknowledged runs."""

from bisect import insort
from collections import defaultdict, deque
from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

Partition = TypeVar("Partition", bound=Hashable)


class Offsets(Generic[Partition]):
    """A run is known by its end: the offset after its last request."""

    def __init__(self, starts: Mapping[Partition, int] | None = None) -> None:
        self._open: defaultdict[Partition, deque[int]] = defaultdict(deque)
        self._acknowledged: set[tuple[Partition, int]] = set()
        self.committed = dict(starts or {})
        #: What was committed when each partition was taken on.
        self.claimed = dict(self.committed)
        #: What has become safe to commit since it was last committed.
        self.due: dict[Partition, int] = {}

    def claim(self, starts: Mapping[Partition, int]) -> None:
        self.committed.update(starts)
        self.claimed.update(starts)

    def has_open(self, partition: Partition) -> bool:
        return bool(self._open[partition])

    def open(self, partition: Partition, end: int) -> None:
        """Call before any later run of the partition is acknowledged."""
        insort(self._open[partition], end)

    def skip_to(self, partition: Partition, position: int) -> None:
        """Move over offsets that hold no request, unless a run is still open."""
        if not self._open[partition] and position != self.committed[partition]:
            self.due[partition] = position

    def acknowledge(self, partition: Partition, end: int) -> None:
        self._acknowledged.add((partition, end))
        ends = self._open[partition]
        while ends and (partition, ends[0]) in self._acknowledged:
            self._acknowledged.remove((partition, ends[0]))
            self.due[partition] = ends.popleft()

    def mark_committed(self, offsets: Mapping[Partition, int]) -> None:
        self.committed.update(offsets)
        self.due = {partition: end for partition, end in self.due.items() if offsets.get(partition) != end}
