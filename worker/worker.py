"""The worker's loop: fetch, admit a batch, answer it, publish, and commit once that is acknowledged."""

import asyncio
import itertools
import time
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

import structlog

from headrace.pipeline.executor import Executor
from headrace.producers.cluster import close_client, new_producer, open_cluster
from headrace.producers.writer import Writer
from headrace.schemas.errors import HeadraceError
from headrace.schemas.service import Service
from headrace.worker.batching import Run
from headrace.worker.duties import Duty
from headrace.worker.eviction import evict_dead_members, worker_name
from headrace.worker.group import Group
from headrace.worker.health import Health
from headrace.worker.publisher import Publisher
from headrace.worker.route import Answered, Route

log = structlog.get_logger(__name__)

# Beyond those on the executor, this many batches may be waiting for the broker.
_PUBLISHING_BATCHES = 6
_REPORT_INTERVAL_S = 5


class Worker:
    """One member of one consumer group."""

    def __init__(
        self, service: Service, duties: Sequence[Duty], executor: Executor, health: Health, joined: Callable[[], None]
    ) -> None:
        self._service = service
        self._health = health
        self._routes = [Route(service, duty, executor, worker_name()) for duty in duties]
        self._group = Group(service, self._routes, self._drain, joined, health)
        self._batch_ids = map(f"{uuid.uuid4().hex[:12]}-{{}}".format, itertools.count())
        self._idle_threads = dict.fromkeys(self._routes, executor.threads)
        self._max_in_flight = executor.threads + _PUBLISHING_BATCHES
        self._in_flight: dict[Route, set[asyncio.Task[None]]] = {route: set() for route in self._routes}
        #: For each partition, set once its latest run's results are queued to be sent.
        self._queued: dict[Any, asyncio.Event] = {}
        self._changed = asyncio.Event()
        self._failures: Counter[str] = Counter()

    async def run(self, stop: asyncio.Event) -> None:
        """Serve until `stop` is set, then drain. Any failure leaves what is unanswered uncommitted."""
        async with AsyncExitStack() as stack:
            await self._connect(stack)
            try:
                async with asyncio.TaskGroup() as self._tasks:
                    jobs = (
                        self._fetch(),
                        self._admit(),
                        self._group.keep_committing(),
                        self._keep_reporting(),
                    )
                    fetching, admitting, *chores = map(self._tasks.create_task, jobs)
                    await stop.wait()
                    self._health.state = "draining"
                    fetching.cancel()
                    admitting.cancel()
                    await self._drain_to_exit()
                    for chore in chores:
                        chore.cancel()
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from errors.exceptions[0].__cause__

    async def _fetch(self) -> None:
        while True:
            if await self._group.fetch():
                self._changed.set()
                # aiokafka returns what it holds without yielding.
                await asyncio.sleep(0)

    async def _admit(self) -> None:
        """Form a batch whenever a variant's threads have room, from all that is waiting for it."""
        while True:
            self._changed.clear()
            wait_s = None
            for route in self._routes:
                has_room = self._idle_threads[route] and len(self._in_flight[route]) < self._max_in_flight
                if not has_room or (due := route.backlog.ready_at()) is None:
                    continue
                if (early_s := (due - time.time_ns()) / 1e9) > 0:
                    wait_s = min(wait_s or early_s, early_s)
                else:
                    self._start(route, route.backlog.take())
            with suppress(TimeoutError):
                async with asyncio.timeout(wait_s):
                    await self._changed.wait()

    def _start(self, route: Route, runs: list[Run]) -> None:
        turns = []
        for run in runs:
            self._group.offsets.open(run.partition, run.end_offset)
            turns.append((self._queued.get(run.partition), queued := asyncio.Event()))
            self._queued[run.partition] = queued
        self._idle_threads[route] -= 1
        task = self._tasks.create_task(self._serve(route, runs, turns))
        self._in_flight[route].add(task)
        task.add_done_callback(partial(self._finished, route))
        self._group.made_room()
        self._changed.set()

    async def _serve(
        self, route: Route, runs: list[Run], turns: list[tuple[asyncio.Event | None, asyncio.Event]]
    ) -> None:
        batch = await route.answer(self._batch_ids, runs)
        self._idle_threads[route] += 1
        self._changed.set()
        starts = itertools.accumulate((len(run.records) for run in runs), initial=0)
        sends = [
            self._publish(route, batch, run, start, *turn)
            for run, start, turn in zip(runs, starts, turns, strict=False)
        ]
        queued = await asyncio.gather(*sends, self._publisher.timings(route, batch))
        await asyncio.gather(*itertools.chain.from_iterable(queued))
        for run in runs:
            self._group.offsets.acknowledge(run.partition, run.end_offset)
        self._failures.update(failure.code for failure in batch.failures.values())

    async def _publish(
        self, route: Route, batch: Answered, run: Run, start: int, previous: asyncio.Event | None, queued: asyncio.Event
    ) -> list[Awaitable[Any]]:
        """A partition's results leave in request order, whichever batch finishes first."""
        if previous:
            await previous.wait()
        acknowledgements = await self._publisher.results(route, batch, run, start)
        queued.set()
        return acknowledgements

    def _finished(self, route: Route, task: asyncio.Task[None]) -> None:
        self._in_flight[route].discard(task)
        self._changed.set()

    async def _drain(self) -> None:
        if tasks := set().union(*self._in_flight.values()):
            await asyncio.wait(tasks)

    async def _drain_to_exit(self) -> None:
        limit = self._service.file.worker.drain_timeout_s
        log.info("draining", batches=sum(map(len, self._in_flight.values())))
        try:
            async with asyncio.timeout(limit):
                await self._drain()
                await self._group.commit()
        except TimeoutError:
            raise HeadraceError(f"could not drain within {limit:g} s; the rest is left to the next worker") from None
        self._report()

    async def _keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(_REPORT_INTERVAL_S)
            self._report()

    def _report(self) -> None:
        if self._failures:
            log.warning("requests failed", **self._failures)
            self._failures.clear()

    async def _connect(self, stack: AsyncExitStack) -> None:
        written = [name for route in self._routes for name in route.written_topics]
        async with open_cluster(self._service) as cluster:
            topics = await cluster.require([*(route.endpoint.topics.requests for route in self._routes), *written])
            alone = cluster.embedded or not await evict_dead_members(cluster.admin, self._group.name)
        self._group.skips_backlog = bool(alone and self._routes[0].shadow)
        producer = new_producer(self._service, map(topics.__getitem__, written))
        self._publisher = Publisher(Writer(producer), topics)
        for client in (producer, self._group):
            stack.push_async_callback(close_client, client.stop)
            await client.start()
