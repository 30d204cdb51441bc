"""Nothing is lost, on Apache Kafka."""

import json
import signal
from collections import Counter

import msgpack
import numpy as np
import psutil
import pytest
from confluent_kafka import Producer

from tests.engines import services
from tests.support import minilm, models
from tests.support.english import english
from tests.support.processes import headrace
from tests.support.waiting import wait_until
from tests.support.wire import array_of

SLOW = {"SECONDS_A_ROW": 0.001}


def test_a_thousand_texts_get_the_embeddings_that_they_get_alone(deploy):
    odd = ["", " ", "long " * 20_000, "東京は今日も晴れです。", "Привет, мир", "مرحبا بالعالم", "🙂\0\n"]
    texts = odd + english(1000 - len(odd))
    service = deploy(minilm.SERVICE.read_text(), ops=None)
    service.wire.send(
        service.requests, (msgpack.packb({"id": str(at), "inputs": {"text": one}}) for at, one in enumerate(texts))
    )
    service.start("--backend", "onnxruntime")
    service.wait_until_done()
    results = sorted(service.answers(), key=lambda result: int(result["id"]))
    vectors = np.stack([array_of(result["outputs"]["embedding"]) for result in results])
    assert np.abs(vectors - minilm.each_alone(texts)).max() < 1e-4
    assert results[0]["models"] == {"minilm": minilm.files()[0].split("/")[-3]}
    timed = [one for record in service.wire.read(service.timings) for one in msgpack.unpackb(record.value())["ids"]]
    assert sorted(map(int, timed)) == list(range(1000))


def test_sigkill_mid_stream_leaves_no_request_unanswered(deploy):
    service = deploy(session_timeout_ms=2000)
    service.send(range(12_000))
    for progress in (1500, 5000):
        worker = service.start(env=SLOW)
        service.answers(progress)
        worker.stop(signal.SIGKILL)
        assert sum(service.committed()) <= service.wire.count(service.results) < 12_000
    service.start()
    service.wait_until_done()
    assert service.times_answered().keys() == set(range(12_000))


def test_sigterm_and_rebalances_drain_so_that_nothing_repeats(deploy):
    service = deploy()
    service.send(range(30_000))
    first = service.start(env=SLOW)
    service.answers(500)
    second = service.start(env=SLOW)
    assert len(second.wait_for("assigned")["partitions"]) == 2
    assert first.stop() == 0
    assert len(second.wait_for("assigned", 2)["partitions"]) == 4
    assert second.stop(signal.SIGINT) == 0
    assert sum(service.committed()) == service.wire.count(service.results) < 30_000
    service.start()
    service.wait_until_done()
    assert service.times_answered() == Counter(range(30_000))


def test_a_slow_batch_holds_back_its_own_partition_only(deploy, tmp_path):
    service = deploy()
    worker = service.start()
    service.send([-3], partition=0)
    wait_until((tmp_path / "waiting").exists, "the op to block")
    service.send([1], partition=0)
    service.wire.read(service.timings, 1)
    service.send([2], partition=1)
    wait_until(lambda: service.committed()[1], "the other partition's commit")
    assert service.committed() == service.wire.ends(service.results) == [0, 1, 0, 0]
    worker.process.terminate()
    worker.wait_for("draining")
    (tmp_path / "gate").touch()
    assert worker.process.wait(30) == 0
    assert [one["id"] for one in service.answers() if one["id"] != "2"] == ["-3", "1"]
    assert service.committed() == [2, 1, 0, 0]


def test_an_op_that_never_returns_cannot_outlast_the_drain_timeout(deploy, tmp_path):
    service = deploy(worker={"drain_timeout_s": 0.5})
    service.send([-3])
    worker = service.start()
    wait_until((tmp_path / "waiting").exists, "the op to block")
    assert worker.stop() == 1
    assert "could not drain" in worker.wait_for("failed")["error"] and not any(service.committed())


def test_a_result_that_the_broker_refuses_is_not_committed(deploy):
    service = deploy(create=False)
    for topic in (service.requests, service.timings, service.dead_letters):
        service.wire.create(topic, 1)
    # A compacted topic refuses records with no key.
    service.wire.create(service.results, 1, **{"cleanup.policy": "compact"})
    worker = service.start()
    service.send([1])
    assert worker.process.wait(60) == 1
    assert service.results in worker.wait_for("failed")["error"] and service.committed() == [0]


def test_a_broker_that_stalls_loses_nothing(deploy, kafka):
    service = deploy()
    service.send(range(6000))
    worker = service.start(env=SLOW)
    service.answers(100)
    with kafka.frozen():
        process = psutil.Process(worker.process.pid)
        wait_until(lambda: process.cpu_percent(2) < 2, "the worker to run out of room")
    service.wait_until_done()
    assert service.times_answered() == Counter(range(6000))


def test_a_stuck_worker_stops_fetching_at_its_memory_budget(deploy, tmp_path):
    service = deploy(worker={"threads": 1, "max_waiting_bytes": 4 << 20})
    worker = service.start()
    service.send([-3])
    wait_until((tmp_path / "waiting").exists, "the op to block")
    process = psutil.Process(worker.process.pid)
    before = process.memory_info().rss
    # 500 MB, which compresses into a few fetches.
    service.wire.send(service.requests, [bytes(250_000)] * 2000, settings={"compression.type": "zstd"})
    wait_until(lambda: process.cpu_percent(1) < 5, "the worker to go idle")
    assert process.memory_info().rss - before < 150e6


