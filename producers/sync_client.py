"""`SyncClient`: `Client`, on an event loop in a thread of its own."""

import asyncio
import copy
import queue
import threading
from collections.abc import AsyncIterator, Coroutine, Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar

import numpy as np
import uvloop

from headrace.producers.client import Client, FromService
from headrace.producers.exchange import abandon
from headrace.producers.item import Inputs, Item
from headrace.schemas.codecs.native.results import Result
from headrace.schemas.errors import HeadraceError

T = TypeVar("T")
_END = object()


class SyncClient(FromService):
    """Use it with `with`. Any number of threads may share one."""

    _loop: asyncio.AbstractEventLoop | None = None

    def __enter__(self) -> Self:
        self._client = Client(self._service, self._reply_to, self._file)
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="headrace-client", daemon=True)
        self._thread.start()
        try:
            self._run(self._client.__aenter__())
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        loop = self._open_loop()
        self._run(self._close())
        self._loop = None
        loop.call_soon_threadsafe(loop.stop)
        self._thread.join()
        loop.close()

    def call(self, endpoint: str, inputs: Inputs, **options: Any) -> Result:
        self._open_loop()
        return self._run(self._client.call(endpoint, inputs, **options))

    def send(self, endpoint: str, inputs: Inputs, **options: Any) -> str:
        self._open_loop()
        return self._run(self._client.send(endpoint, inputs, **options))

    def map(
        self, endpoint: str, items: Iterable[Inputs | Item], *, in_flight: int = 512, return_errors: bool = False
    ) -> Iterator[Any]:
        """`items` is read on the caller's thread, so it may block, or belong to that thread."""
        loop = self._open_loop()
        errors: list[Exception] = []
        inbox: asyncio.Queue[Any] = asyncio.Queue()
        results: queue.SimpleQueue[Any] = queue.SimpleQueue()

        async def arriving() -> AsyncIterator[Inputs | Item]:
            while (item := await inbox.get()) is not _END:
                yield item

        async def relay() -> None:
            try:
                async for result in self._client.map(
                    endpoint, arriving(), in_flight=in_flight, return_errors=return_errors
                ):
                    results.put(result)
            finally:
                results.put(_END)

        relaying, pending = asyncio.run_coroutine_threadsafe(relay(), loop), 0

        def next_result() -> Any:
            if (result := results.get()) is _END:
                relaying.result()
            return result

        try:
            for item in _until_error(items, errors):
                loop.call_soon_threadsafe(inbox.put_nowait, _snapshot(item))
                pending += 1
                while pending >= in_flight or not results.empty():
                    pending -= 1
                    yield next_result()
            loop.call_soon_threadsafe(inbox.put_nowait, _END)
            yield from iter(next_result, _END)
            if errors:
                raise errors[0]
        finally:
            if not loop.is_closed():
                relaying.cancel()

    async def _close(self) -> None:
        await self._client.__aexit__()
        # Other threads' calls are failing now, and would wait for ever on a loop that has stopped.
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            _, left = await asyncio.wait(others, timeout=0.1)
            await abandon(list(left))

    def _open_loop(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            raise HeadraceError("the client is not open; use it inside a `with`")
        return self._loop

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._open_loop()).result()


def _until_error(items: Iterable[T], errors: list[Exception]) -> Iterator[T]:
    """The results of the items before an error come first."""
    try:
        yield from items
    except Exception as error:
        errors.append(error)


def _snapshot(item: Any) -> Any:
    """An item is encoded later, on another thread, and a generator may have refilled it by then."""
    if isinstance(item, np.ndarray):
        return item.copy()
    if isinstance(item, Mapping):
        return {name: _snapshot(value) for name, value in item.items()}
    if isinstance(item, Item):
        return Item(*map(_snapshot, item))
    return copy.deepcopy(item)
