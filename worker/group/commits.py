"""When offsets are committed: after their results and timings, or in one transaction with them."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

from headrace.producers.kafka.connections import with_real_cause
from headrace.producers.kafka.coordinator import Committed, Coordinator
from headrace.worker.group.offsets import Offsets
from headrace.worker.poison.deaths import Deaths
from headrace.worker.publishing.publisher import Publisher

_INTERVAL_S = 0.1


class Commits:
    """At least once. It serves one assignment at a time, from `claim` to `release`."""

    def __init__(self, publisher: Publisher) -> None:
        self._publisher = publisher
        self.offsets: Offsets[Any] = Offsets()
        self.deaths: Mapping[Any, Deaths] = {}
        self._committing = asyncio.Lock()
        self._waits: dict[object, float] = {}

    @contextmanager
    def awaiting_kafka(self) -> Iterator[None]:
        self._waits[wait := object()] = time.monotonic()
        try:
            yield
        finally:
            del self._waits[wait]

    def waited_s(self) -> float:
        """For the oldest write or commit that is still unanswered."""
        now = time.monotonic()
        return now - min(self._waits.values(), default=now)

    async def claim(self, coordinator: Coordinator, starts: Mapping[Any, int], deaths: Mapping[Any, Deaths]) -> None:
        """Before any request runs, so that a death leaves its mark."""
        self._coordinator, self.offsets, self.deaths = coordinator, Offsets(starts), deaths
        await self._note(leaving=False)

    async def release(self) -> None:
        """Once nothing is in flight."""
        await self._commit()
        async with self._committing:
            await self._note(leaving=True)
            self.offsets, self.deaths = Offsets(), {}

    @asynccontextmanager
    async def writing(self) -> AsyncIterator[None]:
        """Around a write, its acknowledgement, and the note of that in `offsets`."""
        with self.awaiting_kafka():
            yield

    async def keep_committing(self) -> None:
        while True:
            await self._until_due()
            with self.awaiting_kafka():
                await self._commit()

    async def _until_due(self) -> None:
        await asyncio.sleep(_INTERVAL_S)

    async def _commit(self) -> None:
        async with self._committing:
            due = dict(self.offsets.due)
            await asyncio.gather(*await self._publisher.flush_timings())
            if due:
                await self._coordinator.commit(self._with_notes(due))
                self.offsets.mark_committed(due)

    async def _note(self, leaving: bool) -> None:
        if self.offsets.committed:
            await self._coordinator.commit(self._with_notes(self.offsets.committed, leaving))

    def _with_notes(self, offsets: Mapping[Any, int], leaving: bool = False) -> dict[Any, Committed]:
        return {one: Committed(offset, self.deaths[one].note(offset, leaving)) for one, offset in offsets.items()}


class Transactions(Commits):
    """Exactly once. A transaction ends only when nothing is half written, so it holds whole runs and their offsets."""

    def __init__(self, publisher: Publisher, producer: Any) -> None:
        super().__init__(publisher)
        self._producer = producer
        self._writers = 0
        self._begun = asyncio.Event()
        self._quiet = asyncio.Event()
        self._quiet.set()

    @asynccontextmanager
    async def writing(self) -> AsyncIterator[None]:
        async with self._committing:
            await self._begin()
            self._writers += 1
            self._quiet.clear()
        # A write that fails never counts as finished, so its transaction is never committed.
        with self.awaiting_kafka():
            yield
        self._writers -= 1
        if not self._writers:
            self._quiet.set()

    async def _until_due(self) -> None:
        """A lone result is committed at once. Under load a transaction stays open for the interval."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_INTERVAL_S):
                await self._begun.wait()
                await self._quiet.wait()

    async def _commit(self) -> None:
        async with self._committing:
            await self._quiet.wait()
            due = dict(self.offsets.due)
            if due or self._publisher.has_timings:
                await self._begin()
                acknowledgements = await self._publisher.flush_timings()
                if due:
                    await self._coordinator.commit_in_transaction(self._with_notes(due), self._producer)
                await asyncio.gather(*acknowledgements)
            if self._begun.is_set():
                with with_real_cause(self._producer):
                    await self._producer.commit_transaction()
                self._begun.clear()
            self.offsets.mark_committed(due)

    async def _begin(self) -> None:
        if not self._begun.is_set():
            with with_real_cause(self._producer):
                await self._producer.begin_transaction()
            self._begun.set()
