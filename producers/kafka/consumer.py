"""A reader of committed records."""

from collections.abc import AsyncIterator, Callable, Collection, Iterable
from contextlib import asynccontextmanager
from datetime import datetime
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition

from headrace.producers.kafka.connections import running, settings_of
from headrace.producers.kafka.record_batches import unpack_in_bulk
from headrace.producers.kafka.types import Partition, Record
from headrace.schemas.service.service import Service
from headrace.schemas.service.service_file import Start


class Consumer:
    def __init__(self, inner: Any, max_value_bytes: int | None) -> None:
        self._inner = inner
        self._unpacker = unpack_in_bulk(inner, max_value_bytes)

    @property
    def assigned(self) -> set[Partition]:
        return set(map(Partition._make, self._inner.assignment()))

    def assign(self, partitions: Iterable[Partition]) -> None:
        """They start paused."""
        self._inner.assign(own := theirs(partitions))
        self._inner.pause(*own)

    def pause(self, partitions: Iterable[Partition]) -> None:
        self._inner.pause(*theirs(partitions))

    def resume(self, partitions: Iterable[Partition]) -> None:
        self._inner.resume(*theirs(partitions))

    def seek(self, partition: Partition, offset: int) -> None:
        self._unpacker.forget(partition)
        self._inner.seek(TopicPartition(*partition), offset)

    async def position(self, partition: Partition) -> int:
        return int(await self._inner.position(TopicPartition(*partition)))

    async def fetch(self, timeout_ms: int, partitions: Iterable[Partition] = ()) -> dict[Partition, list[Record]]:
        """From these partitions, or from all that are not paused."""
        return _ours(await self._inner.getmany(*theirs(partitions), timeout_ms=timeout_ms))

    def partition_count(self, topic: str) -> int:
        return len(self._inner.partitions_for_topic(topic) or ())

    async def committed(self, partition: Partition) -> int | None:
        """By the group that it was opened with."""
        offset: int | None = await self._inner.committed(TopicPartition(*partition))
        return offset

    async def beginnings(self, partitions: Iterable[Partition]) -> dict[Partition, int]:
        return _ours(await self._inner.beginning_offsets(theirs(partitions)))

    async def ends(self, partitions: Iterable[Partition]) -> dict[Partition, int]:
        """An open transaction, and all that follows it, lies past the end."""
        return _ours(await self._inner.end_offsets(theirs(partitions)))

    async def offsets_at(self, partitions: Collection[Partition], time_ms: int) -> dict[Partition, int]:
        """Of each partition's first record from that time on, or else its end."""
        # The ends are read first, so a record that arrives meanwhile is not passed over.
        ends = await self.ends(partitions)
        found = _ours(await self._inner.offsets_for_times(dict.fromkeys(theirs(partitions), max(time_ms, 0))))
        return {one: min(found[one].offset, end) if found.get(one) else end for one, end in ends.items()}

    async def starts(self, partitions: Collection[Partition], start: Start) -> dict[Partition, int]:
        """Where a group begins on partitions that it has no offset for."""
        if isinstance(start, datetime):
            return await self.offsets_at(partitions, int(start.timestamp() * 1000))
        return await (self.beginnings if start == "earliest" else self.ends)(partitions)


def theirs(partitions: Iterable[Partition]) -> list[Any]:
    return list(map(TopicPartition._make, partitions))


def _ours(by_partition: dict[Any, Any]) -> dict[Partition, Any]:
    return {Partition._make(one): value for one, value in by_partition.items()}


@asynccontextmanager
async def open_consumer(service: Service, group: str | None = None, limited: bool = True) -> AsyncIterator[Consumer]:
    """It reads a `group`'s offsets without joining it. If `limited`, a batch that is far too large is not unpacked."""
    async with started(service, group_id=group) as inner:
        yield Consumer(inner, service.file.limits.max_request_bytes if limited else None)


@asynccontextmanager
async def started(
    service: Service, before_start: Callable[[Any], None] = lambda _: None, **options: Any
) -> AsyncIterator[Any]:
    inner = AIOKafkaConsumer(
        # It learns this soon of partitions that were added.
        **settings_of(service) | {"auto_offset_reset": "earliest", "metadata_max_age_ms": 5000} | options,
        enable_auto_commit=False,
        isolation_level="read_committed",
        # An idle fetch holds up, for this long, any partition that becomes fetchable meanwhile.
        fetch_max_wait_ms=100,
        fetch_max_bytes=16 << 20,
    )
    before_start(inner)
    try:
        async with running(service, inner, inner._client):
            yield inner
    finally:
        if inner._fetcher:
            inner._fetcher._fetch_task.cancel()
