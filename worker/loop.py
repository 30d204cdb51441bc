"""The worker's loop: fetch, admit a batch, answer it, publish, and commit once that is acknowledged."""

import asyncio
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from headrace.schemas.errors import first_of
from headrace.worker.admission import Admission
from headrace.worker.answering.batch import AnsweredBatch
from headrace.worker.answering.route import Route
from headrace.worker.batching import Run
from headrace.worker.group.commits import Commits
from headrace.worker.group.consumer import GroupConsumer
from headrace.worker.monitoring.health import Health
from headrace.worker.publishing.publisher import Publisher, Turn

_RETRY_PAUSES_S = (0.1, 0.2, 0.5, 1, 2)


@dataclass
class Loop:
    """One member of one consumer group, for as long as its connections last."""

    consumer: GroupConsumer
    admission: Admission
    publisher: Publisher
    commits: Commits
    health: Health

    async def run(self, stop: asyncio.Event) -> None:
        """Serve until `stop` is set, then drain. Any failure leaves what is unanswered uncommitted."""
        try:
            async with asyncio.TaskGroup() as tasks:
                fetching = tasks.create_task(self.consumer.keep_fetching(self.admission.wake))
                admitting = tasks.create_task(self._keep_admitting(tasks))
                chores = list(map(tasks.create_task, (self.commits.keep_committing(), *self.consumer.chores())))
                await stop.wait()
                fetching.cancel()
                admitting.cancel()
                await self.consumer.leave()
                for chore in chores:
                    chore.cancel()
        except ExceptionGroup as errors:
            raise (error := first_of(errors)) from error.__cause__
        finally:
            self.consumer.close()

    async def _keep_admitting(self, tasks: asyncio.TaskGroup) -> None:
        async for route, runs in self.admission.batches():
            turns = list(map(self.publisher.line_up, runs))
            self.admission.track(route, tasks.create_task(self._serve(route, turns)), turns)
            self.consumer.made_room()

    async def _serve(self, route: Route, turns: list[Turn]) -> None:
        """One batch. Requests that are held, because something shared is down, go round again."""
        with self.admission.on_a_thread(route):
            batch = await self._answer(route, [turn.run for turn in turns])
        pauses = itertools.chain(_RETRY_PAUSES_S, itertools.repeat(_RETRY_PAUSES_S[-1]))
        while turns := await self.publisher.publish(batch, turns):
            self.health.pause(asyncio.current_task(), batch.waiting)
            batch = await self.admission.unless_drained(self._retry(route, batch, turns, next(pauses)))

    async def _retry(self, route: Route, batch: AnsweredBatch, turns: list[Turn], pause_s: float) -> AnsweredBatch:
        await asyncio.sleep(pause_s)
        # After a long line of bad requests, only a later one can show that the op works. Its answer is dropped.
        if any(part.needs_control_row for part in batch.parts) and (newest := route.backlog.newest()):
            await self._answer(route, newest)
        return await self._answer(route, [turn.run for turn in turns])

    async def _answer(self, route: Route, runs: Sequence[Run]) -> AnsweredBatch:
        """Requests on which workers have died run in a child process."""
        if not (suspects := self.consumer.suspects(runs)):
            return await route.answer(runs, route.runners)
        batch = await self.admission.unless_drained(route.answer(runs, route.isolators))
        for deaths in suspects:
            deaths.tried(batch.took_ns / 1e9, batch.has_killer)
        return batch
