"""Apache Kafka, with what it takes to put a contender through a backlog there and check its answers."""

import asyncio
import gc
import logging
import signal
import tempfile
import time
import uuid
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from benchmarks.commands import peak_bytes
from benchmarks.contenders import Headrace
from benchmarks.workloads import as_oip, scorer
from headrace.producers.kafka.consumer import open_consumer
from headrace.producers.kafka.types import DEFAULT_MESSAGE_BYTES, Partition, Topic
from headrace.producers.kafka.writer import open_writer
from headrace.schemas.service.service import Service
from tests.support.kafka import apache_kafka
from tests.support.waiting import wait_until
from tests.support.wire import Wire

# A light workload's contender is stopped after this long, and judged on what it has answered.
_LONGEST_S = 5
_STUCK_S = 60
_FILL_BYTES = 256 << 10


@dataclass
class Drain:
    rate: float
    cpu_s: float
    peak_bytes: int


class Rig:
    def __init__(self, wire, folder):
        self.wire, self.folder = wire, folder
        self._filled = (None, None)
        flow = {"inputs": {"x": "int8"}, "nodes": {"n": {"op": "o", "reads": "request"}}, "outputs": {"y": "n.y"}}
        self._service = Service.from_dict({"name": "rig", "kafka": {"brokers": wire.address}, "workflows": {"w": flow}})

    @contextmanager
    def topics(self, workload, requests=None):
        """Yields a new group's name, and its topics. The broker stamps each result as it arrives."""
        group = f"bench-{uuid.uuid4().hex[:8]}"
        roles = ("results", "timings", "dead_letters", *(() if requests else ("requests",)))
        own = {role: f"{group}.{role}" for role in roles}
        for role, topic in own.items():
            stamps = {"message.timestamp.type": "LogAppendTime"} if role == "results" else {}
            self.wire.create(topic, workload.partitions, **stamps)
        yield group, {"requests": requests} | own
        self._delete(*own.values())

    @asynccontextmanager
    async def sender(self, workload, name):
        """Yields a function that sends some requests to a partition, and returns the acknowledgements to await."""
        topic = Topic(name, workload.partitions, DEFAULT_MESSAGE_BYTES)
        async with open_writer(self._service, [topic]) as writer:
            yield lambda span, to: writer.write(topic, to, tuple(zip(*map(workload.message, span), strict=True)))

    def fill(self, workload, topic, span):
        async def send_all():
            step = max(min(_FILL_BYTES // len(workload.message(0)[1]), len(span) // 8 // workload.partitions), 1)
            async with self.sender(workload, topic) as send:
                for turn, at in enumerate(range(0, len(span), step)):
                    await asyncio.gather(*await send(span[at : at + step], turn))

        asyncio.run(send_all())

    def backlog(self, workload):
        """A topic that holds the workload's requests. Contenders share it."""
        if self._filled[0] is not workload:
            self._delete(*filter(None, self._filled[1:]))
            self._filled = workload, (topic := f"backlog-{uuid.uuid4().hex[:8]}")
            self.wire.create(topic, workload.partitions)
            self.fill(workload, topic, range(workload.count))
        return self._filled[1]

    def drain(self, workload, contender, longest_s=_LONGEST_S):
        """The clock runs from the first result to the last, so start-up is left out for all."""
        workload = workload if contender.has_group else as_oip(workload)
        with self.topics(workload, contender.has_group and self.backlog(workload)) as (group, topics):
            with contender.start(workload, self.wire.address, group, topics, self.folder) as worker:
                earlier = [0] * workload.partitions
                if not contender.has_group:
                    earlier = self._fill_behind(worker, workload, topics)
                cpu_s, peak, whole = self._watch(worker, workload, topics["results"], sum(earlier), longest_s)
            _, stamps = self.checked(workload, topics["results"], whole or not workload.is_light, earlier)
        # The first results were computed before the clock started.
        return Drain(np.sum(stamps > stamps.min() + 5) / np.ptp(stamps) * 1000, cpu_s, peak)

    def checked(self, workload, topic, whole=False, starts=None):
        """The ids and times of results that are all right, with none repeated, and if `whole`, none missing."""

        async def read_all():
            async with open_consumer(self._service, limited=False) as consumer:
                consumer.assign(every := [Partition(topic, number) for number in range(workload.partitions)])
                for partition, start in zip(every, starts or [0] * len(every), strict=True):
                    consumer.seek(partition, start)
                consumer.resume(every)
                ends = await consumer.ends(every)
                while left := [one for one in every if await consumer.position(one) < ends[one]]:
                    for records in (await consumer.fetch(100, left)).values():
                        ids, numbers, passed = workload.read([one.value for one in records])
                        parts.append((ids, numbers, np.array([one.timestamp for one in records])[passed], ~passed))

        parts = []
        asyncio.run(read_all())
        ids, numbers, stamps, failed = map(np.concatenate, zip(*parts, strict=True))
        assert np.bincount(ids).max() == 1 and (not whole or len(failed) == workload.count)
        assert abs(failed.sum() - workload.spoilt * len(ids) / 99) <= workload.spoilt * 100, f"{failed.sum()} errors"
        expected = workload.answers[ids % len(workload.inputs)]
        np.testing.assert_allclose(numbers.reshape(expected.shape), expected, atol=workload.tolerance)
        return ids, stamps

    def _fill_behind(self, worker, workload, topics):
        """For a contender that starts at a topic's end: once it answers, it is frozen while the topic is filled."""

        def answers():
            assert worker.process.poll() is None, worker.log
            self.fill(workload, topics["requests"], range(workload.partitions))
            return self.wire.count(topics["results"])

        wait_until(answers, "a first answer", interval=0.5)
        time.sleep(1)
        worker.process.send_signal(signal.SIGSTOP)
        earlier = self.wire.ends(topics["results"])
        self.fill(workload, topics["requests"], range(workload.count))
        worker.process.send_signal(signal.SIGCONT)
        return earlier

    def _watch(self, worker, workload, results, earlier, longest_s):
        """CPU seconds a request, peak resident bytes, and whether it came to the end."""
        samples, quiet, started = [], 0, time.monotonic()
        # A transaction's markers count as offsets too, so a count alone may be reached early.
        while quiet < 3 and not (workload.is_light and samples and time.monotonic() - samples[0][0] > longest_s):
            assert worker.process.poll() is None, worker.log
            assert time.monotonic() - (samples[-1][0] if samples else started) < _STUCK_S, "no more results come"
            time.sleep(0.1)
            family = [root := psutil.Process(worker.process.pid), *root.children(recursive=True)]
            done = self.wire.count(results) - earlier
            quiet += done >= workload.count
            if done and (not samples or done > samples[-1][1]):
                samples.append((time.monotonic(), done, sum(sum(one.cpu_times()[:2]) for one in family)))
        (_, first, began), (_, last, ended) = samples[0], samples[-1]
        return (ended - began) / max(last - first, 1), sum(peak_bytes(one.pid) for one in family), bool(quiet)

    def _delete(self, *topics):
        for deleted in self.wire.admin.delete_topics(list(topics)).values() if topics else ():
            deleted.result()


@contextmanager
def open_rig():
    # Collecting would go through millions of requests and results, again and again.
    gc.set_threshold(1_000_000)
    logging.getLogger("aiokafka").setLevel(logging.ERROR)
    deleting = {"log.segment.delete.delay.ms": 1000, "file.delete.delay.ms": 1000}
    with (
        apache_kafka(settings=deleting) as kafka,
        closing(Wire(kafka.address)) as wire,
        tempfile.TemporaryDirectory() as folder,
    ):
        rig = Rig(wire, Path(folder))
        # Warms the broker's compiler, which would otherwise tax whoever ran first.
        rig.drain(scorer(rig.folder, count=500_000), Headrace())
        yield rig
