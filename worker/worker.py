"""The worker's loop: fetch, admit a batch, answer it, publish, and commit once that is acknowledged."""

import asyncio
import itertools
import os
import socket
import time
import uuid
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from typing import Any

import structlog

from headrace.pipeline.executor import Executor
from headrace.producers.cluster import new_producer, open_cluster
from headrace.schemas.errors import HeadraceError
from headrace.schemas.service import Service
from headrace.worker.batching import Run
from headrace.worker.group import Group
from headrace.worker.health import Health
from headrace.worker.publisher import Publisher
from headrace.worker.route import Answered, Route

log = structlog.get_logger(__name__)

# Beyond those on the executor, this many batches may be waiting for the broker.
_PUBLISHING_BATCHES = 6
_CLOSE_TIMEOUT_S = 3
_REPORT_INTERVAL_S = 5


def workflows_of(service: Service) -> list[str]:
    if not service.endpoints:
        raise service.source.error((), "the service has no endpoints to serve")
    return [variant.workflow for endpoint in service.endpoints.values() for variant in endpoint.variants]


class Worker:
    def __init__(self, service: Service, executor: Executor, health: Health) -> None:
        self._service = service
        self._health = health
        name = f"{socket.gethostname()}-{os.getpid()}"
        self._routes = deque(
            Route(service, endpoint, variant, executor, name)
            for endpoint in service.endpoints.values()
            for variant in endpoint.variants
        )
        self._batch_ids = map(f"{uuid.uuid4().hex[:12]}-{{}}".format, itertools.count())
        self._idle_threads = executor.threads
        self._max_in_flight = executor.threads + _PUBLISHING_BATCHES
        self._in_flight: set[asyncio.Task[None]] = set()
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
                error = errors.exceptions[0]
                self._health.fault = str(error) if isinstance(error, HeadraceError) else type(error).__name__
                raise error from error.__cause__

    async def _fetch(self) -> None:
        while True:
            if await self._group.fetch():
                self._changed.set()
                # aiokafka returns what it holds without yielding.
                await asyncio.sleep(0)

    async def _admit(self) -> None:
        """Form a batch whenever the executor has room, from all that is waiting. Variants take turns."""
        while True:
            self._changed.clear()
            wait_s = None
            for route in list(self._routes):
                has_room = self._idle_threads and len(self._in_flight) < self._max_in_flight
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
        self._idle_threads -= 1
        task = self._tasks.create_task(self._serve(route, runs, turns))
        self._in_flight.add(task)
        task.add_done_callback(self._finished)
        self._routes.remove(route)
        self._routes.append(route)
        self._group.made_room()
        self._changed.set()

    async def _serve(
        self, route: Route, runs: list[Run], turns: list[tuple[asyncio.Event | None, asyncio.Event]]
    ) -> None:
        batch = await route.answer(next(self._batch_ids), runs)
        self._idle_threads += 1
        self._changed.set()
        starts = itertools.accumulate((len(run.records) for run in runs), initial=0)
        sends = [self._publish(batch, run, start, *turn) for run, start, turn in zip(runs, starts, turns, strict=False)]
        queued = await asyncio.gather(*sends, self._publisher.timings(batch))
        await asyncio.gather(*itertools.chain.from_iterable(queued))
        for run in runs:
            self._group.offsets.acknowledge(run.partition, run.end_offset)
        self._failures.update(failure.code for failure in batch.requests.failures.values())

    async def _publish(
        self, batch: Answered, run: Run, start: int, previous: asyncio.Event | None, queued: asyncio.Event
    ) -> list[Awaitable[Any]]:
        """A partition's results leave in request order, whichever batch finishes first."""
        if previous:
            await previous.wait()
        acknowledgements = await self._publisher.results(batch, run, start)
        queued.set()
        return acknowledgements

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._in_flight.discard(task)
        self._changed.set()

    async def _drain(self) -> None:
        if self._in_flight:
            await asyncio.wait(self._in_flight)

    async def _drain_to_exit(self) -> None:
        limit = self._service.file.worker.drain_timeout_s
        log.info("draining", batches=len(self._in_flight))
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

    def _joined(self) -> None:
        if self._health.state == "starting":
            self._health.state = "serving"
            log.info("ready", service=self._service.name)

    async def _connect(self, stack: AsyncExitStack) -> None:
        endpoints = self._service.endpoints.values()
        async with open_cluster(self._service) as cluster:
            topics = await cluster.require(name for endpoint in endpoints for name in endpoint.topics)
        producer = new_producer(self._service, [topics[name] for one in endpoints for name in one.topics[1:]])
        self._publisher = Publisher(producer, topics)
        self._group = Group(self._service, list(self._routes), self._drain, self._joined)
        for client in (producer, self._group):
            stack.push_async_callback(_close, client.stop)
            await client.start()


async def _close(stop: Callable[[], Awaitable[None]]) -> None:
    """With the broker away, aiokafka would wait for it for ever."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_CLOSE_TIMEOUT_S):
            await stop()
