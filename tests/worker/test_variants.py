"""Variants in their own processes, on shared partitions and as shadows, on Apache Kafka."""

import asyncio
import itertools
import re
import signal
import time
import urllib.request
from collections import Counter

import msgpack
import pytest
import yaml

from headrace.producers import Client, Item
from headrace.schemas.service.choice import Choice, seed_of
from headrace.schemas.service.service import Service
from tests.support.processes import ROOT, headrace
from tests.support.waiting import wait_until
from tests.support.wire import array_of

FACTORS = {"stable": 2, "canary": 3}


def endpoint(**variants):
    workflows = {"stable": "double", "canary": "triple", "trial": "triple"}
    return {"main": {"variants": {name: {"workflow": workflows[name]} | spec for name, spec in variants.items()}}}


def edit(file, **sections):
    partial = file.with_suffix(".new")
    partial.write_text(yaml.dump(yaml.safe_load(file.read_text()) | sections))
    partial.replace(file)


def served(service, topic=None):
    """(partition, variant, id) of each result, each checked against its variant's workflow."""
    for record in service.wire.read(topic or service.results):
        result = msgpack.unpackb(record.value())
        assert array_of(result["outputs"]["y"]).item() == int(result["id"]) * FACTORS.get(result["variant"], 3)
        yield record.partition(), result["variant"], int(result["id"])


async def test_the_documented_canary_goes_from_0_to_10_to_100_percent_and_back_under_load(deploy):
    page = (ROOT / "docs/variants.md").read_text().partition("## A canary, step by step")[2].partition("\n## ")[0]
    endpoints = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])["endpoints"]
    variants = endpoints["embed"]["variants"]
    variants["stable"]["workflow"], variants["canary"]["workflow"] = "double", "triple"
    service, workers = deploy(endpoints=endpoints, reload_interval_s=0.05, create=False), {}
    answered, stop = [], asyncio.Event()

    async def load():
        async with Client.from_file(service.file) as client:
            numbers = itertools.takewhile(lambda _: not stop.is_set(), itertools.count())
            async for result in client.map("embed", (Item({"x": x}, key=str(x)) for x in numbers), in_flight=32):
                assert result.outputs["y"].item() == len(answered) * FACTORS[result.variant]
                answered.append(result.variant)

    def settles_at(percent):
        start = len(answered)

        def share_is_right():
            assert not loading.done(), loading.exception()
            return len(answered) > start + 2000 and abs(answered[-2000:].count("canary") / 20 - percent) <= 2 * (
                0 < percent < 100
            )

        wait_until(share_is_right, f"{percent}% on the canary")

    steps, loading = re.findall(r"(?m)^\| \d \| (.*?) \|.*?(\d+)% \|$", page), None
    assert [percent for _, percent in steps] == ["0", "0", "0", "10", "100", "0", "0"]
    for step, percent in steps:
        if command := re.search(r"`headrace (\w+) service.yaml (.*?)`", step):
            if command[1] == "topics":
                assert headrace("topics", service.file, command[2]).returncode == 0
                continue
            workers[command[2].split()[1]] = await asyncio.to_thread(service.start, *command[2].split())
        elif weights := re.search(r"weights to (\d+) and (\d+)", step):
            variants["stable"]["weight"], variants["canary"]["weight"] = map(int, weights.groups())
            edit(service.file, endpoints=endpoints)
        else:
            assert "SIGTERM" in step and await asyncio.to_thread(workers["canary"].stop) == 0
        loading = loading or asyncio.create_task(load())
        await asyncio.to_thread(settles_at, int(percent))
    stop.set()
    await loading
    results = [(one.partition(), msgpack.unpackb(one.value())["variant"]) for one in service.wire.read(service.results)]
    assert len(results) == len(answered) == service.wire.count(service.requests)
    assert set(results) == {*((number, "stable") for number in range(4)), (4, "canary"), (5, "canary")}


def test_a_worker_loads_only_its_variant_and_reports_what_nobody_serves(deploy):
    service = deploy(endpoints=endpoint(stable={"partitions": "0-2"}, canary={"partitions": 3}))
    service.file.write_text(service.file.read_text().replace("by: 3", "by: not a number"))
    service.send(range(8))
    worker = service.start("--variant", "stable", "--http", "127.0.0.1:0")
    service.answers(6)
    with urllib.request.urlopen(f"http://127.0.0.1:{worker.wait_for('serving health')['port']}/metrics") as response:
        assert f'headrace_unserved_partitions{{topic="{service.requests}"}} 1.0' in response.read().decode()
    assert worker.stop() == 0 and service.committed() == [2, 2, 2, 0]


def test_retagging_a_partition_in_a_rolling_restart_loses_and_repeats_nothing(deploy):
    service = deploy(endpoints=endpoint(stable={"partitions": "0-2"}, canary={"partitions": 3}))
    slow = {"SECONDS_A_ROW": 0.001}
    old = service.start("--variant", "stable", env=slow)
    edit(service.file, endpoints=endpoint(stable={"partitions": "0-1"}, canary={"partitions": "2-3"}))
    canary = service.start("--variant", "canary", env=slow)
    assert canary.wait_for("assigned")["partitions"] == [f"{service.requests}:3"]
    service.send(range(10_000))
    wait_until(lambda: service.committed()[2], "the old tag to serve some of the partition")
    assert old.stop() == 0
    service.send(range(10_000, 12_000))
    service.start("--variant", "stable")
    service.wait_until_done()
    results = list(served(service))
    assert sorted(name for *_, name in results) == list(range(12_000))
    assert [tag for tag, _ in itertools.groupby(tag for at, tag, _ in results if at == 2)] == ["stable", "canary"]


