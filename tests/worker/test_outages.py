"""Failures of something shared, stale requests and lost offsets, on Apache Kafka."""

import signal
import time
from collections import Counter

import msgpack
import psutil
import pytest
from confluent_kafka import Producer, TopicPartition
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

from tests.support.waiting import wait_until

HTTP = ("--http", "127.0.0.1:0")


def now_ms():
    return int(time.time() * 1000)


@pytest.mark.parametrize(("fault", "reason"), [("down", "the store is down"), ("broken", "passed before")])
def test_an_op_that_fails_on_everything_pauses_the_worker_until_it_recovers(deploy, tmp_path, fault, reason):
    service = deploy()
    worker = service.start(*HTTP)
    service.send([0, -2])
    service.wait_until_done()
    (tmp_path / fault).touch()
    service.send(range(1, 5000))
    worker.wait_for("paused")
    (ready, why), (live, _) = worker.status("/readyz"), worker.status("/healthz")
    assert (ready, live) == (503, 200) and reason in why and '"doubled"' in why
    # A paused worker neither holds up a rebalance nor outstays SIGTERM.
    second = service.start(env={"SECONDS_A_ROW": 100}) if fault == "down" else None
    assert second is None or second.stop() == 0
    (tmp_path / fault).unlink()
    service.wait_until_done()
    assert service.times_answered() == Counter(range(5000)) and service.errors() == {"-2": "op_failed"}
    assert worker.status("/readyz") == (200, "serving") and "secret payload" not in worker.log


def test_an_op_that_has_never_worked_fails_at_most_a_hundred_requests(deploy, tmp_path):
    service = deploy()
    (tmp_path / "broken").touch()
    service.send(range(5000))
    assert "every request so far" in (worker := service.start()).wait_for("paused")["because"]
    (tmp_path / "broken").unlink()
    service.wait_until_done()
    assert len(service.letters()) == 5000 - len(service.times_answered()) <= 100 and worker.stop() == 0


def test_one_request_with_many_bad_rows_pauses_nothing(deploy):
    service = deploy()
    service.wire.send(service.requests, [msgpack.packb({"id": "many", "rows": 500, "inputs": {"x": [-2] * 500}})])
    service.start()
    service.wait_until_done()
    assert service.errors() == {"many": "op_failed"}


def test_a_long_line_of_bad_requests_at_the_start_does_not_block_the_good_ones_behind_it(deploy):
    service = deploy()
    service.wire.send(service.requests, [msgpack.packb({"inputs": {"x": -2}})] * 3000, 0)
    service.send(range(10), partition=0)
    service.start()
    service.wait_until_done()
    assert service.times_answered() == Counter(range(10)) and len(service.letters()) == 3000


def test_requests_expire_while_they_wait_for_a_retry(deploy, tmp_path):
    service = deploy(endpoints={"main": {"workflow": "double", "batch": {"max_wait_ms": 300}}})
    service.start()
    service.send(range(100))
    service.wait_until_done()
    (tmp_path / "down").touch()
    soon = {"deadline": now_ms() + 1500}
    requests = [{"id": "100"} | soon, {"id": "101"} | soon, {"id": "102"}, {"id": "103"} | soon]
    service.wire.send(service.requests, [msgpack.packb(one | {"inputs": {"x": 102}}) for one in requests], 0)
    wait_until(lambda: service.committed()[0] == 27, "the expired requests to be committed")
    assert service.errors() == {"100": "expired", "101": "expired"}
    (tmp_path / "down").unlink()
    service.wait_until_done()
    assert service.errors().keys() == {"100", "101", "103"} and 102 in service.times_answered()
    assert not service.letters()


def test_requests_older_than_max_age_are_answered_without_running(deploy):
    service = deploy(endpoints={"main": {"workflow": "double", "max_age_ms": 600_000}})
    service.send([-5, *range(1, 3000)], timestamp=now_ms() - 601_000)
    service.send([0], timestamp=now_ms() - 300_000)
    service.start()
    service.wait_until_done()
    assert Counter(service.errors().values()) == {"expired": 3000} and service.times_answered() == Counter([0])


def test_offsets_that_were_deleted_are_reported_and_the_rest_is_served(deploy):
    service = deploy()
    service.send(range(10), partition=0)
    worker = service.start()
    service.wait_until_done()
    assert worker.stop() == 0
    service.send(range(10, 100), partition=0)
    for deleted in service.wire.admin.delete_records([TopicPartition(service.requests, 0, 70)]).values():
        deleted.result()
    worker = service.start(*HTTP)
    service.wait_until_done()
    (report,) = (event for event in worker.events() if event["level"] == "error")
    assert "lost" in report["event"] and (report["offset"], report["lost"]) == (10, 60)
    assert f'headrace_lost_requests_total{{topic="{service.requests}"}} 60' in worker.status("/metrics")[1]
    assert service.times_answered() == Counter([*range(10), *range(70, 100)])


