"""The worker's place in its consumer group: which partitions it holds, and what it fetches from them."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any

import structlog
from aiokafka import ConsumerRebalanceListener
from aiokafka.errors import OffsetOutOfRangeError

from headrace.producers.kafka.connections import open_consumer
from headrace.producers.kafka.coordinator import Coordinator
from headrace.producers.kafka.record_batches import unpack_in_bulk
from headrace.schemas.service import Service
from headrace.schemas.service_file import Start
from headrace.worker.answering.route import Route
from headrace.worker.batching import Run
from headrace.worker.group.assignor import Assignor, Offer, Partition
from headrace.worker.group.commits import Commits
from headrace.worker.group.eviction import worker_name
from headrace.worker.monitoring.health import Health
from headrace.worker.poison.deaths import Deaths, deaths_in
from headrace.worker.starts import find_starts

log = structlog.get_logger(__name__)

# Above the longest drain. aiokafka's default is the session timeout.
_REBALANCE_TIMEOUT_MS = 300_000


class Group(ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(
        self,
        service: Service,
        routes: Sequence[Route],
        commits: Commits,
        drain: Callable[[], Awaitable[None]],
        joined: Callable[[], None],
        health: Health,
    ) -> None:
        self.name = routes[0].duty.group(service)
        #: A shadow that nobody was running starts from the present.
        self.skips_backlog = False
        self._service = service
        self._routes = routes
        self._commits = commits
        self._drain = drain
        self._joined = joined
        self._health = health
        self._offers = {route: Offer.of(route.duty) for route in routes}
        self._served: dict[Any, Route] = {}
        self._claiming: asyncio.Task[None] | None = None
        self._room = asyncio.Event()
        self._leaving = asyncio.Lock()
        # aiokafka only logs what its callbacks raise.
        self._failure: BaseException | None = None

    def join(self) -> AbstractAsyncContextManager[Any]:
        def subscribe(consumer: Any) -> None:
            self._consumer = consumer
            consumer.subscribe(list({offer.topic for offer in self._offers.values()}), listener=self)

        session_ms = self._service.file.kafka.session_timeout_ms
        return open_consumer(
            self._service,
            subscribe,
            group_id=self.name,
            client_id=worker_name(),
            auto_offset_reset="none",
            partition_assignment_strategy=[Assignor(list(self._offers.values()), self._report_unserved)],
            session_timeout_ms=session_ms,
            # A member learns of a rebalance from its next heartbeat, and until then the others wait.
            heartbeat_interval_ms=min(500, session_ms // 3),
            rebalance_timeout_ms=_REBALANCE_TIMEOUT_MS,
            # A worker that waits out an outage is not stuck, and the watchdog ends one that is.
            max_poll_interval_ms=(1 << 31) - 1,
        )

    async def keep_fetching(self, fetched: Callable[[], None]) -> None:
        unpack_in_bulk(self._consumer, self._service.file.limits.max_request_bytes)
        while True:
            if self._failure:
                raise self._failure
            try:
                if await self._fetch():
                    fetched()
                    # aiokafka returns what it holds without yielding.
                    await asyncio.sleep(0)
            except OffsetOutOfRangeError as error:
                await self._report_loss(*next(iter(error.args[0].items())))

    async def _fetch(self) -> bool:
        """Add to the backlogs of the partitions that have room. Returns whether anything came.

        The others are left unread: aiokafka holds one fetch for each, still packed, and asks for no more.
        """
        share = self._service.file.worker.max_waiting_bytes // max(len(self._served), 1)
        wanted = [one for one, route in self._served.items() if route.backlog.memory_of(one) < share]
        if not wanted:
            self._consumer._coordinator.check_errors()
            self._room.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(0.2):
                    await self._room.wait()
            return False
        # A partition that gains room is not noticed until the wait ends.
        wait_ms = 200 if len(wanted) == len(self._served) else 10
        fetched = await self._consumer.getmany(*wanted, timeout_ms=wait_ms)
        for partition, records in fetched.items():
            if route := self._served.get(partition):
                route.backlog.add(Run.of(partition, records, time.time_ns()))
        return bool(fetched)

    def made_room(self) -> None:
        self._room.set()

    def pass_empty_offsets(self) -> None:
        """Transactions' markers and aborted records get no answer, and would show as lag for ever."""
        assignment = self._consumer._subscription.subscription.assignment
        for partition, route in self._served.items():
            if not route.backlog.memory_of(partition):
                self._commits.offsets.skip_to(partition, assignment.state_value(partition).position)

    async def lags(self) -> dict[Any, int]:
        """For each partition that it serves, the offsets past the committed one. It asks the brokers."""
        ends = await self._consumer.end_offsets(list(self._served)) if self._served else {}
        committed = self._commits.offsets.committed
        return {one: max(end - committed[one], 0) for one, end in ends.items() if one in committed}

    async def reaches_kafka(self) -> bool:
        return bool(await self._consumer._client.force_metadata_update())

    async def leave_partitions(self) -> None:
        """What is in no batch yet is uncommitted, and goes to the partition's next owner."""
        async with self._leaving:
            self._served = {}
            for route in self._routes:
                route.backlog.clear()
            if self._claiming:
                self._claiming.cancel()
                await asyncio.wait([self._claiming])
            if self._failure:
                raise self._failure
            await self._drain()
            await self._commits.release()

    def close(self) -> None:
        """From here on it claims and commits nothing."""
        self._failure = self._failure or asyncio.CancelledError()
        if self._claiming:
            self._claiming.cancel()

    async def on_partitions_revoked(self, revoked: Iterable[Any]) -> None:
        try:
            if not self._failure:
                await self.leave_partitions()
        except Exception as error:
            self._failure = error

    async def on_partitions_assigned(self, assigned: Collection[Any]) -> None:
        self._consumer.pause(*assigned)
        for partition in assigned:
            # With any position at all, aiokafka does not look one up.
            self._consumer.seek(partition, 0)
        if not self._failure:
            # No heartbeats are sent until this callback returns.
            self._claiming = asyncio.create_task(self._claim(Coordinator(self._consumer), sorted(assigned)))

    async def _claim(self, coordinator: Coordinator, assigned: list[Any]) -> None:
        served = {one: route for one in assigned for route, offer in self._offers.items() if offer.covers(one)}
        try:
            committed = {} if self.skips_backlog or not assigned else await coordinator.committed(assigned)
            starts = {one: found.offset for one, found in committed.items()}
            new: defaultdict[Start, list[Any]] = defaultdict(list)
            for one, route in served.items():
                if one not in starts:
                    new[route.start_of(one.partition)].append(one)
            for start, partitions in new.items():
                starts |= await find_starts(self._consumer, partitions, start)
            deaths = {one: Deaths() for one in assigned}
            if died := {one: count for one, found in committed.items() if (count := deaths_in(found.metadata))}:
                ends = await self._consumer.end_offsets(list(died))
                deaths |= {one: Deaths(count, ends[one]) for one, count in died.items()}
            await self._commits.claim(coordinator, starts, deaths)
        except Exception as error:
            self._failure = error
            return
        for partition in assigned:
            self._consumer.seek(partition, starts[partition])
        self._consumer.resume(*assigned)
        self._served = served
        self.skips_backlog = False
        self._room.set()
        log.info("assigned", group=self.name, partitions=[f"{one.topic}:{one.partition}" for one in self._served])
        self._joined()

    async def _report_loss(self, partition: Any, offset: int) -> None:
        served = self._served
        start = (await self._consumer.beginning_offsets([partition]))[partition]
        if served is not self._served or partition not in served:
            return
        place = {"topic": partition.topic, "partition": partition.partition, "offset": offset, "resuming_at": start}
        if offset < start:
            self._health.lost_requests.labels(partition.topic).inc(start - offset)
            log.error("requests are lost: Kafka deleted them before they were answered", **place, lost=start - offset)
        else:
            log.error("the committed offset is past the end: the topic was cut or made anew", **place)
        self._consumer.seek(partition, start)

    def _report_unserved(self, partitions: list[Partition]) -> None:
        if self.name == self._service.name:
            topics = {offer.topic for offer in self._offers.values()} | {topic for topic, _ in partitions}
            for topic in topics:
                numbers = [number for name, number in partitions if name == topic]
                self._health.unserved_partitions.labels(topic).set(len(numbers))
                if numbers:
                    log.warning("no worker serves these partitions, so they wait", topic=topic, partitions=numbers)
