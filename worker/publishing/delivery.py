"""From answers to offsets that may be committed. A partition's results leave in request order."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

from headrace.worker.answering.route import Answered, Route
from headrace.worker.batching import Run
from headrace.worker.group.commits import Commits
from headrace.worker.monitoring.delivered import Passage
from headrace.worker.monitoring.health import Health
from headrace.worker.publishing.publisher import Publisher


@dataclass(eq=False)
class Turn:
    """A run's place in its partition's line."""

    #: What is not yet published.
    run: Run
    #: Each says whether a turn's results were queued to be sent, or given up.
    previous: asyncio.Future[bool] | None
    ended: asyncio.Future[bool]

    def end(self, published: bool) -> None:
        if not self.ended.done():
            self.ended.set_result(published)


class Delivery:
    def __init__(self, publisher: Publisher, commits: Commits, health: Health) -> None:
        self._health = health
        self.failures: Counter[str] = Counter()
        self._publisher = publisher
        self._commits = commits
        self._last: dict[Any, asyncio.Future[bool]] = {}

    def line_up(self, run: Run) -> Turn:
        turn = Turn(run, self._last.get(run.partition), asyncio.get_running_loop().create_future())
        self._last[run.partition] = turn.ended
        self._commits.offsets.open(run.partition, run.end_offset)
        return turn

    def forget(self) -> None:
        self._last.clear()

    async def publish(self, route: Route, batch: Answered, turns: list[Turn]) -> list[Turn]:
        """Each run up to its first request that waits for a retry. Returns the turns that have some left."""
        starts = accumulate((len(turn.run.records) for turn in turns), initial=0)
        oldest_ns = min(turn.run.fetched_ns for turn in turns)
        stored = partial(self._stored, route, batch, oldest_ns, time.time_ns())
        ran = [timings for part in batch.parts for timings in part.timings]
        for timings in ran:
            self._publisher.note_timings(route, timings)
        async with asyncio.TaskGroup() as tasks:
            for turn, start in zip(turns, starts, strict=False):
                if count := batch.answered_from(start, len(turn.run.records)):
                    tasks.create_task(self._results(route, batch, turn, start, count, stored))
        for timings in ran:
            self._health.metrics.ran(timings)
        return [turn for turn in turns if not turn.ended.done()]

    async def _results(
        self, route: Route, batch: Answered, turn: Turn, start: int, count: int, stored: Callable[[Run, range], None]
    ) -> None:
        if turn.previous and not await turn.previous:
            turn.end(published=False)
            return
        run, whole = turn.run, count == len(turn.run.records)
        if not whole:
            run, turn.run = run.split(count)
            self._commits.offsets.open(run.partition, run.end_offset)
        async with self._commits.writing():
            acknowledgements = await self._publisher.results(route, batch, run, start)
            if whole:
                turn.end(published=True)
            await asyncio.gather(*acknowledgements)
            self._commits.offsets.acknowledge(run.partition, run.end_offset)
        stored(run, range(start, start + count))

    def _stored(
        self, route: Route, batch: Answered, oldest_ns: int, answered_ns: int, run: Run, indices: range
    ) -> None:
        passage = Passage(route.endpoint.name, batch, run, indices, oldest_ns, answered_ns, time.time_ns())
        for (_, code), count in passage.errors.items():
            self.failures[code] += count
        self._health.metrics.delivered(passage)
        if self._health.spans:
            self._health.spans.delivered(passage)
