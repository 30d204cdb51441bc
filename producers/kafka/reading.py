"""Reading a topic as it stands, outside any consumer group."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Mapping
from contextlib import aclosing, asynccontextmanager

from headrace.producers.kafka.consumer import Consumer, open_consumer
from headrace.producers.kafka.errors import Unreachable
from headrace.producers.kafka.types import RECORD_OVERHEAD_BYTES, Partition, Record, Topic
from headrace.schemas.service.service import Service

_SILENCE_S = 60
_FIRST_STEP, _STEP_GROWTH = 8, 4
_STEP_BYTES = 16 << 20


async def _read_up_to(
    consumer: Consumer, ends: Mapping[Partition, int]
) -> AsyncGenerator[tuple[int, list[Record]], None]:
    heard = time.monotonic()
    while left := {one for one in ends if await consumer.position(one) < ends[one]}:
        # Records that are fetched and not taken would hold up the next fetch from their broker.
        consumer.pause(consumer.assigned - left)
        consumer.resume(left)
        if time.monotonic() > heard + _SILENCE_S:
            raise Unreachable(f"Kafka has sent nothing of {min(left).topic} for {_SILENCE_S} seconds")
        for partition, records in (await consumer.fetch(100)).items():
            yield partition.partition, [record for record in records if record.offset < ends[partition]]
            heard = time.monotonic()
    consumer.pause(ends)


async def read_topic(service: Service, topic: Topic) -> AsyncIterator[list[Record]]:
    """Runs of the committed records that are there at the start, each partition's in order."""
    async with open_consumer(service) as consumer:
        consumer.assign(partitions := topic.every_partition)
        async for _, records in _read_up_to(consumer, await consumer.ends(partitions)):
            yield records


def fetched_bytes(records: Collection[Record]) -> int:
    """In memory."""
    return sum(len(record.value or b"") for record in records) + RECORD_OVERHEAD_BYTES * len(records)


class Tail:
    """A topic's committed records, newest first, so that a reader can stop once it has enough."""

    def __init__(self, consumer: Consumer, partitions: list[Partition]) -> None:
        self._consumer = consumer
        self._partitions = partitions
        self._ends: dict[Partition, int] = {}
        self._unread: dict[int, range] = {}
        self._step = _FIRST_STEP
        consumer.assign(partitions)

    async def go_to_end(self, until_ms: int | None = None, skip: Mapping[int, int] | None = None) -> None:
        """Steps back from here stop at the previous end. `skip` leaves out a partition's newest offsets."""
        consumer, partitions = self._consumer, self._partitions
        starts = await consumer.beginnings(partitions)
        ends = await (consumer.ends(partitions) if until_ms is None else consumer.offsets_at(partitions, until_ms + 1))
        for one in partitions:
            floor = max(starts[one], self._ends.get(one, 0))
            self._unread[one.partition] = range(floor, ends[one] - (skip or {}).get(one.partition, 0))
        self._ends = ends

    @property
    def unread(self) -> list[int]:
        """The partitions that have more."""
        return [number for number, offsets in self._unread.items() if offsets]

    async def step_back(self, numbers: Collection[int], most_bytes: int) -> dict[int, list[Record]]:
        """For each of these partitions, the run before those already read. Together they are about `most_bytes`."""
        most_bytes = min(most_bytes, _STEP_BYTES)
        while (runs := await self._try_step(numbers, 2 * most_bytes)) is None:
            self._step = max(1, self._step // _STEP_GROWTH)
        longest = max(len(self._unread[number][-self._step :]) for number in numbers)
        for number in numbers:
            self._unread[number] = self._unread[number][: -self._step]
        fitting = longest * most_bytes // max(1, sum(map(fetched_bytes, runs.values())))
        self._step = max(1, min(fitting, max(_FIRST_STEP, longest * _STEP_GROWTH)))
        return runs

    async def _try_step(self, numbers: Collection[int], most_bytes: int) -> dict[int, list[Record]] | None:
        """None where the records prove far larger than those after them."""
        spans = {self._partitions[number]: self._unread[number][-self._step :] for number in numbers}
        runs: dict[int, list[Record]] = {number: [] for number in numbers}
        for partition, span in spans.items():
            self._consumer.seek(partition, span.start)
        async with aclosing(_read_up_to(self._consumer, {one: span.stop for one, span in spans.items()})) as reading:
            async for number, records in reading:
                runs[number] += records
                if (most_bytes := most_bytes - fetched_bytes(records)) < 0 and self._step > 1:
                    return None
        return runs


@asynccontextmanager
async def open_tail(service: Service, topic: Topic) -> AsyncIterator[Tail]:
    async with open_consumer(service) as consumer:
        yield Tail(consumer, topic.every_partition)


async def read_record(consumer: Consumer, topic: Topic, partition: int, offset: int) -> Record | None:
    """With a consumer that has no other use. None where the record is gone."""
    if partition not in range(topic.partitions):
        return None
    consumer.assign([place := Partition(topic.name, partition)])
    if not (await consumer.beginnings([place]))[place] <= offset < (await consumer.ends([place]))[place]:
        return None
    consumer.seek(place, offset)
    consumer.resume([place])
    while await consumer.position(place) <= offset:
        for records in (await consumer.fetch(100)).values():
            return next((record for record in records if record.offset == offset), None)
    return None
