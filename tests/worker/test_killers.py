"""Requests that end or hang the process, on Apache Kafka."""

import asyncio
import json
import signal
import time
from collections import Counter

import psutil
import pytest
from aiokafka import AIOKafkaConsumer, TopicPartition

from headrace.worker.poison.child import is_near_memory_limit
from tests.support.waiting import wait_until
from tests.worker.conftest import OPS

QUICK = {"main": {"workflow": "double", "op_timeout_ms": 700}}


def supervise(service):
    """Restart the worker, as Kubernetes would, until all is answered. Returns every worker that it took."""
    workers = [service.launch()]

    def done():
        if workers[-1].process.poll() is not None:
            workers.append(service.launch())
        assert len(workers) <= 4, workers[-2].log
        return service.is_done()

    wait_until(done, "every request to be committed", timeout=200, interval=0.2)
    return workers


@pytest.mark.parametrize(
    ("killers", "delivery"),
    [
        ({-5: "poison", -6: "poison"}, "exactly_once"),
        ({-3: "timeout"}, "at_least_once"),
        ({-7: "timeout"}, "at_least_once"),
    ],
    ids=["crash and out of memory", "hang", "hang that holds the interpreter"],
)
def test_a_killer_is_found_within_three_restarts_and_its_neighbours_are_answered(deploy, killers, delivery):
    service, before = deploy(endpoints=QUICK, delivery=delivery), 0 if -7 in killers else 3000
    service.send([*range(before), *killers, *range(before, before + 1)])
    if before:
        service.send(range(before + 1, 6000))
    last = supervise(service)[-1]
    assert service.errors() == {str(x): code for x, code in killers.items()}
    assert {(one["id"], one["code"]) for one in service.letters()} == service.errors().items()
    answered = service.times_answered()
    assert answered.keys() == set(range(6000 if before else 1))
    assert delivery == "at_least_once" or set(answered.values()) == {1}
    wait_until(lambda: not psutil.Process(last.process.pid).children(), "the child to be dismissed")
    service.send(range(6000, 7000))
    service.wait_until_done()
    assert not psutil.Process(last.process.pid).children() and last.process.poll() is None


def test_deaths_from_outside_blame_nobody(deploy, tmp_path):
    service = deploy()
    service.send([-3], partition=0)

    def wait_until_it_runs():
        wait_until((tmp_path / "waiting").exists, "the op to block")

    for deaths in (1, 2):
        worker = service.start()
        wait_until_it_runs()
        worker.stop(signal.SIGKILL)
        (tmp_path / "waiting").unlink()
        assert json.loads(service.wire.notes(service.group)[0]) == {"deaths": deaths}
    worker = service.start()
    wait_until_it_runs()
    (child,) = psutil.Process(worker.process.pid).children()
    child.kill()
    (tmp_path / "gate").touch()
    service.wait_until_done()
    assert service.times_answered() == Counter([-3]) and not service.letters()
    assert worker.stop() == 0
    assert set(service.wire.notes(service.group)) == {'{"deaths":0}'}


def start_isolating(service):
    """As after two deaths on the first partition's backlog."""

    async def commit():
        # librdkafka would add a NUL to the metadata.
        async with AIOKafkaConsumer(
            bootstrap_servers=service.wire.address, group_id=service.group, enable_auto_commit=False
        ) as consumer:
            consumer.assign([partition := TopicPartition(service.requests, 0)])
            await consumer.commit({partition: (0, '{"deaths":2}')})

    asyncio.run(commit())
    return service.start()


def test_an_op_that_turns_deadly_pauses_the_worker_also_once_the_control_row_has_expired(deploy, tmp_path):
    until = time.time() + 15
    turning = f'(here / "deadly").touch(); time.sleep(max(0, {until} - time.time()))'
    service = deploy(ops=OPS.replace("lengths = ", f"{turning}\n        lengths = "))
    service.send([1], {"deadline": until * 1000}, partition=0)
    service.send([2, 3], partition=0)
    worker = start_isolating(service)
    assert "passed before" in worker.wait_for("paused", timeout=120)["because"]
    assert service.times_answered() == Counter([1]) and not service.letters() and worker.stop() == 0


def test_an_op_that_was_always_deadly_costs_three_requests_at_most(deploy, tmp_path):
    service = deploy(endpoints={"main": {"workflow": "double", "batch": {"max_rows": 1}}})
    (tmp_path / "deadly").touch()
    service.send(range(6), partition=0)
    assert "every request so far" in start_isolating(service).wait_for("paused", timeout=120)["because"]
    (tmp_path / "deadly").unlink()
    service.wait_until_done()
    assert len(service.errors()) <= 3 and len(service.answers()) == 6


def test_a_crash_is_noticed_although_the_op_forked_a_helper(deploy):
    forking = "if (x == -5).any() and not os.fork():\n            time.sleep(300)\n        batch.reject("
    service = deploy(ops=OPS.replace("batch.reject(", forking))
    service.send([1, -5], partition=0)
    start_isolating(service)
    service.wait_until_done()
    assert service.errors() == {"-5": "poison"}


def test_a_frozen_worker_is_not_taken_for_a_hung_op(deploy, tmp_path):
    service = deploy(endpoints={"main": {"workflow": "double", "op_timeout_ms": 2500}})
    worker = service.start()
    service.send([-3])
    wait_until((tmp_path / "waiting").exists, "the op to block")
    worker.process.send_signal(signal.SIGSTOP)
    psutil.Process(worker.process.pid).cpu_percent(3)
    (tmp_path / "gate").touch()
    worker.process.send_signal(signal.SIGCONT)
    service.wait_until_done()
    assert worker.process.poll() is None and service.times_answered() == Counter([-3])


@pytest.mark.parametrize(("limit", "anon", "near"), [("1000", 960, True), ("1000", 900, False), ("max", 960, False)])
def test_the_child_goes_before_a_container_reaches_its_memory_limit(tmp_path, limit, anon, near):
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    (tmp_path / "memory.stat").write_text(f"anon {anon}\nfile 5000\n")
    assert is_near_memory_limit(tmp_path) == near
