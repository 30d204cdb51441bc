"""`headrace run`"""

import asyncio
import os
import signal
import socket
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import structlog
import uvloop

from headrace.pipeline.engines.backends import BackendChoice
from headrace.pipeline.running.executor import Executor
from headrace.producers.kafka.errors import KafkaError, hide_stray_errors
from headrace.schemas.errors import HeadraceError, ServiceError, first_of
from headrace.schemas.service.service import Service
from headrace.worker.monitoring.health import Health
from headrace.worker.monitoring.http import listen, serve_http
from headrace.worker.monitoring.logs import configure_logs
from headrace.worker.monitoring.monitor import Monitor
from headrace.worker.monitoring.otlp_settings import span_rate
from headrace.worker.monitoring.watchdog import Watchdog
from headrace.worker.process.processes import Place, supervise
from headrace.worker.process.progress import Progress
from headrace.worker.process.reloads import keep_reloading
from headrace.worker.process.scope import Scope, create_own_topics
from headrace.worker.process.tuning import tune_for_serving
from headrace.worker.process.workloads import Workload, pools_of
from headrace.worker.serve import serve

log = structlog.get_logger(__name__)

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_EXIT_TIMEOUT_S = 10


def run(
    file: Path, scope: Scope, backend: BackendChoice, gpu: int | None, http: str | None, processes: int | None
) -> None:
    place = Place.of_this_process()
    configure_logs(labels={"process": place.number} if place else None)
    hide_stray_errors()
    # Until it serves there is nothing to drain, and as a container's first process it would ignore SIGTERM.
    for number in _SIGNALS:
        signal.signal(number, lambda *_: os._exit(scope.until_end))
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    if place and scope.max_rate:
        scope = replace(scope, max_rate=scope.max_rate / place.of)
    service, workloads = scope.select(Service.from_file(file))
    service, monitor = service.with_worker(gpu=gpu, processes=processes), Monitor()
    # A mistake in the spans' settings should not wait for an engine's build to show.
    span_rate()
    if not place and (count := service.file.worker.processes) > 1:
        raise SystemExit(supervise(count, http, scope.until_end))
    with ExitStack() as stack:
        try:
            if place:
                stack.enter_context(serve_http(socket.socket(fileno=place.descriptor), monitor.page))
            elif http:
                log.info("serving health", port=stack.enter_context(serve_http(listen(http), monitor.page)))
            executor = stack.enter_context(Executor(service, pools_of(workloads), backend, control_rows=True))
            watchdog = stack.enter_context(Watchdog(executor, workloads, monitor.health))
            reload = stack.enter_context(keep_reloading(executor, service.file.reload_interval_s))
            tune_for_serving()
            serving = partial(serve, service, workloads, executor, monitor, watchdog)
            work = partial(_serve, scope, service, workloads, serving, monitor.health)
            if not uvloop.run(_until_signalled(work, monitor.health, reload)) and scope.until_end:
                raise HeadraceError("stopped before the end of the topic; the same command goes on from here")
        except ServiceError:
            raise
        except (HeadraceError, KafkaError) as error:
            log.error("failed", error=str(error))
            raise SystemExit(1) from None
        finally:
            # The loop has put back the default handlers, which would end the process with the signal's status.
            for number in (*_SIGNALS, signal.SIGHUP):
                signal.signal(number, signal.SIG_IGN)
            # Closing waits for the executor's threads, and an op may never return.
            deadline = threading.Timer(_EXIT_TIMEOUT_S, _give_up)
            deadline.daemon = True
            deadline.start()
    log.info("stopped")


async def _serve(
    scope: Scope,
    service: Service,
    workloads: list[Workload],
    serving: Callable[[asyncio.Event], Awaitable[None]],
    health: Health,
    stop: asyncio.Event,
) -> bool:
    """Returns whether it came to where the topics ended at the start."""
    if not (scope.backfill or scope.until_end):
        await serving(stop)
        return False
    if scope.backfill:
        await create_own_topics(service, workloads)

    async def follow(progress: Progress) -> None:
        await progress.until_end()
        if scope.until_end:
            health.state = "draining"
            stop.set()

    try:
        async with asyncio.TaskGroup() as tasks:
            following = tasks.create_task(follow(await Progress.begin(service, workloads)))
            await serving(stop)
            following.cancel()
    except ExceptionGroup as errors:
        raise (error := first_of(errors)) from error.__cause__
    return not following.cancelled()


def _give_up() -> None:
    log.error("an op or its teardown did not return; exiting without it")
    os._exit(1)


async def _until_signalled(
    work: Callable[[asyncio.Event], Coroutine[None, None, bool]], health: Health, reload: Callable[[], None]
) -> bool:
    stop = asyncio.Event()

    def on_signal() -> None:
        if health.state == "starting":
            serving.cancel()
        health.state = "draining"
        stop.set()

    serving = asyncio.create_task(work(stop))
    for number in _SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reload)
    await asyncio.wait([serving])
    return not serving.cancelled() and serving.result()
