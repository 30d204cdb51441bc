"""A real, single-node Apache Kafka on loopback."""

import hashlib
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from confluent_kafka.admin import AdminClient

from tests.support.waiting import wait_until

CACHE = Path(__file__).parents[2] / ".cache"
POM = Path(__file__).with_name("pom.xml")


@dataclass
class Kafka:
    address: str
    process: subprocess.Popen

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def fetch_jars():
    folder = CACHE / f"kafka-{hashlib.sha256(POM.read_bytes()).hexdigest()[:8]}"
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        command = ["mvn", "-q", "-B", "-f", POM, "dependency:copy-dependencies", f"-DoutputDirectory={partial}"]
        subprocess.run(command, check=True)
        partial.rename(folder)
    return folder


@contextmanager
def apache_kafka():
    java = ["java", "-Xmx1g", "-XX:+UseSerialGC", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
    java += ["-cp", f"{fetch_jars()}/*"]
    address, controller = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    with tempfile.TemporaryDirectory(prefix="kafka-") as folder:
        settings = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@{controller}",
            "controller.listener.names": "CONTROLLER",
            "listeners": f"PLAINTEXT://{address},CONTROLLER://{controller}",
            "log.dirs": f"{folder}/data",
            "auto.create.topics.enable": "false",
            "group.initial.rebalance.delay.ms": 0,
            "group.min.session.timeout.ms": 1000,
            "offsets.topic.num.partitions": 1,
            "offsets.topic.replication.factor": 1,
            "transaction.state.log.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
        }
        file, log = Path(folder, "server.properties"), Path(folder, "log")
        file.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
        formatter = [*java, "kafka.tools.StorageTool", "format", "-t", "aGVhZHJhY2UtdGVzdHMhIQ", "-c", file]
        subprocess.run(formatter, check=True, capture_output=True)
        with log.open("w") as output:
            process = subprocess.Popen([*java, "kafka.Kafka", file], stdout=output, stderr=output)
        try:
            admin = AdminClient({"bootstrap.servers": address, "log_level": 0})

            def is_up():
                assert process.poll() is None, log.read_text()
                with socket.socket() as probe:
                    listening = probe.connect_ex(("127.0.0.1", int(address.split(":")[1]))) == 0
                return listening and admin.list_topics(timeout=60).brokers

            wait_until(is_up, "Kafka to start", timeout=120, interval=0.2)
            yield Kafka(address, process)
        finally:
            process.kill()
            process.wait()
