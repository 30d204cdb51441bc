from contextlib import ExitStack

import msgpack
import pytest
import yaml

from tests.support.processes import Background, headrace
from tests.support.waiting import wait_until

DOUBLER = """
workflows:
  double:
    inputs: {x: int64}
    nodes: {doubled: {op: scale, reads: request, config: {by: 2}}}
    outputs: {y: doubled.y}
  triple:
    inputs: {x: int64}
    nodes: {tripled: {op: scale, reads: request, config: {by: 3}}}
    outputs: {y: tripled.y}
endpoints:
  main: {workflow: double}
"""

# -1 is rejected, -2 raises, -3 waits for the file `gate`, and -4 gives a huge row.
OPS = """
from dataclasses import dataclass
from pathlib import Path

@dataclass(frozen=True)
class Config:
    by: int

@register("scale")
class Scale(Op[Config]):
    def process(self, batch):
        x, here = batch["x"], Path(__file__).parent
        batch.reject(x == -1, "minus one")
        if (x == -2).any():
            raise ValueError("secret payload")
        while (x == -3).any() and not (here / "gate").exists():
            (here / "waiting").touch()
            time.sleep(0.01)
        time.sleep(float(os.environ.get("SECONDS_A_ROW", 0)) * len(x))
        lengths = np.where(x == -4, 200_000, 1)
        return {"y": Ragged.from_lengths(np.repeat(x * self.config.by, lengths), lengths)}
"""


class Deployed:
    """A service file with its topics, seen through the independent client."""

    def __init__(self, file, wire, stack):
        self.file, self.wire, self._stack = file, wire, stack
        content = yaml.safe_load(file.read_text())
        self.group = content["name"]
        prefix = f"{self.group}.{next(iter(content['endpoints']))}"
        self.requests, self.results, self.timings = (f"{prefix}.{role}" for role in ("requests", "results", "timings"))
        self.dead_letters = f"{prefix}.dead-letters"

    def start(self, *arguments, **options):
        worker = self._stack.enter_context(Background("run", self.file, *arguments, **options))
        worker.wait_for("ready")
        return worker

    def send(self, xs, **options):
        self.wire.send(self.requests, (msgpack.packb({"id": str(x), "inputs": {"x": x}}) for x in xs), **options)

    def answers(self, at_least=0):
        return [msgpack.unpackb(record.value()) for record in self.wire.read(self.results, at_least)]

    def committed(self):
        return self.wire.committed(self.group, self.requests)

    def wait_until_done(self):
        ends = self.wire.ends(self.requests)
        wait_until(lambda: self.committed() == ends, "every request to be committed", timeout=200, interval=0.1)


@pytest.fixture
def deploy(write_service, wire):
    with ExitStack() as stack:

        def deploy(text=DOUBLER, ops=OPS, create=True, session_timeout_ms=10_000, **sections):
            kafka = {"brokers": wire.address, "session_timeout_ms": session_timeout_ms}
            file = write_service(text, ops, kafka=kafka, **sections)
            if create:
                done = headrace("topics", file, "--create", "--partitions", 4)
                assert done.returncode == 0, done.stderr
            return Deployed(file, wire, stack)

        yield deploy
