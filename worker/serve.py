"""Builds a worker's parts, and keeps a loop running in each of its groups: the service's, and each shadow's."""

import asyncio
import math
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress

import structlog

from headrace.pipeline.engines.engine import DeviceFault
from headrace.pipeline.running.executor import Executor
from headrace.producers.kafka.cluster import open_cluster
from headrace.producers.kafka.connections import unattended
from headrace.producers.kafka.errors import Interrupted, KafkaError, Refused, Unreachable, denial, is_passing
from headrace.producers.kafka.types import Topic
from headrace.producers.kafka.writer import Writer, open_writer
from headrace.schemas.errors import HeadraceError, ServiceError, first_of
from headrace.schemas.service.service import Service
from headrace.worker.admission import Admission
from headrace.worker.answering.route import Route
from headrace.worker.group.commits import Commits, Transactions
from headrace.worker.group.consumer import GroupConsumer
from headrace.worker.group.eviction import evict_dead_members, proof_of_life, worker_name
from headrace.worker.loop import Loop
from headrace.worker.monitoring.monitor import Monitor
from headrace.worker.monitoring.otlp_settings import open_spans
from headrace.worker.monitoring.stalls import Stalls
from headrace.worker.monitoring.watchdog import Watchdog
from headrace.worker.process.workloads import Workload
from headrace.worker.publishing.publisher import Publisher
from headrace.worker.publishing.timings import TimingsWriter

log = structlog.get_logger(__name__)

_PAUSE_S = 0.5
_CONNECT_S = 60
_REFUSAL_MEMORY_S = 60
_MIN_TRANSACTION_TIMEOUT_MS = 10_000


async def serve(
    service: Service,
    workloads: Sequence[Workload],
    executor: Executor,
    monitor: Monitor,
    watchdog: Watchdog,
    stop: asyncio.Event,
) -> None:
    health, groups = monitor.health, defaultdict[str, list[Workload]](list)
    for workload in workloads:
        groups[workload.group(service)].append(workload)
    essential = {service.name} & groups.keys() or set(groups)
    joining = set(essential)

    def joined(group: str) -> None:
        joining.discard(group)
        if not joining and health.state == "starting":
            health.state = "serving"
            log.info("ready", service=service.name)

    async def work(group: str) -> None:
        try:
            with proof_of_life() as client_id:
                routes = [Route(service, workload, executor, worker_name()) for workload in groups[group]]
                await _Membership(service, routes, monitor, client_id, lambda: joined(group)).run(stop)
        except Exception as error:
            if group in essential or isinstance(error, DeviceFault):
                raise
            log.error("a shadow stopped; its primary goes on", group=group, error=_describe(error))

    monitor.metrics.follow(service, workloads, executor)
    with open_spans(service) as monitor.spans:
        try:
            async with asyncio.TaskGroup() as tasks:
                beating = watchdog.keep_beating(monitor.metrics.loop_cpu.labels().inc)
                chores = [beating, monitor.keep_probing_gpu(executor), monitor.keep_logging_failures()]
                running = list(map(tasks.create_task, chores))
                await asyncio.wait([tasks.create_task(work(group)) for group in groups])
                for chore in running:
                    chore.cancel()
        except ExceptionGroup as errors:
            error = first_of(errors)
            health.fault = _describe(error)
            raise error from error.__cause__


def _describe(error: BaseException) -> str:
    """Any other exception's message might quote a request."""
    return str(error) if isinstance(error, (HeadraceError, KafkaError)) else type(error).__name__


class _Membership:
    """When Kafka fails a loop, all that is in flight is dropped, and a new one begins from the committed offsets."""

    def __init__(
        self, service: Service, routes: Sequence[Route], monitor: Monitor, client_id: str, joined: Callable[[], None]
    ) -> None:
        self._service, self._routes, self._monitor = service, routes, monitor
        self._client_id, self._joined = client_id, joined
        self._name = routes[0].workload.group(service)
        self._has_joined = False
        self._transactional_id: str | None = None

    async def run(self, stop: asyncio.Event) -> None:
        """Raises for what waiting can't cure: a denial, a failure at the start, or one refusal twice in a minute."""
        refusals: dict[str, float] = {}
        while not stop.is_set():
            try:
                await self._connect_and_serve(stop)
                return
            except (KafkaError, Interrupted, Unreachable, Refused) as error:
                if denied := denial(error):
                    raise HeadraceError(denied) from None
                reason, now = str(error), time.monotonic()
                if stop.is_set() or (isinstance(error, Unreachable) and not self._has_joined):
                    raise
                if not is_passing(error):
                    if now - refusals.get(reason, -math.inf) < _REFUSAL_MEMORY_S:
                        raise
                    refusals = {reason: now}
                self._monitor.health.pause(self, f"rejoining the group: {reason}")
            finally:
                for route in self._routes:
                    route.disconnect()
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), _PAUSE_S)

    def _on_join(self) -> None:
        self._has_joined = True
        self._monitor.health.resume(self)
        self._joined()

    async def _connect_and_serve(self, stop: asyncio.Event) -> None:
        async with AsyncExitStack() as stack:
            # The client would look for a coordinator for ever.
            connecting, stopping = unattended(self._connect(stack)), unattended(stop.wait())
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

    async def _connect(self, stack: AsyncExitStack) -> Loop:
        service, routes, monitor = self._service, self._routes, self._monitor
        written = [name for route in routes for name in route.workload.written_topics]
        async with open_cluster(service) as cluster:
            topics = await cluster.require([*(route.endpoint.topics.requests for route in routes), *written])
            if cluster.embedded and service.file.worker.processes > 1:
                raise ServiceError("the embedded broker serves one worker only; use --processes 1, or Apache Kafka")
            alone = cluster.embedded or not await evict_dead_members(cluster, self._name, self._client_id)
        for route in routes:
            route.connect(topics)
        writer = await self._open_writer(stack, [topics[name] for name in written], cluster.embedded)
        timings, stalls, admission = (
            TimingsWriter(writer, topics),
            Stalls(monitor.health),
            Admission(routes, monitor.health),
        )
        commits = Transactions(timings, stalls, writer) if writer.is_transactional else Commits(timings, stalls)
        consumer = GroupConsumer(service, routes, admission, commits, monitor, stalls)
        # A shadow that nobody was running starts from the present.
        skips_backlog = bool(
            alone and routes[0].workload.shadow and not routes[0].workload.backfill and not self._has_joined
        )
        await stack.enter_async_context(consumer.join(self._client_id, skips_backlog, self._on_join))
        return Loop(consumer, admission, Publisher(writer, topics, timings, commits, monitor), commits, monitor.health)

    async def _open_writer(self, stack: AsyncExitStack, topics: list[Topic], is_embedded: bool) -> Writer:
        file = self._service.file
        timeout_ms = max(file.kafka.session_timeout_ms, _MIN_TRANSACTION_TIMEOUT_MS)
        if file.delivery == "exactly_once" and is_embedded:
            log.warning("the embedded broker has no transactions, so delivery is at least once")
        elif file.delivery == "exactly_once":
            # Opening the last id aborts what it left open. But a broker may lose such an abort, and the next commit
            # under that id would then commit those records too. So each writer has a new one.
            if self._transactional_id:
                async with open_writer(self._service, topics, None, self._transactional_id, timeout_ms):
                    pass
            self._transactional_id = f"{self._name}.{uuid.uuid4().hex}"
        opening = open_writer(self._service, topics, None, self._transactional_id, timeout_ms)
        return await stack.enter_async_context(opening)
