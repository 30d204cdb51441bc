"""One variant's way from requests' bytes to results' bytes."""

import asyncio
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from headrace.pipeline.edition import Edition
from headrace.pipeline.executor import Executor
from headrace.pipeline.outcome import Callers, Outcome, rejoin
from headrace.pipeline.plan import Plan
from headrace.pipeline.witnesses import NoWitness
from headrace.schemas.choice import Variant
from headrace.schemas.codecs import CODECS
from headrace.schemas.columns import Indices, between, take
from headrace.schemas.errors import Failure, RetryLater
from headrace.schemas.request_decoder import Split
from headrace.schemas.requests import DefaultIds, Label, Messages, Requests
from headrace.schemas.results import Answers
from headrace.schemas.service import Service
from headrace.schemas.stretches import decode_in_stretches
from headrace.schemas.timings import Timings, stage_timings
from headrace.worker.answering.flows import Flow, Flows
from headrace.worker.answering.registry import Registry
from headrace.worker.process.workloads import Duty


@dataclass
class Share:
    """Some of a batch's requests, not yet decoded."""

    #: Their places in the batch, rising.
    indices: Sequence[int]
    values: list[bytes | None]
    default_ids: DefaultIds
    fetched_ns: int
    #: By place in the batch, the requests that are to fail without running.
    refused: dict[int, Failure] = field(default_factory=dict)
    #: It is run only to see that it can be, so its deadline does not matter.
    is_witness: bool = False
    labels: list[Label] = field(default_factory=list)

    def take(self, places: Indices) -> "Share":
        def default_ids(wanted: Sequence[int]) -> list[str]:
            return self.default_ids(places[wanted].tolist())

        own = {"indices": take(self.indices, places), "values": take(self.values, places)}
        return replace(self, **own, default_ids=default_ids, labels=self.labels and take(self.labels, places))

    def alone(self, index: int) -> "Share":
        """The request at this place in the batch, holding on to nothing else of that."""
        at = self.indices.index(index)
        return Share([0], [self.values[at]], lambda wanted: [""] * len(wanted), 0, labels=self.labels[at : at + 1])

    def messages(self, now_ms: float) -> Messages:
        places = enumerate(self.indices) if self.refused else ()
        refused = {at: self.refused[index] for at, index in places if index in self.refused}
        return Messages(self.values, self.default_ids, now_ms, refused, self.labels)


@dataclass
class Part:
    """The requests of a batch that one variant ran together. Only `indices` counts within the whole batch."""

    variant: str
    indices: Sequence[int]
    ids: list[str]
    failures: dict[int, Failure]
    reply_to: dict[int, str]
    #: The events that a filter skipped.
    unanswered: list[int]
    #: Empty for those and for a request that waits for a retry, and None for a tombstone.
    results: list[bytes | None]
    #: How many did not run.
    refused: int
    #: One record, or one for each slice of a request that was cut.
    timings: list[Timings] = field(default_factory=list)
    took_ns: int = 0
    fetched_bytes: int = 0
    #: Why the others could not run, if so.
    waiting: str = ""
    #: The wait would end if some request passed.
    needs_witness: bool = False

    @property
    def skipped(self) -> int:
        return len(self.unanswered)

    @property
    def first_pass(self) -> int | None:
        """The place in the batch of a request that ran and succeeded."""
        passed = (index for at, index in enumerate(self.indices) if self.results[at] and at not in self.failures)
        return None if self.waiting else next(passed, None)


