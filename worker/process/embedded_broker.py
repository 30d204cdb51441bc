"""The embedded broker: librdkafka's, in this process, on loopback. For the demo and local work only."""

from collections.abc import Iterator
from contextlib import contextmanager

from confluent_kafka import Producer


@contextmanager
def embedded_broker() -> Iterator[str]:
    """Yields its address. It lives as long as the producer that hosts it."""
    host = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    try:
        (broker,) = host.list_topics(timeout=10).brokers.values()
        yield f"{broker.host}:{broker.port}"
    finally:
        del host
