"""What a worker and the client do on any broker: Apache Kafka, and the embedded one."""

import asyncio
import json
import time

import msgpack
import numpy as np
import pytest

from headrace.producers import Client, RequestError
from tests.support.processes import headrace
from tests.support.wire import array_of

pytestmark = pytest.mark.parametrize("wire", ["apache", "embedded"], indirect=True)


def test_results_keep_their_requests_partition_order_key_and_tracing_headers(deploy):
    service = deploy(endpoints={"main": {"workflow": "double", "keep_headers": ["Tenant"], "batch": {"max_rows": 64}}})
    kept = [("traceparent", b"00-1"), ("X-Request-Id", b"7"), ("tenant", None)]
    records = [
        {
            "key": b"k%d" % x,
            "value": msgpack.packb({"id": str(x), "inputs": {"x": x}}),
            "headers": [("authorization", b"s"), *kept],
        }
        for x in range(2000)
    ]
    service.wire.send(service.requests, records)
    worker = service.start()
    service.wait_until_done()
    by_partition = {partition: [] for partition in range(4)}
    for record in service.wire.read(service.results):
        result = msgpack.unpackb(record.value())
        x = int(result["id"])
        assert (array_of(result["outputs"]["y"]).tolist(), record.key(), record.headers()) == (
            [2 * x],
            b"k%d" % x,
            kept,
        )
        by_partition[record.partition()].append(x)
    assert by_partition == {partition: list(range(partition, 2000, 4)) for partition in range(4)}
    assert worker.stop() == 0
    assert worker.events()[-1]["event"] == "stopped"


def test_a_bad_request_gets_an_error_and_a_dead_letter_while_its_neighbours_succeed(deploy):
    service = deploy()
    values = [msgpack.packb({"inputs": {"x": x}}) for x in (1, -1, -2, "text", -4, 5)]
    values += [b"\xffjunk", None, b'{"inputs": {"x": 8}}', msgpack.packb({"inputs": {"x": 1}, "deadline": 1})]
    service.wire.send(service.requests, [{"value": value} for value in values], 2, key=b"k", headers=[("own", b"h")])
    worker = service.start()
    service.wait_until_done()
    records = service.wire.read(service.results)
    results = [(json.loads if at == 8 else msgpack.unpackb)(record.value()) for at, record in enumerate(records)]
    assert [result["id"] for result in results] == [f"{service.requests}:2:{offset}" for offset in range(10)]
    codes = [
        None,
        "bad_request",
        "op_failed",
        "bad_request",
        "too_large",
        None,
        "bad_request",
        "bad_request",
        None,
        "expired",
    ]
    assert [result.get("error", {}).get("code") for result in results] == codes
    assert [array_of(results[at]["outputs"]["y"]).item() for at in (0, 5, 8)] == [2, 10, 16]
    assert results[2]["error"]["op"] == "doubled" and "ValueError: secret payload" in results[2]["error"]["message"]
    letters = service.wire.read(service.dead_letters)
    assert [(letter.key(), letter.value()) for letter in letters] == [(b"k", values[at]) for at in (1, 2, 3, 4, 6, 7)]
    wanted = {
        "own": b"h",
        "headrace-topic": service.requests.encode(),
        "headrace-partition": b"2",
        "headrace-offset": b"2",
    }
    assert (wanted | {"headrace-code": b"op_failed", "headrace-op": b"doubled"}).items() <= dict(
        letters[1].headers()
    ).items()
    assert worker.stop() == 0
    assert sum(event.get("bad_request", 0) for event in worker.events("requests failed")) == 4
    assert "ValueError: secret payload" not in worker.log


def test_each_request_is_in_the_timing_record_of_its_batch(deploy):
    service, before = deploy(), time.time_ns()
    service.send(range(300))
    service.start()
    service.wait_until_done()
    timings = [msgpack.unpackb(record.value()) for record in service.wire.read(service.timings)]
    assert {(one, record["batch"]) for record in timings for one in record["ids"]} == {
        (result["id"], result["batch"]) for result in service.answers(300)
    }
    for record in timings:
        (op,), (stage,) = record["ops"], record["stages"]
        assert [record[key] for key in ("service", "endpoint", "variant", "workflow")] == [
            service.group,
            "main",
            "default",
            "double",
        ]
        assert (op["name"], op["op"], op["stage"], op["rows"]) == ("doubled", "scale", 0, len(record["ids"]))
        assert before < stage["start_ns"] == op["start_ns"] < op["end_ns"] == stage["end_ns"] < time.time_ns()
        assert record["queue_ns"] > 0 and record["worker"]


def test_a_partitions_tag_picks_its_workflow_and_an_untagged_one_waits(deploy):
    variants = {
        "stable": {"workflow": "double", "partitions": "0-1"},
        "canary": {"workflow": "triple", "partitions": [2]},
    }
    service = deploy(endpoints={"main": {"variants": variants}})
    service.send([10, 11, 12, 13])
    worker = service.start()
    service.answers(3)
    assert worker.stop() == 0
    answers = sorted((one["id"], one["variant"], array_of(one["outputs"]["y"]).item()) for one in service.answers())
    assert answers == [("10", "stable", 20), ("11", "stable", 22), ("12", "canary", 36)]
    assert worker.wait_for("no worker serves these partitions, so they wait")["partitions"] == [3]
    table = [line.split(maxsplit=2) for line in headrace("topics", service.file).stdout.splitlines()[-4:]]
    assert table == [
        ["0", "0", "stable"],
        ["1", "0", "stable"],
        ["2", "0", "canary"],
        ["3", "1", "(none: its requests wait)"],
    ]


async def test_the_client_calls_sends_and_maps(deploy):
    service = deploy()
    async with Client.from_file(service.file) as client, Client.from_file(service.file) as other:
        with pytest.raises(RequestError, match="timeout: no result in time"):
            await client.call("main", {"x": 1}, timeout_ms=300)
        await asyncio.to_thread(service.start)
        ours, theirs = await asyncio.gather(
            client.call("main", {"x": np.int8(4)}, key="a"), other.call("main", {"x": 5})
        )
        assert (ours.outputs["y"].tolist(), ours.variant, theirs.outputs["y"].tolist()) == ([8], "default", [10])
        many = await client.call("main", {"x": np.arange(3)}, rows=3, trace=True)
        assert many.outputs["y"].tolist() == [[0], [2], [4]] and many.timings.ops[0].name == "doubled"
        mapped = [one.outputs["y"].item() async for one in client.map("main", ({"x": x} for x in range(1500)))]
        assert mapped == list(range(0, 3000, 2))
        for inputs, message in (({"x": -1}, 'bad_request in "doubled": minus one'), ({"x": 1.5}, "1.5 does not fit")):
            with pytest.raises(RequestError, match=message):
                await client.call("main", inputs)
        sent = await client.send("main", {"x": 6}, key="a")
    service.wait_until_done()
    partitions = {msgpack.unpackb(one.value())["id"]: one.partition() for one in service.wire.read(service.results)}
    assert partitions[sent] == partitions[ours.id]
