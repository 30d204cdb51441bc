"""A duty at work: its waiting requests, and their way from records to results."""

import asyncio
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from headrace.pipeline.executor import Executor
from headrace.pipeline.lane import Outcome
from headrace.schemas.choice import Choice, Variant, seed_of
from headrace.schemas.columns import Indices, take
from headrace.schemas.errors import Failure
from headrace.schemas.requests import Oversized, RequestDecoder, Requests
from headrace.schemas.results import Answers, ResultEncoder
from headrace.schemas.service import Service
from headrace.schemas.timings import Timings, stage_timings
from headrace.worker.batching import Backlog, Run
from headrace.worker.duties import Duty


@dataclass
class Share:
    """Some of a batch's requests, not yet decoded."""

    #: Their places in the batch, rising.
    indices: Sequence[int]
    values: list[bytes | None]
    default_ids: Callable[[], list[str]]
    fetched_ns: int

    def take(self, places: Indices) -> "Share":
        def default_ids() -> list[str]:
            return list(take(self.default_ids(), places))

        return Share(take(self.indices, places), take(self.values, places), default_ids, self.fetched_ns)


@dataclass
class Part:
    """The requests of a batch that one variant ran together."""

    indices: Sequence[int]
    requests: Requests
    results: list[bytes]
    timings: Timings
    encoder: ResultEncoder
    took_ns: int
    refused: int


@dataclass
class Answered:
    """A batch that is ready to publish, indexed by request."""

    parts: list[Part]
    results: list[bytes]
    failures: dict[int, Failure] = field(default_factory=dict)
    #: The results that go to another topic than the usual, or with None to none.
    diverted: dict[int, str | None] = field(default_factory=dict)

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
            batch.failures |= {part.indices[at]: failure for at, failure in part.requests.failures.items()}
            batch.diverted |= {part.indices[at]: topic for at, topic in part.requests.reply_to.items()}
        return batch

    def locate(self, index: int) -> tuple[Part, int]:
        places = ((part, bisect_left(part.indices, index)) for part in self.parts)
        return next((part, at) for part, at in places if index in part.indices[at : at + 1])

    def fail(self, index: int, failure: Failure) -> bytes:
        """Replace a request's result with an error."""
        self.failures[index] = failure
        part, at = self.locate(index)
        return part.encoder.error(part.requests, at, failure)


class Server:
    """Decodes, runs and encodes for one variant."""

    def __init__(self, service: Service, duty: Duty, variant: Variant, executor: Executor, worker: str) -> None:
        workflow, reply_topics = service.workflow(variant.workflow), duty.endpoint.reply_topics
        self._decoder = RequestDecoder(workflow, variant.shadows or variant.name, None if duty.shadow else reply_topics)
        self._encoder = ResultEncoder(workflow.outputs, variant.name, executor.plans[variant.workflow].models)
        self._executor = executor
        self._pool = duty.pool(variant)
        self._origin = (service.name, duty.endpoint.name, variant.name, variant.workflow, worker)

    async def answer(self, share: Share, batch_ids: Iterator[str]) -> list[Part]:
        admitted = time.time_ns()
        try:
            requests = self._decoder.decode(share.values, share.default_ids, admitted / 1e6)
        except Oversized:
            halves = np.array_split(np.arange(len(share.values)), 2)
            return [part for half in halves for part in await self.answer(share.take(half), batch_ids)]
        refused = len(requests.failures)
        rows, outcome = len(requests.owners), Outcome(np.arange(0))
        if rows:
            outcome = await asyncio.wrap_future(self._executor.submit(self._pool, requests.columns, rows))
        requests.columns, ops = {}, outcome.ops
        timings = Timings(
            next(batch_ids), *self._origin, requests.ids, rows, admitted - share.fetched_ns, stage_timings(ops), ops
        )
        results = self._encoder.encode(requests, Answers(outcome.columns, outcome.rows, outcome.failures, timings))
        return [Part(share.indices, requests, results, timings, self._encoder, outcome.took_ns, refused)]


class Route:
    def __init__(self, service: Service, duty: Duty, executor: Executor, worker: str) -> None:
        self.duty = duty
        self.endpoint = endpoint = duty.endpoint
        self.shadow = duty.shadow
        self.results_topic = endpoint.results_of(duty.shadow) if duty.shadow else endpoint.topics.results
        others = () if duty.shadow else (endpoint.topics.dead_letters, *endpoint.reply_topics)
        self.written_topics = [self.results_topic, endpoint.topics.timings, *others]
        self.backlog = Backlog(min((variant.batch for variant in duty.running), key=lambda batch: batch.max_rows))
        self._choice = Choice(endpoint.name, duty.variants)
        names = [variant.name for variant in duty.variants]
        #: By the index of the variant that answers. A shadow serves only what its primary does.
        self._servers = {
            names.index(variant.shadows or variant.name): Server(service, duty, variant, executor, worker)
            for variant in duty.running
        }

    async def answer(self, batch_ids: Iterator[str], runs: list[Run]) -> Answered:
        values = [record.value for run in runs for record in run.records]
        whole = Share(range(len(values)), values, lambda: _positions(runs), min(run.fetched_ns for run in runs))
        if len(self.duty.variants) == 1:
            parts = await self._servers[0].answer(whole, batch_ids)
        else:
            chosen = np.array([index for run in runs for index in self._choose(run)])
            shares = [(server, whole.take(np.flatnonzero(chosen == index))) for index, server in self._servers.items()]
            answers = (server.answer(share, batch_ids) for server, share in shares if share.values)
            parts = list(chain.from_iterable(await asyncio.gather(*answers)))
        batch = Answered.of(parts, len(values))
        took_ns, ran = sum(part.took_ns for part in parts), sum(len(part.indices) - part.refused for part in parts)
        sizes = sum(run.bytes for run in runs), sum(map(len, batch.results))
        self.backlog.observe(len(values), *sizes, took_ns, len(values) - ran)
        return batch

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


def _positions(runs: list[Run]) -> list[str]:
    prefixes = [f"{run.partition.topic}:{run.partition.partition}:" for run in runs]
    return [f"{prefix}{record.offset}" for prefix, run in zip(prefixes, runs, strict=True) for record in run.records]
