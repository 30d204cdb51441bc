"""The process that `child.Child` starts. Its one argument is the descriptor of a socket to the worker."""

import asyncio
import itertools
import logging
import os
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import structlog

from headrace.pipeline.running.executor import Executor
from headrace.schemas.errors import HeadraceError
from headrace.schemas.requests import Messages
from headrace.schemas.service.service import Service
from headrace.schemas.service.source import Source
from headrace.worker.answering.variant import VariantRunner
from headrace.worker.monitoring.health import Health
from headrace.worker.monitoring.logs import configure_logs
from headrace.worker.monitoring.watchdog import Watchdog
from headrace.worker.poison.child import Brief, Sent, receive, send
from headrace.worker.process.orphans import end_with_parent
from headrace.worker.process.workloads import pools_of, select_workloads


def _pick(ids: list[str], indices: Sequence[int]) -> list[str]:
    return [ids[index] for index in indices]


async def _serve(channel: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=channel, limit=1 << 24)
    brief: Brief = await receive(reader, Brief)
    service = Service(brief.service, Source("the service file", Path(brief.folder)))
    ((workload, variant),) = (
        (workload, variant)
        for workload in select_workloads(service)
        for variant in workload.running
        if (workload.endpoint.name, variant.name) == (brief.endpoint, brief.variant)
    )
    pool = workload.pool(variant)
    executor = Executor(service, {pool: pools_of([workload])[pool]}, brief.backend, control_rows=True)
    runner = VariantRunner(service, replace(workload, backfill=brief.backfill), variant, executor, brief.worker)
    with Watchdog(executor, [workload], Health()):
        await send(writer, None)
        while True:
            batch, values, ids, *rest = await receive(reader, Sent)
            raw = Messages(values, partial(_pick, ids), *rest)
            await send(writer, await runner.run(raw, map(f"{batch}.{{}}".format, itertools.count())))


def main() -> None:
    configure_logs(logging.WARNING)
    # It dies with the worker even while it hangs, and before the worker when memory runs out.
    end_with_parent(signal.SIGKILL)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        asyncio.run(_serve(socket.socket(fileno=int(sys.argv[1]))))
    except BaseException as error:
        # Any other exception's message might quote a request.
        reason = str(error) if isinstance(error, HeadraceError) else type(error).__name__
        structlog.get_logger(__name__).error("the child process failed", error=reason)
    os._exit(2)


if __name__ == "__main__":
    main()
