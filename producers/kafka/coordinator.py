"""A group's offsets, read and committed on behalf of one generation.

aiokafka would commit under whatever generation it has at the time, and with none at all in a transaction, so the
broker could not fence a stale worker. It also reads some errors as "nothing committed".
"""

import asyncio
import math
import time
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from aiokafka import errors

from headrace.producers.kafka import protocol
from headrace.producers.kafka.errors import Interrupted
from headrace.producers.kafka.types import Partition
from headrace.producers.kafka.writer import Writer

_RETRY_S = 0.05
_UNKNOWN_TOPIC, _UNSTABLE_OFFSET_COMMIT = 3, 88
_MOVED = (errors.NotCoordinatorError, errors.CoordinatorNotAvailableError, errors.RequestTimedOutError)
_STALE = (errors.UnknownMemberIdError, errors.IllegalGenerationError, errors.RebalanceInProgressError)
# Longer than between a running worker's own checks, so that only one that was held up waits for another.
_TRUSTED_S = 1.5


class Committed(NamedTuple):
    offset: int
    #: The leader's epoch under which the record before it was written, or -1.
    epoch: int = -1
    metadata: str = ""


class Coordinator:
    """Each assignment has its own. Its calls raise `Interrupted` once the group has moved on."""

    def __init__(self, consumer: Any, topics: Collection[str]) -> None:
        self._inner = inner = consumer._coordinator
        self._group, self._member = inner.group_id, (inner.generation, inner.member_id)
        self._topics, self._checked_at = topics, -math.inf
        #: As they first were. Brokers before Kafka 2.8 give none.
        self.topic_ids: dict[str, object] = {}
        #: The topics that have since been deleted and made anew. Their offsets are committed as 0.
        self.remade: set[str] = set()
        self._missing: set[str] = set()

    async def committed(self, partitions: Collection[Partition]) -> dict[Partition, Committed | None]:
        """None where there is no offset. A partition is left out while an open transaction holds its offset."""
        response = await self._ask(protocol.fetch_offsets(self._group, partitions), _UNSTABLE_OFFSET_COMMIT)
        return {
            Partition(topic, number): Committed(offset, (*epoch, -1)[0], metadata or "") if offset >= 0 else None
            for topic, entries in response.topics
            for number, offset, *epoch, metadata, error in entries
            if not error
        }

    async def commit(self, offsets: Mapping[Partition, Committed], within: Writer | None = None) -> None:
        """At once, or `within` a writer's open transaction."""
        await self.check_topics()
        # While a topic is missing, the same request would put its offsets on a successor the moment that is made.
        while any(one.topic in self._missing for one in offsets) or not await self._try_commit(offsets, within):
            await asyncio.sleep(_RETRY_S)
            await self.check_topics(0)

    async def _try_commit(self, offsets: Mapping[Partition, Committed], within: Writer | None) -> bool:
        own: dict[Partition, tuple[int, int, str]]
        own = {one: Committed(0) if one.topic in self.remade else found for one, found in offsets.items()}
        if within:
            writer = await within.admit_group(self._group)
            request = protocol.commit_in_transaction(self._group, self._member, own, writer)
        else:
            request = protocol.commit_offsets(self._group, self._member, own)
        answer = await self._ask(request, _UNKNOWN_TOPIC)
        # A successor may have fewer partitions.
        return all(topic in self.remade for topic, entries in answer.topics for *_, error in entries if error)

    async def check_topics(self, max_age_s: float = _TRUSTED_S) -> None:
        """Fetches and commits name a topic, so they would take a new one of that name for the old."""
        if (now := time.monotonic()) - self._checked_at <= max_age_s:
            return
        try:
            described = (await self._send(protocol.topic_ids(self._topics))).described
        except NotImplementedError:
            described, now = [], math.inf
        for error, topic, high, low, *_ in described:
            if (
                not error
                and (high, low) != protocol.NO_TOPIC_ID
                and self.topic_ids.setdefault(topic, (high, low)) != (high, low)
            ):
                self.remade.add(topic)
        self._checked_at, self._missing = now, {topic for error, topic, *_ in described if error == _UNKNOWN_TOPIC}

    async def _ask(self, request: Any, *allowed: int) -> Any:
        while True:
            response = await self._send(request)
            codes = {entry[-1]: topic for topic, entries in response.topics for entry in entries}
            codes[getattr(response, "error_code", 0)] = ""
            if not (failed := codes.keys() - {0, *allowed}):
                return response
            for code in failed:
                self._raise_unless_passing(code, codes[code])
            await asyncio.sleep(_RETRY_S)

    async def _send(self, request: Any) -> Any:
        while True:
            await self._inner.ensure_coordinator_known()
            try:
                return await self._inner._send_req(request)
            except errors.KafkaError as error:
                if not error.retriable:
                    raise
            await asyncio.sleep(_RETRY_S)

    def _raise_unless_passing(self, code: int, topic: str) -> None:
        kind = errors.for_code(code)
        if kind in _MOVED:
            self._inner.coordinator_dead()
        elif kind in _STALE:
            raise Interrupted("fenced: the group went on without this worker")
        elif not (kind.retriable or kind is errors.ConcurrentTransactions):
            raise kind(topic if kind is errors.TopicAuthorizationFailedError else self._group)
