"""`headrace report` and `headrace top` on generated timings in Apache Kafka, at a usual size and at ten times that.

Usage: python -m benchmarks.report
"""

import tempfile
import time
import uuid
from contextlib import closing
from itertools import islice
from pathlib import Path

import yaml

from benchmarks.commands import measure
from tests.reports.records import data_of, op, timings
from tests.support import minilm
from tests.support.kafka import apache_kafka
from tests.support.processes import headrace
from tests.support.wire import Wire

NODES = ("tokens", "encoder", "pooled", "unit")
#: Requests a batch, batches a second, and the usual number of batches.
SHAPES = {"400,000 requests a second": (4000, 100, 300), "batches of 4": (4, 400, 10_000)}
UNLIMITED = ("--max-mb", 100_000)


def records(name, size, rate, count):
    ids, first = [str(uuid.uuid4()) for _ in range(size)], time.time_ns() // 10**6 - count * 1000 // rate
    for number in range(count):
        at = first + number * 1000 // rate
        ops = [op(node, at - 20 + 5 * stage, at - 15 + 5 * stage, stage, size) for stage, node in enumerate(NODES)]
        own = {"endpoint": "embed", "variant": "default", "workflow": "embed", "worker": f"w{number % 8}", "ops": ops}
        yield timings(name, f"b-{number}", ids, at, queue_ms=1 + number % 17, **own)


def run(wire, folder, size, rate, count):
    name, file, page = f"bench-{uuid.uuid4().hex[:8]}", folder / "service.yaml", folder / "report.html"
    service = yaml.safe_load(minilm.SERVICE.read_text()) | {"name": name, "kafka": {"brokers": wire.address}}
    file.write_text(yaml.dump(service))
    assert headrace("topics", file, "--create").returncode == 0
    made = records(name, size, rate, count)
    while some := list(islice(made, 600_000 // (size + 30))):
        wire.send(f"{name}.embed.timings", some)
    print(f"  {size * count:,} requests in {count:,} batches")
    for label, options in (("report, all of it", UNLIMITED), ("report", ())):
        figures, _ = measure("report", file, "--out", page, *options)
        covered = data_of(page)["endpoints"][0]["variants"][0]["traffic"]["requests"]
        assert covered == size * count or not options
        print(f"    {label:18}{figures}; covers {covered:,} in a page of {page.stat().st_size / 2**20:.1f} MB")
    print(f"    {'top --last 300':18}{measure('top', file, '--last', 300)[0]}", flush=True)


def main():
    with apache_kafka() as broker, closing(Wire(broker.address)) as wire, tempfile.TemporaryDirectory() as folder:
        for label, (size, rate, count) in SHAPES.items():
            print(label)
            for times in (1, 10):
                run(wire, Path(folder), size, rate, count * times)


if __name__ == "__main__":
    main()
