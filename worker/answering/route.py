"""A workload at work: its waiting requests, which variant answers each, and the envelopes of their results."""

import asyncio
import itertools
import math
import time
import uuid
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate, chain
from operator import itemgetter
from typing import Any

import numpy as np
import structlog

from headrace.pipeline.running.executor import Executor
from headrace.producers.kafka.types import Record, Topic
from headrace.producers.kafka.writer import size_of
from headrace.schemas.errors import Failure
from headrace.schemas.requests import Headers, Messages
from headrace.schemas.service.choice import Choice, seed_of
from headrace.schemas.service.service import Service
from headrace.schemas.service.service_file import Start
from headrace.worker.answering.batch import AnsweredBatch, Part
from headrace.worker.answering.variant import Answerer, VariantRunner
from headrace.worker.batching import Backlog, Run, lengths_of
from headrace.worker.poison.isolation import Isolator
from headrace.worker.process.workloads import Workload

log = structlog.get_logger(__name__)

# What an async op brings in for a batch is held to about this many times `batch.max_bytes`.
_FETCHED_BATCHES = 4
# More than any codec adds to a result's key and headers.
_ENVELOPE_BYTES = 32 << 10
_TRACING_HEADERS = frozenset(
    {
        *("traceparent", "tracestate", "baggage", "uber-trace-id", "x-amzn-trace-id", "x-cloud-trace-context"),
        *("b3", "x-b3-traceid", "x-b3-spanid", "x-b3-parentspanid", "x-b3-sampled", "x-b3-flags"),
        *("x-request-id", "request-id", "x-correlation-id", "correlation-id", "correlation_id", "correlationid"),
        "kafka_correlationid",
    }
)
_NAME = itemgetter(0)


