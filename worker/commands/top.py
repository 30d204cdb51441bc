"""`headrace top`"""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from headrace.producers.kafka.cluster import open_cluster
from headrace.schemas.service.endpoints import Endpoint
from headrace.schemas.service.service import Service
from headrace.worker.commands.calling import run_on_kafka
from headrace.worker.reports.batches import Batches
from headrace.worker.reports.findings import LATENCY
from headrace.worker.reports.terminal import Fitted, draw
from headrace.worker.reports.watch import View, Watch, choose_endpoints, open_watch

_BUDGET_BYTES = 256 << 20
_MOST_BATCHES = 20_000
_PIPED_WIDTH = 120


def top(file: Path, endpoint: str | None, last: int, interval: float, once: bool) -> None:
    service = Service.from_file(file, for_client=True)
    endpoints, console = choose_endpoints(service, endpoint), Console()
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    scope = View(last * 1000, _BUDGET_BYTES, most_batches=_MOST_BATCHES, ends_now=True)
    with suppress(KeyboardInterrupt):
        run_on_kafka(_top(service, endpoints, scope, console, None if once or not console.is_interactive else interval))


async def _top(
    service: Service, endpoints: Sequence[Endpoint], scope: View, console: Console, interval: float | None
) -> None:
    async with open_cluster(service) as cluster, AsyncExitStack() as stack:
        watches = [
            await stack.enter_async_context(open_watch(service, cluster, one, scope, Batches(service.name, one.name)))
            for one in endpoints
        ]
        if interval is None:
            console.print(Group(await _view(watches, compact=False), Text(LATENCY, "dim")))
            return
        with Live(Fitted(await _view(watches)), console=console, screen=True, auto_refresh=False) as live:
            while True:
                live.refresh()
                await asyncio.sleep(interval)
                live.update(Fitted(await _view(watches)))


async def _view(watches: Sequence[Watch], compact: bool = True) -> Group:
    sightings = await asyncio.gather(*(watch.look() for watch in watches))
    return Group(*(part for seen in sightings for part in draw(seen, compact)))
