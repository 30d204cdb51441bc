"""One call's life: its slices, retries and hedges."""

import asyncio
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from headrace.producers.router import Target
from headrace.producers.slices import merge
from headrace.producers.transport import Transport
from headrace.schemas.codecs.native.results import Result
from headrace.schemas.columns import Columns, take
from headrace.schemas.errors import Expired, RequestError, TimedOut
from headrace.schemas.requests import Headers, Request


@dataclass(slots=True)
class Exchange:
    transport: Transport
    target: Target
    key: bytes | None
    headers: Headers
    timeout_ms: int

    def start(self, request: Request) -> asyncio.Future[Result]:
        """With the default settings a call is one future, and needs no task."""
        place = self.target.place(self.key)
        return self.send(request, place) if self.target.is_plain else asyncio.create_task(self._persist(request, place))

    def send(self, request: Request, place: int, wants_result: bool = True) -> asyncio.Future[Any]:
        name = str(request.id)
        done, deadline = self.transport.expect(self.target, name, self.timeout_ms)
        request.deadline = deadline if wants_result else None
        try:
            self.transport.put(self.target, place, self.key, self.headers, request, done)
        except RequestError:
            self.transport.forget(name)
            raise
        return done

    async def in_slices(self, request: Request, columns: Columns, size: int) -> Result:
        """Keyed slices keep their partition. The others go round the variant's."""
        target, rows, keyed = self.target, request.rows or 1, self.key is not None
        first = target.place(self.key)

        async def run(number: int, start: int) -> Result:
            span = np.arange(start, min(start + size, rows))
            inputs = target.encoder_for(request.workflow).columns(
                {name: take(column, span) for name, column in columns.items()}, True
            )
            own = msgspec.structs.replace(request, inputs=inputs, id=f"{request.id}.{number}", rows=len(span))
            try:
                return await self._persist(own, first if keyed else (first + number) % len(target.partitions))
            except RequestError as error:
                if error.row is not None:
                    error.row = error.failure.row = start + error.row
                raise

        if not keyed and not target.variant.partitions:
            # Workers choose among the variants that share partitions, and one key makes them choose alike.
            self.key = str(request.id).encode()
        tasks = [asyncio.create_task(run(*one)) for one in enumerate(range(0, rows, size))]
        try:
            return merge(str(request.id), [await task for task in tasks])
        finally:
            await abandon(tasks)

    async def _persist(self, request: Request, place: int) -> Result:
        name, settings = str(request.id), self.target.variant.client
        async with self.target.room or nullcontext():
            try:
                for _ in range(settings.retries):
                    try:
                        return await self._hedged(request, place)
                    except (TimedOut, Expired):
                        self.transport.retried.add(name)
                return await self._hedged(request, place)
            finally:
                self.transport.retried.discard(name)
                self.transport.forget(name)

    async def _hedged(self, request: Request, place: int) -> Result:
        done: asyncio.Future[Result] = self.send(request, place)
        if not (delay_ms := self.target.variant.client.hedge_ms):
            return await done
        copy = (self.target, self.target.neighbour(place), self.key, self.headers, request, done)
        hedge = asyncio.get_running_loop().call_later(delay_ms / 1000, self.transport.put, *copy)
        try:
            return await done
        finally:
            hedge.cancel()


async def abandon(futures: list[Any]) -> None:
    for future in futures:
        future.cancel()
    await asyncio.gather(*futures, return_exceptions=True)
