"""The calls of one `map` that have started and are not yet yielded."""

import asyncio
from collections import deque

from headrace.schemas.codecs.native.results import Result


class Window:
    """A bounded queue between one feeder and one reader, at a fraction of `asyncio.Queue`'s cost for each item."""

    def __init__(self, size: int) -> None:
        self.calls: deque[asyncio.Future[Result]] = deque()
        self._size = size
        self._closed = False
        self._changed = asyncio.Event()

    def add(self, call: asyncio.Future[Result]) -> bool:
        """Returns whether it is now full."""
        if not self.calls:
            self._changed.set()
        self.calls.append(call)
        return len(self.calls) >= self._size

    def advance(self) -> None:
        if len(self.calls) == self._size:
            self._changed.set()
        self.calls.popleft()

    def close(self) -> None:
        self._closed = True
        self._changed.set()

    async def room(self) -> None:
        while len(self.calls) >= self._size:
            await self._change()

    async def filled(self) -> bool:
        """False once no more calls will come."""
        while not (self.calls or self._closed):
            await self._change()
        return bool(self.calls)

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
