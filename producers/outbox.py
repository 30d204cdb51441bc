"""A client's way out: requests made in one turn of the event loop leave as whole Kafka batches."""

import asyncio
from typing import Any

from headrace.producers.kafka.types import Topic
from headrace.producers.kafka.writer import Writer, size_of
from headrace.schemas.errors import Failure, RequestError
from headrace.schemas.requests import Headers

_SWEEP_S = 0.5


class Outbox:
    """For one partition. Requests keep their order."""

    def __init__(self, writer: Writer, topic: Topic, partition: int) -> None:
        self._writer = writer
        self._topic = topic
        self._partition = partition
        self._waiting: list[tuple[bytes | None, bytes, Headers, asyncio.Future[Any], bool]] = []
        self._sending: asyncio.Task[None] | None = None
        self._sweeper: asyncio.TimerHandle | None = None

    def put(self, key: bytes | None, value: bytes, headers: Headers, done: asyncio.Future[Any], on_ack: bool) -> None:
        """`done` gets any failure, and with `on_ack` is completed by the broker's acknowledgement."""
        if (size := size_of(key, value, headers)) > (limit := self._topic.max_message_bytes):
            message = f"the request is {size:,} bytes, and {self._topic.name} takes at most {limit:,}"
            raise RequestError(Failure("too_large", message))
        self._waiting.append((key, value, headers, done, on_ack))
        if self._sending is None:
            self._sending = asyncio.create_task(self._send())
        elif self._sweeper is None:
            self._sweeper = asyncio.get_running_loop().call_later(_SWEEP_S, self._sweep)

    def close(self) -> None:
        if self._sending:
            self._sending.cancel()
        self._waiting = []

    def _sweep(self) -> None:
        """In an outage one write waits for good, and calls time out behind it."""
        self._waiting = [entry for entry in self._waiting if not entry[3].done()]
        self._sweeper = asyncio.get_running_loop().call_later(_SWEEP_S, self._sweep) if self._waiting else None

    async def _send(self) -> None:
        while self._waiting:
            # What has timed out, or been answered through another copy, need not go.
            live, self._waiting = [entry for entry in self._waiting if not entry[3].done()], []
            if not live:
                continue
            keys, values, headers, futures, on_acks = zip(*live, strict=True)
            try:
                await asyncio.gather(*await self._writer.write(self._topic, self._partition, (keys, values, headers)))
            except Exception as error:
                for done in futures:
                    if not done.done():
                        done.set_exception(error)
            for done, on_ack in zip(futures, on_acks, strict=True):
                if on_ack and not done.done():
                    done.set_result(None)
        self._sending = None
