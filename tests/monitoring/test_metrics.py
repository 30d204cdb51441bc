"""A worker's /metrics, against what an independent client sent and read."""

import json
import time
from collections import Counter

import msgpack
import numpy as np
import pytest

from headrace.pipeline.running.executor import Executor
from headrace.schemas.service.service import Service
from headrace.worker.commands import table
from headrace.worker.monitoring.monitor import Monitor
from headrace.worker.process.workloads import pools_of, select_workloads
from tests.monitoring.conftest import HTTP, Scrape
from tests.resources.test_under_load import LOOKUP
from tests.support.waiting import wait_until
from tests.worker.conftest import DOUBLER, OPS

SHARED = {"main": {"variants": {"a": {"workflow": "double", "weight": 1}, "b": {"workflow": "triple", "weight": 2}}}}
COUNTING = """
@register("scale")
class Counting(Op):
    def setup(self, resources):
        self.values = resources.metrics.histogram("input_value", "The requests' x.", buckets=[9, 99])

    def process(self, batch):
        self.values.observe(batch["x"])
        batch.count("falling", -1)
        for x in batch["x"]:
            batch.count(f"saw {x}")
        return {"y": batch["x"]}
"""
OPEN = """
workflows:
  main:
    inputs: {x: int64}
    nodes: {seen: {op: scale, reads: request}}
    outputs: {y: seen.y}
endpoints: {main: {workflow: main, allow: {nodes: [main]}}}
"""


def scrape_after(worker, requests):
    wait_until(lambda: Scrape(worker).total("headrace_requests_total") >= requests, "the requests to be counted")
    return Scrape(worker)


def test_requests_errors_times_and_lag_agree_with_the_topics(deploy, tmp_path):
    service = deploy(DOUBLER, OPS, partitions=2, endpoints=SHARED)
    service.send([*range(2000), *[-1] * 30, *[-2] * 4], timestamp=int(time.time() - 2000) * 1000)
    worker = service.start(*HTTP)
    answers, seen = service.answers(2034), scrape_after(worker, 2034)
    batches = [msgpack.unpackb(record.value()) for record in service.wire.read(service.timings)]

    for variant, node in (("a", "doubled"), ("b", "tripled")):
        own, labels = [one for one in answers if one["variant"] == variant], {"endpoint": "main", "variant": variant}
        errors = Counter(one["error"]["code"] for one in own if "error" in one)
        assert Counter(seen.by("code", "headrace_request_errors_total", **labels)) == errors != Counter()
        assert seen.total("headrace_requests_total", **labels) == len(own)
        for name in ("request_age", "request_duration", "queue_duration", "publish_duration"):
            assert seen.total(f"headrace_{name}_seconds_count", **labels) == len(own)
        ages = seen.by("le", "headrace_request_age_seconds_bucket", **labels)
        assert (ages["1000.0"], ages["3600.0"]) == (0, len(own))
        whole, queued, publishing = (
            seen.total(f"headrace_{name}_duration_seconds_sum", **labels) for name in ("request", "queue", "publish")
        )
        assert min(queued, publishing) > 0 and queued + publishing < whole < 1000 * len(own)

        ran = [one for one in batches if one["variant"] == variant]
        ops = [op for one in ran for op in one["ops"]]
        took_s = sum(op["end_ns"] - op["start_ns"] for op in ops) / 1e9
        assert seen.total("headrace_batch_rows_count", **labels) == len(ran)
        assert seen.total("headrace_batch_rows_sum", **labels) == len(own)
        assert seen.by("node", "headrace_op_duration_seconds_sum", **labels) == {node: pytest.approx(took_s)}
        assert seen.total("headrace_op_rows_total", op="scale", **labels) == sum(op["rows"] for op in ops)
        stages_s = sum(stage["end_ns"] - stage["start_ns"] for one in ran for stage in one["stages"]) / 1e9
        assert seen.by("stage", "headrace_stage_duration_seconds_sum", **labels) == {"0": pytest.approx(stages_s)}
    assert seen.by("variant", "headrace_request_errors_total", code="poison") == {"a": 0, "b": 0}

    def lags():
        return Scrape(worker).by("partition", "headrace_partition_lag", variant="a+b", topic=service.requests)

    (tmp_path / "down").touch()
    service.send(range(7), partition=1)
    wait_until(lambda: lags() == {"0": 0, "1": 7}, "the held requests to show as lag")
    wait_until(lambda: Scrape(worker).total("headrace_paused") == 1, "the pause to show")
    assert Scrape(worker).total("headrace_requests_total") == 2034
    (tmp_path / "down").unlink()
    assert scrape_after(worker, 2041).total("headrace_request_duration_seconds_count") == 2041