class Route:
    def __init__(self, service: Service, workload: Workload, executor: Executor, worker: str) -> None:
        self.workload = workload
        self.endpoint = endpoint = workload.endpoint
        #: How many batches it runs at once.
        self.threads = max(executor.pools[workload.pool(variant)].depth for variant in workload.running)
        self.backlog = Backlog(
            min((one.batch for one in workload.running), key=lambda batch: batch.max_rows), workload.pace
        )
        names = [variant.name for variant in workload.variants]
        #: By the index of the variant that answers. A shadow serves only what its primary does.
        self.runners = {
            names.index(one.shadows or one.name): VariantRunner(service, workload, one, executor, worker)
            for one in workload.running
        }
        #: The same, each in a child process.
        self.isolators = {at: Isolator(one, service, workload, executor, worker) for at, one in self.runners.items()}
        self._codec = next(iter(self.runners.values())).codec
        self._choice = Choice(endpoint.name, workload.variants)
        self._kept_headers = _TRACING_HEADERS.union(map(str.lower, endpoint.spec.keep_headers))
        self._batch_ids = map(f"{uuid.uuid4().hex[:12]}-{{}}".format, itertools.count())
        self._topics: Mapping[str, Topic] = {}
        #: Of the requests' topic: how many of its partitions were there before this process, and its id.
        self._old_partitions: int | None = None
        self._topic_id: object = None
        self._has_served, self._skipped = False, 0

    def connect(self, topics: Mapping[str, Topic]) -> None:
        self._topics = topics
        if self._old_partitions is None:
            self._old_partitions = topics[self.endpoint.topics.requests].partitions

    def note_topic(self, topic_id: object) -> None:
        if topic_id and self._topic_id not in (None, topic_id):
            self._old_partitions = 0
            log.error("the requests' topic was deleted and made anew", topic=self.endpoint.topics.requests)
        self._topic_id = topic_id or self._topic_id

    def start_of(self, partition: int) -> Start:
        """All that a partition holds is new if it was made while the worker ran."""
        is_new = partition >= (self._old_partitions or 0)
        return "earliest" if self.workload.start == "latest" and is_new else self.workload.start

    def doubt_filter(self) -> None:
        """A misspelt filter would look like a quiet topic. It warns once."""
        if self._skipped and not self._has_served:
            self._has_served = True
            log.warning("the filter has skipped every event so far", endpoint=self.endpoint.name, events=self._skipped)

    def disconnect(self) -> None:
        self.backlog.clear()
        for isolator in self.isolators.values():
            isolator.close()

    async def answer(self, runs: Sequence[Run], answerers: Mapping[int, Answerer]) -> AnsweredBatch:
        records = runs[0].records if len(runs) == 1 else list(chain.from_iterable(run.records for run in runs))
        now_ms = -math.inf if self.workload.backfill else time.time() * 1000
        raw = Messages([one.value for one in records], partial(_positions, runs), now_ms, self._aged(records))
        raw.labels, raw.fetched_ns = self._codec.labels(records), min(run.fetched_ns for run in runs)
        if len(self.workload.variants) == 1:
            parts = await answerers[0].run(raw, self._batch_ids)
        else:
            chosen = np.array([index for run in runs for index in self._choose(run)])
            shares = [(one, raw.take(np.flatnonzero(chosen == index))) for index, one in answerers.items()]
            running = (one.run(own, self._batch_ids) for one, own in shares if own.values)
            parts = list(chain.from_iterable(await asyncio.gather(*running)))
        batch = AnsweredBatch(self.workload, parts, len(records), raw.fetched_ns)
        kept = _kept([one.headers for one in records], self._kept_headers)
        batch.keys, batch.headers = self._codec.envelopes(records, lambda: batch.ids, kept)
        sizes = lengths_of(batch.results)
        self._learn(batch, runs, int(sizes.sum()))
        # A result repeats at most its request's key and headers, whose names may take four bytes a character.
        bounds = sizes + 4 * np.concatenate([np.diff(run.ends, prepend=0) for run in runs]) + _ENVELOPE_BYTES
        least = min(self._topics[name].max_message_bytes for name in self.workload.result_topics)
        for place in np.flatnonzero(bounds > least).tolist():
            self._fit(batch, place, records[place])
        return batch

    def _fit(self, batch: AnsweredBatch, place: int, record: Record) -> None:
        """A result that its topic would refuse becomes an error: the fullest one that fits."""
        if not ((name := batch.topic_of(place)) and batch.answered_from(place, 1)):
            return
        limit, key, headers = self._topics[name].max_message_bytes, batch.keys[place], batch.headers[place]
        if size_of(key, result := batch.results[place], headers) <= limit:
            return
        message = f"the result is {len(result or b''):,} bytes plus its key and headers; {name} takes at most {limit:,}"
        batch.failures[place], (part, at) = (failure := Failure("too_large", message)), batch.locate(place)
        raw = Messages([record.value], lambda wanted: [part.ids[at]] * len(wanted), -math.inf)
        raw.labels = self._codec.labels([record])
        runner = next(one for one in self.runners.values() if one.variant.name == part.variant)
        for batch.results[place] in runner.errors(raw, failure):
            if size_of(key, batch.results[place], headers) <= limit:
                return
        batch.keys[place], batch.headers[place] = None, []

    def _learn(self, batch: AnsweredBatch, runs: Sequence[Run], result_bytes: int) -> None:
        """What this batch cost decides the size of the next."""
        count, skipped = len(batch.results), sum(len(part.skipped) for part in batch.parts)
        self._has_served |= skipped < count
        self._skipped += skipped
        ran = sum(_ran(part) for part in batch.parts if not part.waiting)
        made = max(result_bytes, sum(part.fetched_bytes for part in batch.parts) // _FETCHED_BATCHES)
        self.backlog.observe(count, sum(run.bytes for run in runs), made, batch.took_ns, count - ran)

    def _aged(self, records: Sequence[Record]) -> dict[int, Failure]:
        if not (limit := self.endpoint.spec.max_age_ms):
            return {}
        stamps = np.array([record.timestamp for record in records])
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
    return math.ceil((len(part.places) - part.refused) * (1 - hits / max(rows, 1)))


def _positions(runs: Sequence[Run], indices: Sequence[int]) -> list[str]:
    """`indices` rise."""
    ids: list[str] = []
    for run, end in zip(runs, accumulate(len(run.records) for run in runs), strict=True):
        prefix, records = f"{run.partition.topic}:{run.partition.partition}:", run.records
        ids += [f"{prefix}{records[index - end].offset}" for index in indices[len(ids) : bisect_left(indices, end)]]
    return ids


def _kept(headers: list[Headers], names: frozenset[str]) -> list[Headers]:
    """Requests mostly have the same headers in the same order, and then they are sifted a column at a time."""
    if not any(headers):
        return headers
    if len(set(map(len, headers))) == 1:
        columns = list(zip(*headers, strict=True))
        if all(len(set(map(_NAME, column))) == 1 for column in columns):
            if len(own := [column for column in columns if column[0][0].lower() in names]) == len(columns):
                return headers
            return list(map(list, zip(*own, strict=True))) if own else [[]] * len(headers)
    return [[pair for pair in pairs if pair[0].lower() in names] for pairs in headers]
