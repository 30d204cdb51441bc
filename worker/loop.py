"""The worker's loop: fetch, admit a batch, answer it, publish, and commit once that is acknowledged."""

import asyncio
import itertools
import time
import uuid
from collections import Counter
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import structlog
from aiokafka.errors import KafkaError

from headrace.producers.kafka.coordinator import Interrupted
from headrace.schemas.errors import first_of
from headrace.schemas.service import Service
from headrace.worker.answering.route import Answered, Route
from headrace.worker.batching import Run
from headrace.worker.group.assignor import Offer
from headrace.worker.group.commits import Commits
from headrace.worker.group.consumer import Group
from headrace.worker.monitoring.health import Health
from headrace.worker.publishing.delivery import Delivery, Turn
from headrace.worker.publishing.publisher import Publisher

log = structlog.get_logger(__name__)

# Beyond those on the executor, this many batches may be waiting for the broker or for a retry.
_WAITING_BATCHES = 6
_RETRY_PAUSES_S = (0.1, 0.2, 0.5, 1, 2)
_REPORT_INTERVAL_S = 5
_LAG_INTERVAL_S = 2
_LATE_S = 5
_STALL_S = 60


class Worker:
    """One member of one consumer group, for as long as its connections last."""

    def __init__(
        self,
        service: Service,
        routes: Sequence[Route],
        publisher: Publisher,
        commits: Commits,
        health: Health,
        joined: Callable[[], None],
    ) -> None:
        self.group = Group(service, routes, commits, self._drain, joined, health)
        self._drain_timeout_s = service.file.worker.drain_timeout_s
        self._routes = routes
        self._commits = commits
        self._health = health
        self._delivery = Delivery(publisher, commits, health)
        self._batch_ids = map(f"{uuid.uuid4().hex[:12]}-{{}}".format, itertools.count())
        self._idle_threads = {route: route.threads for route in routes}
        self._in_flight: Mapping[Route, dict[asyncio.Task[None], list[Turn]]] = {route: {} for route in routes}
        #: The waits that may last long, and that a drain gives up.
        self._patient: set[asyncio.Future[Any]] = set()
        self._draining = False
        self._changed = asyncio.Event()

    async def run(self, stop: asyncio.Event) -> None:
        """Serve until `stop` is set, then drain. Any failure leaves what is unanswered uncommitted."""
        try:
            async with asyncio.TaskGroup() as self._tasks:
                jobs = (
                    self.group.keep_fetching(self._changed.set),
                    self._admit(),
                    self._commits.keep_committing(),
                    self._keep_watch(),
                    self._keep_probing(),
                    self._keep_measuring_lag(),
                )
                fetching, admitting, *chores = map(self._tasks.create_task, jobs)
                await stop.wait()
                fetching.cancel()
                admitting.cancel()
                log.info("draining", batches=sum(map(len, self._in_flight.values())))
                await self._leave()
                for chore in chores:
                    chore.cancel()
        except ExceptionGroup as errors:
            raise (error := first_of(errors)) from error.__cause__
        finally:
            self.group.close()
            self._health.resume(self)
            self._health.metrics.set_lags(self.group.name, {})
            self._report()

    async def _admit(self) -> None:
        """Form a batch whenever a variant's threads have room, from all that is waiting for it."""
        while True:
            self._changed.clear()
            wait_s = None
            for route in self._routes:
                has_room = self._idle_threads[route] and len(self._in_flight[route]) < route.threads + _WAITING_BATCHES
                if not has_room or (due := route.backlog.ready_at()) is None:
                    continue
                if (early_s := (due - time.time_ns()) / 1e9) > 0:
                    wait_s = min(wait_s or early_s, early_s)
                else:
                    self._start(route, list(map(self._delivery.line_up, route.backlog.take())))
            with suppress(TimeoutError):
                async with asyncio.timeout(wait_s):
                    await self._changed.wait()

    def _start(self, route: Route, turns: list[Turn]) -> None:
        self._idle_threads[route] -= 1
        task = self._tasks.create_task(self._serve(route, turns))
        self._in_flight[route][task] = turns
        task.add_done_callback(partial(self._finished, route))
        self.group.made_room()
        self._changed.set()

    async def _serve(self, route: Route, turns: list[Turn]) -> None:
        try:
            batch = await self._answer(route, [turn.run for turn in turns])
        finally:
            self._idle_threads[route] += 1
            self._changed.set()
        pauses = itertools.chain(_RETRY_PAUSES_S, itertools.repeat(_RETRY_PAUSES_S[-1]))
        while turns := await self._delivery.publish(route, batch, turns):
            self._health.pause(asyncio.current_task(), batch.waiting)
            batch = await self._patiently(self._retry(route, batch, turns, next(pauses)))

    async def _retry(self, route: Route, batch: Answered, turns: list[Turn], pause_s: float) -> Answered:
        await asyncio.sleep(pause_s)
        # After a long line of bad requests, only a later one can show that the op works. Its answer is dropped.
        if any(part.needs_witness for part in batch.parts) and (newest := route.backlog.newest()):
            await self._answer(route, newest)
        return await self._answer(route, [turn.run for turn in turns])

    async def _answer(self, route: Route, runs: list[Run]) -> Answered:
        deaths = self._commits.deaths
        if suspects := [deaths[run.partition] for run in runs if deaths[run.partition].suspects(run.start_offset)]:
            batch = await self._patiently(route.answer(self._batch_ids, runs, in_child=True))
            for suspect in suspects:
                suspect.tried(batch.took_ns / 1e9, batch.has_killer)
            return batch
        return await route.answer(self._batch_ids, runs)

    async def _patiently(self, answering: Coroutine[Any, Any, Answered]) -> Answered:
        self._patient.add(task := asyncio.create_task(answering))
        task.add_done_callback(self._patient.discard)
        if self._draining:
            task.cancel()
        return await task

    def _finished(self, route: Route, task: asyncio.Task[None]) -> None:
        for turn in self._in_flight[route].pop(task):
            turn.end(published=False)
        self._health.resume(task)
        self._changed.set()

    async def _drain(self) -> None:
        """Let the batches in flight finish. Those that wait for a retry or a child are left to the next owner."""
        self._draining = True
        for wait in self._patient:
            wait.cancel()
        if tasks := set().union(*self._in_flight.values()):
            _, unfinished = await asyncio.wait(tasks, timeout=self._drain_timeout_s)
            if unfinished:
                raise self._too_slow()
        self._delivery.forget()
        self._draining = False

    async def _leave(self) -> None:
        try:
            async with asyncio.timeout(self._drain_timeout_s):
                await self.group.leave_partitions()
        except TimeoutError:
            raise self._too_slow() from None
        self.group.close()

    def _too_slow(self) -> Interrupted:
        return Interrupted(f"could not drain within {self._drain_timeout_s:g} s; the rest is left uncommitted")

    async def _keep_watch(self) -> None:
        for second in itertools.count(1):
            await asyncio.sleep(1)
            if (waited_s := self._commits.waited_s()) > _STALL_S:
                raise Interrupted(f"Kafka has not answered for {_STALL_S} s")
            if waited_s > _LATE_S:
                self._health.pause(self, "waiting for Kafka")
            else:
                self._health.resume(self)
            self.group.pass_empty_offsets()
            if not second % _REPORT_INTERVAL_S:
                self._report()

    async def _keep_probing(self) -> None:
        """aiokafka waits for a broker for ever and says nothing, so an idle worker would not notice an outage."""
        while True:
            await asyncio.sleep(_LATE_S)
            with self._commits.awaiting_kafka():
                while not await self.group.reaches_kafka():  # noqa: ASYNC110
                    await asyncio.sleep(1)

    async def _keep_measuring_lag(self) -> None:
        """While the brokers don't answer there is no figure, rather than an old one."""
        duties = [(Offer.of(route.duty), route.duty) for route in self._routes]
        while True:
            await asyncio.sleep(_LAG_INTERVAL_S)
            lags: dict[Any, int] = {}
            with suppress(KafkaError, TimeoutError):
                async with asyncio.timeout(_LATE_S):
                    lags = await self.group.lags()
            labelled: dict[tuple[str, ...], int] = {
                (duty.endpoint.name, duty.shadow.name if duty.shadow else duty.tag, one.topic, str(one.partition)): lag
                for one, lag in lags.items()
                for offer, duty in duties
                if offer.covers(one)
            }
            self._health.metrics.set_lags(self.group.name, labelled)

    def _report(self) -> None:
        for route in self._routes:
            route.doubt_filter()
        failures: Counter[str] = self._delivery.failures
        if failures:
            log.warning("requests failed", **failures)
            failures.clear()
