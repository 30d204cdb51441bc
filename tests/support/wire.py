"""A Kafka client that shares no code with Headrace: confluent-kafka, and msgpack for the values."""

import uuid
from contextlib import closing

import numpy as np
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from tests.support.waiting import wait_until


class Wire:
    def __init__(self, address):
        self.address = address
        self._settings = {"bootstrap.servers": address, "log_level": 0}
        self.admin = AdminClient(self._settings)
        self._watcher = self._consumer(uuid.uuid4().hex)

    def close(self):
        self._watcher.close()

    def create(self, topic, partitions, **config):
        self.admin.create_topics([NewTopic(topic, partitions, 1, config=config)])[topic].result()
        wait_until(lambda: topic in self.admin.list_topics(timeout=10).topics, topic)

    def send(self, topic, values, partition=None, settings=None, **fields):
        """Values go to the partitions in turn, unless one is given. A dict stands for a whole record."""
        producer = Producer(self._settings | {"enable.idempotence": True, "linger.ms": 20} | (settings or {}))
        errors, count = [], self.partitions(topic)
        for index, value in enumerate(values):
            record = value if isinstance(value, dict) else {"value": value}
            record = {"partition": index % count if partition is None else partition, **fields, **record}
            producer.produce(topic, on_delivery=lambda error, _: error and errors.append(error), **record)
            if index % 50_000 == 49_999:
                producer.flush(60)
        assert producer.flush(60) == 0
        assert not errors, errors[0]

    def partitions(self, topic):
        return len(self.admin.list_topics(topic, timeout=10).topics[topic].partitions)

    def ends(self, topic):
        partitions = [TopicPartition(topic, number, -1) for number in range(self.partitions(topic))]
        found = self._watcher.offsets_for_times(partitions, timeout=10)
        return [one.offset for one in sorted(found, key=lambda one: one.partition)]

    def count(self, topic):
        return sum(self.ends(topic))

    def committed(self, group, topic):
        with closing(self._consumer(group)) as consumer:
            partitions = [TopicPartition(topic, number) for number in range(self.partitions(topic))]
            return [max(one.offset, 0) for one in consumer.committed(partitions, timeout=30)]

    def stream(self, topic):
        """All that the topic holds now, each partition in order."""
        left = self.count(topic)
        with closing(self._consumer(uuid.uuid4().hex)) as consumer:
            consumer.assign([TopicPartition(topic, number, 0) for number in range(self.partitions(topic))])
            while left > 0:
                records = consumer.consume(min(left, 10_000), timeout=30)
                assert records and not any(record.error() for record in records)
                left -= len(records)
                yield from records

    def read(self, topic, at_least=0, timeout=120):
        wait_until(lambda: self.count(topic) >= at_least, f"{at_least} records on {topic}", timeout)
        return list(self.stream(topic))

    def _consumer(self, group):
        quick = {"fetch.wait.max.ms": 20, "fetch.queue.backoff.ms": 10, "enable.auto.commit": False}
        return Consumer(self._settings | quick | {"group.id": group})


def array_of(tensor):
    data = tensor["data"]
    flat = np.frombuffer(data, tensor["dtype"]) if isinstance(data, bytes) else np.array(data, tensor["dtype"])
    return flat.reshape(tensor["shape"])
