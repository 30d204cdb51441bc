"""Where a group starts, and runs over a topic's past."""

import time
from datetime import UTC, datetime

import msgpack
import pytest
from confluent_kafka.admin import NewPartitions

from headrace.schemas.service.service_file import BatchSpec
from headrace.worker.batching import Backlog, Pace, Run
from tests.support.kafka import apache_kafka
from tests.support.processes import headrace
from tests.support.wire import array_of
from tests.worker.conftest import DOUBLER, OPS


def test_a_backfill_answers_old_requests_into_its_own_topic_and_exits_at_the_end(deploy, wire):
    service = deploy(endpoints={"main": {"workflow": "double", "max_age_ms": 1000, "reply_topics": ["replies"]}})
    hour_ago = int(time.time() - 3600) * 1000
    service.send(range(100, 140), timestamp=hour_ago - 1)
    service.send([*range(40), -1], {"deadline": 1, "reply_to": "replies"}, timestamp=hour_ago)
    again = f"{service.group}.again"
    since = datetime.fromtimestamp(hour_ago / 1000, UTC).isoformat()
    options = ("--group", again, "--results", again, "--from", since, "--until-end", "--max-rate", 200)

    def backfill():
        worker = service.launch(*options)
        assert worker.process.wait(100) == 0, worker.log
        return worker.events("progress")[-1], [msgpack.unpackb(one.value()) for one in wire.read(again)]

    last, results = backfill()
    assert (last["percent"], last["done"]) == (100, 41)
    found = {one["id"]: array_of(one["outputs"]["y"]).item() if "outputs" in one else None for one in results}
    assert len(results) == 41 and found == {str(x): 2 * x for x in range(40)} | {"-1": None}
    assert wire.count(f"{again}.dead-letters") == 1
    live = (service.results, service.timings, service.dead_letters, "replies")
    assert not any(map(wire.count, live)) and not any(service.committed())
    service.send([500])
    last, results = backfill()
    assert last["done"] == 1 and len(results) == 42


def test_it_runs_to_the_end_on_a_cluster_that_has_had_no_group(write_service):
    with apache_kafka(quick_start=True) as broker:
        file = write_service(DOUBLER, OPS, kafka={"brokers": broker.address})
        assert headrace("topics", file, "--create").returncode == 0
        done = headrace("run", file, "--until-end")
    assert done.returncode == 0, done.stderr


def test_a_new_group_may_start_at_the_end_but_misses_nothing_of_a_partition_added_later(deploy, wire):
    service = deploy(endpoints={"main": {"workflow": "double", "start": "latest"}})
    service.send(range(8))
    worker = service.start()
    service.send([100])
    wire.admin.create_partitions([NewPartitions(service.requests, 5)])[service.requests].result()
    service.send([200], partition=4)
    service.answers(2)
    service.wait_until_done()
    assert worker.stop() == 0
    service.send([300])
    assert service.launch("--until-end").process.wait(100) == 0
    assert service.times_answered() == {100: 1, 200: 1, 300: 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--from", "earliest"), "needs a --group"),
        (("--group", "g"), "--results"),
        (("--group", "shop", "--results", "r"), "a group of the live service"),
        (("--group", "g", "--results", "shop.main.requests"), "another use"),
        (("--group", "g", "--results", "r", "--from", "May"), "such as 2030-01-31"),
    ],
)
def test_a_backfill_that_would_harm_the_live_service_is_refused(write_service, options, message):
    done = headrace("run", write_service(DOUBLER, name="shop"), *options)
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.parametrize("rate", [0.5, 30, 5000])
def test_a_pace_holds_its_rate_and_saves_nothing_up_in_a_pause(rate):
    class Record:
        key, value, headers = None, b"x", ()

    now, starts = 10**18, []
    backlog = Backlog(BatchSpec(), Pace(rate, lambda: now))
    backlog.add(Run.of("partition", [Record] * int(20 * rate), now))
    while (due := backlog.ready_at()) is not None:
        now = max(now, due) + 1_000_000 + 60 * 10**9 * (len(starts) == 1)
        (run,) = backlog.take()
        backlog.observe(len(run.records), 1, 1, 1)
        starts += [now] * len(run.records)
    assert (len(starts) - 2) / ((starts[-1] - starts[1]) / 1e9) == pytest.approx(rate, rel=0.02)
