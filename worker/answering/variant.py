"""One variant's way from requests' bytes to results' bytes: decode, run and encode."""

import asyncio
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Protocol

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from headrace.pipeline.planning.plan import Plan
from headrace.pipeline.running.control_rows import ControlRows, NoControlRow
from headrace.pipeline.running.executor import Executor
from headrace.pipeline.running.outcome import Callers, Outcome, rejoin
from headrace.pipeline.versions.snapshot import Snapshot
from headrace.schemas.chunks import decode_in_chunks
from headrace.schemas.codecs.by_name import CODECS
from headrace.schemas.codecs.native.request_decoder import Split
from headrace.schemas.codecs.native.results import Answers
from headrace.schemas.columns import between, take
from headrace.schemas.errors import Failure, RetryLater
from headrace.schemas.requests import Messages, Requests
from headrace.schemas.service.choice import Variant
from headrace.schemas.service.service import Service
from headrace.schemas.timings import Timings, stage_timings
from headrace.worker.answering.batch import Part
from headrace.worker.answering.flows import Flow, Flows
from headrace.worker.answering.registry import Registry
from headrace.worker.process.workloads import Workload

# A killer may be the only request there is, so a few are blamed although nothing has been seen to pass.
_ALLOWANCE = 3


class Answerer(Protocol):
    async def run(self, raw: Messages, batch_ids: Iterator[str]) -> list[Part]: ...


