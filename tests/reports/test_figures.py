"""From records to figures, with no Kafka."""

import json
import math
from collections import defaultdict
from itertools import pairwise
from types import SimpleNamespace

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console, Group

from headrace.schemas.service.service import Service
from headrace.schemas.service.service_file import EndpointSpec
from headrace.worker.reports import findings
from headrace.worker.reports.answers import reader_for
from headrace.worker.reports.batches import Batches
from headrace.worker.reports.differences import Differences
from headrace.worker.reports.summary import summarise
from headrace.worker.reports.terminal import Fitted, draw
from headrace.worker.reports.trace import trace_of
from headrace.worker.reports.watch import Sighting
from headrace.worker.reports.window import Period
from tests.reports.conftest import SERVICE, VARIANTS
from tests.reports.records import MS, START, op, timings
from tests.support.codecs import Echo

ENDPOINTS = json.dumps({"main": {"workflow": "double", "variants": VARIANTS}})
ENDPOINT = Service.from_string(f"name: s\nendpoints: {ENDPOINTS}{SERVICE}", for_client=True).endpoint("main")


def sighting(*records, lags=None):
    batches = Batches("s", "main", id_bytes=1 << 20)
    for record in records:
        batches.take(SimpleNamespace(**record))
    return Sighting(ENDPOINT, Period(START - 10_000, START), {}, lags or {}, batches.since(0), batches.skipped)


def test_percentiles_are_over_requests_and_leave_out_batches_that_only_failed():
    quick = [timings("s", f"q{n}", [f"q{n}"], queue_ms=1, run_ms=2) for n in range(30)]
    large = timings("s", "large", list("x" * 69), queue_ms=10, run_ms=40)
    slow = timings("s", "slow", ["y"], queue_ms=100, run_ms=200)
    refused = timings("s", "refused", list("z" * 900), queue_ms=0, rows=0, ops=[])
    traffic = summarise(sighting(*quick, large, slow, refused))[0].traffic
    assert (traffic.requests, traffic.per_second) == (1000, 100)
    assert (traffic.latency.p50, traffic.latency.p99, traffic.latency.max) == (50 * MS, 50 * MS, 300 * MS)
    assert (traffic.queue.p50, traffic.row_ns) == (10 * MS, 3 * MS)


def test_a_nodes_time_counts_overlapping_pieces_once_and_gaps_not_at_all():
    pieces = [op("model", START + a, START + b) for a, b in ((20, 25), (0, 10), (2, 4), (5, 12))]
    (variant, *_) = summarise(sighting(timings("s", "b", ["a"], ops=[*pieces, op("pool", START + 12, START + 15, 1)])))
    assert [(node.name, node.time.p50, node.share) for node in variant.nodes] == [
        ("model", 17 * MS, 0.85),
        ("pool", 3 * MS, 0.15),
    ]


def test_a_split_record_is_one_batch_even_when_its_parts_repeat():
    first = timings("s", "b", list("abc"), rows=70_003, ops=[op("one", START - 9, START - 5)])
    second = timings("s", "b", list(map(str, range(70_000))), rows=70_003, ops=[op("two", START - 5, START)])
    seen = sighting(second, first, second)
    assert [(one.requests, one.rows, one.run_ns, len(one.ops)) for one in seen.batches] == [(70_003, 70_003, 9 * MS, 2)]
    assert seen.skipped == {"repeated": 1}


def test_a_request_cut_across_batches_counts_once_and_one_sent_again_twice():
    slices = [timings("s", f"b-{n}", ["big"], START + n, run_ms=1, rows=100) for n in (9, 10, 8)]
    again = timings("s", "b-11", ["big"], START + 20, queue_ms=1.5)
    found = [(one.name, one.requests, one.rows, one.run_ns) for one in sighting(*slices, again).batches]
    assert found == [("b-10", 1, 300, 3 * MS), ("b-11", 1, 1, 2 * MS)]


def test_foreign_and_corrupt_records_are_counted_and_left_out():
    good = timings("s", "b", ["a"])
    no_list = msgpack.packb(msgpack.unpackb(good["value"]) | {"ids": "abc"})
    corrupt = [None, b"", b"{}", good["value"][:-3], good["value"].replace(b"w1", b"\xff\xfe"), no_list]
    foreign = [timings("other", "c", ["a"]), timings("s", "d", ["a"], endpoint="other")]
    seen = sighting(*({"value": value, "timestamp": START} for value in corrupt), *foreign, good)
    assert [one.name for one in seen.batches] == ["b"]
    assert seen.skipped == {"unreadable": 6, "of another service or endpoint": 2}


