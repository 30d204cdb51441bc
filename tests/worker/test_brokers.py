"""Logs and brokers as they are met in use: compacted, cut, made anew, limited, and with transactions left open."""

import asyncio
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import msgpack
import pytest
import uvloop
from aiokafka.conn import create_conn
from aiokafka.errors import KafkaConnectionError
from aiokafka.protocol.metadata import MetadataRequest
from confluent_kafka import Consumer, Producer, TopicPartition

from headrace.producers.kafka.patches import notice_closed_sockets
from tests.support.kafka import apache_kafka
from tests.support.waiting import wait_until
from tests.worker.conftest import OPS

EVENT_HUBS_BYTES = 1_046_528


@pytest.fixture(scope="module")
def kafka():
    settings = {"socket.request.max.bytes": EVENT_HUBS_BYTES, "log.cleaner.backoff.ms": 200}
    with apache_kafka(settings=settings, quick_start=True) as broker:
        yield broker


@contextmanager
def frozen(worker):
    worker.process.send_signal(signal.SIGSTOP)
    yield
    worker.process.send_signal(signal.SIGCONT)


def delete(service):
    service.wire.admin.delete_topics([service.requests])[service.requests].result()
    wait_until(lambda: service.requests not in service.wire.admin.list_topics(timeout=10).topics, "the deletion")


def request(x):
    return msgpack.packb({"id": str(x), "inputs": {"x": x}})


def in_a_transaction(service, name):
    settings = {"transactional.id": f"{service.group}-{name}", "transaction.timeout.ms": 600_000}
    producer = Producer({"bootstrap.servers": service.wire.address, **settings})
    producer.init_transactions(60)
    producer.begin_transaction()
    return producer


def reader_of(service):
    return closing(Consumer({"bootstrap.servers": service.wire.address, "group.id": service.group}))


def has_empty_control_batch(folder):
    """A batch has its length at byte 8, its attributes at 21, and its count of records at 57."""
    for file in folder.glob("*.log"):
        log = file.read_bytes()
        while log:
            if log[22] & 0x20 and not int.from_bytes(log[57:61]):
                return True
            log = log[12 + int.from_bytes(log[8:12]) :]
    return False


def test_a_request_on_a_socket_that_has_just_closed_fails_as_a_lost_connection(kafka):
    async def send():
        host, port = kafka.address.split(":")
        connection = await create_conn(host, int(port))
        connection._writer.transport.abort()
        # The socket is now closed, and the task that reads it has not yet been told.
        await asyncio.sleep(0)
        await connection.send(MetadataRequest([]))

    notice_closed_sockets()
    with ThreadPoolExecutor() as pool, pytest.raises(KafkaConnectionError):
        pool.submit(uvloop.run, send()).result()


def test_a_compacted_topic_whose_markers_were_emptied_is_served(deploy, kafka):
    service = deploy(create=False, endpoints={"main": {"workflow": "double", "start": "earliest"}})
    quick = {"segment.ms": "200", "delete.retention.ms": "200", "min.cleanable.dirty.ratio": "0.001"}
    service.wire.create(service.requests, 1, **{"cleanup.policy": "compact"}, **quick)
    for topic in (service.results, service.timings, service.dead_letters):
        service.wire.create(topic, 1)
    producer = in_a_transaction(service, "streams")
    producer.produce(service.requests, request(0), key="same")
    producer.flush(30)
    # A marker stays, emptied, if it raised its producer's epoch. Java's all do, and so does a successor's abort.
    in_a_transaction(service, "streams")

    def is_cleaned():
        service.send([1], key="same")
        try:
            return has_empty_control_batch(kafka.data / f"{service.requests}-0")
        except FileNotFoundError:
            return False

    wait_until(is_cleaned, "the cleaner to empty the marker", timeout=60, interval=0.3)
    service.send([2], key="other")
    service.start()
    service.wait_until_done()
    assert service.times_answered().keys() == {1, 2} and not service.errors()


def test_results_for_many_partitions_fit_the_request_limit_of_event_hubs(deploy):
    wide = OPS.replace("np.where(x == -4, 200_000, 1)", "np.full(len(x), 5000)")
    service = deploy(ops=wide)
    service.send(range(1000))
    worker = service.start()
    service.wait_until_done()
    assert sorted(int(one["id"]) for one in service.answers() if "outputs" in one) == list(range(1000))
    assert not worker.events("paused")


@pytest.mark.parametrize("delivery", ["at_least_once", "exactly_once"])
def test_a_topic_that_is_made_anew_and_refilled_is_read_from_its_beginning(deploy, delivery):
    service = deploy(delivery=delivery, session_timeout_ms=60_000)
    worker = service.start()
    service.send(range(40))
    service.wait_until_done()
    with frozen(worker):
        delete(service)
        service.wire.create(service.requests, 4)
        service.send(range(100, 300))
        time.sleep(1.5)
    wait_until(lambda: len(service.times_answered()) == 240, "the new topic's requests")
    assert service.times_answered() == Counter([*range(40), *range(100, 300)])
    assert any("made anew" in one["because"] for one in worker.events("paused"))


