"""A duty at work: its waiting requests, and which variant answers each."""

import asyncio
import math
import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate, chain
from typing import Any

import numpy as np
import structlog

from headrace.pipeline.executor import Executor
from headrace.schemas.choice import Choice, seed_of
from headrace.schemas.errors import Failure
from headrace.schemas.service import Service
from headrace.schemas.service_file import Start
from headrace.worker.answering.variant import Part, Server, Share
from headrace.worker.batching import Backlog, Run
from headrace.worker.poison.isolation import Probation
from headrace.worker.process.workloads import Duty

log = structlog.get_logger(__name__)

# What an async op brings in for a batch is held to about this many times `batch.max_bytes`.
_FETCHED_BATCHES = 4


@dataclass
class Answered:
    """A batch that is ready to publish, indexed by request."""

    parts: list[Part]
    results: list[bytes | None]
    failures: dict[int, Failure] = field(default_factory=dict)
    #: The results that go to another topic than the usual, or with None to none.
    diverted: dict[int, str | None] = field(default_factory=dict)
    #: The events that a filter skipped.
    skipped: list[int] = field(default_factory=list)
    #: The requests that wait for a retry, rising, and why.
    held: list[int] = field(default_factory=list)
    waiting: str = ""

    @classmethod
    def of(cls, parts: list[Part], count: int) -> "Answered":
        """A request in no part, as a shadow's primary did not serve it, gets no result."""
        if len(parts) == 1 and len(parts[0].indices) == count:
            batch = cls(parts, parts[0].results)
        else:
            results = np.full(count, b"", object)
            for part in parts:
                results[part.indices] = np.array(part.results, object)
            batch = cls(parts, results.tolist(), diverted=dict.fromkeys(np.flatnonzero(results == b"").tolist()))
        for part in parts:
            batch.failures |= {part.indices[at]: failure for at, failure in part.failures.items()}
            batch.diverted |= {part.indices[at]: topic for at, topic in part.reply_to.items()}
            batch.skipped += (skipped := [part.indices[at] for at in part.unanswered])
            if part.waiting:
                batch.waiting = part.waiting
                empty = (index for index, result in zip(part.indices, part.results, strict=True) if result == b"")
                batch.held += set(empty).difference(skipped)
        batch.diverted |= dict.fromkeys(batch.skipped)
        batch.held.sort()
        return batch

    @property
    def took_ns(self) -> int:
        return sum(part.took_ns for part in self.parts)

    @property
    def has_killer(self) -> bool:
        return any(failure.stops_workers for failure in self.failures.values())

    def answered_from(self, start: int, most: int) -> int:
        """How many requests in a row from `start` have their result."""
        at = bisect_left(self.held, start)
        return min(most, self.held[at] - start) if at < len(self.held) else most

    def locate(self, index: int) -> tuple[Part, int]:
        places = ((part, bisect_left(part.indices, index)) for part in self.parts)
        return next((part, at) for part, at in places if index in part.indices[at : at + 1])

    @cached_property
    def ids(self) -> list[str]:
        ids = np.empty(len(self.results), object)
        for part in self.parts:
            ids[part.indices] = np.array(part.ids, object)
        listed: list[str] = ids.tolist()
        return listed


