"""Fetch: which partitions the worker holds, where it begins on each, and what it reads from them."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeAlias

import structlog

from headrace.producers.kafka.coordinator import Committed, Coordinator
from headrace.producers.kafka.errors import Interrupted, KafkaError
from headrace.producers.kafka.member import Member, OffLog, join_group
from headrace.producers.kafka.types import Partition, Record
from headrace.schemas.service.service import Service
from headrace.schemas.service.service_file import Start
from headrace.worker.admission import Admission
from headrace.worker.answering.route import Route
from headrace.worker.batching import Run
from headrace.worker.group.assignor import Offer, TagAssignor
from headrace.worker.group.commits import Commits
from headrace.worker.monitoring.monitor import Monitor
from headrace.worker.monitoring.stalls import LATE_S, Stalls
from headrace.worker.poison.deaths import Deaths, deaths_in

log = structlog.get_logger(__name__)

Fetched: TypeAlias = dict[Partition, list[Record]]

_CHECK_S = 0.5
_LAG_INTERVAL_S = 2
_UNSETTLED_RETRY_S, _UNSETTLED_QUIET_S = 0.05, 2
_UNSETTLED = (
    "an open transaction holds the offsets of {}. Kafka aborts a dead worker's within seconds. If this lasts, the "
    "transaction hangs: find it with kafka-transactions.sh find-hanging, and abort it"
)


class GroupConsumer:
    def __init__(
        self,
        service: Service,
        routes: Sequence[Route],
        admission: Admission,
        commits: Commits,
        monitor: Monitor,
        stalls: Stalls,
    ) -> None:
        self.name = routes[0].workload.group(service)
        self._service, self._admission, self._commits = service, admission, commits
        self._monitor, self._stalls = monitor, stalls
        self._offers = {route: Offer.of(route.workload) for route in routes}
        #: Each assignment has a new one, which grows as its partitions are claimed.
        self._served: dict[Partition, Route] = {}
        self._deaths: dict[Partition, Deaths] = {}
        #: Where a partition's log was cut, which no commit may pass.
        self._cuts: dict[Partition, int] = {}
        self._claiming: asyncio.Task[None] | None = None
        self._reading: asyncio.Timeout | None = None
        self._passes_at = 0.0
        self._has_member, self._room, self._leaving = asyncio.Event(), asyncio.Event(), asyncio.Lock()
        # The client only logs what its callbacks raise.
        self._failure: BaseException | None = None

    @asynccontextmanager
    async def join(self, client_id: str, skips_backlog: bool, joined: Callable[[], None]) -> AsyncIterator[None]:
        """With `skips_backlog`, its first partitions begin at their start, whatever is committed."""
        self._skips_backlog, self._joined = skips_backlog, joined
        offers = list(self._offers.values())
        topics, assignor = {offer.topic for offer in offers}, TagAssignor(offers, self._report_unserved)
        async with join_group(self._service, self.name, client_id, topics, assignor, self) as member:
            self._member: Member = member
            self._has_member.set()
            yield

    async def keep_fetching(self, fetched: Callable[[], None]) -> None:
        while True:
            if self._failure:
                raise self._failure
            served = self._served
            try:
                if await self._fetch(served):
                    fetched()
                    # The client returns what it holds without yielding.
                    await asyncio.sleep(0)
            except OffLog as lost:
                await self._find_place(lost, served)
            if self._served and self._coordinator.remade:
                await self._start_again()

    async def _fetch(self, served: dict[Partition, Route]) -> bool:
        """Add to the backlogs of the partitions that have room. Returns whether anything came.

        The others are left unread: the client holds one fetch for each, still packed, and asks for no more.
        """
        share = self._service.file.worker.max_waiting_bytes // max(len(served), 1)
        wanted = [one for one, route in served.items() if route.backlog.memory_of(one) < share]
        if not wanted:
            self._member.raise_any_error()
            self._room.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(0.2):
                    await self._room.wait()
            return False
        # A partition that gains room is not noticed until the wait ends.
        fetched = await self._while_assigned(self._read(wanted, 200 if len(wanted) == len(served) else 10))
        if served is not self._served:
            return False
        for partition, records in fetched.items():
            if partition.topic not in self._coordinator.remade:
                served[partition].backlog.add(Run.of(partition, records, time.time_ns()))
        self._pass_empty_offsets()
        return bool(fetched)

    async def _read(self, partitions: list[Partition], timeout_ms: int) -> Fetched:
        if fetched := await self._member.fetch(timeout_ms, partitions):
            await self._coordinator.check_topics()
        return fetched

    async def _while_assigned(self, reading: Awaitable[Fetched]) -> Fetched:
        """A fetch that outlasted its assignment would take the first records of the next."""
        try:
            async with (scope := asyncio.timeout(None)):
                self._reading = scope
                return await reading
        except TimeoutError:
            if scope.expired():
                return {}
            raise
        finally:
            self._reading = None

    def made_room(self) -> None:
        self._room.set()

    def suspects(self, runs: Sequence[Run]) -> list[Deaths]:
        return [self._deaths[run.partition] for run in runs if self._deaths[run.partition].suspects(run.start_offset)]

    def chores(self) -> list[Coroutine[Any, Any, None]]:
        watching = self._stalls.keep_watch(), self._stalls.keep_probing(self._member.reaches_kafka)
        return [*watching, self._keep_checking_topics(), self._keep_measuring_lag()]

    async def leave(self) -> None:
        log.info("draining", batches=len(self._admission.in_flight))
        try:
            async with asyncio.timeout(self._service.file.worker.drain_timeout_s):
                await self._leave_partitions()
        except TimeoutError:
            raise self._too_slow() from None
        self.close()

    def close(self) -> None:
        """From here on it claims and commits nothing."""
        self._failure = self._failure or asyncio.CancelledError()
        if self._claiming:
            self._claiming.cancel()
        self._monitor.metrics.set_lags(self.name, {})

    async def on_revoked(self) -> None:
        try:
            if not self._failure:
                await self._leave_partitions()
        except Exception as error:
            self._failure = error

    def on_assigned(self, partitions: list[Partition], coordinator: Coordinator) -> None:
        if not self._failure:
            self._claiming = asyncio.create_task(self._claim_all(partitions, coordinator))

    async def _leave_partitions(self) -> None:
        """What is in no batch yet is uncommitted, and goes to the partition's next owner."""
        async with self._leaving:
            self._served = {}
            if self._reading and not self._reading.expired():
                self._reading.reschedule(0)
            for route in self._offers:
                route.backlog.clear()
            if self._claiming:
                self._claiming.cancel()
                await asyncio.wait([self._claiming])
            if self._failure:
                raise self._failure
            if not await self._admission.drain(self._service.file.worker.drain_timeout_s):
                raise self._too_slow()
            if self._commits.offsets.committed:
                await self._coordinator.check_topics(0)
            await self._commits.release()
            self._cuts.clear()

    def _too_slow(self) -> Interrupted:
        timeout_s = self._service.file.worker.drain_timeout_s
        return Interrupted(f"could not drain within {timeout_s:g} s; the rest is left uncommitted")

    async def _claim_all(self, assigned: list[Partition], coordinator: Coordinator) -> None:
        """A partition whose offset is part of an open transaction waits for it, and the others don't."""
        waiting = {one: route for one in assigned for route, offer in self._offers.items() if offer.covers(one)}
        began = time.monotonic()
        try:
            await self._has_member.wait()
            await coordinator.check_topics()
            self._coordinator, self._served, self._deaths = coordinator, {}, {}
            for route in self._offers:
                route.note_topic(coordinator.topic_ids.get(route.endpoint.topics.requests))
            await self._claim(waiting)
            log.info("assigned", group=self.name, partitions=list(map(str, sorted([*self._served, *waiting]))))
            self._skips_backlog = False
            self._joined()
            while waiting:
                if time.monotonic() - began > _UNSETTLED_QUIET_S:
                    self._monitor.health.pause(self, _UNSETTLED.format(", ".join(map(str, waiting))))
                await asyncio.sleep(max(_UNSETTLED_RETRY_S, min(1, (time.monotonic() - began) / 10)))
                await self._claim(waiting)
        except Exception as error:
            self._failure = error
        finally:
            self._monitor.health.resume(self)

    async def _claim(self, waiting: dict[Partition, Route]) -> None:
        """Those that it can, which it takes out of `waiting`."""
        found = (
            dict.fromkeys(waiting) if self._skips_backlog or not waiting else await self._coordinator.committed(waiting)
        )
        committed = {one: own for one, own in found.items() if own}
        new: defaultdict[Start, list[Partition]] = defaultdict(list)
        for one in found.keys() - committed.keys():
            new[waiting[one].start_of(one.partition)].append(one)
        for start, partitions in new.items():
            committed |= {one: Committed(at) for one, at in (await self._member.starts(partitions, start)).items()}
        died = {one: count for one, own in committed.items() if (count := deaths_in(own.metadata))}
        ends = await self._member.ends(died) if died else {}
        for one, (offset, epoch, _) in committed.items():
            self._deaths[one] = Deaths(died.get(one, 0), ends.get(one, 0))
            self._member.go_on_from(one, offset, epoch)
        await self._commits.claim(
            self._coordinator, self._describe, {one: own.offset for one, own in committed.items()}
        )
        self._member.resume(committed)
        self._served.update({one: waiting.pop(one) for one in committed})
        self._room.set()

    def _describe(self, partition: Partition, offset: int, leaving: bool) -> Committed:
        note = self._deaths[partition].note(offset, leaving)
        if partition in self._cuts:
            return Committed(min(offset, self._cuts[partition]), -1, note)
        return Committed(offset, self._member.epoch_before(partition, offset), note)

    async def _find_place(self, lost: OffLog, served: Mapping[Partition, Route]) -> None:
        partition, offset, member = lost.partition, lost.position, self._member
        await self._coordinator.check_topics(0)
        start, end = (await member.beginnings([partition]))[partition], (await member.ends([partition]))[partition]
        if served is not self._served or partition.topic in self._coordinator.remade:
            return
        route, place = served[partition], {"topic": partition.topic, "partition": partition.partition, "offset": offset}
        if lost.cut_at is None and offset < start:
            self._monitor.metrics.lost_requests.labels(partition.topic).inc(start - offset)
            message = "requests are lost: Kafka deleted them before they were answered"
            log.error(message, **place, resuming_at=start, lost=start - offset)
            member.seek(partition, start)
        elif lost.cut_at is None and offset <= end and member.epoch_before(partition, offset) >= 0:
            # The broker that refused it was no longer the leader.
            await asyncio.sleep(_CHECK_S)
        elif lost.cut_at is None and end < offset == self._commits.offsets.claimed[partition]:
            # One past the end is a tool's slip. Further than that, the offset says nothing about this log.
            if offset != end + 1:
                end = (await member.starts([partition], route.start_of(partition.partition)))[partition]
            log.error("the committed offset is past the partition's end", **place, resuming_at=end)
            if served is self._served:
                member.seek(partition, end)
        else:
            self._cuts[partition] = cut_at = max(start, lost.cut_at or 0)
            log.error("the partition's log was cut, and what lay past the cut is gone", **place, resuming_at=cut_at)
            await self._start_again()

    async def _start_again(self) -> None:
        """Leaving commits where each partition is to go on, and the next membership begins there."""
        remade = sorted(self._coordinator.remade)
        await self._leave_partitions()
        raise Interrupted(f"{', '.join(remade)} was deleted and made anew" if remade else "a partition's log was cut")

    def _pass_empty_offsets(self) -> None:
        """Transactions' markers and aborted records get no answer, and would show as lag for ever."""
        if (now := time.monotonic()) >= self._passes_at:
            self._passes_at = now + 1
            for partition, route in self._served.items():
                if not route.backlog.memory_of(partition):
                    self._commits.offsets.skip_to(partition, self._member.fetched_up_to(partition))

    async def _keep_checking_topics(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_S)
            if self._served:
                await self._coordinator.check_topics(0)

    async def _keep_measuring_lag(self) -> None:
        """While the brokers don't answer there is no figure, rather than an old one."""
        while True:
            await asyncio.sleep(_LAG_INTERVAL_S)
            ends: dict[Partition, int] = {}
            with suppress(KafkaError, TimeoutError):
                async with asyncio.timeout(LATE_S):
                    ends = await self._member.ends(list(self._served)) if self._served else {}
            committed, lags = self._commits.offsets.committed, dict[tuple[str, ...], int]()
            for one, workload in ((one, route.workload) for one, route in self._served.items() if one in ends):
                variant = workload.shadow.name if workload.shadow else workload.tag
                lags[workload.endpoint.name, variant, one.topic, str(one.partition)] = max(
                    ends[one] - committed[one], 0
                )
            self._monitor.metrics.set_lags(self.name, lags)
            for route in self._offers:
                route.doubt_filter()

    def _report_unserved(self, partitions: list[Partition]) -> None:
        if self.name == self._service.name:
            topics = {offer.topic for offer in self._offers.values()} | {topic for topic, _ in partitions}
            for topic in topics:
                numbers = [number for name, number in partitions if name == topic]
                self._monitor.metrics.unserved_partitions.labels(topic).set(len(numbers))
                if numbers:
                    log.warning("no worker serves these partitions, so they wait", topic=topic, partitions=numbers)
