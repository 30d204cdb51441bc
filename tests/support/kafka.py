"""Real Apache Kafka on loopback: one node, or a cluster."""

import hashlib
import signal
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from confluent_kafka.admin import AdminClient

from tests.support.waiting import wait_until

CACHE = Path(__file__).parents[2] / ".cache"
POM = Path(__file__).with_name("pom.xml")


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def fetch_jars():
    folder = CACHE / f"kafka-{hashlib.sha256(POM.read_bytes()).hexdigest()[:8]}"
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        command = ["mvn", "-q", "-B", "-f", POM, "dependency:copy-dependencies", f"-DoutputDirectory={partial}"]
        subprocess.run(command, check=True)
        partial.rename(folder)
    return folder


class Broker:
    def __init__(self, folder, port, settings, quick_start):
        self.address, self.process = f"127.0.0.1:{port}", None
        self.data = folder / "data"
        self._port, self._file, self._log = port, folder / "server.properties", folder / "log"
        self._java = ["java", "-Xmx1g", "-XX:+UseSerialGC", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
        self._java += ["-XX:TieredStopAtLevel=1"] * quick_start + ["-cp", f"{fetch_jars()}/*:{folder.parent}"]
        folder.mkdir()
        self._file.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))

    def format(self):
        command = [*self._java, "kafka.tools.StorageTool", "format", "-t", "aGVhZHJhY2UtdGVzdHMhIQ", "-c", self._file]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    def start(self):
        with self._log.open("a") as output:
            self.process = subprocess.Popen([*self._java, "kafka.Kafka", self._file], stdout=output, stderr=output)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def wait_until_up(self):
        def is_up():
            assert self.process.poll() is None, self._log.read_text()[-5000:]
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self._port)) == 0

        wait_until(is_up, "Kafka to start", timeout=120, interval=0.2)
        admin = AdminClient({"bootstrap.servers": self.address, "log_level": 0})
        wait_until(lambda: admin.list_topics(timeout=120).brokers, "Kafka to serve", timeout=120, interval=0.2)

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


@contextmanager
def kafka_cluster(count, settings=None, listeners=(), quick_start=False, plugin=None):
    """`quick_start` leaves out Java's optimising compiler, which a benchmark needs. `plugin` is a Java source file."""
    ports = free_ports(2 * count)
    voters = ",".join(f"{node}@127.0.0.1:{port}" for node, port in enumerate(ports[count:]))
    with tempfile.TemporaryDirectory(prefix="kafka-") as folder, ExitStack() as stack:
        if plugin:
            subprocess.run(["javac", "-cp", f"{fetch_jars()}/*", "-proc:none", "-d", folder, plugin], check=True)
        brokers = []
        for node, (port, controller) in enumerate(zip(ports[:count], ports[count:], strict=True)):
            own = {
                "process.roles": "broker,controller",
                "node.id": node,
                "controller.quorum.voters": voters,
                "controller.listener.names": "CONTROLLER",
                "listeners": ",".join(
                    [f"PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller}", *listeners]
                ),
                "log.dirs": f"{folder}/{node}/data",
                "auto.create.topics.enable": "false",
                "group.initial.rebalance.delay.ms": 0,
                "group.min.session.timeout.ms": 1000,
                "min.insync.replicas": min(count, 2),
                "offsets.topic.num.partitions": count,
                "offsets.topic.replication.factor": count,
                "transaction.abort.timed.out.transaction.cleanup.interval.ms": 1000,
                "transaction.state.log.num.partitions": count,
                "transaction.state.log.replication.factor": count,
                "transaction.state.log.min.isr": min(count, 2),
            }
            brokers.append(Broker(Path(folder, str(node)), port, own | (settings or {}), quick_start))
            stack.callback(brokers[-1].kill)
        with ThreadPoolExecutor() as pool:
            list(pool.map(Broker.format, brokers))
        for step in (Broker.start, Broker.wait_until_up):
            list(map(step, brokers))
        yield brokers


@contextmanager
def apache_kafka(**options):
    with kafka_cluster(1, **options) as (broker,):
        yield broker