class Route:
    def __init__(self, service: Service, duty: Duty, executor: Executor, worker: str) -> None:
        self.duty = duty
        self.endpoint = endpoint = duty.endpoint
        self.shadow = duty.shadow
        #: How many batches it runs at once.
        self.threads = max(executor.pools[duty.pool(variant)].depth for variant in duty.running)
        #: How many partitions its topic had when this process first looked.
        self.first_partitions = 0
        self._has_served, self._skipped = False, 0
        batch = min((variant.batch for variant in duty.running), key=lambda batch: batch.max_rows)
        self.backlog = Backlog(batch, duty.pace)
        self._choice = Choice(endpoint.name, duty.variants)
        names = [variant.name for variant in duty.variants]
        #: By the index of the variant that answers. A shadow serves only what its primary does.
        self._servers: dict[int, Server] = {}
        self._probations: dict[int, Probation] = {}
        for variant in duty.running:
            index = names.index(variant.shadows or variant.name)
            self._servers[index] = server = Server(service, duty, variant, executor, worker)
            self._probations[index] = Probation(server, service, duty, variant, executor, worker)
        self.codec = server.codec

    def start_of(self, partition: int) -> Start:
        """All that a partition holds is new if it was added while the worker ran."""
        return "earliest" if self.duty.start == "latest" and partition >= self.first_partitions else self.duty.start

    def errors(self, batch: Answered, index: int, record: Any, failure: Failure) -> Iterator[bytes]:
        """Fail a request that was answered. Generates results for it, each shorter than the last."""
        batch.failures[index], (part, at) = failure, batch.locate(index)
        labels = self.codec.labels([record])
        share = Share([0], [record.value], lambda wanted: [part.ids[at]] * len(wanted), 0, labels=labels)
        return next(one for one in self._servers.values() if one.variant.name == part.variant).errors(share, failure)

    def doubt_filter(self) -> None:
        """A misspelt filter would look like a quiet topic. It warns once."""
        if self._skipped and not self._has_served:
            self._has_served = True
            log.warning("the filter has skipped every event so far", endpoint=self.endpoint.name, events=self._skipped)

    def close(self) -> None:
        for probation in self._probations.values():
            probation.close()

    async def answer(self, batch_ids: Iterator[str], runs: list[Run], in_child: bool = False) -> Answered:
        values, fetched_ns = [one.value for run in runs for one in run.records], min(run.fetched_ns for run in runs)
        whole = Share(range(len(values)), values, partial(_positions, runs), fetched_ns, self._aged(runs))
        whole.labels = self.codec.labels(chain.from_iterable(run.records for run in runs))
        if len(self.duty.variants) == 1:
            parts = await self._answer(0, whole, batch_ids, in_child)
        else:
            chosen = np.array([index for run in runs for index in self._choose(run)])
            shares = [(index, whole.take(np.flatnonzero(chosen == index))) for index in self._servers]
            answers = (self._answer(index, share, batch_ids, in_child) for index, share in shares if share.values)
            parts = list(chain.from_iterable(await asyncio.gather(*answers)))
        batch = Answered.of(parts, len(values))
        self._has_served |= len(batch.skipped) < len(values)
        self._skipped += len(batch.skipped)
        ran = sum(_ran(part) for part in parts if not part.waiting)
        fetched = sum(part.fetched_bytes for part in parts)
        made = sum(map(len, filter(None, batch.results)))
        sizes = sum(run.bytes for run in runs), max(made, fetched // _FETCHED_BATCHES)
        self.backlog.observe(len(values), *sizes, batch.took_ns, len(values) - ran)
        return batch

    async def _answer(self, index: int, share: Share, batch_ids: Iterator[str], in_child: bool) -> list[Part]:
        if in_child:
            return await self._probations[index].answer(share, batch_ids)
        parts = await self._servers[index].answer(share, batch_ids)
        self._probations[index].note_passes(share, parts)
        return parts

    def _aged(self, runs: list[Run]) -> dict[int, Failure]:
        if not (limit := self.endpoint.spec.max_age_ms):
            return {}
        stamps = np.array([record.timestamp for run in runs for record in run.records])
        # A record may have no timestamp, which Kafka writes as -1.
        aged = np.flatnonzero((stamps >= 0) & (stamps < time.time() * 1000 - limit))
        return dict.fromkeys(aged.tolist(), Failure("expired", f"the request is older than max_age_ms, {limit:,}"))

    def _choose(self, run: Run) -> list[Any]:
        """With no key, a request draws from its position, so a second delivery and a shadow choose alike."""
        choice, base = self._choice, run.partition.partition << 20
        seeds = [(base + one.offset) & 0xFFFFFFFF if one.key is None else seed_of(one.key) for one in run.records]
        chosen: list[Any] = choice.choose_untagged(seeds)
        for at, record in enumerate(run.records) if choice.tags else ():
            headers = (pair for pair in record.headers if pair[0] in choice.tags)
            if tags := {name: value.decode(errors="replace") for name, value in headers if value is not None}:
                chosen[at] = choice.choose(seeds[at], tags)
        return chosen


def _ran(part: Part) -> int:
    """About how many of its requests took the executor's time. Those that the cache answered did not."""
    rows, hits = sum(one.rows for one in part.timings), sum(one.cache_hits for one in part.timings)
    return math.ceil((len(part.indices) - part.refused) * (1 - hits / max(rows, 1)))


def _positions(runs: list[Run], indices: Sequence[int]) -> list[str]:
    """`indices` rise."""
    ids: list[str] = []
    for run, end in zip(runs, accumulate(len(run.records) for run in runs), strict=True):
        prefix, records = f"{run.partition.topic}:{run.partition.partition}:", run.records
        ids += [f"{prefix}{records[index - end].offset}" for index in indices[len(ids) : bisect_left(indices, end)]]
    return ids