def test_a_limit_that_is_lowered_under_a_running_worker_gives_too_large(deploy):
    service = deploy(create=False)
    for topic in (service.requests, service.timings, service.dead_letters):
        service.wire.create(topic, 1)
    service.wire.create(service.results, 1, **{"max.message.bytes": "3000000"})
    worker = service.start()
    entry = ConfigEntry("max.message.bytes", "10000", incremental_operation=AlterConfigOpType.SET)
    topic = ConfigResource("topic", service.results, incremental_configs=[entry])
    service.wire.admin.incremental_alter_configs([topic])[topic].result()
    describe = service.wire.admin.describe_configs
    wait_until(lambda: describe([topic])[topic].result()["max.message.bytes"].value == "10000", "the new limit")
    service.send([1, -4, 2])
    service.wait_until_done()
    assert service.errors() == {"-4": "too_large"} and service.times_answered().keys() == {1, 2}
    assert worker.process.poll() is None


def test_a_batch_that_unpacks_to_hundreds_of_megabytes_is_refused_unread(deploy):
    service = deploy()
    worker = service.start()
    settings = {"compression.type": "zstd", "message.max.bytes": 10**9}
    service.wire.send(service.requests, [bytes(400_000_000)], 0, settings=settings)
    service.wire.send(service.requests, [{"value": b"", "headers": [("", None)] * 5_000_000}], 0, settings=settings)
    service.send([1], partition=0)
    service.wait_until_done()
    assert service.errors() == {
        f"{service.requests}:0:{at}": "too_large" for at in (0, 1)
    } and service.times_answered() == Counter([1])
    assert service.letters()[0]["omitted"] == "true"
    with open(f"/proc/{worker.process.pid}/status") as status:  # noqa: PTH123
        assert next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) < 380_000


def test_health_says_when_kafka_is_away(deploy, kafka):
    service = deploy()
    worker = service.start(*HTTP)
    with kafka.frozen():
        wait_until(lambda: worker.status("/readyz") == (503, "paused: waiting for Kafka"), "health to say so")
        assert worker.status("/healthz")[0] == 200
    service.send([1])
    service.wait_until_done()
    wait_until(lambda: worker.status("/readyz") == (200, "serving"), "health to recover")


@pytest.mark.parametrize("successor_stays", [True, False])
def test_a_frozen_worker_that_wakes_is_fenced(deploy, tmp_path, successor_stays):
    service = deploy(delivery="exactly_once", session_timeout_ms=2000)
    frozen = service.start()
    service.send([-1, -3, *range(500)], partition=0)
    wait_until((tmp_path / "waiting").exists, "the op to block")
    frozen.process.send_signal(signal.SIGSTOP)
    wait_until(lambda: psutil.Process(frozen.process.pid).status() == psutil.STATUS_STOPPED, "it to freeze")
    (tmp_path / "gate").touch()
    successor = service.start()
    service.wait_until_done()
    assert successor_stays or successor.stop() == 0
    frozen.process.send_signal(signal.SIGCONT)
    # The group fences it, or the broker does, if it froze in the middle of a transaction.
    wait_until(lambda: any("rejoining" in one["because"] for one in frozen.events("paused")), "it to be fenced")
    frozen.wait_for("assigned", 2)
    service.send(range(500, 600))
    service.wait_until_done()
    wait_until(lambda: len(service.answers()) >= 602, "the last transaction")
    assert service.times_answered() == Counter([-3, *range(600)]) and len(service.letters()) == 1
    # Under its old id, it might commit what the broker was meant to abort.
    ids = {record.key() for record in service.wire.stream("__transaction_state")}
    assert sum(service.group.encode() in one for one in ids) >= 3


@pytest.mark.parametrize("delivery", ["at_least_once", "exactly_once"])
def test_an_aborted_transaction_at_the_end_leaves_no_lag(deploy, delivery):
    service = deploy(delivery=delivery)
    producer = Producer({"bootstrap.servers": service.wire.address, "transactional.id": service.group})
    producer.init_transactions(60)
    producer.begin_transaction()
    producer.produce(service.requests, b"never answered", partition=0)
    producer.flush(30)
    producer.abort_transaction(30)
    service.start()
    wait_until(lambda: service.committed()[0] == 2, "the marker to be passed")
    assert not service.answers()
