"""`headrace demo`"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AsyncExitStack
from importlib.resources import as_file, files

import msgspec
import numpy as np
import uvloop
from rich.console import Console
from rich.table import Table

from headrace.pipeline.engines.backends import BackendChoice
from headrace.pipeline.running.executor import Executor
from headrace.producers import Client
from headrace.producers.kafka.cluster import open_cluster
from headrace.producers.kafka.reading import read_topic
from headrace.schemas.columns import Array
from headrace.schemas.service.service import Service
from headrace.schemas.timings import OpTiming, Timings
from headrace.worker.monitoring.logs import configure_logs
from headrace.worker.monitoring.monitor import Monitor
from headrace.worker.monitoring.watchdog import Watchdog
from headrace.worker.process.embedded_broker import embedded_broker
from headrace.worker.process.workloads import pools_of, select_workloads
from headrace.worker.serve import serve

_QUERIES = ("What should I make for dinner?", "My laptop won't start", "How do stars die?")
_ROUNDS = 10

_DATA = files("headrace.worker") / "data/demo"


def demo(query: str | None, backend: BackendChoice) -> None:
    configure_logs(logging.ERROR)
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    sentences = (_DATA / "sentences.txt").read_text(encoding="utf-8").splitlines()
    queries = [query] if query else _QUERIES
    with embedded_broker() as address, as_file(_DATA / "service.yaml") as file:
        service = Service.from_file(file).on_brokers(address)
        console.print("Loading all-MiniLM-L6-v2. The first run downloads it (90 MB).")
        with Executor(service, pools_of(select_workloads(service)), backend) as executor:
            backends = executor.backends
            if backends.default == "tensorrt":
                console.print(f"Backend: TensorRT on {backends.gpu.device.name}")
            else:
                console.print("Backend: ONNX Runtime on the CPU" + (f" ({backends.reason})" if backends.reason else ""))
            console.print(f"Starting a worker on the embedded broker at {address}.")
            texts = [*queries, *sentences * _ROUNDS]
            vectors, seconds, timings = uvloop.run(_embed(service, executor, texts))
    for text, vector in zip(queries, vectors, strict=False):
        console.print(f'\nNearest to "{text}"', style="bold")
        scores = vectors[len(queries) : len(queries) + len(sentences)] @ vector
        for index in np.argsort(-scores)[:3]:
            console.print(f"  {scores[index]:.2f}  {sentences[index]}")
    console.print(
        f"\n{len(texts):,} requests through Kafka in {seconds:.2f} s: {len(texts) / seconds:,.0f} a second",
        style="bold",
    )
    console.print(_op_table(timings))


async def _embed(service: Service, executor: Executor, texts: Sequence[str]) -> tuple[Array, float, list[Timings]]:
    stop, workloads, monitor = asyncio.Event(), select_workloads(service), Monitor()
    async with AsyncExitStack() as stack:
        watchdog = stack.enter_context(Watchdog(executor, workloads, monitor.health))
        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        client = await stack.enter_async_context(Client(service))
        tasks.create_task(serve(service, workloads, executor, monitor, watchdog, stop))
        # The first answer waits for the worker to join its group.
        first = await client.call("embed", {"text": texts[0]})
        start = time.perf_counter()
        vectors = [
            result.outputs["embedding"] async for result in client.map("embed", ({"text": one} for one in texts))
        ]
        seconds = time.perf_counter() - start
        stop.set()
    timings = await _read_timings(service)
    return np.stack(vectors), seconds, [record for record in timings if record.batch != first.batch]


async def _read_timings(service: Service) -> list[Timings]:
    name = str(service.endpoint("embed").topics.timings)
    async with open_cluster(service) as cluster:
        topic = (await cluster.require([name]))[name]
    values = [record.value async for run in read_topic(service, topic) for record in run]
    return [msgspec.msgpack.decode(value, type=Timings) for value in values if value]


def _op_table(timings: Sequence[Timings]) -> Table:
    nodes: defaultdict[tuple[int, str, str], list[OpTiming]] = defaultdict(list)
    for record in timings:
        for op in record.ops:
            nodes[op.stage, op.name, op.op].append(op)
    table = Table("stage", "node", "op", box=None, title=f"From {len(timings)} timing records", title_justify="left")
    for heading in ("runs", "total ms", "µs a row"):
        table.add_column(heading, justify="right")
    for (stage, name, kind), ops in sorted(nodes.items()):
        total, rows = sum(op.end_ns - op.start_ns for op in ops), sum(op.rows for op in ops)
        table.add_row(str(stage), name, kind, str(len(ops)), f"{total / 1e6:,.1f}", f"{total / 1e3 / rows:,.1f}")
    return table
