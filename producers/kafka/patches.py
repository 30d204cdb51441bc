"""Changes to aiokafka's behaviour. They reach into its private names, which is why its version is pinned exactly."""

import asyncio
from collections import Counter
from collections.abc import Iterable
from typing import Any

import aiokafka
import aiokafka.conn

#: Azure Event Hubs closes the connection on a request of over 1,046,528 bytes.
MAX_REQUEST_BYTES = 1_000_000
#: More than a request's own fields, or those of one of its partitions, take.
REQUEST_FRAMING_BYTES = 1000


def patch(owner: object, name: str, replacement: object) -> None:
    """Setting a name that aiokafka no longer reads would change nothing, and say nothing."""
    if not hasattr(owner, name):
        raise RuntimeError(f"aiokafka {aiokafka.__version__} lacks {name}; install the version that Headrace pins")
    setattr(owner, name, replacement)


def read_sockets_in_bulk() -> None:
    """For the whole process. Or aiokafka stops and restarts reading its socket for every 128 KiB of a fetch."""
    patch(aiokafka.conn, "READER_LIMIT", 1 << 24)


def wrap_sequence_numbers(producer: Any) -> None:
    """Kafka expects 0 after the largest int32. aiokafka would go negative, and be refused."""
    numbers = producer._txn_manager._sequence_numbers

    def advance(partition: Any, count: int) -> None:
        numbers[partition] = (numbers[partition] + count) % (1 << 31)

    patch(producer._txn_manager, "increment_sequence_number", advance)


def limit_requests(producer: Any) -> None:
    """aiokafka puts a batch from every partition in one request. Those that don't fit wait for the next."""
    queues, leader_of = producer._message_accumulator, producer.client.cluster.leader_for_partition
    drain = queues.drain_by_nodes

    def drain_some(ignore_nodes: Iterable[int], muted_partitions: set[Any]) -> Any:
        taken: Counter[int] = Counter()
        waiting = set(muted_partitions)
        for partition, batches in queues._batches.items():
            if partition not in waiting:
                size, leader = batches[0]._builder.size() + REQUEST_FRAMING_BYTES, leader_of(partition)
                if taken[leader] and taken[leader] + size > MAX_REQUEST_BYTES:
                    waiting.add(partition)
                else:
                    taken[leader] += size
        return drain(ignore_nodes, waiting)

    patch(queues, "drain_by_nodes", drain_some)


def refuse_new_connections(client: Any) -> None:
    """So that what a client leaves running ends at its next request."""

    async def closed(*_: object, **__: object) -> None:
        raise asyncio.CancelledError

    patch(client, "_get_conn", closed)