def test_events_that_a_filter_skips_are_counted_apart_and_with_no_timings_topic(deploy):
    events = {"workflow": "double", "codec": "record", "keep": "all", "filter": {"kind": "sale"}}
    service = deploy(DOUBLER, OPS, partitions=2, endpoints={"main": events | {"topics": {"timings": False}}})
    kinds = ["sale", "view", "view"] * 100
    service.wire.send(service.requests, (json.dumps({"kind": kind, "x": 1}).encode() for kind in kinds))
    worker = service.start(*HTTP)
    wait_until(lambda: Scrape(worker).total("headrace_skipped_requests_total") == 200, "the views to be counted")
    seen = scrape_after(worker, 100)
    for name in ("requests_total", "request_age_seconds_count", "queue_duration_seconds_count", "op_rows_total"):
        assert seen.total(f"headrace_{name}") == 100
    assert (service.wire.count(service.results), service.wire.count(service.timings)) == (100, 0)


def test_a_tables_version_follows_a_reload(write_service, tmp_path):
    file = write_service(LOOKUP, tables={"items": {"source": "items"}})
    np.savez(tmp_path / "rows.npz", ids=[1], vectors=[[0.5]])
    table.load(file, "items", tmp_path / "rows.npz", "float32", None, False, False)
    workloads, metrics = select_workloads(service := Service.from_file(file)), Monitor().metrics
    with Executor(service, pools_of(workloads), "onnxruntime") as executor:
        metrics.follow(service, workloads, executor)
        table.load(file, "items", tmp_path / "rows.npz", "float32", None, False, False)
        for expected in ([1, None], [None, 1]):
            labels = [{"table": "items", "version": version} for version in "12"]
            assert [metrics.registry.get_sample_value("headrace_table_info", one) for one in labels] == expected
            executor.reload()


def test_names_that_requests_and_ops_invent_make_few_series(deploy):
    service = deploy(OPEN, COUNTING)
    service.send(range(200))
    dags = ({"nodes": {f"n{x}": {"node": "seen", "reads": "request"}}, "outputs": {"y": f"n{x}.y"}} for x in range(20))
    service.wire.send(service.requests, (msgpack.packb({"inputs": {"x": 5}, "workflow": dag}) for dag in dags))
    seen = scrape_after(service.start(*HTTP), 220)

    assert not service.errors()
    assert seen.by("node", "headrace_op_rows_total", op="scale") == {"seen": 200, "(carried)": 20}
    counts = seen.by("name", "headrace_op_counts_total", node="seen")
    assert (len(counts), counts["saw 0"], counts["(other)"], counts["falling"]) == (33, 1, 200 - 31, 0)
    own = seen.by("le", "input_value_bucket", endpoint="main", variant="default", node="seen")
    assert own == {"9.0": 10 + 20, "99.0": 100 + 20, "+Inf": 220}


@pytest.mark.parametrize(("only", "role"), [((), "primary"), (["a"], "primary"), (["b"], "shadow")])
def test_a_worker_that_runs_only_shadows_says_so(write_service, only, role):
    endpoints = {"main": {"workflow": "double", "variants": {"a": {}, "b": {"shadows": "a"}}}}
    service, metrics = Service.from_file(write_service(DOUBLER, OPS, endpoints=endpoints)), Monitor().metrics
    workloads = select_workloads(service, only)
    with Executor(service, pools_of(workloads), "onnxruntime") as executor:
        metrics.follow(service, workloads, executor)
        (info,) = (one for one in metrics.registry.collect() if one.name == "headrace_worker_info")
    assert [one.labels["role"] for one in info.samples] == [role]
