"""How far a group has come towards where its topics ended at the start. Other members' work counts too."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, Self

import structlog

from headrace.producers.kafka.cluster import Cluster, open_cluster
from headrace.producers.kafka.consumer import open_consumer
from headrace.producers.kafka.errors import KafkaError, Unreachable
from headrace.producers.kafka.types import Partition
from headrace.schemas.service.service import Service
from headrace.worker.group.assignor import Offer
from headrace.worker.process.workloads import Workload

log = structlog.get_logger(__name__)

_POLL_S = 0.25
_REPORT_S = 5


class _Span(NamedTuple):
    group: str
    partition: Partition
    start: int
    end: int


class Progress:
    def __init__(self, service: Service, spans: Sequence[_Span]) -> None:
        self._service = service
        self._spans = spans
        self._first: tuple[float, int] | None = None
        self._report_at = 0.0

    @classmethod
    async def begin(cls, service: Service, workloads: Sequence[Workload]) -> Self:
        spans = []
        async with open_cluster(service) as cluster, open_consumer(service) as consumer:
            topics = await cluster.require(workload.endpoint.topics.requests for workload in workloads)
            every = [one for topic in topics.values() for one in topic.every_partition]
            consumer.assign(every)
            for workload in workloads:
                if own := list(filter(Offer.of(workload).covers, every)):
                    starts, ends = await consumer.starts(own, workload.start), await consumer.ends(own)
                    spans += [_Span(workload.group(service), one, starts[one], ends[one]) for one in own]
            offsets = await _committed(cluster, spans)
        if workloads[0].backfill and max(offsets, default=-1) >= 0:
            log.warning("the group has run before, so it goes on from its offsets; progress counts what is left")
        spans = [one._replace(start=at) if at >= 0 else one for one, at in zip(spans, offsets, strict=True)]
        return cls(service, spans)

    async def until_end(self) -> None:
        """It waits out an outage, which the worker reports."""
        while True:
            with suppress(KafkaError, Unreachable, TimeoutError):
                async with open_cluster(self._service) as cluster:
                    while not self._note(await _committed(cluster, self._spans)):  # noqa: ASYNC110
                        await asyncio.sleep(_POLL_S)
                    return
            await asyncio.sleep(1)

    def _note(self, offsets: list[int]) -> bool:
        """Returns whether the end is reached."""
        pairs, now = list(zip(self._spans, offsets, strict=True)), time.monotonic()
        total = sum(max(span.end - span.start, 0) for span in self._spans)
        done = sum(max(min(offset, span.end) - span.start, 0) for span, offset in pairs)
        began, before = self._first = self._first or (now, done)
        if (ended := all(offset >= span.end for span, offset in pairs)) or now >= self._report_at:
            self._report_at, rate = now + _REPORT_S, (done - before) / (now - began or 1)
            pace = {"per_second": round(rate, 1), "seconds_left": round((total - done) / rate)} if rate else {}
            log.info("progress", percent=100 * done // total if total else 100, done=done, of=total, **pace)
        return ended


async def _committed(cluster: Cluster, spans: Sequence[_Span]) -> list[int]:
    """With -1 where there is none."""
    groups = {span.group: [one.partition for one in spans if one.group == span.group] for span in spans}
    found = {name: await cluster.committed(name, own) for name, own in groups.items()}
    return [found[span.group].get(span.partition, -1) for span in spans]