@pytest.mark.parametrize("partitions", [4, 2])
def test_a_running_worker_puts_no_old_offset_on_a_topic_that_is_made_anew(deploy, partitions):
    service = deploy()
    worker = service.start()
    service.send(range(40))
    service.wait_until_done()
    delete(service)
    # Long enough for the worker to learn of it, and to try the commit with which it leaves its partitions.
    time.sleep(6)
    service.wire.create(service.requests, partitions)
    service.send(range(100, 300))
    wait_until(lambda: len(service.times_answered()) == 240, "the new topic's requests", timeout=40)
    assert service.times_answered() == Counter([*range(40), *range(100, 300)]) and worker.stop() == 0


def test_rebalances_under_a_trickle_lose_nothing(deploy):
    """The worker is then mostly waiting in a fetch."""
    service, done = deploy(delivery="exactly_once"), threading.Event()

    def trickle():
        producer = Producer({"bootstrap.servers": service.wire.address, "enable.idempotence": True, "linger.ms": 0})
        x = 0
        while not done.wait(0.01):
            producer.produce(service.requests, request(x), partition=x % 4)
            x += 1
        assert producer.flush(30) == 0
        return x

    stays = service.start()
    with ThreadPoolExecutor() as pool:
        sending = pool.submit(trickle)
        try:
            for _ in range(4):
                joins, assigned = service.start(), len(stays.events("assigned"))
                time.sleep(0.5)
                assert joins.stop() == 0
                stays.wait_for("assigned", assigned + 1)
        finally:
            done.set()
    service.wait_until_done()
    assert stays.stop() == 0 and service.times_answered() == Counter(range(sending.result()))


@pytest.mark.parametrize(("start", "past", "again"), [("earliest", 1, 0), ("latest", 500, 0), ("earliest", 500, 10)])
def test_an_offset_past_the_end_replays_only_if_it_is_far_off_and_start_says_so(deploy, start, past, again):
    service = deploy(endpoints={"main": {"workflow": "double", "start": start}})
    service.send(range(10), partition=0)
    with reader_of(service) as reader:
        reader.commit(offsets=[TopicPartition(service.requests, 0, 10 + past)], asynchronous=False)
    service.start().wait_for("the committed offset is past the partition's end")
    service.send([99], partition=0)
    wait_until(lambda: service.committed()[0] == 11 and 99 in service.times_answered(), "the new request")
    assert service.times_answered() == Counter([*range(again), 99])


def test_an_open_transaction_holds_up_only_the_partition_whose_offset_it_has(deploy):
    service = deploy(delivery="exactly_once")
    hanging = in_a_transaction(service, "hanging")
    with reader_of(service) as reader:
        offsets = [TopicPartition(service.requests, 0, 5)]
        hanging.send_offsets_to_transaction(offsets, reader.consumer_group_metadata(), 30)
    service.send(range(40))
    worker = service.start("--http", "127.0.0.1:0")
    because = worker.wait_for("paused")["because"]
    assert f"{service.requests}:0." in because and "kafka-transactions.sh" in because
    assert worker.status("/readyz") == (503, f"paused: {because}")
    assert {int(one["id"]) for one in service.answers(30)} == {x for x in range(40) if x % 4}
    hanging.abort_transaction(30)
    service.wait_until_done()
    assert service.times_answered() == Counter(range(40)) and worker.status("/readyz") == (200, "serving")


def test_workers_with_one_host_name_and_process_id_do_not_evict_each_other(deploy, tmp_path):
    service = deploy(ops=f"{OPS}\nos.getpid = lambda: 1\n")
    (apart := tmp_path / "apart").mkdir()
    workers = [service.start(), service.start(), service.start(env={"TMPDIR": apart})]
    service.send(range(100))
    service.wait_until_done()
    assert not any(one.events("removing a dead worker from the group") or one.events("paused") for one in workers)
    assert service.times_answered() == Counter(range(100))


def test_a_log_that_is_cut_and_grows_again_is_read_from_the_cut(deploy, kafka):
    """As after an unclean election. One worker is running meanwhile, and the other has only its commit to go by."""
    services, workers, logs = [], [], {}
    for session_timeout_ms in (120_000, 10_000):
        services.append(service := deploy(session_timeout_ms=session_timeout_ms))
        service.send(range(10), partition=0)
        (log,) = (kafka.data / f"{service.requests}-0").glob("*.log")
        logs[log] = log.read_bytes()
        service.send(range(10, 20), partition=0)
        workers.append(service.start())
        service.wait_until_done()
    assert workers[1].stop() == 0
    with frozen(workers[0]):
        kafka.kill()
        for log, content in logs.items():
            log.write_bytes(content)
        kafka.start()
        kafka.wait_until_up()
        for service in services:
            service.send(range(100, 130), partition=0)
    workers[1] = services[1].start()
    for service, worker in zip(services, workers, strict=True):
        assert worker.wait_for("the partition's log was cut, and what lay past the cut is gone")["resuming_at"] == 10
        service.wait_until_done()
        assert service.times_answered() == Counter([*range(20), *range(100, 130)])