class VariantRunner:
    def __init__(self, service: Service, workload: Workload, variant: Variant, executor: Executor, worker: str) -> None:
        self.variant = variant
        self.codec = CODECS[workload.endpoint.codec](service, workload.endpoint, variant)
        #: Requests that have passed, against which one that kills a process is judged.
        self.control_rows: ControlRows[Messages] = ControlRows(f'the process of variant "{variant.name}"', _ALLOWANCE)
        self._registry = self.codec.schemas and Registry(service, self.codec.schemas)
        self._flows = Flows(workload, variant, executor, self.codec)
        self._executor = executor
        self._pool = workload.pool(variant)
        self._origin = (service.name, workload.endpoint.name, variant.name)
        self._worker = worker

    async def run(self, raw: Messages, batch_ids: Iterator[str]) -> list[Part]:
        try:
            if self._registry:
                await self._registry.learn(raw.values)
        except RetryLater as error:
            return [self.hold(raw, error)]
        if not (self.variant.takes_workflows or raw.labels):
            return self.note_passes(raw, await self._decode(self._flows.usual, raw, batch_ids))
        began = time.monotonic_ns()
        groups, refused = self._flows.by_label(raw.labels) if raw.labels else await self._flows.sort(raw.values)
        compiling_ns = time.monotonic_ns() - began
        parts = await self._each(groups.items(), replace(raw, refused={**refused, **raw.refused}), batch_ids)
        parts[0].took_ns += compiling_ns
        return self.note_passes(raw, parts)

    def note_passes(self, raw: Messages, parts: list[Part]) -> list[Part]:
        if (place := next((one for part in parts if (one := part.first_pass) is not None), None)) is not None:
            self.control_rows.passed(lambda: raw.alone(raw.places.index(place)))
        return parts

    def hold(self, raw: Messages, reason: RetryLater) -> Part:
        """Without decoding any inputs, answer the requests that have expired, and have the others wait."""
        return self._held(raw, self._flows.usual.decoder.identify(_as_of_now(raw)), reason)

    def errors(self, raw: Messages, failure: Failure) -> Iterator[bytes]:
        """Results for a lone request that has failed after all: its usual one, and one that repeats nothing of it."""
        requests = self._flows.usual.decoder.identify(raw)
        yield self.codec.error(requests, 0, failure)
        yield self.codec.error(replace(requests, echoes=[]), 0, failure)

    async def _each(self, groups: Iterable[tuple[Flow, ArrayLike]], raw: Messages, ids: Iterator[str]) -> list[Part]:
        """One after another, so that only one group's columns are in memory."""
        return [part for flow, own in groups for part in await self._decode(flow, raw.take(np.array(own)), ids)]

    async def _decode(self, flow: Flow, raw: Messages, batch_ids: Iterator[str]) -> list[Part]:
        queue_ns = time.time_ns() - raw.fetched_ns
        try:
            requests = decode_in_chunks(flow.decoder.decode, _as_of_now(raw))
            return [await self._execute(flow, raw, requests, batch_ids, queue_ns)]
        except Split as split:
            groups = [(flow, places) for places in split.groups]
        return await self._each(groups, raw, batch_ids)

    async def _execute(self, flow: Flow, raw: Messages, requests: Requests, ids: Iterator[str], queue_ns: int) -> Part:
        part = self._part(raw, requests)
        plan = flow.plan if requests.outputs is None else self._flows.pruned(flow.plan, requests.outputs)
        rows, size = len(requests.owners), self.variant.batch.max_rows
        slices = [range(start, min(start + size, rows)) for start in range(0, rows, size)]
        try:
            with self._executor.snapshot() as snapshot:
                encoder = self._flows.encoder(plan, snapshot)
                running = [self._submit(plan, snapshot, requests, one) for one in slices]
            outcomes = await asyncio.gather(*running)
        except RetryLater as error:
            return self._held(raw, requests, error)
        requests.columns, whole = {}, rejoin(outcomes, slices)
        if whole.forms and len(groups := whole.alike(requests.owners, len(requests.ids))) > 1:
            raise Split(groups)
        served = take(part.ids, np.delete(np.arange(len(part.ids)), part.skipped)) if part.skipped else part.ids
        for span, outcome in zip(slices or [range(0)], outcomes or [whole], strict=True):
            origin, stages = (*self._origin, flow.name, self._worker), stage_timings(outcome.ops)
            part.timings.append(
                Timings(next(ids), *origin, served, len(span), queue_ns, stages, outcome.ops, outcome.cache_hits)
            )
        timings = msgspec.structs.replace(
            part.timings[-1], rows=rows, stages=stage_timings(whole.ops), ops=whole.ops, cache_hits=whole.cache_hits
        )
        part.took_ns, part.fetched_bytes = whole.took_ns, whole.fetched_bytes
        part.results = encoder.encode(
            requests, Answers(whole.columns, whole.rows, whole.failures, timings, whole.summaries, whole.defaults)
        )
        part.timings = part.timings if served else []
        return part

    def _submit(self, plan: Plan, snapshot: Snapshot, requests: Requests, span: range) -> asyncio.Future[Outcome]:
        """Only a lone request is ever cut. Its summaries are those of its first slice."""
        columns = {name: between(column, span) for name, column in requests.columns.items()}
        traced = [at for at, request in requests.shaped.items() if request.trace and not span.start]
        spans = [range(*requests.owners.searchsorted([at, at + 1])) for at in traced if at not in requests.failures]
        callers = Callers(spans, (len(requests.ids) - requests.rowless) / len(requests.owners))
        return asyncio.wrap_future(self._executor.submit(self._pool, columns, len(span), plan, snapshot, callers))

    def _part(self, raw: Messages, requests: Requests) -> Part:
        known = (requests.ids, requests.failures, requests.reply_to, requests.skipped)
        return Part(self.variant.name, raw.places, *known, requests.rowless)

    def _held(self, raw: Messages, requests: Requests, reason: RetryLater) -> Part:
        part, every = self._part(raw, requests), range(len(requests.ids))
        part.results = [None] * len(every)
        for at, failure in part.failures.items():
            part.results[at] = self.codec.error(requests, at, failure)
        part.held = sorted(set(every).difference(part.failures, part.skipped, requests.tombstones))
        part.waiting, part.needs_control_row = str(reason), isinstance(reason, NoControlRow)
        return part


def _as_of_now(raw: Messages) -> Messages:
    """Requests may expire while others of their batch run."""
    return replace(raw, now_ms=time.time() * 1000) if math.isfinite(raw.now_ms) else raw
