"""The worker's place in its consumer group: what it fetches, and what it commits."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from typing import Any

import structlog
from aiokafka import ConsumerRebalanceListener
from aiokafka.errors import CommitFailedError, IllegalStateError

from headrace.producers.cluster import new_consumer
from headrace.producers.record_batches import unpack_in_bulk
from headrace.schemas.service import Service
from headrace.worker.assignor import Assignor, Offer, Partition
from headrace.worker.batching import Run
from headrace.worker.eviction import worker_name
from headrace.worker.health import Health
from headrace.worker.offsets import Offsets
from headrace.worker.route import Route

log = structlog.get_logger(__name__)

_COMMIT_INTERVAL_S = 0.1
# Above the longest drain. aiokafka's default is the session timeout.
_REBALANCE_TIMEOUT_MS = 300_000


class Group(ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(
        self,
        service: Service,
        routes: Sequence[Route],
        drain: Callable[[], Awaitable[None]],
        joined: Callable[[], None],
        health: Health,
    ) -> None:
        session_ms = service.file.kafka.session_timeout_ms
        self.name = routes[0].duty.group(service)
        self._offers = {route: Offer.of(route.duty) for route in routes}
        self._health = health
        #: A shadow that nobody was running starts from the present.
        self.skips_backlog = False
        self.consumer = new_consumer(
            service,
            group_id=self.name,
            client_id=worker_name(),
            auto_offset_reset="latest" if routes[0].shadow else "earliest",
            partition_assignment_strategy=[Assignor(list(self._offers.values()), self._report_unserved)],
            session_timeout_ms=session_ms,
            # A member learns of a rebalance from its next heartbeat, and until then the others wait.
            heartbeat_interval_ms=min(500, session_ms // 3),
            rebalance_timeout_ms=_REBALANCE_TIMEOUT_MS,
        )
        self.offsets: Offsets[Any] = Offsets()
        self._routes = routes
        self._budget = service.file.worker.max_waiting_bytes
        self._drain = drain
        self._joined = joined
        self._served: dict[Any, Route] = {}
        self._room = asyncio.Event()
        self._committing = asyncio.Lock()

    async def start(self) -> None:
        self.consumer.subscribe(list({offer.topic for offer in self._offers.values()}), listener=self)
        await self.consumer.start()
        unpack_in_bulk(self.consumer)

    async def stop(self) -> None:
        await self.consumer.stop()

    async def fetch(self) -> bool:
        """Add to the backlogs of the partitions that have room. Returns whether anything came.

        The others are left unread: aiokafka holds one fetch for each, still packed, and asks for no more.
        """
        share = self._budget // max(len(self._served), 1)
        wanted = [one for one, route in self._served.items() if route.backlog.memory_of(one) < share]
        if self._served and not wanted:
            self._room.clear()
            await self._room.wait()
            return False
        # A partition that gains room is not noticed until the wait ends.
        wait_ms = 200 if len(wanted) == len(self._served) else 10
        fetched = await self.consumer.getmany(*wanted, timeout_ms=wait_ms)
        for partition, records in fetched.items():
            self._served[partition].backlog.add(Run.of(partition, records, time.time_ns()))
        return bool(fetched)

    def made_room(self) -> None:
        self._room.set()

    def drop_waiting(self) -> None:
        """What is in no batch yet is uncommitted, and goes to the partition's next owner."""
        self._served = {}
        for route in self._routes:
            route.backlog.clear()
        self._room.set()

    async def keep_committing(self) -> None:
        while True:
            await asyncio.sleep(_COMMIT_INTERVAL_S)
            await self.commit()

    async def commit(self) -> None:
        async with self._committing:
            if due := dict(self.offsets.due):
                try:
                    await self.consumer.commit(due)
                except (CommitFailedError, IllegalStateError):
                    log.warning("the group moved on before a commit; some requests may be answered twice")
                self.offsets.committed(due)

    async def on_partitions_revoked(self, revoked: Iterable[Any]) -> None:
        self.drop_waiting()
        await self._drain()
        await self.commit()
        self.offsets = Offsets()

    async def on_partitions_assigned(self, assigned: Collection[Any]) -> None:
        offers = self._offers.items()
        self._served = {one: route for one in sorted(assigned) for route, offer in offers if offer.covers(one)}
        if self.skips_backlog and assigned:
            await self.consumer.seek_to_end(*assigned)
        self.skips_backlog = False
        log.info("assigned", group=self.name, partitions=[f"{one.topic}:{one.partition}" for one in self._served])
        self._joined()

    def _report_unserved(self, partitions: list[Partition]) -> None:
        if not self._routes[0].shadow:
            topics = {offer.topic for offer in self._offers.values()} | {topic for topic, _ in partitions}
            for topic in topics:
                numbers = [number for name, number in partitions if name == topic]
                self._health.unserved_partitions.labels(topic).set(len(numbers))
                if numbers:
                    log.warning("no worker serves these partitions, so they wait", topic=topic, partitions=numbers)
