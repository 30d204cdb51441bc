"""Batches' timings, kept until the next commit so that no result waits behind them."""

import itertools
from collections import defaultdict
from collections.abc import Awaitable, Mapping
from typing import Any

from headrace.producers.kafka.types import Topic
from headrace.producers.kafka.writer import FRAMING_BYTES, Writer
from headrace.schemas.timings import Timings


class TimingsWriter:
    def __init__(self, writer: Writer, topics: Mapping[str, Topic]) -> None:
        self._writer, self._topics = writer, topics
        self._turns = itertools.count()
        self._kept: defaultdict[str, list[bytes]] = defaultdict(list)

    @property
    def has_any(self) -> bool:
        return bool(self._kept)

    def keep(self, topic: str, timings: Timings) -> None:
        self._kept[topic] += timings.encode(self._topics[topic].max_message_bytes - FRAMING_BYTES)

    async def flush(self) -> list[Awaitable[Any]]:
        """Returns once they are queued, with the broker's acknowledgements to await."""
        kept, self._kept, sent = self._kept, defaultdict(list), []
        for name, values in kept.items():
            count = len(values)
            sent += await self._writer.write(
                self._topics[name], next(self._turns), ([None] * count, values, [[]] * count)
            )
        return sent
