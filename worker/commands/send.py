"""`headrace send`"""

import asyncio
import os
import queue
import sys
import threading
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from headrace.producers import Client, Item
from headrace.producers.files.input_files import Entry, read_entries
from headrace.schemas.codecs.native.results import Result, result_as_json
from headrace.schemas.errors import Failure, HeadraceError, RequestError
from headrace.schemas.service.service import Service
from headrace.worker.commands.calling import input_specs, read_tags, run_on_kafka


def send(
    file: Path, endpoint: str, source: Path, form: str | None, variant: str | None, tags: list[str], in_flight: int
) -> None:
    service = Service.from_file(file, for_client=True)
    entries = read_entries(source, form, input_specs(service, endpoint, variant))
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    # Results on the same terminal are their own progress.
    shown = console.is_terminal and not sys.stdout.isatty()
    columns = (SpinnerColumn(), TextColumn("{task.completed:,.0f} answered"), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=not shown) as progress:
        options = Item({}, tags=read_tags(tags), variant=variant)
        try:
            total, failed = run_on_kafka(
                _send(Client(service, file=file), endpoint, entries, options, in_flight, progress)
            )
            sys.stdout.buffer.flush()
        except OSError as error:
            # Otherwise Python tries the flush again at exit, and complains.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise HeadraceError(f"can't write the results: {error.strerror}") from None
    if failed:
        raise HeadraceError(f"{failed:,} of {total:,} requests failed")
    if not total:
        raise HeadraceError(f"{source} holds no requests")


async def _send(
    client: Client, endpoint: str, entries: Iterator[Entry], options: Item, in_flight: int, progress: Progress
) -> tuple[int, int]:
    sent: deque[Entry] = deque()
    flushing: asyncio.Handle | None = None
    total, failed, task, loop = 0, 0, progress.add_task(""), asyncio.get_running_loop()

    async def items() -> AsyncIterator[Item]:
        async for entry in _from_thread(entries):
            sent.append(entry)
            # A bad line goes as no inputs at all. The client refuses that, which keeps its place in the order.
            yield options._replace(inputs=entry[1] if isinstance(entry[1], dict) else {})

    def flush() -> None:
        nonlocal flushing
        flushing = None
        with suppress(OSError):  # The next write, or the last flush, reports it.
            sys.stdout.buffer.flush()
        progress.update(task, completed=total)

    async with client:
        async for result in client.map(endpoint, items(), in_flight=in_flight, return_errors=True):
            place, content = sent.popleft()
            if isinstance(result, RequestError):
                failure = result.failure if isinstance(content, dict) else Failure("bad_request", str(content))
                progress.console.print(f"{place}: {RequestError(failure)}")
                result, failed = Result(result.id or place, result.variant or "", error=failure), failed + 1
            sys.stdout.buffer.write(result_as_json(result) + b"\n")
            total += 1
            flushing = flushing or loop.call_soon(flush)
    return total, failed


async def _from_thread(entries: Iterator[Entry]) -> AsyncIterator[Entry]:
    """Reading may block, as on a pipe, while results must keep coming."""
    ready: queue.Queue[Any] = queue.Queue(512)
    arrived, loop = asyncio.Event(), asyncio.get_running_loop()

    def read() -> None:
        def put(content: object) -> None:
            ready.put(content)
            if not arrived.is_set() and not loop.is_closed():
                loop.call_soon_threadsafe(arrived.set)

        try:
            for entry in entries:
                put(entry)
            put(None)
        except Exception as error:
            put(error)

    threading.Thread(target=read, name="input", daemon=True).start()
    while True:
        await arrived.wait()
        arrived.clear()
        while not ready.empty():
            if (content := ready.get()) is None:
                return
            if isinstance(content, Exception):
                raise content
            yield content
