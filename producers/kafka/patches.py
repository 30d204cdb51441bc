"""Changes to aiokafka's behaviour. They reach into its private names, which is why its version is pinned exactly."""

import asyncio
from typing import Any

import aiokafka
import aiokafka.conn
from aiokafka.producer.sender import SendProduceReqHandler

#: Azure Event Hubs closes the connection on a request of over 1,046,528 bytes.
MAX_REQUEST_BYTES = 1_000_000
#: More than a request's own fields, or those of one of its partitions, take.
REQUEST_FRAMING_BYTES = 1000
_SEND = aiokafka.conn.AIOKafkaConnection.send


def patch(owner: object, name: str, replacement: object) -> None:
    """Setting a name that aiokafka no longer reads would change nothing, and say nothing."""
    if not hasattr(owner, name):
        raise RuntimeError(f"aiokafka {aiokafka.__version__} lacks {name}; install the version that Headrace pins")
    setattr(owner, name, replacement)


def read_sockets_in_bulk() -> None:
    """For the whole process. Or aiokafka stops and restarts reading its socket for every 128 KiB of a fetch."""
    patch(aiokafka.conn, "READER_LIMIT", 1 << 24)


def notice_closed_sockets() -> None:
    """For the whole process. On a write to one, uvloop raises a RuntimeError, which aiokafka would not retry."""

    def send(connection: Any, *arguments: Any, **options: Any) -> Any:
        if connection._writer and connection._writer.is_closing():
            connection.close(reason=aiokafka.conn.CloseReason.CONNECTION_BROKEN)
        return _SEND(connection, *arguments, **options)

    patch(aiokafka.conn.AIOKafkaConnection, "send", send)


def wrap_sequence_numbers(producer: Any) -> None:
    """Kafka expects 0 after the largest int32. aiokafka would go negative, and be refused."""
    numbers = producer._txn_manager._sequence_numbers

    def advance(partition: Any, count: int) -> None:
        numbers[partition] = (numbers[partition] + count) % (1 << 31)

    patch(producer._txn_manager, "increment_sequence_number", advance)


def limit_requests(producer: Any) -> None:
    """aiokafka puts a batch from every partition in one request. Here they go in several, with no wait between."""
    sender = producer._sender

    async def send(broker: int, batches: dict[Any, Any]) -> None:
        requests: list[dict[Any, Any]] = []
        room = 0
        for partition, batch in batches.items():
            if (size := batch._builder.size() + REQUEST_FRAMING_BYTES) > room:
                requests.append({})
                room = MAX_REQUEST_BYTES
            requests[-1][partition], room = batch, room - size
        sending = [SendProduceReqHandler(sender, one).do(broker) for one in requests]
        await (sending[0] if len(sending) == 1 else asyncio.gather(*sending))
        sender._in_flight.remove(broker)
        sender._muted_partitions.difference_update(batches)

    patch(sender, "_send_produce_req", send)


def refuse_new_connections(client: Any) -> None:
    """So that what a client leaves running ends at its next request."""

    async def closed(*_: object, **__: object) -> None:
        raise asyncio.CancelledError

    patch(client, "_get_conn", closed)
