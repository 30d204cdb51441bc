"""`Client`: call a service without learning Kafka."""

import asyncio
import itertools
import random
import time
import uuid
from collections import deque
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AsyncExitStack, suppress
from os import PathLike
from typing import Any, NamedTuple, Self

import msgspec
from aiokafka import TopicPartition
from aiokafka.errors import MessageSizeTooLargeError
from aiokafka.partitioner import murmur2

from headrace.producers.cluster import new_consumer, new_producer, open_cluster
from headrace.schemas.errors import Failure, HeadraceError, RequestError
from headrace.schemas.requests import Request, encode_request
from headrace.schemas.results import Result, decode_result, read_outputs
from headrace.schemas.service import Endpoint, Service, Variant


class _Route(NamedTuple):
    endpoint: Endpoint
    partition: int
    variant: Variant
    key: bytes | None


class Client:
    """Use it with `async with`. It needs the service file, but none of its models or plugins."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._prefix = uuid.uuid4().hex[:16]
        self._numbers = itertools.count()
        self._waiting: dict[str, asyncio.Future[Result]] = {}
        self._served: dict[str, list[tuple[int, Variant]]] = {}
        self._listeners: dict[str, asyncio.Task[None]] = {}
        self._starting = asyncio.Lock()
        self._stack = AsyncExitStack()
        self._producer: Any = None

    @classmethod
    def from_file(cls, path: str | PathLike[str]) -> Self:
        return cls(Service.from_file(path))

    async def __aenter__(self) -> Self:
        service = self._service
        if not service.endpoints:
            raise service.source.error((), "the service has no endpoints to call")
        endpoints = service.endpoints.values()
        async with open_cluster(service) as cluster:
            self._topics = await cluster.require(name for one in endpoints for name in one.topics[:2])
        for endpoint in endpoints:
            partitions = range(self._topics[endpoint.topics.requests].partitions)
            self._served[endpoint.name] = [
                (one, variant) for one in partitions if (variant := endpoint.variant_on(one))
            ]
        requests = [self._topics[endpoint.topics.requests] for endpoint in endpoints]
        self._producer = await self._stack.enter_async_context(new_producer(service, requests))
        return self

    async def __aexit__(self, *_: object) -> None:
        self._producer = None
        await self._stack.aclose()
        self._listeners.clear()
        self._fail_waiting(HeadraceError("the client was closed"))

    async def send(
        self,
        endpoint: str,
        inputs: Mapping[str, object],
        *,
        key: str | bytes | None = None,
        rows: int | None = None,
    ) -> str:
        """Publish a request without waiting for its result. Returns its id once the broker has it."""
        name = self._new_id()
        await self._publish(self._route(endpoint, key), Request(inputs, name, rows))
        return name

    async def call(
        self,
        endpoint: str,
        inputs: Mapping[str, object],
        *,
        key: str | bytes | None = None,
        rows: int | None = None,
        outputs: Iterable[str] | None = None,
        trace: bool = False,
        timeout_ms: int | None = None,
    ) -> Result:
        """Raises `RequestError` where the request fails, with the code `timeout` if no result comes."""
        route = self._route(endpoint, key)
        timeout_ms = timeout_ms or route.variant.timeout_ms
        await self._listen(route.endpoint.topics.results)
        name = self._new_id()
        wanted = None if outputs is None else list(outputs)
        request = Request(inputs, name, rows, wanted, int(time.time() * 1000) + timeout_ms, trace or None)
        answered: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting[name] = answered
        try:
            async with asyncio.timeout(timeout_ms / 1000):
                await self._publish(route, request)
                result = await answered
        except TimeoutError:
            message = f"no result within {timeout_ms} ms; is a worker serving {route.endpoint.topics.requests}?"
            raise RequestError(Failure("timeout", message)) from None
        finally:
            del self._waiting[name]
        if result.error:
            raise RequestError(result.error)
        result.outputs = read_outputs(result.outputs)
        return result

    async def map(
        self, endpoint: str, inputs: Iterable[Mapping[str, object]], *, in_flight: int = 512
    ) -> AsyncIterator[Result]:
        """`call` for each item, several at once, with the results in order. Stops at the first failure."""
        calls: deque[asyncio.Task[Result]] = deque()
        try:
            for item in inputs:
                calls.append(asyncio.create_task(self.call(endpoint, item)))
                if len(calls) >= in_flight:
                    yield await calls.popleft()
            while calls:
                yield await calls.popleft()
        finally:
            for call in calls:
                call.cancel()
            await asyncio.gather(*calls, return_exceptions=True)

    def _new_id(self) -> str:
        return f"{self._prefix}-{next(self._numbers)}"

    def _route(self, name: str, key: str | bytes | None) -> _Route:
        if self._producer is None:
            raise HeadraceError("the client is not open; use it inside `async with`")
        endpoint, served = self._service.endpoint(name), self._served[name]
        key = key.encode() if isinstance(key, str) else key
        place = random.randrange(len(served)) if key is None else murmur2(key) & 0x7FFFFFFF
        return _Route(endpoint, *served[place % len(served)], key)

    async def _publish(self, route: _Route, request: Request) -> None:
        topic = route.endpoint.topics.requests
        value = encode_request(request, self._service.workflow(route.variant.workflow))
        try:
            await self._producer.send_and_wait(topic, value, route.key, route.partition)
        except MessageSizeTooLargeError:
            limit = self._topics[topic].max_message_bytes
            message = f"the request is {len(value):,} bytes, and {topic} takes at most {limit:,}"
            raise RequestError(Failure("too_large", message)) from None

    async def _listen(self, topic: str) -> None:
        """Stand at the end of the results topic before sending, so that no result can be missed."""
        if topic not in self._listeners:
            async with self._starting:
                if topic not in self._listeners:
                    consumer = await self._stack.enter_async_context(new_consumer(self._service))
                    partitions = [TopicPartition(topic, number) for number in range(self._topics[topic].partitions)]
                    consumer.assign(partitions)
                    for partition, end in (await consumer.end_offsets(partitions)).items():
                        consumer.seek(partition, end)
                    self._listeners[topic] = listener = asyncio.create_task(self._collect(consumer))
                    self._stack.callback(listener.cancel)
        if self._listeners[topic].done():
            self._listeners[topic].result()

    async def _collect(self, consumer: Any) -> None:
        own = self._prefix.encode()
        try:
            while True:
                for records in (await consumer.getmany(timeout_ms=1000)).values():
                    for record in records:
                        # The topic holds every caller's results, and a worker's restart may repeat one.
                        if record.value and own in record.value:
                            with suppress(msgspec.DecodeError, KeyError, asyncio.InvalidStateError):
                                result = decode_result(record.value)
                                self._waiting[result.id].set_result(result)
        except Exception as error:
            self._fail_waiting(error)
            raise

    def _fail_waiting(self, error: Exception) -> None:
        for answered in self._waiting.values():
            if not answered.done():
                answered.set_exception(error)