def test_the_findings_name_a_backlog_a_slow_worker_an_unserved_variant_and_unlike_loads():
    def batches(worker, variant, size, **times):
        own = {"worker": worker, "variant": variant, **times}
        return [timings("s", f"{worker}{n}", [f"{n}"] * size, **own) for n in range(50)]

    stable = batches("a", "stable", 10, queue_ms=90, run_ms=10) + batches("b", "stable", 10, queue_ms=70, run_ms=30)
    shadow = batches("c", "trial", 2, queue_ms=20, run_ms=5)
    seen = sighting(*stable, *shadow, lags={"stable": {0: 6000}, "canary": {1: 7}})
    causes = dict(findings.causes(seen, variants := summarise(seen)))
    assert causes["stable"] == (
        "Queueing is 80% of latency. scaled takes 100% of op time. Its lag of 6,000 is 60 s of work at this rate. "
        "Worker b takes 3.0 times as long a row as the others."
    )
    assert causes["canary"] == "It ran nothing and has a lag of 7: is a worker serving it?"
    assert dict(findings.comparisons(variants)) == {
        "trial against stable": "p50 is 75% lower, p99 75% lower, and run time a row 25% higher. "
        "Batch size affects these times: 2 rows against 10."
    }


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 12)), min_size=1, max_size=12))
def test_overlapping_slices_land_on_separate_tracks_and_on_no_more_than_needed(spans):
    ops = [[op("model", START + start, START + start + length)] for start, length in spans]
    trace = trace_of(sighting(*(timings("s", f"b{n}", [f"{n}"], ops=own) for n, own in enumerate(ops))).batches)
    tracks, shift = defaultdict(list), trace["otherData"]["origin_unix_us"] - START * 1000
    for event in trace["traceEvents"]:
        if event["name"] == "model":
            tracks[event["tid"]].append(((event["ts"] + shift) / 1000, event["dur"] / 1000))
    assert sorted(span for track in tracks.values() for span in track) == sorted(spans)
    assert all(sum(one) <= other[0] for track in tracks.values() for one, other in pairwise(sorted(track)))
    assert len(tracks) == max(sum(start <= at < start + length for start, length in spans) for at in range(31))


def results(endpoint, encode, requests):
    """As the codec itself writes them, for a workflow that returns its inputs."""
    echo = Echo({"vector": {"dtype": "float32", "shape": [-1]}, "label": "str"}, endpoint)
    values = []
    for name, (vector, label) in requests.items():
        vector = ["NaN" if math.isnan(one) and encode is as_json else one for one in vector]
        tensors = [
            {"name": "vector", "datatype": "FP32", "shape": [1, len(vector)], "data": vector},
            {"name": "label", "datatype": "BYTES", "shape": [1], "data": [label]},
        ]
        inputs = {"vector": vector, "label": label}
        fields = {"native": {"inputs": inputs}, "record": inputs, "oip": {"inputs": tensors}}[endpoint["codec"]]
        values += echo([encode({"id": name} | fields)])
    return values


def as_json(value):
    return json.dumps(value).encode()


@pytest.mark.parametrize(
    ("endpoint", "encode"),
    [
        ({"codec": "native"}, msgpack.packb),
        ({"codec": "native"}, as_json),
        ({"codec": "record", "keep": ["id"], "inference_field": "scored"}, msgpack.packb),
        ({"codec": "record", "keep": ["id"]}, as_json),
        ({"codec": "oip"}, as_json),
    ],
)
def test_outputs_are_compared_in_every_codec(endpoint, encode):
    pairs = {
        "same": (([1.0, math.nan], "cat"), ([1.0, math.nan], "cat")),
        "all NaN": (([math.nan, math.nan], "cat"), ([1.0, 2.0], "cat")),
        "longer": (([1.0, 2.0, 3.0], "cat"), ([1.0, 2.0], "cat")),
        "turned": (([3.0, 4.0], "dog"), ([4.0, 3.0], "cat")),
        "refused": (([1.0], 7), ([1.0], "cat")),
    }
    own, other = (results(endpoint, encode, {name: pair[side] for name, pair in pairs.items()}) for side in (0, 1))
    found, reader = Differences("trial", "stable"), reader_for(EndpointSpec(**endpoint))
    found.measure(zip(pairs, map(reader.outputs, own), map(reader.outputs, other), strict=True))
    label, vector = found.outputs
    assert (found.only_shadow_failed, found.only_primary_failed) == (1, 0)
    assert (label.identical, label.relative, label.furthest_ids) == (3, None, ["turned"])
    assert (vector.identical, vector.unlike, vector.furthest_ids) == (1, 2, ["all NaN", "longer", "turned"])
    assert (vector.relative.max, vector.largest_gap, vector.lowest_cosine) == pytest.approx((2**0.5 / 5, 1, 24 / 25))
    assert list(map(reader.identify, own)) == list(map(reader.identify, other))
    assert len(set(map(reader.identify, own))) == 5


def shadowed():
    own = [timings("s", f"p{n}", [f"p{n}"] * 5, run_ms=100) for n in range(30)]
    seen = sighting(*own, *(timings("s", f"t{n}", [f"t{n}"], variant="trial") for n in range(30)))
    seen.failures = {"stable": {"bad_input": 6, "op_failed": 24}}
    return seen


def test_a_shadows_failures_and_differences_come_before_its_speed():
    found, right = Differences("trial", "stable"), {"y": np.array([10.0])}
    found.measure([("a", None, right), ("b", {"y": np.array([11.0])}, right)])
    ((_, said),) = findings.comparisons(summarise(shadowed()), [found])
    assert said.startswith(
        "It alone failed 1 of 2 paired requests. Output y is identical in 0 of 1, and differs by 9.1%"
    )
    assert said.endswith("1 row against 5.")


def test_the_total_keeps_shadows_runs_apart():
    assert findings.coverage(shadowed()).startswith("150 requests in 30 batches, and 30 shadowed, from 1 worker")


@pytest.mark.parametrize("height", [24, 12])
def test_the_live_view_shows_trouble_and_says_when_it_is_cut(height):
    console = Console(width=80, height=height)
    with console.capture() as captured:
        console.print(Fitted(Group(*draw(shadowed(), compact=True))), height=height)
    rows = [" ".join(line.split()) for line in captured.get().splitlines()]
    assert "stable: 20% failed, most often with op_failed." in rows
    assert any(row.startswith("trial (shadow) 3 - ? 1") for row in rows)
    assert len(rows) <= height and ("more lines: use --once" in rows[-1]) == (height == 12)
