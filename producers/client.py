"""`Client`: call a service without learning Kafka."""

import asyncio
import logging
from collections.abc import AsyncIterable, AsyncIterator, Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Self

from headrace.producers.exchange import Exchange, abandon
from headrace.producers.item import Inputs, Item, Items
from headrace.producers.kafka.cluster import open_cluster
from headrace.producers.kafka.types import Topic
from headrace.producers.router import Router, Target
from headrace.producers.transport import Transport
from headrace.producers.window import Window
from headrace.schemas.codecs.native.results import Result
from headrace.schemas.columns import copy
from headrace.schemas.errors import HeadraceError, RequestError, ServiceError
from headrace.schemas.inputs import read_inputs
from headrace.schemas.requests import Headers, Request
from headrace.schemas.service.service import Service

log = logging.getLogger(__name__)

_NO_TAGS: Mapping[str, str] = {}


class FromService:
    """A client needs the service's description, but none of its models or plugins."""

    def __init__(self, service: Service, reply_to: str | None = None, file: Path | None = None) -> None:
        self._service = service
        self._reply_to = reply_to
        self._file = file

    @classmethod
    def from_file(cls, path: str | PathLike[str], *, reply_to: str | None = None) -> Self:
        """The file is watched, so that changed weights reach a running client."""
        return cls(Service.from_file(path, for_client=True), reply_to, Path(path).absolute())

    @classmethod
    def from_string(cls, text: str, *, reply_to: str | None = None) -> Self:
        return cls(Service.from_string(text, for_client=True), reply_to)

    @classmethod
    def from_dict(cls, data: Mapping[str, object], *, reply_to: str | None = None) -> Self:
        return cls(Service.from_dict(data), reply_to)


