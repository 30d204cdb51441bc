"""The worker's pure parts: what to batch, and what to commit."""

from itertools import accumulate
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.schemas.service.service_file import BatchSpec
from headrace.worker.batching import Backlog, Run
from headrace.worker.group.offsets import Offsets
from headrace.worker.poison.deaths import Deaths, deaths_in

SECOND = 10**9


def run_of(partition, sizes, first=0, now=0):
    records = [
        SimpleNamespace(offset=first + at, value=bytes(size), key=None, headers=[]) for at, size in enumerate(sizes)
    ]
    return Run.of(partition, records, now)


@given(st.permutations([(partition, end) for partition in "ab" for end in (3, 4, 9, 20)]))
def test_only_an_unbroken_line_of_acknowledged_runs_is_committed(order):
    offsets, seen, committed = Offsets(), set(), {}
    for run in sorted(order):
        offsets.open(*run)
    for run in order:
        offsets.acknowledge(*run)
        seen.add(run)
        committed |= offsets.due
        offsets.mark_committed(dict(offsets.due))
        assert not offsets.due
        assert committed == {
            p: end for p, end in sorted(seen) if all(one in seen for one in order if one[0] == p and one[1] < end)
        }


@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.lists(st.integers(0, 300), min_size=1, max_size=20)), max_size=12),
    st.integers(1, 30),
    st.integers(1, 1000),
    st.integers(1, 3 * SECOND),
)
def test_batches_keep_their_limits_and_each_partitions_order(fetches, max_rows, max_bytes, took_ns):
    backlog, added = Backlog(BatchSpec(max_rows=max_rows, max_bytes=max_bytes)), dict.fromkeys("abc", 0)
    for partition, sizes in fetches:
        backlog.add(run_of(partition, sizes, added[partition]))
        added[partition] += len(sizes)
    taken = {partition: [] for partition in "abc"}
    while backlog.ready_at() is not None:
        batch = backlog.take()
        sizes = [len(record.value) for run in batch for record in run.records]
        assert 1 <= len(sizes) <= max_rows and (sum(sizes) <= max_bytes or len(sizes) == 1)
        for run in batch:
            taken[run.partition] += [record.offset for record in run.records]
        backlog.observe(len(sizes), sum(sizes), 0, took_ns)
    assert taken == {partition: list(range(count)) for partition, count in added.items()}
    assert not any(map(backlog.memory_of, "abc"))


def settled_rows(cost_ns, result_bytes=0):
    backlog = Backlog(BatchSpec())
    backlog.add(run_of("a", [10] * 200_000))
    for _ in range(10):
        rows = sum(len(run.records) for run in backlog.take())
        backlog.observe(rows, rows * 10, rows * result_bytes, cost_ns(rows))
    return rows


def test_batch_size_follows_what_requests_cost():
    assert settled_rows(lambda rows: rows * 1000) == 32_768
    assert settled_rows(lambda rows: rows * SECOND // 200) == 200
    assert settled_rows(lambda rows: SECOND + rows) == 32_768
    assert settled_rows(lambda rows: rows, result_bytes=1 << 20) == 16


def test_a_backlog_on_one_partition_does_not_starve_another():
    backlog = Backlog(BatchSpec(max_rows=8))
    backlog.observe(8, 80, 0, 1)
    backlog.add(run_of("busy", [10] * 1000))
    backlog.add(run_of("quiet", [10]))
    assert {run.partition for run in backlog.take()} == {"busy", "quiet"}


def test_a_batch_waits_for_company_only_until_it_is_full():
    backlog = Backlog(BatchSpec(max_rows=3, max_wait_ms=2))
    backlog.add(run_of("a", [1, 1], now=500))
    assert backlog.ready_at() == 2_000_500
    backlog.add(run_of("b", [1], now=900))
    assert backlog.ready_at() == 0


def test_many_small_fetches_of_a_partition_leave_as_one_run():
    backlog = Backlog(BatchSpec())
    backlog.observe(100, 100, 0, 1)
    for offset in range(50):
        backlog.add(run_of("a", [3], offset))
    (run,) = backlog.take()
    assert (run.end_offset, run.bytes, len(run.records)) == (50, 150, 50)


def test_expired_requests_do_not_make_real_ones_look_cheap():
    backlog = Backlog(BatchSpec())
    backlog.add(run_of("a", [10] * 20_000))
    for _ in range(9):
        rows = len(backlog.take()[0].records)
        backlog.observe(rows, rows * 10, 0, 0, refused=rows)
    assert rows == 256


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(0, 4)), min_size=1, max_size=8), st.randoms())
def test_a_run_that_is_published_in_two_parts_commits_neither_early(sizes, random):
    offsets, ends = Offsets({"a": 0}), list(accumulate(head + tail for head, tail in sizes))
    for end in ends:
        offsets.open("a", end)
    cuts = [end - tail for end, (_, tail) in zip(ends, sizes, strict=True) if tail]
    for cut in cuts:
        offsets.open("a", cut)
    left = sorted([*ends, *cuts])
    for end in random.sample(left, len(left)):
        offsets.skip_to("a", 1000)
        assert offsets.due.get("a", 0) < min(left)
        offsets.acknowledge("a", end)
        left.remove(end)
    assert offsets.due == {"a": ends[-1]}


@given(st.lists(st.tuples(st.booleans(), st.booleans()), max_size=8))
def test_only_two_deaths_on_one_backlog_make_it_suspect(owners):
    metadata, expected = "", 0
    for dies, clears_backlog in owners:
        deaths = Deaths(deaths_in(metadata), until=100)
        assert deaths.suspects(50) == (expected >= 2) and not deaths.suspects(100)
        metadata = deaths.note(100 if clears_backlog else 50, leaving=not dies)
        expected = (0 if clears_backlog else expected) + dies


def test_a_long_clean_stretch_in_the_child_ends_suspicion_until_the_next_death():
    deaths = Deaths(5, until=100)
    for seconds, found in [(15, False), (15, True), (15, False)]:
        deaths.tried(seconds, found)
    assert deaths.suspects(0)
    deaths.tried(15, False)
    assert not deaths.suspects(0) and Deaths(deaths_in(deaths.note(0)), 100).suspects(0)


@pytest.mark.parametrize("metadata", ["", "set by hand", "[2]", '{"deaths": "2"}'])
def test_metadata_from_elsewhere_counts_no_deaths(metadata):
    assert deaths_in(metadata) == 0
