"""`SyncClient`: `Client`, on an event loop in a thread of its own."""

import asyncio
import queue
import threading
from collections.abc import AsyncIterator, Coroutine, Iterable, Iterator
from typing import Any, Self, TypeVar

import uvloop

from headrace.producers.client import Client, FromService, Inputs, Item
from headrace.schemas.errors import HeadraceError
from headrace.schemas.results import Result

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
        self._run(self._client.__aexit__())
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
            for item in items:
                loop.call_soon_threadsafe(inbox.put_nowait, item)
                pending += 1
                while pending >= in_flight or not results.empty():
                    pending -= 1
                    yield next_result()
            loop.call_soon_threadsafe(inbox.put_nowait, _END)
            yield from iter(next_result, _END)
        finally:
            if not loop.is_closed():
                relaying.cancel()

    def _open_loop(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            raise HeadraceError("the client is not open; use it inside a `with`")
        return self._loop

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._open_loop()).result()
