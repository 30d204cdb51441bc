"""An answered batch: all that the publisher needs, and all that metrics and spans are told."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from headrace.schemas.errors import Failure
from headrace.schemas.requests import Headers
from headrace.schemas.timings import Timings
from headrace.worker.process.workloads import Workload


@dataclass
class Part:
    """The requests of a batch that ran together. Only `places` counts within the whole batch."""

    variant: str
    places: Sequence[int]
    ids: list[str]
    failures: dict[int, Failure]
    reply_to: dict[int, str]
    #: The events that a filter skipped.
    skipped: list[int]
    #: How many did not run.
    refused: int
    #: None for a tombstone. A request that is skipped or held has none, whatever stands in its place.
    results: list[bytes | None] = field(default_factory=list)
    #: One record, or one for each slice of a request that was cut.
    timings: list[Timings] = field(default_factory=list)
    took_ns: int = 0
    fetched_bytes: int = 0
    #: The requests that wait for a retry, and why.
    held: list[int] = field(default_factory=list)
    waiting: str = ""
    #: The wait would end if some request passed.
    needs_control_row: bool = False

    @property
    def first_pass(self) -> int | None:
        """The place in the batch of a request that ran and succeeded."""
        passed = (place for at, place in enumerate(self.places) if self.results[at] and at not in self.failures)
        return None if self.waiting else next(passed, None)


class AnsweredBatch:
    """Indexed by each request's place in it."""

    #: Of the results.
    keys: list[bytes | None]
    headers: list[Headers]

    def __init__(self, workload: Workload, parts: list[Part], count: int, fetched_ns: int) -> None:
        """A request in no part, as a shadow's primary did not serve it, gets no result."""
        self.workload, self.parts = workload, parts
        #: When its oldest request was fetched.
        self.fetched_ns = fetched_ns
        #: The results that go to another topic than the usual, or with None to none.
        self.diverted: dict[int, str | None] = {}
        if len(parts) == 1 and len(parts[0].places) == count:
            self.results = parts[0].results
        else:
            results, unserved = np.full(count, None, object), np.ones(count, bool)
            for part in parts:
                results[part.places], unserved[part.places] = np.array(part.results, object), False
            self.results, self.diverted = results.tolist(), dict.fromkeys(np.flatnonzero(unserved).tolist())
        self.failures = {part.places[at]: failure for part in parts for at, failure in part.failures.items()}
        self.diverted |= {part.places[at]: topic for part in parts for at, topic in part.reply_to.items()}
        self.diverted |= dict.fromkeys(part.places[at] for part in parts for at in part.skipped)
        self._held = sorted(part.places[at] for part in parts for at in part.held)
        #: Why some of its requests wait for a retry, if they do.
        self.waiting = next((part.waiting for part in reversed(parts) if part.waiting), "")

    @property
    def took_ns(self) -> int:
        return sum(part.took_ns for part in self.parts)

    @property
    def has_killer(self) -> bool:
        return any(failure.stops_workers for failure in self.failures.values())

    def topic_of(self, place: int) -> str | None:
        return self.diverted.get(place, self.workload.results_topic)

    def answered_from(self, start: int, most: int) -> int:
        """How many requests in a row from `start` are not held."""
        at = bisect_left(self._held, start)
        return min(most, self._held[at] - start) if at < len(self._held) else most

    def locate(self, place: int) -> tuple[Part, int]:
        found = ((part, bisect_left(part.places, place)) for part in self.parts)
        return next((part, at) for part, at in found if place in part.places[at : at + 1])

    @cached_property
    def ids(self) -> list[str]:
        ids = np.full(len(self.results), "", object)
        for part in self.parts:
            ids[part.places] = np.array(part.ids, object)
        listed: list[str] = ids.tolist()
        return listed
