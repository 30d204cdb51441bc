"""`headrace load`"""

import asyncio
import itertools
import time
from array import array
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from headrace.producers import Client, Item, TimedOut
from headrace.producers.files.input_files import read_samples
from headrace.schemas.errors import HeadraceError, RequestError
from headrace.schemas.service.service import Service
from headrace.worker.commands.calling import input_specs, read_tags, run_on_kafka

_PERCENTILES = (50, 90, 99, 100)


class _Measured:
    def __init__(self) -> None:
        self.seconds: defaultdict[str, array[float]] = defaultdict(lambda: array("f"))
        self.failures: Counter[str] = Counter()


def load(
    file: Path,
    endpoint: str,
    source: Path,
    form: str | None,
    variant: str | None,
    tags: list[str],
    rate: float | None,
    duration: float,
    in_flight: int,
) -> None:
    service = Service.from_file(file, for_client=True)
    samples, tally = read_samples(source, form, input_specs(service, endpoint, variant)), _Measured()
    client, options = Client(service, file=file), {"tags": read_tags(tags), "variant": variant}
    elapsed = run_on_kafka(_load(client, endpoint, samples, options, rate, duration, in_flight, tally))
    width = max(map(len, ["variant", *tally.seconds]))
    print(
        f"{'variant':{width}}{'requests':>11}{'a second':>11}{'p50 ms':>10}{'p90 ms':>10}{'p99 ms':>10}{'max ms':>10}"
    )
    for name, seconds in sorted(tally.seconds.items()):
        latencies = "".join(f"{one * 1e3:10,.1f}" for one in np.percentile(seconds, _PERCENTILES))
        print(f"{name:{width}}{len(seconds):11,}{len(seconds) / elapsed:11,.1f}{latencies}")
    if tally.failures:
        raise HeadraceError("requests failed: " + ", ".join(f"{n:,} {code}" for code, n in tally.failures.items()))


async def _load(
    client: Client,
    endpoint: str,
    samples: list[dict[str, Any]],
    options: Mapping[str, Any],
    rate: float | None,
    duration: float,
    in_flight: int,
    tally: _Measured,
) -> float:
    """Each request is timed from when it was due, so a stall counts against all that it delays."""
    numbers = itertools.count()

    async def keep_calling() -> None:
        for number in numbers:
            now = time.perf_counter()
            due = start + number / rate if rate else now
            # A service that can't keep up is given as long again, and no longer.
            if due >= start + duration:
                return
            if now >= start + 2 * duration:
                tally.failures["never sent"] += 1
                continue
            while (early := due - time.perf_counter()) > 0:  # noqa: ASYNC110  (timers round to a millisecond)
                await asyncio.sleep(early)
            try:
                result = await client.call(endpoint, samples[number % len(samples)], **options)
                tally.seconds[result.variant].append(time.perf_counter() - due)
            except RequestError as error:
                tally.failures[error.code] += 1

    async with client:
        # Connects, and stops here if nothing answers.
        async for first in client.map(endpoint, [Item(samples[0], **options)], return_errors=True):
            if isinstance(first, TimedOut):
                raise first
        start = time.perf_counter()
        await asyncio.gather(*(keep_calling() for _ in range(in_flight)))
        return max(time.perf_counter() - start, duration)
