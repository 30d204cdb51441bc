"""What goes into the next batch. Nothing here does I/O."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, chain, islice
from operator import length_hint
from typing import Any

import numpy as np

from headrace.producers.kafka.types import RECORD_OVERHEAD_BYTES, Partition, Record
from headrace.schemas.columns import Indices
from headrace.schemas.requests import Headers
from headrace.schemas.service.service_file import BatchSpec

_HEADER_OVERHEAD_BYTES = 150
# Long enough to sort many rows by length, short enough to drain quickly.
_TARGET_NS = 1_000_000_000
_GROWTH = 8
_UNMEASURED_ROWS = 256
# A batch draws on about this many partitions: fewer would let a backlog starve the rest, and each costs a send.
_RUNS = 4
_PACED_BATCH_S = 0.1
_LATE_NS = 20_000_000


def lengths_of(items: list[Any]) -> Indices:
    return np.fromiter(map(len if all(items) else length_hint, items), np.int64, len(items))


def _header_bytes(headers: list[Headers]) -> Indices:
    counts = lengths_of(headers)
    totals = np.append(0, lengths_of(list(chain.from_iterable(chain.from_iterable(headers)))).cumsum())
    sizes: Indices = np.diff(totals[2 * counts.cumsum()], prepend=0) + counts * _HEADER_OVERHEAD_BYTES
    return sizes


@dataclass
class Run:
    """Consecutive records of one partition."""

    partition: Partition
    records: list[Record]
    #: The bytes of the records up to and including each.
    ends: Indices
    fetched_ns: int

    @classmethod
    def of(cls, partition: Partition, records: list[Record], now_ns: int) -> "Run":
        sizes = lengths_of([one.value for one in records])
        if any(keys := [one.key for one in records]):
            sizes += lengths_of(keys)
        if any(headers := [one.headers for one in records]):
            sizes += _header_bytes(headers)
        return cls(partition, records, sizes.cumsum(), now_ns)

    @property
    def bytes(self) -> int:
        return int(self.ends[-1]) if self.records else 0

    @property
    def start_offset(self) -> int:
        return int(self.records[0].offset)

    @property
    def end_offset(self) -> int:
        return int(self.records[-1].offset) + 1

    @classmethod
    def joined(cls, runs: list["Run"]) -> "Run":
        starts = accumulate((run.bytes for run in runs), initial=0)
        ends = np.concatenate([run.ends + start for run, start in zip(runs, starts, strict=False)])
        return cls(runs[0].partition, list(chain.from_iterable(run.records for run in runs)), ends, runs[0].fetched_ns)

    def split(self, count: int) -> tuple["Run", "Run"]:
        head = Run(self.partition, self.records[:count], self.ends[:count], self.fetched_ns)
        return head, Run(self.partition, self.records[count:], self.ends[count:] - head.bytes, self.fetched_ns)


class Pace:
    """Spaces batches so that requests start at no more than a rate."""

    def __init__(self, per_second: float, clock_ns: Callable[[], int]) -> None:
        self.max_rows = max(1, int(per_second * _PACED_BATCH_S))
        self.due_ns = 0
        self._each_ns = 1e9 / per_second
        self._clock_ns = clock_ns

    def spend(self, requests: int) -> None:
        """A late timer is made up for, and a pause is not."""
        now = self._clock_ns()
        self.due_ns = (self.due_ns if now - self.due_ns < _LATE_NS else now) + int(requests * self._each_ns)


class Backlog:
    """One workload's waiting requests. Batches are sized from how long earlier ones took."""

    def __init__(self, spec: BatchSpec, pace: Pace | None = None) -> None:
        self._spec = spec
        self._pace = pace
        self._waiting: dict[Partition, deque[Run]] = {}
        self._memory: dict[Partition, int] = {}
        self._rows = self._bytes = 0
        # Nothing is known yet of what a request costs.
        self._max_rows, self._max_bytes = 1.0, float(spec.max_bytes)
        self._fastest_ns = 0

    def add(self, run: Run) -> None:
        self._waiting.setdefault(run.partition, deque()).append(run)
        self._count(run, 1)

    def clear(self) -> None:
        self._waiting.clear()
        self._memory.clear()
        self._rows = self._bytes = 0

    def memory_of(self, partition: Partition) -> int:
        return self._memory.get(partition, 0)

    def ready_at(self) -> int | None:
        """When the next batch is due, or None with nothing waiting."""
        if not self._waiting:
            return None
        due = self._pace.due_ns if self._pace else 0
        if self._rows >= self._spec.max_rows or self._bytes >= self._spec.max_bytes or not self._spec.max_wait_ms:
            return due
        return max(due, min(runs[0].fetched_ns for runs in self._waiting.values()) + int(self._spec.max_wait_ms * 1e6))

    def take(self) -> list[Run]:
        """Partitions take turns. A batch is never empty, and has one run for each, as each run costs a round trip."""
        rows, room = int(self._max_rows), int(self._max_bytes)
        rows = most = min(rows, self._pace.max_rows) if self._pace else rows
        share = -(-rows // _RUNS)
        batch: dict[Partition, list[Run]] = {}
        while self._waiting and rows:
            partition = next(iter(self._waiting))
            runs = self._waiting[partition]
            fitting = int(runs[0].ends.searchsorted(room, side="right"))
            count = min(fitting, rows, share if len(self._waiting) > 1 else rows) or (0 if batch else 1)
            if not count:
                break
            run = runs.popleft()
            if count < len(run.records):
                run, rest = run.split(count)
                runs.appendleft(rest)
            del self._waiting[partition]
            if runs:
                self._waiting[partition] = runs
            self._count(run, -1)
            batch.setdefault(partition, []).append(run)
            rows, room = rows - len(run.records), room - run.bytes
        if self._pace:
            self._pace.spend(most - rows)
        return [runs[0] if len(runs) == 1 else Run.joined(runs) for runs in batch.values()]

    def newest(self) -> list[Run]:
        """The last request that waits in each of a few partitions. They stay waiting."""
        return [runs[-1].split(len(runs[-1].records) - 1)[1] for runs in islice(self._waiting.values(), _RUNS)]

    def observe(self, rows: int, size: int, result_size: int, took_ns: int, refused: int = 0) -> None:
        """The `refused` requests, such as expired ones, say nothing of what the others cost."""
        if refused == rows:
            self._max_rows = min(max(self._max_rows, min(rows * _GROWTH, _UNMEASURED_ROWS)), self._spec.max_rows)
            return
        size, rows = size * (rows - refused) // rows, rows - refused
        # An op with a large cost for each call would otherwise be driven down to one row a batch.
        self._fastest_ns = min(self._fastest_ns or took_ns, took_ns)
        scale = max(_TARGET_NS, 4 * self._fastest_ns) / max(took_ns, 1)
        scale = min(scale, self._spec.max_bytes / max(result_size, 1))
        if scale < 1:
            self._max_rows, self._max_bytes = max(1.0, rows * scale), size * scale
        else:
            self._max_rows = min(max(self._max_rows, rows * min(scale, _GROWTH)), self._spec.max_rows)
            self._max_bytes = min(max(self._max_bytes, size * scale), self._spec.max_bytes)

    def _count(self, run: Run, sign: int) -> None:
        self._rows += sign * len(run.records)
        self._bytes += sign * run.bytes
        memory = run.bytes + RECORD_OVERHEAD_BYTES * len(run.records)
        self._memory[run.partition] = self.memory_of(run.partition) + sign * memory
