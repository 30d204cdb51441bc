import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from confluent_kafka.admin import NewTopic
from typer.testing import CliRunner

from headrace.worker.cli import app
from tests.reports.records import data_of, timings
from tests.support.waiting import wait_until

# Its model and plugin don't exist, and its variable is not set: these commands need none of them.
SERVICE = """
models: {absent: {source: "${NO_SUCH_VARIABLE}"}}
plugins: [absent.py]
workflows:
  double:
    inputs: {x: float32}
    nodes:
      scaled: {op: scale, reads: request}
      unused: {op: scale, reads: scaled}
    outputs: {y: scaled.y}
"""
VARIANTS = {
    "stable": {"partitions": [0]},
    "canary": {"partitions": [1]},
    "trial": {"shadows": "stable"},
}


class Written:
    """A service with no worker, whose topics the test fills."""

    def __init__(self, write_service, wire, endpoint):
        self.wire, self.name = wire, f"s{uuid.uuid4().hex[:10]}"
        endpoints = {"main": {"workflow": "double", "variants": VARIANTS} | endpoint}
        self.file = write_service(SERVICE, name=self.name, kafka={"brokers": wire.address}, endpoints=endpoints)
        self.page = self.file.with_name("report.html")
        names = [self.topic(role) for role in ("requests", "results", "timings", "dead-letters", "results.trial")]
        # The records are dated years ago, and must not expire.
        topics = [NewTopic(name, 2, 1, config={"retention.ms": -1}) for name in names]
        for created in wire.admin.create_topics(topics).values():
            created.result()
        wait_until(lambda: wire.admin.list_topics(timeout=10).topics.keys() >= set(names), "the topics")

    def topic(self, role):
        return f"{self.name}.main.{role}"

    def batch(self, *arguments, **fields):
        return timings(self.name, *arguments, **fields)

    def send(self, role, records, **options):
        self.wire.send(self.topic(role), records, **options)

    def run(self, command, *arguments):
        """In this process, which saves the imports, and on a thread, as Playwright keeps a loop running on this one."""
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(CliRunner().invoke, app, [command, *map(str, (self.file, *arguments))]).result()

    def report(self, *arguments):
        done = self.run("report", "--out", self.page, *arguments)
        if done.exception:
            raise done.exception
        self.printed = done.stdout
        return data_of(self.page)["endpoints"][0]


@pytest.fixture
def written(write_service, wire):
    return lambda **endpoint: Written(write_service, wire, endpoint)
