"""A topic's newest records, back to a time or to a budget, whichever comes first."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from statistics import median_high
from typing import Any

from headrace.producers.kafka.reading import Tail, fetched_bytes

# Decoding and keeping a record costs about as much as reading this many more bytes.
_RECORD_COST_BYTES = 2500
_STAMPS_CONSULTED = 5


@dataclass(frozen=True)
class Period:
    """In Unix milliseconds, by the records' Kafka timestamps."""

    start_ms: int
    end_ms: int
    #: A limit, and not the time asked for, decided the start.
    cut: bool = False

    @property
    def ms(self) -> int:
        return max(self.end_ms - self.start_ms, 1)

    @property
    def seconds(self) -> float:
        return self.ms / 1000

    def cut_at(self, start_ms: int) -> "Period":
        return Period(min(start_ms, self.end_ms), self.end_ms, True) if start_ms > self.start_ms else self


async def read_window(
    tail: Tail,
    take: Callable[[Any], bool],
    span_ms: int,
    end_ms: int | None,
    budget_bytes: int,
    most: int | None = None,
) -> Period:
    """`take` says whether a record is of interest. With no `end_ms`, the newest of those ends the window.

    It is also given some records from before a cut, where not every partition has been read. About `most` records
    use up the budget, however small they are.
    """
    reached: dict[int, int] = {}
    record_cost = max(_RECORD_COST_BYTES, budget_bytes // most if most else 0)

    def unfinished() -> list[int]:
        return [one for one in tail.unread if end_ms is None or reached.get(one, end_ms) >= end_ms - span_ms]

    while (numbers := unfinished()) and budget_bytes > 0:
        runs = await tail.step_back(numbers, budget_bytes)
        for number, run in runs.items():
            if run:
                # One stray record with an old timestamp must not end its partition.
                reached[number] = median_high(record.timestamp for record in run[:_STAMPS_CONSULTED])
        records = sorted((one for run in runs.values() for one in run), key=attrgetter("timestamp"), reverse=True)
        budget_bytes -= fetched_bytes(records) + record_cost * len(records)
        for record in records:
            if end_ms is not None and record.timestamp < end_ms - span_ms:
                break
            if take(record) and end_ms is None:
                end_ms = record.timestamp
    if end_ms is None:
        return Period(0, 0, cut=bool(numbers))
    return Period(end_ms - span_ms, end_ms).cut_at(max((reached.get(one, 0) for one in numbers), default=0))
