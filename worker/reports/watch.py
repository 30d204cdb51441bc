"""One endpoint as Kafka shows it: its recent batches, its failures and its lag."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from headrace.producers.kafka.cluster import Cluster
from headrace.producers.kafka.reading import Tail, open_tail
from headrace.schemas.service.endpoints import Endpoint
from headrace.schemas.service.service import Service
from headrace.worker.process.workloads import select_workloads
from headrace.worker.publishing.dead_letters import DeadLetter
from headrace.worker.reports.batches import Batches, TimedBatch
from headrace.worker.reports.lag import Lag, open_lag
from headrace.worker.reports.window import Period, read_window

_LETTER_BUDGET_BYTES = 64 << 20


@dataclass(frozen=True)
class View:
    span_ms: int
    #: For each look at the timings.
    budget_bytes: int
    until_ms: int | None = None
    most_batches: int | None = None
    #: Otherwise the window ends at the newest batch.
    ends_now: bool = False


@dataclass
class Sighting:
    endpoint: Endpoint
    window: Period
    #: For the service's own group by partition, and then for each variant on its partitions.
    lag: Mapping[int, int]
    variant_lags: Mapping[str, Mapping[int, int]]
    batches: list[TimedBatch] = field(default_factory=list)
    skipped: Mapping[str, int] = field(default_factory=dict)
    #: Dead letters by variant and code, and whether there were more than could be read.
    failures: Mapping[str, Counter[str]] = field(default_factory=dict)
    more_failures: bool = False
    #: Later records were left out.
    until_ms: int | None = None


class Watch:
    """Each look reads only what has been written since the last."""

    def __init__(
        self, endpoint: Endpoint, scope: View, batches: Batches, lags: Mapping[str | None, Lag], tails: list[Tail]
    ) -> None:
        self._endpoint = endpoint
        self._scope = scope
        self._batches = batches
        self._lags = lags
        self._tails = tails
        self._letters: dict[str, tuple[int, str, str]] = {}
        self._batches_cut_ms = self._letters_cut_ms = 0

    async def look(self) -> Sighting:
        endpoint = self._endpoint
        lags = dict(zip(self._lags, await asyncio.gather(*(lag.read() for lag in self._lags.values())), strict=True))
        own = {}
        for variant in (*endpoint.variants, *endpoint.shadows):
            group = lags[variant.name if variant.shadows else None]
            numbers = endpoint.partitions_of(endpoint.variant(variant.shadows or variant.name), len(lags[None]))
            own[variant.name] = {number: group[number] for number in numbers if number in group}
        seen = Sighting(endpoint, Period(0, 0), lags[None], own, until_ms=self._scope.until_ms)
        if self._tails:
            await asyncio.gather(*(tail.go_to_end(self._scope.until_ms) for tail in self._tails))
            await self._read_batches(seen)
        if seen.batches:
            await self._read_failures(seen)
        return seen

    async def _read_batches(self, seen: Sighting) -> None:
        scope = self._scope
        now_ms = time.time_ns() // 1_000_000 if scope.ends_now else None

        def take(record: Any) -> bool:
            return self._is_in_time(record) and self._batches.take(record)

        window = await read_window(self._tails[0], take, scope.span_ms, now_ms, scope.budget_bytes, scope.most_batches)
        window = window.cut_at(self._batches_cut_ms)
        seen.batches, seen.skipped = self._batches.since(window.start_ms, scope.most_batches), self._batches.skipped
        if len(self._batches) == scope.most_batches:
            window = window.cut_at(seen.batches[0].written_ms)
        if window.cut:
            self._batches_cut_ms = window.start_ms
        elif seen.batches and now_ms is None:
            # Rates are over the time that the traffic lasted.
            began_ms = min(min(one.written_ms, (one.start_ns - one.queue_ns) // 1_000_000) for one in seen.batches)
            window = replace(window, start_ms=max(window.start_ms, began_ms))
        seen.window = window

    async def _read_failures(self, seen: Sighting) -> None:
        start_ms, end_ms = seen.window.start_ms, seen.window.end_ms
        read = await read_window(self._tails[1], self._take_letter, end_ms - start_ms, end_ms, _LETTER_BUDGET_BYTES)
        if read.cut:
            self._letters_cut_ms = read.start_ms
        self._letters = {origin: facts for origin, facts in self._letters.items() if facts[0] >= start_ms}
        failures: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for _, variant, code in self._letters.values():
            failures[variant][code] += 1
        seen.failures, seen.more_failures = dict(failures), self._letters_cut_ms > start_ms

    def _take_letter(self, record: Any) -> bool:
        letter = DeadLetter.read(record)
        if not (letter and letter.facts["topic"] == self._endpoint.topics.requests and self._is_in_time(record)):
            return False
        self._letters[letter.origin] = (record.timestamp, letter.facts["variant"], letter.facts["code"])
        return True

    def _is_in_time(self, record: Any) -> bool:
        """The embedded broker can't find an offset by its time, so there the later records are read too."""
        return self._scope.until_ms is None or record.timestamp <= self._scope.until_ms


def choose_endpoints(service: Service, name: str | None) -> list[Endpoint]:
    if not service.endpoints:
        raise service.source.error((), "the service has no endpoints")
    return [service.endpoint(name)] if name else list(service.endpoints.values())


@asynccontextmanager
async def open_watch(
    service: Service, cluster: Cluster, endpoint: Endpoint, scope: View, batches: Batches
) -> AsyncIterator[Watch]:
    names = endpoint.topics
    read = [names.timings, names.dead_letters] if names.timings else []
    topics = await cluster.require([names.requests, *read])
    groups = {
        workload.shadow.name if workload.shadow else None: (
            workload.group(service),
            None if workload.shadow else workload.start,
        )
        for workload in select_workloads(service, endpoint_name=endpoint.name)
    }
    async with AsyncExitStack() as stack:
        lags = {
            shadow: await stack.enter_async_context(open_lag(service, topics[names.requests], *group))
            for shadow, group in groups.items()
        }
        tails = [await stack.enter_async_context(open_tail(service, topics[name])) for name in read]
        yield Watch(endpoint, scope, batches, lags, tails)
