"""A worker kept in its group. When Kafka fails it, all that is in flight is dropped, and it starts afresh."""

import asyncio
import math
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress

import structlog
from aiokafka import errors

from headrace.pipeline.executor import Executor
from headrace.producers.kafka.cluster import open_cluster
from headrace.producers.kafka.connections import Unreachable, denial, open_producer, unattended
from headrace.producers.kafka.coordinator import Interrupted
from headrace.producers.kafka.writer import Refused, Writer
from headrace.schemas.errors import HeadraceError, ServiceError
from headrace.schemas.service import Service
from headrace.worker.answering.route import Route
from headrace.worker.group.commits import Commits, Transactions
from headrace.worker.group.eviction import evict_dead_members, worker_name
from headrace.worker.loop import Worker
from headrace.worker.monitoring.health import Health
from headrace.worker.process.workloads import Duty
from headrace.worker.publishing.publisher import Publisher

log = structlog.get_logger(__name__)

_PAUSE_S = 0.5
_CONNECT_S = 60
_REFUSAL_MEMORY_S = 60
_MIN_TRANSACTION_TIMEOUT_MS = 10_000
# What any outage may cause, besides the errors that aiokafka marks as retriable.
_PASSING = (
    *(Interrupted, Unreachable, errors.KafkaTimeoutError, errors.ProducerFenced, errors.InvalidProducerEpoch),
    *(errors.InvalidTxnState, errors.InvalidProducerIdMapping, errors.OutOfOrderSequenceNumber),
)


class Membership:
    def __init__(self, service: Service, duties: Sequence[Duty], executor: Executor, health: Health) -> None:
        self._service = service
        self._health = health
        self._routes = [Route(service, duty, executor, worker_name()) for duty in duties]
        self._name = duties[0].group(service)
        # Starting a producer aborts what the last one of the same id left open.
        self._transactional_id = f"{self._name}.{uuid.uuid4().hex}"
        self._has_joined = False

    async def run(self, stop: asyncio.Event, joined: Callable[[], None]) -> None:
        """Raises for what waiting can't cure: a denial, a failure at the start, or one refusal twice in a minute."""

        def on_join() -> None:
            self._has_joined = True
            self._health.resume(self)
            joined()

        refusals: dict[str, float] = {}
        while not stop.is_set():
            try:
                await self._connect_and_serve(stop, on_join)
                return
            except (errors.KafkaError, Interrupted, Unreachable, Refused) as error:
                if denied := denial(error):
                    raise HeadraceError(denied) from None
                reason, now = str(error), time.monotonic()
                if stop.is_set() or (isinstance(error, Unreachable) and not self._has_joined):
                    raise
                if not _is_passing(error):
                    if now - refusals.get(reason, -math.inf) < _REFUSAL_MEMORY_S:
                        raise
                    refusals = {reason: now}
                self._health.pause(self, f"rejoining the group: {reason}")
            finally:
                for route in self._routes:
                    route.backlog.clear()
                    route.close()
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), _PAUSE_S)

    async def _connect_and_serve(self, stop: asyncio.Event, joined: Callable[[], None]) -> None:
        async with AsyncExitStack() as stack:
            # aiokafka would look for a coordinator for ever.
            connecting, stopping = unattended(self._connect(stack, joined)), unattended(stop.wait())
            try:
                await asyncio.wait([connecting, stopping], timeout=_CONNECT_S, return_when=asyncio.FIRST_COMPLETED)
            finally:
                stopping.cancel()
                connecting.cancel()
                await asyncio.wait([connecting])
            if not connecting.cancelled():
                await connecting.result().run(stop)
            elif not stop.is_set():
                raise Interrupted(f"could not connect to Kafka within {_CONNECT_S} s")

    async def _connect(self, stack: AsyncExitStack, joined: Callable[[], None]) -> Worker:
        service, routes = self._service, self._routes
        written = [name for route in routes for name in route.duty.written_topics]
        async with open_cluster(service) as cluster:
            topics = await cluster.require([*(route.endpoint.topics.requests for route in routes), *written])
            if cluster.embedded and service.file.worker.processes > 1:
                raise ServiceError("the embedded broker serves one worker only; use --processes 1, or Apache Kafka")
            alone = cluster.embedded or not await evict_dead_members(cluster.admin, self._name)
        for route in routes:
            route.first_partitions = route.first_partitions or topics[route.endpoint.topics.requests].partitions
        options: dict[str, object] = {}
        if service.file.delivery == "exactly_once" and cluster.embedded:
            log.warning("the embedded broker has no transactions, so delivery is at least once")
        elif service.file.delivery == "exactly_once":
            timeout_ms = max(service.file.kafka.session_timeout_ms, _MIN_TRANSACTION_TIMEOUT_MS)
            options = {"transactional_id": self._transactional_id, "transaction_timeout_ms": timeout_ms}
            # A transaction is refused, and retried, until the broker has finished off the one before it.
            options["retry_backoff_ms"] = 10
        producer = await stack.enter_async_context(open_producer(service, map(topics.__getitem__, written), **options))
        publisher = Publisher(Writer(producer), topics)
        commits = Transactions(publisher, producer) if options else Commits(publisher)
        worker = Worker(service, routes, publisher, commits, self._health, joined)
        is_live_shadow = routes[0].shadow and not routes[0].duty.backfill
        worker.group.skips_backlog = bool(alone and is_live_shadow and not self._has_joined)
        await stack.enter_async_context(worker.group.join())
        return worker


def _is_passing(error: BaseException | None) -> bool:
    return error is not None and (
        isinstance(error, _PASSING) or getattr(error, "retriable", False) or _is_passing(error.__cause__)
    )