def test_small_topic_limits_shrink_results_and_dead_letters_to_errors_and_pointers(deploy):
    service = deploy(create=False)
    service.wire.create(service.requests, 3)
    for topic in (service.results, service.timings, service.dead_letters):
        service.wire.create(topic, 2, **{"max.message.bytes": "2000"})
    service.send(range(500), partition=2)
    service.wire.send(service.requests, [{"key": bytes(5000), "value": msgpack.packb({"inputs": {"x": 1}})}], 2)
    service.start()
    service.wait_until_done()
    *fine, last = service.answers()
    assert [one["id"] for one in fine] == list(map(str, range(500))) and last["error"]["code"] == "too_large"
    assert service.wire.ends(service.results) == [501, 0]
    (letter,) = service.wire.read(service.dead_letters)
    assert letter.value() is None and {("headrace-offset", b"500"), ("headrace-omitted", b"true")} <= set(
        letter.headers()
    )


def test_compressed_requests_are_served_and_aborted_ones_are_not(deploy):
    service = deploy()
    for x, codec in enumerate(("gzip", "snappy", "lz4", "zstd")):
        service.send(range(100 * x, 100 * x + 100), partition=0, settings={"compression.type": codec})
    producer = Producer({"bootstrap.servers": service.wire.address, "transactional.id": service.group})
    producer.init_transactions(60)
    for x, end in (
        (400, producer.commit_transaction),
        (999, producer.abort_transaction),
        (401, producer.commit_transaction),
    ):
        producer.begin_transaction()
        producer.produce(service.requests, msgpack.packb({"id": str(x), "inputs": {"x": x}}), partition=0)
        producer.flush(30)
        end(30)
    service.send([402], partition=0)
    service.start()
    service.wait_until_done()
    assert [int(one["id"]) for one in service.answers()] == list(range(403))


@pytest.mark.parametrize("codec", ["none", "lz4"])
def test_a_header_name_that_is_not_utf8_stops_nothing(deploy, codec):
    service = deploy()
    service.send([1], partition=0)
    names = {2: b"fine", 3: b"caf\xe9", 4: b"traceparent"}
    records = [
        {"value": msgpack.packb({"id": str(x), "inputs": {"x": x}}), "headers": [(names[x], b"v")]} for x in names
    ]
    service.wire.send(service.requests, records, 0, settings={"compression.type": codec})
    service.send([5], partition=0)
    service.start()
    service.wait_until_done()
    assert service.times_answered() == Counter(range(1, 6))


def test_requests_with_too_many_rows_to_run_together_run_apart(deploy):
    service = deploy()
    service.send(range(100), partition=0)
    many = {"rows": 90_000, "outputs": [], "inputs": {"x": bytes(720_000)}}
    service.wire.send(
        service.requests, [msgpack.packb(many)] * 5, 0, settings={"compression.type": "zstd", "batch.size": 10**7}
    )
    service.start()
    service.wait_until_done()
    assert [one["id"] for one in service.answers()[100:] if "error" not in one] == [
        f"{service.requests}:0:{at}" for at in range(100, 105)
    ]
    assert max(msgpack.unpackb(record.value())["rows"] for record in service.wire.read(service.timings)) <= 200_000


def test_a_fatal_cuda_error_fails_health_commits_nothing_unanswered_and_exits(deploy, tmp_path):
    models.scorer(tmp_path / "scorer.onnx")
    # Its teardown waits, which keeps the failing process there to be asked.
    ops = """
@register("hold")
class Hold(Op):
    def process(self, batch):
        return {"y": batch["x"]}
    def teardown(self):
        time.sleep(60)
"""
    text = services.SCORER.replace("nodes: {", "nodes: {hold: {op: hold, reads: request}, ")
    service, fault = deploy(text, ops, endpoints={"main": {"workflow": "main"}}), tmp_path / "fault"
    settings = {"SIMULATION": json.dumps({"fault_file": str(fault)})}
    worker = service.start("--http", "127.0.0.1:0", module="tests.simulation", env=settings)
    requests = [msgpack.packb({"inputs": {"x": bytes(128)}})] * 40
    service.wire.send(service.requests, requests)
    service.wait_until_done()
    assert worker.status("/healthz") == worker.status("/readyz") == (200, "serving")
    fault.touch()
    service.wire.send(service.requests, requests)
    assert "GPU" in worker.wait_for("failed")["error"]
    assert worker.status("/healthz")[0] == worker.status("/readyz")[0] == 503
    assert worker.process.wait(30) == 1
    assert sum(service.committed()) == service.wire.count(service.results) == 40
    assert service.wire.count(service.dead_letters) == 0


@pytest.mark.parametrize("command", ["run", "topics"])
def test_a_missing_topic_is_named_at_start(deploy, command):
    service = deploy(create=False)
    done = headrace(command, service.file)
    assert done.returncode == 1 and service.requests in done.stderr and "--create" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_tag_on_a_partition_that_the_topic_lacks_is_refused(deploy):
    service = deploy()
    service.file.write_text(
        service.file.read_text().replace("workflow: double", "workflow: double\n    variants: {a: {partitions: 4}}")
    )
    done = headrace("run", service.file)
    assert done.returncode == 2 and 'variant "a" tags partition 4' in done.stderr


def test_a_dead_letter_leaves_out_the_headers_that_hold_credentials(deploy):
    service = deploy()
    secret = ["Authorization", "proxy-authorization", "Cookie", "X-Api-Key", "x-amz-security-token", "X-Auth-User"]
    plain = ["author", "max_tokens", "tenant"]
    service.send([-1], headers=dict.fromkeys(secret, b"secret") | dict.fromkeys(plain, b"plain"))
    service.start()
    (letter,) = service.letters(1)
    assert "secret" not in letter.values() and [name for name in letter if letter[name] == "plain"] == plain