def test_a_restarted_worker_does_not_wait_for_its_dead_predecessor(deploy):
    service = deploy(
        session_timeout_ms=600_000, endpoints=endpoint(stable={"partitions": "0-2"}, canary={"partitions": 3})
    )
    stable = service.start("--variant", "stable")
    service.start("--variant", "canary").stop(signal.SIGKILL)
    canary = service.start("--variant", "canary")
    service.send(range(8))
    service.wait_until_done()
    assert len(canary.events("removing a dead worker from the group")) == 1 and stable.process.poll() is None


def test_a_stuck_variant_starves_no_other_variant_or_endpoint(deploy, tmp_path):
    endpoints = endpoint(stable={"partitions": "0-2"}, canary={"partitions": 3}) | {"other": {"workflow": "triple"}}
    service = deploy(endpoints=endpoints)
    service.send([-3] * 50, partition=3)
    service.start()
    wait_until((tmp_path / "waiting").exists, "the canary to block")
    service.send(range(100), partition=0)
    service.wire.send(service.requests.replace(".main.", ".other."), [msgpack.packb({"inputs": {"x": 1}})])
    assert {one["variant"] for one in service.answers(100)} == {"stable"}
    assert service.wire.read(service.results.replace(".main.", ".other."), 1)


def test_the_worker_chooses_on_shared_partitions_by_the_producers_rule(deploy):
    variants = endpoint(stable={"weight": 90}, canary={"weight": 10}, trial={"match": {"region": "eu"}})
    service = deploy(endpoints=variants)
    choice = Choice("main", Service.from_file(service.file).endpoint("main").variants)
    records = [
        {"value": msgpack.packb({"id": str(x), "inputs": {"x": x}}), "key": b"%d" % x if x % 2 else None}
        | ({"headers": [("region", b"eu")]} if x % 50 == 0 else {})
        for x in range(8000)
    ]
    service.wire.send(service.requests, records)
    service.start()
    service.wait_until_done()
    results = list(served(service))
    assert [x for at, _, x in results if at == 1] == list(range(1, 8000, 4))
    assert all(tag == choice.variants[choice.choose(seed_of(b"%d" % x), {})].name for _, tag, x in results if x % 2)
    assert {x for _, tag, x in results if tag == "trial"} == set(range(0, 8000, 50))
    assert 320 < Counter(tag for _, tag, x in results if x % 2 == 0)["canary"] < 450
    refused = headrace("run", service.file, "--variant", "canary")
    assert refused.returncode == 2 and "run together; add --variant stable" in refused.stderr


@pytest.mark.parametrize("shared", [False, True], ids=["tagged", "shared"])
def test_a_shadow_starts_from_the_present_and_runs_its_primarys_requests_apart(deploy, shared):
    layout = [{"weight": 1}, {"weight": 1}] if shared else [{"partitions": "0-1"}, {"partitions": "2-3"}]
    endpoints = endpoint(stable=layout[0], canary=layout[1], trial={"shadows": "stable"})
    endpoints["main"]["reply_topics"] = [f"replies-{time.time_ns()}"]
    service = deploy(endpoints=endpoints)
    shadowed = f"{service.results}.trial"
    service.send(range(100))
    worker = service.start()
    worker.wait_for("assigned", 2)
    service.send(range(100, 300))
    service.wait_until_done()
    expected = sorted((at, "trial", x) for at, tag, x in served(service) if tag == "stable" and x >= 100)
    service.wire.read(shadowed, len(expected))
    assert sorted(served(service, shadowed)) == expected and 50 < len(expected) < 150

    odd = {"inputs": {"x": -1}, "variant": "stable", "reply_to": endpoints["main"]["reply_topics"][0]}
    service.wire.send(service.requests, [msgpack.packb(odd)] * 20, partition=0)
    service.wait_until_done()
    wait_until(lambda: service.wire.committed(f"{service.group}.main.trial", service.requests)[0] == 95, "the shadow")
    errors = [
        one["error"]["code"]
        for record in service.wire.read(shadowed)
        if "error" in (one := msgpack.unpackb(record.value()))
    ]
    assert set(errors) == {"bad_request"}
    assert service.wire.count(odd["reply_to"]) == service.wire.count(service.dead_letters) == 20


def test_a_stuck_shadow_does_not_delay_its_primary(deploy, tmp_path):
    from tests.worker.conftest import OPS

    ops = OPS.replace("while (x == -3).any()", "while self.config.by == 3")
    service = deploy(
        ops=ops, endpoints=endpoint(stable={}, trial={"shadows": "stable"}), worker={"drain_timeout_s": 0.5}
    )
    worker = service.start()
    worker.wait_for("assigned", 2)
    service.send(range(500))
    service.wait_until_done()
    wait_until((tmp_path / "waiting").exists, "the shadow to block")
    assert service.wire.count(f"{service.results}.trial") == 0
    assert worker.stop() == 1


def test_a_restarted_shadow_skips_what_it_missed(deploy):
    service = deploy(endpoints=endpoint(stable={}, trial={"shadows": "stable"}))
    for count, start in ((4, 0), (8, 100)):
        shadow = service.start("--variant", "trial")
        service.send(range(start, start + 4))
        service.wire.read(f"{service.results}.trial", count)
        assert shadow.stop() == 0
        service.send(range(50, 60))
    assert sorted(x for *_, x in served(service, f"{service.results}.trial")) == [0, 1, 2, 3, 100, 101, 102, 103]
