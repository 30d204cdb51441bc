"""Finding the request that kills or hangs a process, by running suspects in a child."""

import asyncio
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import structlog

from headrace.pipeline.running.executor import Executor
from headrace.schemas.errors import Failure, RetryLater
from headrace.schemas.requests import Messages
from headrace.schemas.service.service import Service
from headrace.worker.answering.batch import Part
from headrace.worker.answering.variant import VariantRunner
from headrace.worker.poison.child import Brief, Child, Died, NeverStarted
from headrace.worker.process.workloads import Workload

log = structlog.get_logger(__name__)

# Each death costs a start, and each hang its timeout, so deadly requests are cut in many parts rather than two.
_PARTS = 32
_IDLE_S = 5
# The child may take this long to start, beyond so many times what the worker took.
_START_S, _START_FACTOR = 20, 5


class Isolator:
    """Runs requests as its `VariantRunner` would, but survives any of them."""

    def __init__(
        self, runner: VariantRunner, service: Service, workload: Workload, executor: Executor, worker: str
    ) -> None:
        self._runner, self._executor, self._timeout_ms = runner, executor, runner.variant.op_timeout_ms
        self._new_brief = partial(Brief.of, service, workload, runner.variant, executor.backends.default, worker)
        self._briefs: dict[bytes, Brief] = {}
        self._child = Child(self._timeout_ms / 1000, _START_S + _START_FACTOR * executor.started_in_s)
        self._turn = asyncio.Lock()
        self._idle: asyncio.TimerHandle | None = None

    def close(self) -> None:
        self._child.kill()

    async def run(self, raw: Messages, batch_ids: Iterator[str]) -> list[Part]:
        async with self._turn:
            if self._idle:
                self._idle.cancel()
            try:
                return await self._narrow(raw, raw, batch_ids)
            except RetryLater as error:
                return [self._runner.hold(raw, error)]
            except NeverStarted:
                log.error("the child process can't start, so suspect requests run in the worker")
            finally:
                self._idle = asyncio.get_running_loop().call_later(_IDLE_S, self.close)
        return await self._runner.run(raw, batch_ids)

    async def _narrow(self, raw: Messages, whole: Messages, batch_ids: Iterator[str]) -> list[Part]:
        if not isinstance(parts := await self._try(raw, batch_ids), Died):
            return parts
        if (count := len(raw.values)) > 1:
            cuts = np.array_split(np.arange(count), min(count, _PARTS))
            return [part for cut in cuts for part in await self._narrow(raw.take(cut), whole, batch_ids)]
        for control_row in self._runner.control_rows.call(len(whole.values), whole.alone):
            # It is run only to see that it can be, so its deadline does not matter.
            parts = await self._try(replace(control_row, now_ms=-math.inf), batch_ids)
            if not isinstance(parts, Died) and any(part.first_pass is not None for part in parts):
                break
        if not isinstance(parts := await self._try(raw, batch_ids), Died):
            return parts
        failure = Failure("poison", f"the request ends the process that runs it ({parts.how})")
        if parts.hung:
            failure = Failure("timeout", f"an op did not return within op_timeout_ms, {self._timeout_ms:,}")
        log.error("found a request that stops the worker", code=failure.code, position=raw.default_ids([0])[0])
        return await self._runner.run(replace(raw, refused={0: failure}), batch_ids)

    async def _try(self, raw: Messages, batch_ids: Iterator[str]) -> list[Part] | Died:
        with self._executor.snapshot() as snapshot:
            if snapshot.key not in self._briefs:
                versions = {name: one.number for name, one in snapshot.sources.items()}
                self._briefs = {snapshot.key: self._new_brief(versions)}
        parts = await self._child.run(raw, next(batch_ids), self._briefs[snapshot.key])
        return parts if isinstance(parts, Died) else self._runner.note_passes(raw, parts)
