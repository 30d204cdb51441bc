"""`Client` and `SyncClient` against real workers, on Apache Kafka."""

import asyncio
import gc
import signal
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest
import yaml
from aiokafka import TopicPartition
from confluent_kafka.admin import NewPartitions

from headrace.producers import (
    BadRequest,
    Client,
    HeadraceError,
    Item,
    OpFailed,
    ServiceError,
    SyncClient,
    TimedOut,
    TooLarge,
    WrongVariant,
)
from headrace.producers.kafka.types import Topic
from headrace.producers.kafka.writer import open_writer
from headrace.schemas.service.service import Service
from tests.support.waiting import wait_until
from tests.worker.test_variants import edit, endpoint


def with_client(**settings):
    return {"main": {"workflow": "double", "client": settings}}


def sent(service):
    return [(record.partition(), msgpack.unpackb(record.value())) for record in service.wire.read(service.requests)]


def test_a_sync_client_needs_none_of_the_models_plugins_or_their_variables(deploy):
    service = deploy()
    service.start()
    content = yaml.safe_load(service.file.read_text()) | {
        "plugins": ["absent.py"],
        "models": {"m": {"source": "${UNSET}"}},
    }
    with SyncClient.from_string(yaml.dump(content)) as client, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda x: client.call("main", {"x": x}).outputs["y"].item(), range(40))) == list(
            range(0, 80, 2)
        )
        assert [one.outputs["y"].item() for one in client.map("main", ({"x": x} for x in range(3000)))] == list(
            range(0, 6000, 2)
        )
        mixed = client.map("main", [{"x": -1}, {"x": "a"}, {"x": -2}, {"x": -4}, {"x": 1}], return_errors=True)
        assert [type(one).__name__ for one in mixed] == ["BadRequest", "BadRequest", "OpFailed", "TooLarge", "Result"]
        results = client.map("main", [{"x": 1}, {"x": -2}, {"x": 1}])
        assert next(results).outputs["y"] == 2
        with pytest.raises(OpFailed):
            next(results)
        results = client.map("main", ({"x": 6 // x} for x in (1, 2, 0)))
        assert [next(results).outputs["y"] for _ in range(2)] == [12, 6]
        with pytest.raises(ZeroDivisionError):
            next(results)
    with SyncClient.from_dict(content) as client:
        name = client.send("main", {"x": 7})
    assert [request.keys() for _, request in sent(service) if request["id"] == name] == [{"id", "inputs"}]
    with pytest.raises(HeadraceError, match="not open"):
        client.call("main", {"x": 1})


async def test_what_cannot_be_served_is_refused_before_it_is_sent(deploy):
    service = deploy()
    async with Client.from_file(service.file) as client:
        for inputs, options, error in [
            ({"X": 1}, {}, BadRequest),
            ([1], {}, BadRequest),
            ({"x": 1}, {"key": 7}, BadRequest),
            ({"x": 1}, {"tags": {"region": ["eu"]}}, BadRequest),
            ({"x": 1}, {"timeout_ms": 0}, BadRequest),
            ({"x": np.zeros(200_000, np.int64)}, {"rows": 200_000}, TooLarge),
            ({"x": 1}, {"variant": "nope"}, ServiceError),
        ]:
            with pytest.raises(error):
                await client.call("main", inputs, **options)
    assert not sent(service)


async def test_tags_and_an_insisted_variant_pick_partitions(deploy):
    service = deploy(
        endpoints=endpoint(stable={"partitions": "0-2"}, canary={"partitions": 3, "match": {"region": "eu"}})
    )
    await asyncio.to_thread(service.start)
    async with Client.from_file(service.file) as client:
        items = [Item({"x": 1}), Item({"x": 1}, tags={"region": b"eu"}), Item({"x": 1}, variant="canary")]
        assert [one.variant async for one in client.map("main", items)] == ["stable", "canary", "canary"]
    assert [request.get("variant") for at, request in sent(service) if at == 3] == [None, "canary"]
    edit(service.file, endpoints=endpoint(stable={"partitions": 3}, canary={"partitions": "0-2"}))
    async with Client.from_file(service.file) as client:
        with pytest.raises(WrongVariant):
            await client.call("main", {"x": 1}, variant="canary")


async def test_a_retry_keeps_its_partition_and_id_and_outlasts_its_expired_copies(deploy):
    service = deploy(endpoints=with_client(retries=100))
    async with Client.from_file(service.file) as client:
        call = asyncio.create_task(client.call("main", {"x": 4}, timeout_ms=400))
        await asyncio.to_thread(wait_until, lambda: service.wire.count(service.requests) >= 3, "retries")
        await asyncio.to_thread(service.start)
        assert (await call).outputs["y"] == 8
    assert len({(at, request["id"]) for at, request in sent(service)}) == 1
    assert service.answers()[0]["error"]["code"] == "expired"


async def test_with_one_of_two_workers_frozen_hedged_calls_return_and_plain_ones_do_not(deploy):
    service = deploy(session_timeout_ms=120_000, endpoints=with_client(hedge_ms=50))
    frozen, _ = [await asyncio.to_thread(service.start) for _ in range(2)]
    await asyncio.to_thread(frozen.wait_for, "assigned", 2)
    frozen.process.send_signal(signal.SIGSTOP)
    items = [Item({"x": x}, key=str(x), timeout_ms=5000) for x in range(40)]
    async with Client.from_file(service.file) as client:
        assert [one.outputs["y"].item() async for one in client.map("main", items)] == list(range(0, 80, 2))
    edit(service.file, endpoints=with_client())
    async with Client.from_file(service.file) as client:
        assert any([isinstance(one, TimedOut) async for one in client.map("main", items, return_errors=True)])


async def test_slices_run_side_by_side_and_merge_in_order(deploy):
    service = deploy(endpoints=with_client(slice_rows=10, compression="zstd"))
    await asyncio.to_thread(service.start)
    x = np.arange(95)
    async with Client.from_file(service.file) as client:
        assert (await client.call("main", {"x": x}, rows=95)).outputs["y"].tolist() == (2 * x[:, None]).tolist()
        assert {at for at, _ in sent(service)} == {0, 1, 2, 3}
        keyed = await client.call("main", {"x": x}, rows=95, key="k")
        assert len({at for at, request in sent(service) if request["id"].startswith(f"{keyed.id}.")}) == 1
        with pytest.raises(BadRequest) as raised:
            await client.call("main", {"x": np.where(x == 57, -1, x)}, rows=95)
    assert raised.value.row == 57 and max(request["rows"] for _, request in sent(service)) == 10


async def test_requests_in_flight_stay_under_the_cap(deploy, tmp_path):
    service = deploy(endpoints=with_client(max_in_flight=3))
    await asyncio.to_thread(service.start)
    async with Client.from_file(service.file) as client:
        calls = asyncio.gather(*(client.call("main", {"x": -3}) for _ in range(10)))
        await asyncio.to_thread(wait_until, (tmp_path / "waiting").exists, "the op to block")
        await asyncio.to_thread(service.wire.read, service.requests, 3)
        assert service.wire.count(service.requests) == 3
        (tmp_path / "gate").touch()
        assert len(await calls) == 10


async def test_reply_to_takes_results_and_errors_to_an_allowed_topic_only(deploy):
    topic = f"replies-{time.time_ns()}"
    service = deploy(endpoints={"main": {"workflow": "double", "reply_topics": [topic]}})
    await asyncio.to_thread(service.start)
    async with Client.from_file(service.file, reply_to=topic) as client:
        assert (await client.call("main", {"x": 2})).outputs["y"] == 4
        with pytest.raises(BadRequest):
            await client.call("main", {"x": -1})
    assert (service.wire.count(topic), service.wire.count(service.results)) == (2, 0)
    service.wire.send(service.requests, [msgpack.packb({"inputs": {"x": 1}, "reply_to": service.timings})])
    assert "reply_topics" in service.answers(1)[0]["error"]["message"]


async def test_a_broken_edit_of_the_file_leaves_a_client_as_it_was(deploy, caplog):
    service = deploy(reload_interval_s=0.02)
    await asyncio.to_thread(service.start)
    async with Client.from_file(service.file) as client:
        service.file.write_text("name: [")
        await asyncio.to_thread(wait_until, lambda: "not valid YAML" in caplog.text, "the warning")
        assert (await client.call("main", {"x": 2})).outputs["y"] == 4


def test_a_generator_may_refill_the_item_that_it_yields(deploy):
    service = deploy(endpoints=with_client(slice_rows=2))
    service.start()

    def refilled():
        inputs = {"x": np.zeros(4, np.int64)}
        for x in range(6):
            inputs["x"][:] = x
            yield Item(inputs, rows=4)

    async def with_async():
        async with Client.from_file(service.file) as client:
            return [one async for one in client.map("main", refilled())]

    with SyncClient.from_file(service.file) as client:
        for results in (list(client.map("main", refilled())), asyncio.run(with_async())):
            assert [one.outputs["y"].max() for one in results] == [0, 2, 4, 6, 8, 10]


async def test_short_maps_follow_the_weights(deploy):
    layout = endpoint(stable={"partitions": "0-2", "weight": 90}, canary={"partitions": 3, "weight": 10})
    service = deploy(endpoints=layout)
    await asyncio.to_thread(service.start)
    async with Client.from_file(service.file) as client:
        variants = [one.variant for _ in range(200) async for one in client.map("main", [{"x": 1}] * 10)]
    assert 120 < variants.count("canary") < 280


def test_closing_a_client_fails_the_calls_that_wait_for_room(deploy):
    service = deploy(endpoints=with_client(max_in_flight=1))
    with ThreadPoolExecutor(6) as pool:
        with SyncClient.from_file(service.file) as client:
            calls = [pool.submit(client.call, "main", {"x": 1}) for _ in range(6)]
            service.wire.read(service.requests, 1)
        assert all(isinstance(call.exception(10), HeadraceError) for call in calls)


async def test_a_canary_on_partitions_added_under_a_running_client_and_worker(deploy):
    service = deploy(reload_interval_s=0.02, endpoints=endpoint(stable={"partitions": "0-3"}))
    await asyncio.to_thread(service.start)
    async with Client.from_file(service.file) as client:
        await client.call("main", {"x": 1})
        for topic in (service.requests, service.results):
            service.wire.admin.create_partitions([NewPartitions(topic, 5)])[topic].result()
            wait_until(lambda topic=topic: service.wire.partitions(topic) == 5, "the new partition")
        edit(service.file, endpoints=endpoint(stable={"partitions": "0-3"}, canary={"partitions": 4}))
        await asyncio.to_thread(service.start, "--variant", "canary")
        assert (await client.call("main", {"x": 1}, variant="canary")).outputs["y"] == 3
    assert service.wire.ends(service.results)[4] == 1


async def test_a_producer_goes_on_past_its_two_billionth_record(deploy):
    service = deploy()
    service.send([0], partition=0)
    topic = Topic(service.requests, 4, 10**6)
    async with open_writer(Service.from_file(service.file), [topic]) as writer:
        writer._state.increment_sequence_number(TopicPartition(topic.name, 0), 2**31 - 3)
        for _ in range(3):
            await asyncio.gather(*await writer.write(topic, 0, ([None] * 2, [b"x"] * 2, [[]] * 2)))
    assert service.wire.ends(topic.name)[0] == 7


async def test_calls_that_time_out_in_an_outage_leave_no_payload_behind(deploy, kafka):
    service, rows = deploy(), np.arange(10_000)
    async with Client.from_file(service.file) as client:

        async def held_after(rounds):
            for _ in range(rounds):
                calls = (client.call("main", {"x": rows}, rows=len(rows), timeout_ms=50) for _ in range(20))
                assert {type(one) for one in await asyncio.gather(*calls, return_exceptions=True)} == {TimedOut}
            await asyncio.sleep(1)
            gc.collect()
            return tracemalloc.get_traced_memory()[0]

        await held_after(1)
        tracemalloc.start()
        try:
            with kafka.frozen():
                before = await held_after(20)
                grown = await held_after(25) - before
        finally:
            tracemalloc.stop()
    assert grown < 25 * 20 * rows.nbytes / 10
