"""Finding the request that kills or hangs a process, by running suspects in a child."""

import asyncio
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import structlog

from headrace.pipeline.executor import Executor
from headrace.pipeline.witnesses import Witnesses
from headrace.schemas.choice import Variant
from headrace.schemas.errors import Failure, RetryLater
from headrace.schemas.service import Service
from headrace.worker.answering.variant import Part, Server, Share
from headrace.worker.poison.child import Brief, Child, Died, NeverStarted
from headrace.worker.process.workloads import Duty

log = structlog.get_logger(__name__)

# Each death costs a start, and each hang its timeout, so a deadly share is cut in many parts rather than two.
_PARTS = 32
_IDLE_S = 5
# The child may take this long to start, beyond so many times what the worker took.
_START_S, _START_FACTOR = 20, 5
# A killer may be the only request there is, so a few are blamed although nothing has been seen to pass.
_ALLOWANCE = 3


class Probation:
    """Answers as its `Server` would, but survives any request."""

    def __init__(
        self, server: Server, service: Service, duty: Duty, variant: Variant, executor: Executor, worker: str
    ) -> None:
        self._executor = executor
        self._new_brief = partial(Brief.of, service, duty, variant, executor.backends.default, worker)
        self._briefs: dict[bytes, Brief] = {}
        self._server = server
        self._variant = variant
        self._child = Child(variant.op_timeout_ms / 1000, _START_S + _START_FACTOR * executor.started_in_s)
        self._witnesses: Witnesses[Share] = Witnesses(f'the process of variant "{variant.name}"', _ALLOWANCE)
        self._turn = asyncio.Lock()
        self._idle: asyncio.TimerHandle | None = None

    def close(self) -> None:
        self._child.kill()

    async def answer(self, share: Share, batch_ids: Iterator[str]) -> list[Part]:
        async with self._turn:
            if self._idle:
                self._idle.cancel()
            try:
                return await self._narrow(share, share, batch_ids)
            except RetryLater as error:
                return [self._server.hold(share, error)]
            except NeverStarted:
                log.error("the child process can't start, so suspect requests run in the worker")
            finally:
                self._idle = asyncio.get_running_loop().call_later(_IDLE_S, self.close)
        return await self._server.answer(share, batch_ids)

    async def _narrow(self, share: Share, whole: Share, batch_ids: Iterator[str]) -> list[Part]:
        if not isinstance(parts := await self._try(share, batch_ids), Died):
            return parts
        if (count := len(share.values)) > 1:
            cuts = np.array_split(np.arange(count), min(count, _PARTS))
            return [part for cut in cuts for part in await self._narrow(share.take(cut), whole, batch_ids)]
        for witness in self._witnesses.call(len(whole.values), lambda at: whole.take(np.array([at]))):
            parts = await self._try(replace(witness, is_witness=True), batch_ids)
            if not isinstance(parts, Died) and any(part.first_pass is not None for part in parts):
                break
        if not isinstance(parts := await self._try(share, batch_ids), Died):
            return parts
        failure = Failure("poison", f"the request ends the process that runs it ({parts.how})")
        if parts.hung:
            failure = Failure("timeout", f"an op did not return within op_timeout_ms, {self._variant.op_timeout_ms:,}")
        log.error("found a request that stops the worker", code=failure.code, position=share.default_ids([0])[0])
        return await self._server.answer(replace(share, refused={share.indices[0]: failure}), batch_ids)

    async def _try(self, share: Share, batch_ids: Iterator[str]) -> list[Part] | Died:
        with self._executor.edition() as edition:
            if edition.key not in self._briefs:
                self._briefs = {
                    edition.key: self._new_brief({name: one.number for name, one in edition.sources.items()})
                }
        parts = await self._child.answer(share, next(batch_ids), self._briefs[edition.key])
        if not isinstance(parts, Died):
            self.note_passes(share, parts)
        return parts

    def note_passes(self, share: Share, parts: list[Part]) -> None:
        if (index := next((one for part in parts if (one := part.first_pass) is not None), None)) is not None:
            self._witnesses.passed(lambda: share.alone(index))
