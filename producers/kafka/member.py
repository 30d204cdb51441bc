"""A consumer in a group, which notices when the log that it reads is no longer the one that it was reading."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, Protocol

from aiokafka import ConsumerRebalanceListener, TopicPartition, errors
from aiokafka.client import ConnectionGroup
from aiokafka.coordinator.assignors.abstract import AbstractPartitionAssignor
from aiokafka.coordinator.protocol import ConsumerProtocolMemberAssignment, ConsumerProtocolMemberMetadata

from headrace.producers.kafka import protocol
from headrace.producers.kafka.consumer import Consumer, started
from headrace.producers.kafka.coordinator import Coordinator
from headrace.producers.kafka.errors import Interrupted
from headrace.producers.kafka.types import Partition, Record
from headrace.schemas.service.service import Service

# Above the longest drain. aiokafka's default is the session timeout.
_REBALANCE_TIMEOUT_MS = 300_000
_TRIES, _RETRY_S = 50, 0.1


class Assignor(Protocol):
    """Who gets which partition. What members tell each other is bytes, in a form of its own."""

    name: str

    def offer(self) -> bytes: ...

    def assign(self, partitions: set[Partition], offers: Mapping[str, bytes]) -> tuple[dict[Partition, str], bytes]:
        """On the group's leader: each partition's owner, and a note for all the members."""

    def on_assignment(self, partitions: set[Partition], note: bytes) -> None: ...


class Listener(Protocol):
    """No heartbeats are sent until `on_assigned` returns."""

    async def on_revoked(self) -> None: ...

    def on_assigned(self, partitions: list[Partition], coordinator: Coordinator) -> None:
        """They are paused, and have no position yet."""


class OffLog(Exception):
    """A position is not in a partition's log, or the log was cut before it and has grown again."""

    def __init__(self, partition: Partition, position: int, cut_at: int | None) -> None:
        self.partition, self.position = partition, position
        #: Where the log stops being what was read, if that is known and is before the position.
        self.cut_at = cut_at


class Member(Consumer):
    def go_on_from(self, partition: Partition, offset: int, epoch: int) -> None:
        """`epoch` is the leader's under which the record before `offset` was written, or -1."""
        self.seek(partition, offset)
        self._unpacker.note_epoch(partition, offset - 1, epoch)

    def epoch_before(self, partition: Partition, offset: int) -> int:
        return self._unpacker.epoch_before(partition, offset)

    def fetched_up_to(self, partition: Partition) -> int:
        return int(self._inner._subscription.subscription.assignment.state_value(partition).position)

    async def fetch(self, timeout_ms: int, partitions: Iterable[Partition] = ()) -> dict[Partition, list[Record]]:
        """Raises `OffLog`. Where that has a `cut_at`, what came from other partitions is lost, so rejoin."""
        try:
            fetched = await super().fetch(timeout_ms, partitions)
        except errors.OffsetOutOfRangeError as error:
            partition, position = next(iter(error.args[0].items()))
            own = Partition._make(partition)
            raise OffLog(own, position, await self._cut_at(own, position)) from None
        # A log is only ever cut under a new leader (KIP-320).
        while self._unpacker.new_leaders:
            partition, position = self._unpacker.new_leaders.popitem()
            if (cut_at := await self._cut_at(Partition._make(partition), position)) is not None:
                raise OffLog(Partition._make(partition), position, cut_at)
        return fetched

    def raise_any_error(self) -> None:
        """Of its heartbeats and its joining, as `fetch` does."""
        self._inner._coordinator.check_errors()

    async def reaches_kafka(self) -> bool:
        return bool(await self._inner._client.force_metadata_update())

    async def _cut_at(self, partition: Partition, position: int) -> int | None:
        if (epoch := self.epoch_before(partition, position)) < 0:
            return None
        client = self._inner._client
        for _ in range(_TRIES):
            try:
                leader = client.cluster.leader_for_partition(TopicPartition(*partition))
                with suppress(AssertionError):
                    # Its usual connection is held up by fetches.
                    answer = await client.send(
                        leader, protocol.end_of_epoch(partition, epoch), group=ConnectionGroup.COORDINATION
                    )
                    ((_, ((error, _, _, end),)),) = answer.topics
                    # An end of -1, or a refusal, says nothing about the log.
                    if not error or not errors.for_code(error).retriable:
                        return int(end) if not error and 0 <= end < position else None
            except (errors.IncompatibleBrokerVersion, NotImplementedError):
                return None
            except errors.KafkaError:
                pass
            client.force_metadata_update()
            await asyncio.sleep(_RETRY_S)
        raise Interrupted(f"the leader of {partition} does not say whether its log was cut")


@asynccontextmanager
async def join_group(
    service: Service, group: str, client_id: str, topics: Collection[str], assignor: Assignor, listener: Listener
) -> AsyncIterator[Member]:
    session_ms = service.file.kafka.session_timeout_ms
    options = {
        "group_id": group,
        "client_id": client_id,
        "auto_offset_reset": "none",
        "partition_assignment_strategy": [_Assignor(assignor)],
        "session_timeout_ms": session_ms,
        # A member learns of a rebalance from its next heartbeat, and until then the others wait.
        "heartbeat_interval_ms": min(500, session_ms // 3),
        "rebalance_timeout_ms": _REBALANCE_TIMEOUT_MS,
        # A worker that waits out an outage is not stuck, and the watchdog ends one that is.
        "max_poll_interval_ms": (1 << 31) - 1,
    }

    def subscribe(inner: Any) -> None:
        inner.subscribe(list(topics), listener=_Listener(inner, topics, listener))

    async with started(service, subscribe, **options) as inner:
        yield Member(inner, service.file.limits.max_request_bytes)


class _Listener(ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(self, inner: Any, topics: Collection[str], listener: Listener) -> None:
        self._inner, self._topics, self._listener = inner, topics, listener

    async def on_partitions_revoked(self, revoked: object) -> None:
        await self._listener.on_revoked()

    def on_partitions_assigned(self, assigned: Collection[Any]) -> None:
        self._inner.pause(*assigned)
        for partition in assigned:
            # With any position at all, aiokafka does not look one up.
            self._inner.seek(partition, 0)
        self._listener.on_assigned(sorted(map(Partition._make, assigned)), Coordinator(self._inner, self._topics))


class _Assignor(AbstractPartitionAssignor):  # type: ignore[misc]
    name = ""

    def __init__(self, assignor: Assignor) -> None:
        self.name, self._assignor = assignor.name, assignor

    def metadata(self, topics: Iterable[str]) -> Any:
        return ConsumerProtocolMemberMetadata(0, list(topics), self._assignor.offer())

    def assign(self, cluster: Any, members: Mapping[str, Any]) -> dict[str, Any]:
        topics = {topic for member in members.values() for topic in member.subscription}
        partitions = {Partition(topic, at) for topic in topics for at in cluster.partitions_for_topic(topic) or ()}
        owners, note = self._assignor.assign(partitions, {name: one.user_data for name, one in members.items()})
        shares: dict[str, defaultdict[str, list[int]]] = {name: defaultdict(list) for name in members}
        for (topic, number), owner in owners.items():
            shares[owner][topic].append(number)
        return {name: ConsumerProtocolMemberAssignment(0, list(own.items()), note) for name, own in shares.items()}

    def on_assignment(self, assignment: Any) -> None:
        self._assignor.on_assignment(set(map(Partition._make, assignment.partitions())), assignment.user_data)