class Client(FromService):
    """Use it with `async with`."""

    _transport: Transport | None = None
    _watcher: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        self._routers: dict[str, Router] = {}
        await self._adopt(self._service)
        self._transport = Transport(self._service)
        if self._file:
            self._watcher = asyncio.create_task(self._watch(self._file))
        return self

    async def __aexit__(self, *_: object) -> None:
        transport, self._transport = self._transport, None
        if self._watcher:
            await abandon([self._watcher])
        if transport:
            await transport.close()

    async def call(self, endpoint: str, inputs: Inputs, **options: Any) -> Result:
        """Takes the options of `Item`. Raises the `RequestError` for the code with which the request fails."""
        item = Item(inputs, **options)
        return await (await self._start(*self._prepare(endpoint, item), item))

    async def send(self, endpoint: str, inputs: Inputs, **options: Any) -> str:
        """Publish a request that has no deadline. Returns its id once the broker has it, and awaits no result."""
        item = Item(inputs, **options)
        exchange, request = self._prepare(endpoint, item)
        request.inputs = _inputs(exchange, item)
        if not exchange.transport.is_open(exchange.target, None):
            await exchange.transport.open(exchange.target, None)
        try:
            await exchange.send(request, exchange.target.place(exchange.key), wants_result=False)
        finally:
            exchange.transport.forget(str(request.id))
        return str(request.id)

    async def map(
        self, endpoint: str, items: Items, *, in_flight: int = 512, return_errors: bool = False
    ) -> AsyncIterator[Any]:
        """Call for each item, several at once, and yield each `Result` in order.

        The first failure is raised, unless `return_errors` asks for each `RequestError` in its result's place.
        """
        if in_flight < 1:
            raise ValueError("in_flight must be at least 1")
        window = Window(in_flight)
        feeder = asyncio.create_task(self._feed(endpoint, items, window))
        try:
            while window.calls or await window.filled():
                try:
                    result: Result | RequestError = await window.calls[0]
                except RequestError as error:
                    if not return_errors:
                        raise
                    result = error
                window.advance()
                yield result
            await feeder
        finally:
            await abandon([feeder])
            await abandon(list(window.calls))

    async def _feed(self, endpoint: str, items: Items, window: Window) -> None:
        # Items with no options all take the same way to a variant, so that is worked out once.
        usual: dict[Target, Exchange] = {}

        async def start(item: Inputs | Item) -> None:
            try:
                if isinstance(item, Item):
                    call = await self._start(*self._prepare(endpoint, item), item)
                elif way := usual.get(target := self._router(endpoint).target(None, _NO_TAGS, None)):
                    name = way.transport.new_id()
                    call = way.start(Request(way.target.encoder.row(item), name, reply_to=self._reply_to))
                else:
                    way, request = self._prepare(endpoint, Item(item), target)
                    call = await self._start(way, request, Item(item))
                    usual[way.target] = way
            except RequestError as error:
                call = asyncio.get_running_loop().create_future()
                call.set_exception(error)
            if window.add(call):
                await window.room()

        try:
            if isinstance(items, AsyncIterable):
                async for item in items:
                    await start(item)
            else:
                for item in items:
                    await start(item)
        finally:
            window.close()

    async def _start(self, exchange: Exchange, request: Request, item: Item) -> asyncio.Future[Result]:
        target, size = exchange.target, exchange.target.variant.client.slice_rows
        results = self._topics[self._reply_to or target.endpoint.topics.results]
        if not exchange.transport.is_open(target, results):
            await exchange.transport.open(target, results)
        if size and item.rows and item.rows > size:
            # The slices are encoded later, when the caller may have refilled its arrays.
            given = read_inputs(item.inputs, target.encoder_for(item.workflow).specs, item.rows)
            columns = {name: copy(column) for name, column in given.items()}
            return asyncio.create_task(exchange.in_slices(request, columns, size))
        request.inputs = _inputs(exchange, item)
        return exchange.start(request)

    def _router(self, endpoint: str) -> Router:
        if self._transport is None:
            raise HeadraceError("the client is not open; use it inside a `with`")
        if endpoint not in self._routers:
            self._service.endpoint(endpoint).require_native()
        return self._routers[endpoint]

    def _prepare(self, endpoint: str, item: Item, target: Target | None = None) -> tuple[Exchange, Request]:
        router = self._router(endpoint)
        assert self._transport
        options: Any = item.checked()
        _, key, tags, rows, variant, outputs, trace, timeout_ms, workflow = options
        target = target or router.target(key, tags or _NO_TAGS, variant)
        if self._reply_to and self._reply_to not in target.endpoint.reply_topics:
            raise ServiceError(f'"{self._reply_to}" is not among the reply_topics of endpoint "{endpoint}"')
        headers: Headers = [(name, value.encode()) for name, value in tags.items()] if tags else []
        request = Request(
            None, self._transport.new_id(), rows, outputs, None, trace or None, variant, workflow, self._reply_to
        )
        return Exchange(self._transport, target, key, headers, timeout_ms or target.variant.timeout_ms), request

    async def _adopt(self, service: Service) -> None:
        if not service.endpoints:
            raise service.source.error((), "the service has no endpoints to call")
        if not (endpoints := [one for one in service.endpoints.values() if one.codec == "native"]):
            next(iter(service.endpoints.values())).require_native()
        if self._reply_to and not any(self._reply_to in one.reply_topics for one in endpoints):
            raise ServiceError(f'"{self._reply_to}" is not among the reply_topics of any endpoint')
        names = [name for one in endpoints for name in (one.topics.requests, self._reply_to or one.topics.results)]
        timeout_ms = max(variant.client.connect_timeout_ms for one in endpoints for variant in one.variants)
        async with open_cluster(service, timeout_ms) as cluster:
            topics: dict[str, Topic] = await cluster.require(names)
        if self._transport:
            await self._transport.refresh()
        self._routers = {
            one.name: Router(service, one, topics[one.topics.requests], self._routers.get(one.name))
            for one in endpoints
        }
        self._service, self._topics = service, topics

    async def _watch(self, file: Path) -> None:
        problem = None
        while True:
            await asyncio.sleep(self._service.file.reload_interval_s)
            try:
                service = await asyncio.to_thread(partial(Service.from_file, file, for_client=True))
                if service.file.kafka != self._service.file.kafka:
                    raise ServiceError("its kafka section changed, which needs a new client")
                if service.file != self._service.file:
                    await self._adopt(service)
                problem = None
            except Exception as error:
                if problem != (problem := str(error)):
                    log.warning("keeping the service as it was, because its changed file can't be used: %s", error)


def _inputs(exchange: Exchange, item: Item) -> dict[str, Any]:
    encoder = exchange.target.encoder_for(item.workflow)
    if item.rows is None:
        return encoder.row(item.inputs)
    return encoder.columns(read_inputs(item.inputs, encoder.specs, item.rows), has_rows=True)