class Server:
    def __init__(self, service: Service, duty: Duty, variant: Variant, executor: Executor, worker: str) -> None:
        self.codec = CODECS[duty.endpoint.codec](service, duty.endpoint, variant)
        self._registry = self.codec.schemas and Registry(service, self.codec.schemas)
        self._flows = Flows(duty, variant, executor, self.codec)
        self.variant = variant
        self._executor = executor
        self._pool = duty.pool(variant)
        self._keeps_deadlines = not duty.backfill
        self._origin = (service.name, duty.endpoint.name, variant.name)
        self._worker = worker

    async def answer(self, share: Share, batch_ids: Iterator[str]) -> list[Part]:
        try:
            if self._registry:
                await self._registry.learn(share.values)
        except RetryLater as error:
            return [self.hold(share, error)]
        if not (self.variant.takes_workflows or share.labels):
            return await self._answer(self._flows.usual, share, batch_ids)
        began = time.monotonic_ns()
        groups, refused = self._flows.by_label(share.labels) if share.labels else await self._flows.sort(share.values)
        compiling_ns = time.monotonic_ns() - began
        share = replace(share, refused={share.indices[at]: failure for at, failure in refused.items()} | share.refused)
        parts = await self._each(groups.items(), share, batch_ids)
        parts[0].took_ns += compiling_ns
        return parts

    def hold(self, share: Share, reason: RetryLater) -> Part:
        """Without decoding any inputs, answer the requests that have expired, and have the others wait."""
        requests = self._flows.usual.decoder.identify(self._messages(share))
        return self._held(self._part(share, requests), requests, reason)

    def errors(self, share: Share, failure: Failure) -> Iterator[bytes]:
        """Results for a lone request that has failed after all: its usual one, and one that repeats nothing of it."""
        requests = self._flows.usual.decoder.identify(self._messages(share))
        yield self.codec.error(requests, 0, failure)
        yield self.codec.error(replace(requests, echoes=[]), 0, failure)

    def _messages(self, share: Share) -> Messages:
        return share.messages(time.time() * 1000 if self._keeps_deadlines and not share.is_witness else -math.inf)

    async def _each(self, groups: Iterable[tuple[Flow, ArrayLike]], share: Share, ids: Iterator[str]) -> list[Part]:
        """One after another, so that only one group's columns are in memory."""
        return [part for flow, places in groups for part in await self._answer(flow, share.take(np.array(places)), ids)]

    async def _answer(self, flow: Flow, share: Share, batch_ids: Iterator[str]) -> list[Part]:
        admitted = time.time_ns()
        try:
            requests = decode_in_stretches(flow.decoder.decode, self._messages(share))
            return [await self._run(flow, share, requests, batch_ids, admitted - share.fetched_ns)]
        except Split as split:
            groups = [(flow, places) for places in split.groups]
        return await self._each(groups, share, batch_ids)

    async def _run(self, flow: Flow, share: Share, requests: Requests, batch_ids: Iterator[str], queue_ns: int) -> Part:
        part = self._part(share, requests)
        plan = flow.plan if requests.outputs is None else self._flows.pruned(flow.plan, requests.outputs)
        rows, size = len(requests.owners), self.variant.batch.max_rows
        slices = [range(start, min(start + size, rows)) for start in range(0, rows, size)]
        try:
            with self._executor.edition() as edition:
                encoder = self._flows.encoder(plan, edition)
                running = [self._submit(plan, edition, requests, one) for one in slices]
            outcomes = await asyncio.gather(*running)
        except RetryLater as error:
            return self._held(part, requests, error)
        requests.columns, whole = {}, rejoin(outcomes, slices)
        if whole.forms and len(groups := whole.alike(requests.owners, len(requests.ids))) > 1:
            raise Split(groups)
        ids = take(requests.ids, np.delete(np.arange(len(part.ids)), part.unanswered)) if part.skipped else requests.ids
        for span, outcome in zip(slices or [range(0)], outcomes or [whole], strict=True):
            origin, stages = (*self._origin, flow.name, self._worker), stage_timings(outcome.ops)
            part.timings.append(
                Timings(next(batch_ids), *origin, ids, len(span), queue_ns, stages, outcome.ops, outcome.cache_hits)
            )
        timings = msgspec.structs.replace(
            part.timings[-1], rows=rows, stages=stage_timings(whole.ops), ops=whole.ops, cache_hits=whole.cache_hits
        )
        part.took_ns, part.fetched_bytes = whole.took_ns, whole.fetched_bytes
        part.results = encoder.encode(
            requests, Answers(whole.columns, whole.rows, whole.failures, timings, whole.summaries, whole.defaults)
        )
        part.timings = part.timings if ids else []
        return part

    def _submit(self, plan: Plan, edition: Edition, requests: Requests, span: range) -> asyncio.Future[Outcome]:
        """Only a lone request is ever cut. Its summaries are those of its first slice."""
        columns = {name: between(column, span) for name, column in requests.columns.items()}
        traced = [at for at, request in requests.shaped.items() if request.trace and not span.start]
        spans = [range(*requests.owners.searchsorted([at, at + 1])) for at in traced if at not in requests.failures]
        callers = Callers(spans, (len(requests.ids) - requests.rowless) / len(requests.owners))
        return asyncio.wrap_future(self._executor.submit(self._pool, columns, len(span), plan, edition, callers))

    def _part(self, share: Share, requests: Requests) -> Part:
        known = (requests.ids, requests.failures, requests.reply_to, requests.skipped)
        return Part(self.variant.name, share.indices, *known, [], requests.rowless)

    def _held(self, part: Part, requests: Requests, reason: RetryLater) -> Part:
        part.results = [b""] * len(part.ids)
        for at, failure in part.failures.items():
            part.results[at] = self.codec.error(requests, at, failure)
        for at in requests.tombstones:
            part.results[at] = None
        part.waiting, part.needs_witness = str(reason), isinstance(reason, NoWitness)
        return part
