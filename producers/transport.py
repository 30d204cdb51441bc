"""A client's connections: requests out, and each result to the caller that waits for its id."""

import asyncio
import itertools
import time
import uuid
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any

import msgspec

from headrace.producers.kafka.consumer import Consumer, open_consumer
from headrace.producers.kafka.errors import KafkaError, denial
from headrace.producers.kafka.types import Partition, Topic
from headrace.producers.kafka.writer import Writer, open_writer
from headrace.producers.outbox import Outbox
from headrace.producers.router import Target
from headrace.schemas.codecs.native.results import UNREADABLE, Result, decode_result
from headrace.schemas.errors import Failure, HeadraceError, RequestError
from headrace.schemas.requests import Headers, Request
from headrace.schemas.service.service import Service

_encode = msgspec.msgpack.Encoder().encode
# Requests that time out within the same tick share one timer.
_TICK_MS = 5


class Transport:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._loop = asyncio.get_running_loop()
        self._prefix = uuid.uuid4().hex[:16]
        self.new_id: Callable[[], str] = map(f"{self._prefix}-{{}}".format, itertools.count()).__next__
        self._stack = AsyncExitStack()
        self._closed = False
        self._producers: dict[tuple[str, str | None], AsyncExitStack] = {}
        self._opening = asyncio.Lock()
        self._writers: dict[tuple[str, str | None], Writer] = {}
        self._outboxes: dict[tuple[str, str | None, int], Outbox] = {}
        self._listening: set[str] = set()
        self._waiting: dict[str, tuple[asyncio.Future[Any], int]] = {}
        self._expiring: dict[int, dict[str, Target]] = {}
        #: Requests sent again, whose earlier copies are bound to be answered `expired`.
        self.retried: set[str] = set()

    def is_open(self, target: Target, results: Topic | None) -> bool:
        writer = self._writers.get(target.channel)
        return writer is not None and not writer.has_failed and (results is None or results.name in self._listening)

    async def open(self, target: Target, results: Topic | None) -> None:
        """Stands at the end of the results topic before anything is sent, so that no result can be missed."""
        self._require_open()
        settings = target.variant.client
        try:
            async with asyncio.timeout(settings.connect_timeout_ms / 1000), self._opening:
                if not self.is_open(target, None):
                    await self._replace_producer(target)
                if results and results.name not in self._listening:
                    await self._listen(results)
        except TimeoutError:
            raise HeadraceError(f"could not connect to Kafka within {settings.connect_timeout_ms} ms") from None
        except KafkaError as error:
            raise HeadraceError(denial(error) or f"could not connect to Kafka: {error}") from None

    async def _replace_producer(self, target: Target) -> None:
        if (stack := self._producers.get(target.channel)) is None:
            stack = self._producers[target.channel] = await self._stack.enter_async_context(AsyncExitStack())
        await stack.aclose()
        opening = open_writer(self._service, [target.topic], target.variant.client.compression)
        self._writers[target.channel] = await stack.enter_async_context(opening)
        self._outboxes = {address: one for address, one in self._outboxes.items() if address[:2] != target.channel}

    def expect(self, target: Target, name: str, timeout_ms: int) -> tuple[asyncio.Future[Any], int]:
        """A future for the result with this id, and the deadline at which it fails."""
        self._require_open()
        deadline = int(time.time() * 1000) + timeout_ms
        tick, done = deadline // _TICK_MS + 1, self._loop.create_future()
        if tick not in self._expiring:
            self._expiring[tick] = {}
            self._loop.call_later((timeout_ms + _TICK_MS) / 1000, self._expire, tick)
        self._expiring[tick][name] = target
        self._waiting[name] = done, tick
        return done, deadline

    def forget(self, name: str) -> asyncio.Future[Any] | None:
        if name not in self._waiting:
            return None
        done, tick = self._waiting.pop(name)
        self._expiring[tick].pop(name)
        return None if done.done() else done

    def put(
        self,
        target: Target,
        place: int,
        key: bytes | None,
        headers: Headers,
        request: Request,
        done: asyncio.Future[Any],
    ) -> None:
        """A request with no deadline awaits no result, so `done` completes when the broker has it."""
        address = (*target.channel, target.partitions[place])
        if (outbox := self._outboxes.get(address)) is None:
            outbox = self._outboxes[address] = Outbox(self._writers[target.channel], target.topic, address[2])
        try:
            value = _encode(request)
        except UnicodeError:
            raise RequestError(Failure("bad_request", "text holds a lone surrogate, which UTF-8 lacks")) from None
        except TypeError as error:
            raise RequestError(Failure("bad_request", f"workflow: {error}")) from None
        outbox.put(key, value, headers, done, request.deadline is None)

    async def refresh(self) -> None:
        """Learn of partitions that were added."""
        for writer in self._writers.values():
            if not writer.has_failed:
                await writer.refresh()

    def _require_open(self) -> None:
        if self._closed:
            raise HeadraceError("the client was closed")

    async def close(self) -> None:
        self._closed = True
        for outbox in self._outboxes.values():
            outbox.close()
        self._fail_all(HeadraceError("the client was closed"))
        await self._stack.aclose()

    def _expire(self, tick: int) -> None:
        for name, target in list(self._expiring[tick].items()):
            if done := self.forget(name):
                message = f'no result in time; is a worker serving "{target.variant.name}" on {target.topic.name}?'
                done.set_exception(RequestError(Failure("timeout", message)))
        del self._expiring[tick]

    def _fail_all(self, error: Exception) -> None:
        for name in list(self._waiting):
            if done := self.forget(name):
                done.set_exception(error)

    async def _listen(self, topic: Topic) -> None:
        consumer = await self._stack.enter_async_context(open_consumer(self._service, limited=False))
        consumer.assign(partitions := topic.every_partition)
        for partition, end in (await consumer.ends(partitions)).items():
            consumer.seek(partition, end)
        consumer.resume(partitions)
        self._stack.callback(asyncio.create_task(self._collect(consumer, topic)).cancel)
        self._listening.add(topic.name)

    async def _collect(self, consumer: Consumer, topic: Topic) -> None:
        own = self._prefix.encode()
        try:
            while True:
                for records in (await consumer.fetch(1000)).values():
                    for record in records:
                        # The topic may hold every caller's results.
                        if record.value and own in record.value:
                            self._deliver(record.value)
                await asyncio.sleep(0)
                await _follow_growth(consumer, topic.name)
        except Exception as error:
            self._listening.discard(topic.name)
            self._fail_all(HeadraceError(denial(error) or f"can't read {topic.name}: {error!r}"))

    def _deliver(self, value: bytes) -> None:
        """The first answer wins. A hedge, a retry or a worker's restart may bring more."""
        try:
            result: Result = decode_result(value)
        except UNREADABLE:
            return
        if result.error and result.error.code == "expired" and result.id in self.retried:
            return
        if done := self.forget(result.id):
            if result.error:
                done.set_exception(error := RequestError(result.error))
                error.id, error.variant = result.id, result.variant
            else:
                done.set_result(result)


async def _follow_growth(consumer: Consumer, topic: str) -> None:
    """A partition that is added is read from its start, where results may be waiting already."""
    if (count := consumer.partition_count(topic)) > len(known := consumer.assigned):
        positions = {partition: await consumer.position(partition) for partition in known}
        consumer.assign(every := [Partition(topic, number) for number in range(count)])
        for partition, position in positions.items():
            consumer.seek(partition, position)
        consumer.resume(every)
