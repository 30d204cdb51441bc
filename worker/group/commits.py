"""When offsets are committed: after their results and timings, or in one transaction with them."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import TypeAlias

from headrace.producers.kafka.coordinator import Committed, Coordinator
from headrace.producers.kafka.types import Partition
from headrace.producers.kafka.writer import Writer
from headrace.worker.group.offsets import Offsets
from headrace.worker.monitoring.stalls import Stalls
from headrace.worker.publishing.timings import TimingsWriter

_INTERVAL_S = 0.1

#: What to commit for a partition that has come to an offset, given whether the worker is leaving it.
Describe: TypeAlias = Callable[[Partition, int, bool], Committed]


class Commits:
    """At least once. It serves one assignment at a time, from `claim` to `release`."""

    def __init__(self, timings: TimingsWriter, stalls: Stalls) -> None:
        self._timings, self._stalls = timings, stalls
        self.offsets: Offsets[Partition] = Offsets()
        self._committing = asyncio.Lock()

    async def claim(self, coordinator: Coordinator, describe: Describe, starts: Mapping[Partition, int]) -> None:
        """Before any of these partitions' requests runs, so that a death leaves its mark."""
        self._coordinator, self._describe = coordinator, describe
        self.offsets.claim(starts)
        await self._commit_offsets(starts)

    async def release(self) -> None:
        """Once nothing is in flight."""
        await self._commit()
        async with self._committing:
            await self._commit_offsets(self.offsets.committed, leaving=True)
            self.offsets = Offsets()

    @asynccontextmanager
    async def writing(self) -> AsyncIterator[None]:
        """Around a write, its acknowledgement, and the note of that in `offsets`."""
        with self._stalls.awaiting_kafka():
            yield

    async def keep_committing(self) -> None:
        while True:
            await self._until_due()
            with self._stalls.awaiting_kafka():
                await self._commit()

    async def _until_due(self) -> None:
        await asyncio.sleep(_INTERVAL_S)

    async def _commit(self) -> None:
        async with self._committing:
            due = dict(self.offsets.due)
            await asyncio.gather(*await self._timings.flush())
            await self._commit_offsets(due)
            self.offsets.mark_committed(due)

    async def _commit_offsets(
        self, offsets: Mapping[Partition, int], leaving: bool = False, within: Writer | None = None
    ) -> None:
        if offsets:
            described = {one: self._describe(one, offset, leaving) for one, offset in offsets.items()}
            await self._coordinator.commit(described, within)


class Transactions(Commits):
    """Exactly once. A transaction ends only when nothing is half written, so it holds whole runs and their offsets."""

    def __init__(self, timings: TimingsWriter, stalls: Stalls, writer: Writer) -> None:
        super().__init__(timings, stalls)
        self._writer = writer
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
        with self._stalls.awaiting_kafka():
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
            if due or self._timings.has_any:
                await self._begin()
                acknowledgements = await self._timings.flush()
                await self._commit_offsets(due, within=self._writer)
                await asyncio.gather(*acknowledgements)
            if self._begun.is_set():
                await self._writer.commit()
                self._begun.clear()
            self.offsets.mark_committed(due)

    async def _begin(self) -> None:
        if not self._begun.is_set():
            await self._writer.begin()
            self._begun.set()
