"""Resending dead letters, each once.

What was resent is noted in a ledger topic, in the same transaction. So a run that is cut short leaves neither a
request without its note nor a note without its request, and a second run that starts meanwhile fences the first.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext

import msgspec

from headrace.producers.kafka.cluster import Cluster
from headrace.producers.kafka.consumer import Consumer, open_consumer
from headrace.producers.kafka.reading import read_record, read_topic
from headrace.producers.kafka.types import Message, Record, Topic, hash_key
from headrace.producers.kafka.writer import Writer, open_writer, size_of
from headrace.schemas.errors import HeadraceError
from headrace.schemas.limits import UNREAD
from headrace.schemas.service.endpoints import Endpoint
from headrace.schemas.service.service import Service
from headrace.worker.publishing.dead_letters import DeadLetter

_ORIGINS_A_NOTE = 1000


class Unsendable(Exception):
    """Its message says why, and is the same for all such letters."""


def ledger_of(service: Service, endpoint: Endpoint) -> str:
    return f"{service.name}.{endpoint.name}.replayed"


async def read_ledger(service: Service, endpoint: Endpoint, cluster: Cluster) -> set[str]:
    origins: set[str] = set()
    for ledger in (await cluster.describe([ledger_of(service, endpoint)])).values():
        async for records in read_topic(service, ledger):
            for record in records:
                origins.update(msgspec.json.decode(record.value or b"", type=list[str]))
    return origins


class Resender:
    def __init__(self, endpoint: Endpoint, requests: Topic, ledger: Topic, writer: Writer, originals: Consumer) -> None:
        self._endpoint = endpoint
        self._requests = requests
        self._ledger = ledger
        self._writer = writer
        self._originals = originals

    async def original(self, letter: DeadLetter) -> Record:
        """The letter itself, unless it only points at its request."""
        if "omitted" not in letter.facts:
            return letter.record
        record = await read_record(self._originals, self._requests, letter.partition, letter.offset)
        if record is None or str(record.timestamp) != letter.facts["timestamp"] or record.value == UNREAD:
            raise Unsendable("the letter holds no request, and the original is gone or too large to read")
        return record

    def prepare(self, letter: DeadLetter, original: Record, to: str | None) -> tuple[int, Message]:
        """It keeps its partition while that is still its variant's."""
        value, headers, insisted = letter.resent(original, to, self._endpoint.codec == "native")
        name = to or insisted or letter.facts["variant"]
        variants = [one for one in self._endpoint.variants if one.name == name]
        if not (partitions := variants and self._endpoint.partitions_of(variants[0], self._requests.partitions)):
            raise Unsendable("they are for a variant that the endpoint lacks; name another with --to")
        if size_of(original.key, value, headers) > self._requests.max_message_bytes:
            raise Unsendable(f"uncompressed, they pass max.message.bytes of {self._requests.name}")
        hashed = letter.offset if original.key is None else hash_key(original.key)
        partition = letter.partition if letter.partition in partitions else partitions[hashed % len(partitions)]
        return partition, (original.key, value, headers)

    async def send(self, prepared: Sequence[tuple[int, Message]], origins: Sequence[str]) -> None:
        by_partition: defaultdict[int, list[Message]] = defaultdict(list)
        for partition, message in prepared:
            by_partition[partition].append(message)
        starts = range(0, len(origins), _ORIGINS_A_NOTE)
        notes: list[Message] = [(None, msgspec.json.encode(origins[at : at + _ORIGINS_A_NOTE]), []) for at in starts]
        writes = [(self._requests, *pair) for pair in by_partition.items()] + [(self._ledger, 0, notes)]
        async with self._transaction() if self._writer.is_transactional else nullcontext():
            sent = []
            for topic, partition, messages in writes:
                keys, values, headers = zip(*messages, strict=True)
                sent += await self._writer.write(topic, partition, (keys, values, headers))
            await asyncio.gather(*sent)

    @asynccontextmanager
    async def _transaction(self) -> AsyncIterator[None]:
        try:
            await self._writer.begin()
            yield
            await self._writer.commit()
        except Exception as error:
            if await self._writer.abort(error):
                raise
            raise HeadraceError("another replay took over, or Kafka failed; it is safe to run this again") from None


@asynccontextmanager
async def open_resender(service: Service, endpoint: Endpoint, cluster: Cluster) -> AsyncIterator[Resender]:
    """Open it before reading the ledger: that settles whatever an earlier run left open."""
    name = ledger_of(service, endpoint)
    if not await cluster.describe([name]):
        await cluster.create_topics([name], 1, None, {"retention.ms": "-1", "cleanup.policy": "delete"})
    requests, ledger = (await cluster.require([endpoint.topics.requests, name])).values()
    async with AsyncExitStack() as stack:
        # The embedded broker corrupts a partition that a transaction writes to.
        transactional_id = None if cluster.embedded else name
        writer = await stack.enter_async_context(open_writer(service, [requests, ledger], None, transactional_id))
        yield Resender(endpoint, requests, ledger, writer, await stack.enter_async_context(open_consumer(service)))
