"""Noticing that Kafka has stopped answering. Its client would wait for ever, and say nothing."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from headrace.producers.kafka.errors import Interrupted
from headrace.worker.monitoring.health import Health

LATE_S = 5
_STALL_S = 60


class Stalls:
    def __init__(self, health: Health) -> None:
        self._health = health
        self._waits: dict[object, float] = {}

    @contextmanager
    def awaiting_kafka(self) -> Iterator[None]:
        self._waits[wait := object()] = time.monotonic()
        try:
            yield
        finally:
            del self._waits[wait]

    async def keep_watch(self) -> None:
        try:
            while True:
                await asyncio.sleep(1)
                now = time.monotonic()
                if (waited_s := now - min(self._waits.values(), default=now)) > _STALL_S:
                    raise Interrupted(f"Kafka has not answered for {_STALL_S} s")
                if waited_s > LATE_S:
                    self._health.pause(self, "waiting for Kafka")
                else:
                    self._health.resume(self)
        finally:
            self._health.resume(self)

    async def keep_probing(self, reaches_kafka: Callable[[], Awaitable[bool]]) -> None:
        """Or an idle worker would not notice an outage."""
        while True:
            await asyncio.sleep(LATE_S)
            with self.awaiting_kafka():
                while not await reaches_kafka():  # noqa: ASYNC110
                    await asyncio.sleep(1)
