"""How many requests a consumer group has yet to answer."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from headrace.producers.kafka.consumer import Consumer, open_consumer
from headrace.producers.kafka.types import Topic
from headrace.schemas.service.service import Service
from headrace.schemas.service.service_file import Start


class Lag:
    def __init__(self, consumer: Consumer, topic: Topic, start: Start | None) -> None:
        self._consumer = consumer
        self._start = start
        self._partitions = topic.every_partition
        consumer.assign(self._partitions)

    async def read(self) -> dict[int, int]:
        """By partition. Where the group has no offset it counts from its start, and with no start it is left out."""
        consumer, partitions = self._consumer, self._partitions
        # In this order, a commit can't pass the end that it is measured against.
        committed = await asyncio.gather(*map(consumer.committed, partitions))
        done = {one: offset for one, offset in zip(partitions, committed, strict=True) if offset is not None}
        if self._start and (new := [one for one in partitions if one not in done]):
            done |= await consumer.starts(new, self._start)
        starts, ends = await consumer.beginnings(partitions), await consumer.ends(partitions)
        # An offset may lie past the end, after a reset or a truncated log.
        return {one.partition: max(ends[one] - max(starts[one], done[one]), 0) for one in partitions if one in done}


@asynccontextmanager
async def open_lag(service: Service, topic: Topic, group: str, start: Start | None) -> AsyncIterator[Lag]:
    async with open_consumer(service, group) as consumer:
        yield Lag(consumer, topic, start)
